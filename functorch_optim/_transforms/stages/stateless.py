"""Stages that keep nothing and have no numbers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._plan.tree_rule import TreeRule
from ..._rule.promise import traceable
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.mapping import map_leaves
from ..._trees.structure import Tree
from ..._wrappers.chain import chain


def identity() -> GradientTransformation:
    """Change nothing. It is an empty chain, and costs nothing.

    Examples:
        >>> clips = False
        >>> tx = fo.chain(fo.clip(1.0) if clips else fo.identity(), fo.sgd(0.1))
    """
    return chain()


@traceable
@dataclass(frozen=True)
class set_to_zero(Rule):
    """Replace the updates by zeros.

    The stages before it still see those gradients. `fo.freeze` hides them from a global norm too.

    Examples:
        >>> parts = {"head": (fo.glob("head.*"), fo.adam()), "body": (None, fo.set_to_zero())}
        >>> tx = fo.partition(parts)
    """

    on_sparse = "rows"

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return torch.zeros_like(grad), {}


@dataclass(frozen=True)
class stateless(TreeRule):
    """Apply a function to the whole tree of updates. It is not fused.

    Args:
        f: `f(updates, params) -> updates`. `params` is `None` if `update` got none.

    Examples:
        >>> tx = fo.stateless(lambda updates, params: fo.tree.add_scale(updates, 0.1, params))
    """

    f: Callable[[Any, Any], Any]

    takes_shards = True

    def __post_init__(self) -> None:
        if not callable(self.f):
            raise ValueError(f"{type(self).__name__} takes a function, but got {self.f!r}.")

    def update_tree(
        self, updates: Tree, state: dict[str, Any], params: Tree, *taken: Any
    ) -> tuple[Tree, dict[str, Any]]:
        return self.f(updates, params), state


@dataclass(frozen=True)
class stateless_with_tree_map(stateless):
    """Apply a function to each leaf's update. It is not fused: for that, write a `Rule`.

    Args:
        f: `f(update, param) -> update`. `param` is `None` if `update` got no params.

    Examples:
        >>> tx = fo.stateless_with_tree_map(lambda update, param: update + 0.1 * param)
    """

    def update_tree(
        self, updates: Tree, state: dict[str, Any], params: Tree, *taken: Any
    ) -> tuple[Tree, dict[str, Any]]:
        if params is None:
            return map_leaves(lambda update: self.f(update, None), updates), state
        return map_leaves(self.f, updates, params), state
