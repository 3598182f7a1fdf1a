"""Chains and optimizers from config files. It needs the extra `config`."""

from typing import TYPE_CHECKING

from .._checkpoint.public_names import publish
from .._compat.extras import require

if not TYPE_CHECKING:
    require("config", "pydantic")

from . import dlk, genforce, openocr
from ._native import from_config
from ._registry import register_optimizer, register_schedule

__all__ = ["dlk", "from_config", "genforce", "openocr", "register_optimizer", "register_schedule"]

publish(globals())
