"""Letting Hydra put transformations, selectors and schedules into its lists and dicts.

It keeps what it has built in OmegaConf's containers. Those take any object as it is, except a
dataclass, which they take apart. So to OmegaConf under Hydra, ours are no dataclasses.
"""

import sys
from typing import Any

from .callers import called_by_hydra

_FIELDS = "__dataclass_fields__"


class _Fields:
    """Stands in a class for the attribute by which `dataclasses` knows a dataclass."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields

    def __get__(self, instance: Any, owner: type) -> dict[str, Any]:
        asker = sys._getframe(1).f_back  # of `dataclasses.is_dataclass`
        if asker and asker.f_globals.get("__name__") == "omegaconf._utils" and called_by_hydra():
            raise AttributeError(_FIELDS)
        return self._fields


def keep_whole(cls: type) -> None:
    """Call this before Hydra gets hold of an instance."""
    for base in cls.__mro__:
        if type(vars(base).get(_FIELDS)) is dict:
            setattr(base, _FIELDS, _Fields(vars(base)[_FIELDS]))
