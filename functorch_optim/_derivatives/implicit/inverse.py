"""The inverse of a Jacobian, which refuses to serve at a point that is no solution."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from ..._compat.any_member import in_any_member
from ..space import length_of
from .jacobian import VectorFunction
from .linear_map import Axes, LinearMap

VectorSolver: TypeAlias = Callable[[VectorFunction, Tensor, VectorFunction | None], Tensor]
"""From a matrix, a right-hand side and a preconditioner to the solution."""


class SomeSolved(torch.linalg.LinAlgError):  # type: ignore[name-defined, misc]
    """A linear solver has failed. Under `vmap`, other members may have their solutions."""

    solution: object  # It is NaN for the members that have failed.


@dataclasses.dataclass(frozen=True)
class Inverse:
    """Its marker is the doubt: the equation's residual, over the error that the point may have.

    So the point is no solution if the inverse makes of the doubt a vector longer than 1. A doubt of
    zero always passes, and an infinite one never does.
    """

    jacobian: LinearMap
    preconditioner: LinearMap | None
    solve: VectorSolver
    refusal: str

    def product(self, vector: Tensor, doubt: Tensor, axes: Axes, is_transposed: bool) -> Tensor:
        if not vector.any():
            return torch.zeros_like(vector)
        solve = functools.partial(self._of_one_member, is_transposed, any(axes))
        solve_all: Callable[[Tensor, Tensor], Tensor] = solve
        for has_members in reversed(axes):
            solve_all = torch.func.vmap(solve_all, (0, 0 if has_members else None))
        return solve_all(vector.detach(), doubt)

    def _of_one_member(
        self, is_transposed: bool, has_members: bool, b: Tensor, doubt: Tensor
    ) -> Tensor:
        """A member that fails gets NaN. It raises only if no other member would lose by that."""
        # An overflow is no failure: a `GradScaler` must get to see it.
        is_finite = b.isfinite().all()
        is_asked = is_finite & (b != 0).any()
        is_tried = is_asked & doubt.isfinite().all()
        skips_some = in_any_member(~is_tried)

        def product(matrix: LinearMap, vector: Tensor) -> Tensor:
            result = (matrix.transposed() if is_transposed else matrix)(vector, doubt)
            return torch.where(is_tried, result, vector) if skips_some else result

        matvec = functools.partial(product, self.jacobian)
        precondition = None
        if self.preconditioner is not None:
            precondition = functools.partial(product, self.preconditioner)
        failure: Exception = RuntimeError(self.refusal)
        try:
            x = self.solve(matvec, torch.where(is_tried, b, 0.0), precondition)
        except SomeSolved as error:
            assert isinstance(error.solution, Tensor)
            # A user's solver may have been at work on another system when it failed.
            is_solved = length_of(matvec(error.solution) - b) <= 1e-2 * length_of(b)
            x = torch.where(is_solved, error.solution, torch.nan)
            failure = error
        is_right = is_tried & _is_near_the_root(x, b, doubt, is_transposed)
        is_worth_going_on = has_members and in_any_member(is_right)
        if in_any_member(is_asked & ~is_right) and not is_worth_going_on:
            raise failure
        return torch.where(is_right, x, torch.where(is_finite & ~is_asked, b, torch.nan))


def _is_near_the_root(x: Tensor, b: Tensor, doubt: Tensor, is_transposed: bool) -> Tensor:
    """The solve of `b` has shown how much the inverse magnifies, so this needs no other solve."""
    magnified = x / length_of(b)
    if is_transposed:  # This form does not change if one of the equations is scaled.
        return (magnified * doubt).abs().sum() <= 1
    return length_of(magnified) * length_of(doubt) <= 1
