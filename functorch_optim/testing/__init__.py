"""Checking a transformation of your own. It needs neither pytest nor hypothesis."""

from .._compat.old_names import publish
from ._contract import check_transformation

__all__ = ["check_transformation"]

publish(globals())
