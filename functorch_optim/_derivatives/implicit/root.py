"""The derivatives of a root, from calls of its equation in the forward pass alone.

Let `F(0, args) = 0`, and let `A` be the Jacobian of `F` in its first argument there. When the args
change, the chord method `x <- x - A^-1 F(x, args)` follows the root, and gains one order with each
step. Two steps from 0 therefore have the root's first and second derivatives. Their values are
known to be zero, so nothing is solved until a derivative is taken.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from ..._compat.norm_layers import ElementaryNorms
from ..._compat.torch_private import computes_tangents, forward_levels
from ..._trees.structure import Tree
from ..moment import Moment
from ..space import Space
from ..tensors import is_tracked
from .inverse import Inverse, SomeSolved, VectorSolver
from .jacobian import VectorFunction, jacobian_at_zero
from .linear_map import LinearMap
from .orders import cancelling_twins, zero_to_second_order

LinearSolver: TypeAlias = Callable[[Callable[[Tree], Tree], Tree], Tree]


def may_be_differentiated() -> bool:
    return torch.is_grad_enabled() or computes_tangents()


def is_differentiated(tensor: Tensor) -> bool:
    return is_tracked(tensor) or computes_tangents()


def doubt_unless(is_solution: Tensor) -> Tensor:
    """The doubt of an `Inverse`, where the verdict is known beforehand."""
    return torch.where(is_solution, 0.0, torch.inf)


def over_vectors(solve: LinearSolver, space: Space) -> VectorSolver:
    """A user's `solve(matvec, b)` takes trees. Its preconditioner, if any, is its own affair."""

    def solve_vectors(product: VectorFunction, b: Tensor, _: VectorFunction | None) -> Tensor:
        def matvec(tree: Tree) -> Tree:
            return space.unravel(product(space.ravel(tree, "the argument of matvec")))

        try:
            return space.ravel(solve(matvec, space.unravel(b)), "the result of solve")
        except SomeSolved as error:
            error.solution = space.ravel(error.solution, "the result of solve")
            raise

    return solve_vectors


class Root:
    """A solution that has been found. `equation(offset)` is the residual at an offset from it."""

    def __init__(self, equation: VectorFunction, solution: Tensor, name: str) -> None:
        self._as_given = equation
        self._name = name
        self._moment = Moment([solution])
        self._zero = torch.zeros_like(solution)
        self.residual = self._equation(self._zero)

    def _equation(self, offset: Tensor) -> Tensor:
        with ElementaryNorms():
            return self._as_given(offset)

    def offset(
        self,
        solve: VectorSolver,
        doubt: Tensor,
        refusal: str,
        precondition: VectorFunction | None = None,
    ) -> Tensor:
        """Zeros with the root's derivatives. `Inverse` explains the arguments."""
        zeros = torch.zeros_like(self._zero + self.residual.detach())
        preconditioner = None
        if precondition is not None:
            zeros = zeros + torch.zeros_like(precondition(zeros).detach())
        doubt = zeros + doubt.detach().to(zeros)
        if precondition is not None:
            preconditioner = jacobian_at_zero(precondition, doubt, "the preconditioner")
        with self._moment.again():
            jacobian = jacobian_at_zero(self._equation, doubt, self._name)
        inverse = LinearMap(Inverse(jacobian, preconditioner, solve, refusal).product)

        first = inverse.of_change(-self.residual, doubt)
        if forward_levels() == 1 and not is_tracked(self.residual):
            return first  # Nothing can take a second derivative.
        # The second step is `A^-1 (A x - F(x))`. In a first derivative its two paths to `x` cancel,
        # so that the first step needs no solve.
        for_equation, for_jacobian = cancelling_twins(first)
        with self._moment.again():
            remainder = jacobian.of_change(for_jacobian, doubt) - self._equation(for_equation)
        return inverse.of_change(remainder, doubt) + zero_to_second_order(first)
