"""Keeping the new weights within a set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._plan.tree_rule import TreeRule
from ..._rule.promise import traceable
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._trees.mapping import map_leaves
from ..._trees.selectors import Mask
from ..._trees.structure import Tree


@dataclass(frozen=True)
class project(TreeRule):
    """Change the update so that it leads to the projection of the new weights: `P(w + u) - w`.

    It goes after the learning rate, without a line search. The weights are in the set up to the
    rounding of that sum. A leaf without a gradient stays where it is.

    Args:
        projection: A function from a tree to a tree, such as those of `fo.projections`.
        mask: The parameters that it gets, together, as a flat dict by name.

    Examples:
        >>> tx = fo.chain(fo.sgd(1.0), fo.project(fo.projections.projection_simplex))
        >>> w = torch.tensor([0.5, 0.5])
        >>> fo.apply_updates(w, tx.update(torch.tensor([0.5, 0.0]), tx.init(w), w)[0])
        tensor([0.2500, 0.7500])
    """

    projection: Callable[[Any], Any]
    mask: Mask | None = None

    role = "constraint"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.projection):
            raise ValueError(
                "project takes a function of a tree, such as fo.projections.projection_simplex, "
                f"but got {self.projection!r}."
            )

    def update_tree(
        self, updates: Tree, state: dict[str, Any], params: Tree, *taken: Any
    ) -> tuple[Tree, dict[str, Any]]:
        if params is None:
            raise ValueError("project needs the params: update(grads, state, params).")
        projected = self.projection(map_leaves(torch.add, params, updates))
        return map_leaves(lambda w, new: new - w, params, projected), state


@traceable
@dataclass(frozen=True)
class keep_params_nonnegative(Rule):
    """Stop each weight at 0: `max(u, -w)`. It goes after the learning rate, and stays fused.

    Args:
        mask: The parameters to keep so.

    Examples:
        >>> tx = fo.chain(fo.sgd(0.1), fo.keep_params_nonnegative())
    """

    mask: Mask | None = None

    role = "constraint"
    takes_complex = False

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return torch.maximum(grad, -param), {}
