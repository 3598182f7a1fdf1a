"""Solving `A x = b` over trees, where `A` is only known by its products with vectors.

A solution is a root of `A x - b`, and has the derivatives of any root.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any

import torch
from torch import Tensor

from ..._compat.any_member import in_any_member
from ..._compat.autocast import autocast_types, without_autocast
from ..._rule.fields import PositiveCount, Range, Tolerance, checked, field_of
from ..._rule.numerics import safe_divide
from ..._trees.leaves import leaves_of
from ..._trees.pairs import is_inexact
from ..._trees.structure import SameTree, Tree
from ..space import Space, length_of
from .inverse import SomeSolved
from .iterations import System, conjugate_gradients, neumann_series, restarted_gmres
from .jacobian import VectorFunction
from .root import Root, doubt_unless, is_differentiated, may_be_differentiated

_TOLERANCE = field_of(Tolerance | None)
_STEPS = field_of(PositiveCount)


def solve_gmres(
    matvec: Callable[[SameTree], Any],
    b: SameTree,
    *,
    start: SameTree | None = None,
    preconditioner: Callable[[SameTree], Any] | None = None,
    tol: float | None = None,
    max_steps: int = 1000,
    restart: int = 50,
    check: bool = True,
) -> SameTree:
    """Solve `matvec(x) = b` for any invertible map, symmetric or not, by GMRES.

    The result has implicit derivatives, in `b` and in all that `matvec` closes over. Each takes one
    more solve. If `b` is not finite, the result is NaN.

    Args:
        matvec: A linear function from a tree like `b` to another.
        b: A tree of tensors.
        start: A first guess, such as the solution of a similar system. The default is zero.
        preconditioner: A cheap linear function that is close to the inverse of `matvec`.
        tol: The residual's norm to reach, over that of `b`. The default is 2e-5 in float32, and
            4e-11 in float64.
        max_steps: The most calls of `matvec`, not counting those that check the residual.
        restart: How many copies of `b` it keeps. More make it converge sooner.
        check: Whether to raise `torch.linalg.LinAlgError` if it has not reached `tol`.

    Examples:
        >>> turn = torch.tensor([[0.0, -2.0], [2.0, 0.0]])
        >>> fo.solve_gmres(lambda x: turn @ x, torch.tensor([2.0, 4.0]))
        tensor([ 2., -1.])

    Saad and Schultz propose it in "GMRES: A generalized minimal residual algorithm", 1986.
    """
    size = checked("solve_gmres: restart", restart, _STEPS)
    hint = "Raise restart or max_steps. If the system is singular, add a penalty to the problem"
    iterate = functools.partial(restarted_gmres, size)
    method = _Method("solve_gmres", iterate, hint, tol, max_steps, check)
    return _solved(method, matvec, b, start, preconditioner)


def solve_cg(
    matvec: Callable[[SameTree], Any],
    b: SameTree,
    *,
    start: SameTree | None = None,
    preconditioner: Callable[[SameTree], Any] | None = None,
    tol: float | None = None,
    max_steps: int = 1000,
    check: bool = True,
) -> SameTree:
    """Solve `matvec(x) = b` by conjugate gradients, for a symmetric and definite map.

    The Hessian at a minimum is such a map. It keeps four copies of `b`.

    Args:
        matvec: A linear function from a tree like `b` to another.
        b: A tree of tensors.
        start: As in `solve_gmres`.
        preconditioner: As in `solve_gmres`. It must be symmetric and definite too.
        tol: As in `solve_gmres`.
        max_steps: The most calls of `matvec`, not counting one that checks the residual.
        check: Whether to raise `torch.linalg.LinAlgError` if it has not reached `tol`.

    Examples:
        >>> fo.solve_cg(lambda x: {"w": 2 * x["w"]}, {"w": torch.ones(1)})
        {'w': tensor([0.5000])}
    """
    hint = (
        "Raise max_steps. If the system is not symmetric, use fo.solve_gmres. If it is singular, "
        "add a penalty to the problem"
    )
    method = _Method("solve_cg", conjugate_gradients, hint, tol, max_steps, check)
    return _solved(method, matvec, b, start, preconditioner)


def solve_neumann(
    matvec: Callable[[SameTree], Any],
    b: SameTree,
    *,
    start: SameTree | None = None,
    preconditioner: Callable[[SameTree], Any] | None = None,
    scale: float = 1.0,
    tol: float | None = None,
    max_steps: int = 1000,
    check: bool = True,
) -> SameTree:
    """Solve `A x = b` by the series `x = scale * sum_k (I - scale * A)^k b`.

    It converges if `I - scale * A` is a contraction. Cut short, with `check=False`, it stays
    bounded where a Hessian is singular.

    Args:
        matvec: `A`, a linear function from a tree like `b` to another.
        b: A tree of tensors.
        start: As in `solve_gmres`.
        preconditioner: As in `solve_gmres`. It stands beside each `scale` in the formula.
        scale: For a Hessian, a learning rate at which gradient descent converges. 1 suits
            `custom_fixed_point`.
        tol: As in `solve_gmres`.
        max_steps: The most terms.
        check: Whether to raise `torch.linalg.LinAlgError` if it has not reached `tol`.

    Examples:
        >>> fo.solve_neumann(lambda x: x / 2, torch.ones(1), max_steps=3, check=False)
        tensor([1.7500])
    """
    factor = checked("solve_neumann: scale", scale, field_of(Annotated[float, Range()]))
    hint = "Raise max_steps, or lower scale if the series diverges"
    iterate = functools.partial(neumann_series, factor)
    method = _Method("solve_neumann", iterate, hint, tol, max_steps, check)
    return _solved(method, matvec, b, start, preconditioner)


@dataclasses.dataclass(frozen=True)
class _Method:
    """An iteration, with the caller's settings."""

    name: str
    iterate: Callable[[System], tuple[Tensor, Tensor]]
    hint: str
    tol: Any
    max_steps: int
    check: bool

    def checked_for(self, eps: float) -> "_Method":
        tol = checked(f"{self.name}: tol", self.tol, _TOLERANCE)
        max_steps = checked(f"{self.name}: max_steps", self.max_steps, _STEPS)
        tol = eps ** (2 / 3) if tol is None else tol
        return dataclasses.replace(self, tol=tol, max_steps=max_steps)

    def solve(
        self,
        product: VectorFunction,
        b: Tensor,
        precondition: VectorFunction | None,
        start: Tensor | None = None,
    ) -> Tensor:
        length = length_of(b)
        right = safe_divide(b, length)
        first = None if start is None else safe_divide(start, length)
        rest = right if first is None else right - product(first)
        x, residual = self.iterate(System(product, rest, precondition, self.tol, self.max_steps))
        if first is not None:
            x = x + first
        solution = x * length
        if not self.check:
            return solution
        # A method's own residual drifts from the true one, which rounding keeps above `tol`.
        true_residual = (right - product(x)).norm()
        is_solved = (residual <= self.tol) & (true_residual <= self.largest_true_residual)
        has_failed = ~is_solved & length.isfinite()
        if in_any_member(has_failed):
            error = self._failure(residual.maximum(true_residual))
            error.solution = torch.where(has_failed, torch.nan, solution)
            raise error
        return solution

    @property
    def largest_true_residual(self) -> float:
        return float(max(self.tol, self.tol**0.5))

    def _failure(self, residual: Tensor) -> SomeSolved:
        worst = float(torch.func.debug_unwrap(residual).detach().max())
        return SomeSolved(
            f"{self.name} did not converge in {self.max_steps} steps: the relative residual is "
            f"{worst:.1e}, and tol is {self.tol:.1e}. {self.hint}. check=False accepts the result."
        )


