"""What stands for a chain in the guards of `torch.compile`: its stages and their values."""

import dataclasses
import functools
import weakref
from collections.abc import Hashable
from typing import Any

from .._compat.torch_private import register_constant
from .._rule.fields import attributes_of
from .._rule.promise import missing_promise
from .._rule.rule import Rule
from .._rule.transformation import GradientTransformation
from .options import MutableOption, options_key

_PACKAGE = __name__.partition(".")[0]


@register_constant
class Identity:
    """Two identities are equal if one graph serves both chains, or if none serves either."""

    def __init__(self, tx: GradientTransformation) -> None:
        self._weak = weakref.ref(tx)  # The chain holds its identity, and may hold a graph.

    @functools.cached_property
    def key(self) -> Hashable:
        """`None` if Dynamo must read the chain's code itself. Most chains never need it."""
        tx = self._weak()
        assert tx is not None
        try:
            key = options_key(tx) if _is_declared(tx) else None
        except MutableOption:
            return None
        if key is not None:
            self.tx = tx  # A graph may outlive its user's chain, and a key holds no tensor.
        return key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __deepcopy__(self, memo: Any) -> "Identity":
        """Dynamo copies what it guards. With its key found, an identity never changes."""
        _ = self.key
        return self


def _is_declared(value: Any) -> bool:
    """Rules and schedules need a promise. Our wrappers and selectors only arrange them."""
    if isinstance(value, Rule) or callable(value):
        if missing_promise(value) is not None:
            return False
    elif dataclasses.is_dataclass(value) or isinstance(value, GradientTransformation):
        is_ours = type(value).__module__.partition(".")[0] == _PACKAGE
        if not is_ours or hasattr(value, "update_tree"):
            return False
    if dataclasses.is_dataclass(value):
        return all(map(_is_declared, attributes_of(value).values()))
    return all(map(_is_declared, value)) if isinstance(value, tuple | frozenset) else True
