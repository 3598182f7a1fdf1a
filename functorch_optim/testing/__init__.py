"""Checking a transformation of your own. It needs neither pytest nor hypothesis."""

from .._checkpoint.public_names import publish as _publish
from ._contract import check_transformation

__all__ = ["check_transformation"]

_publish(globals())