def _solved(
    method: _Method,
    matvec: Callable[[Tree], Tree],
    b: SameTree,
    start: Tree,
    preconditioner: Callable[[Tree], Tree] | None,
) -> SameTree:
    leaves = leaves_of(b, f"{method.name}: b")
    if not all(map(is_inexact, leaves.tensors)):
        raise ValueError(f"{method.name}: b holds integers. Convert it to a floating-point dtype.")
    if not any(x.numel() for x in leaves.tensors):
        return b
    space = Space(leaves)
    method = method.checked_for(space.eps)
    right = space.vector(leaves.tensors)
    first = None if start is None else space.ravel(start, "start").detach()

    def over_vectors(function: Callable[[Tree], Tree], what: str) -> VectorFunction:
        return lambda vector: space.ravel(function(space.unravel(vector)), f"the result of {what}")

    def detached(function: VectorFunction) -> VectorFunction:
        return lambda vector: function(vector).detach()

    product = over_vectors(matvec, "matvec")
    precondition = None
    if preconditioner is not None:
        precondition = over_vectors(preconditioner, "the preconditioner")
    with without_autocast(autocast_types(leaves.tensors)):
        try:
            with torch.no_grad():
                constant = None if precondition is None else detached(precondition)
                x = method.solve(detached(product), right.detach(), constant, first)
        except SomeSolved as error:
            assert isinstance(error.solution, Tensor)
            error.solution = space.unravel(error.solution)
            raise
        if may_be_differentiated():
            x = _with_derivatives(method, product, right, precondition, x)
    solution: SameTree = space.unravel(x)
    return solution


def _with_derivatives(
    method: _Method,
    product: VectorFunction,
    b: Tensor,
    precondition: VectorFunction | None,
    x: Tensor,
) -> Tensor:
    root = Root(lambda offset: product(x + offset) - b, x, "matvec")
    if not is_differentiated(root.residual):
        return x
    allowed = method.largest_true_residual * length_of(b.detach())
    doubt = doubt_unless(length_of(root.residual.detach()) <= allowed)
    refusal = (
        f"{method.name} has not converged, so an implicit derivative of its result would be wrong. "
        "Raise max_steps, or raise tol to accept a rough solution."
    )
    return x + root.offset(method.solve, doubt, refusal, precondition)
