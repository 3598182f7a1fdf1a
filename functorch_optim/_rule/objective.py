"""The loss as a `TreeRule` sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from .._trees.structure import Tree

# A step adds these to the caller's keywords, under names that no argument can have.
LOSS, OBJECTIVE, EXAMPLES, SCALARS = "the loss", "the objective", "the examples", "the scalars"


def _without_hessian(vector: Tree) -> Tree:
    raise ValueError("This Objective was made without hvp, so it has no products with a Hessian.")


@dataclass(frozen=True)
class Objective:
    """The loss of this step, for a `TreeRule` that evaluates it at other weights.

    The step makes it: from `value_fn=` in a functional loop, and from the closure in `Optimizer`.

    Args:
        value: The loss at the present weights.
        grads: Its gradient there, before any stage has changed it. A missing one is zeros.
        at: `at(params, with_grads)` gives the loss at other weights, and the gradient or `None`.
        hvp: `hvp(vector)` is the Hessian at the present weights times a tree like them. It costs
            one more evaluation, with a second backward pass.
    """

    value: Tensor
    grads: Tree
    at: Callable[[Tree, bool], tuple[Tensor, Tree]]
    hvp: Callable[[Tree], Tree] = field(default_factory=lambda: _without_hessian)
