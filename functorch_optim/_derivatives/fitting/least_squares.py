"""`least_squares`: the method of Levenberg and Marquardt, with implicit derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat.any_member import in_any_member
from ..._compat.matmul import exact_products
from ..._rule.fields import Count, Tolerance, checked, field_of
from ..._rule.numerics import promote
from ..._step.asking import twice_differentiable
from ..._trees.leaves import leaves_of
from ..._trees.pairs import is_inexact
from ..._trees.structure import Tree
from ..arguments import require_arguments
from ..implicit.linear import solve_cg
from ..implicit.root import LinearSolver
from ..space import flat_and_real
from .convergence import Convergence, change_of_loss
from .gauss_newton import Dense, MatrixFree, Model
from .problem import Point, Problem, either, is_finite
from .result import Minimum, minimum_at

_MOST_DENSE_WEIGHTS = 1000
_MOST_DENSE_ENTRIES = 2**24
_FIRST_DAMPING = 1e-2
_FIRST_GROWTH = 4.0
_MOST_RELIEF = 0.1
_PATIENCE = 2


@torch.compiler.disable  # type: ignore[untyped-decorator]
def least_squares(
    residual: Callable[..., Tree],
    params: Tree,
    args: Sequence[Any] = (),
    *,
    bounds: tuple[Tree, Tree] | None = None,
    tol: float | None = None,
    max_steps: int = 1000,
    dense: bool | None = None,
    solve: LinearSolver = solve_cg,
) -> Minimum:
    """Find the params at which the sum of the squares of `residual(params, *args)` is least.

        (J'J + damping * D) step = -J'r,   D = the largest diagonal that J'J has had so far

    `r` are the residuals, and `J` is their Jacobian. A step that lowers the sum is taken, and
    lowers the damping. Any other raises it. With `D`, the weights may have very different scales.

    It stops, runs under `vmap` and has derivatives as `fo.minimize` does. The derivatives use the
    whole Hessian, so they are exact where the residuals do not vanish too.

    Args:
        residual: A function that gives a tensor or a tree, such as a model's values minus the data.
        params: The first weights. Leaves that hold integers stay as they are.
        args: Further arguments of `residual`.
        bounds: As in `fo.minimize`.
        tol: As in `fo.minimize`, for the gradient of the sum of squares.
        max_steps: The most steps, with those that are not taken.
        dense: Whether to form `J`, or else to use only its products with vectors. By default it is
            formed if it has at most 1,000 columns and 2**24 entries.
        solve: The linear solver for the derivatives. It gets the Hessian scaled by `D`.

    Returns:
        The named tuple of `fo.minimize`, whose `value` is the sum of squares.

    Examples:
        >>> t = torch.tensor([0.0, 1.0, 2.0])
        >>> def residual(w, y):
        ...     return w["height"] * w["base"] ** t - y
        >>> start = {"height": torch.tensor(1.0), "base": torch.tensor(1.0)}
        >>> found = fo.least_squares(residual, start, (torch.tensor([3.0, 6.0, 12.0]),))
        >>> round(found.params["height"].item(), 4), round(found.params["base"].item(), 4)
        (3.0, 2.0)

    The scaling is from Moré, "The Levenberg-Marquardt algorithm: implementation and theory", 1978,
    and the damping from Nielsen, "Damping parameter in Marquardt's method", 1999.
    """
    require_arguments("least_squares", args)
    tol = checked("least_squares: tol", tol, field_of(Tolerance | None))
    max_steps = checked("least_squares: max_steps", max_steps, field_of(Count))
    dense = checked("least_squares: dense", dense, field_of(bool | None))
    leaves = leaves_of(params)
    trained = [i for i, x in enumerate(leaves.tensors) if is_inexact(x)]

    def sum_of_squares(params: Tree, *args: Any) -> Tensor:
        return _as_vector(residual(params, *args)).square().sum()

    problem = Problem("least_squares", sum_of_squares, leaves, trained, args, bounds)

    def residuals(x: Tensor) -> Tensor:
        return _as_vector(residual(problem.tree(x), *problem.fixed_args))

    with torch.no_grad(), twice_differentiable(), exact_products():
        if dense is None:
            weights = len(problem.start)
            entries = weights * len(residuals(problem.start))
            dense = weights <= _MOST_DENSE_WEIGHTS and entries <= _MOST_DENSE_ENTRIES
        model = Dense(residuals) if dense else MatrixFree(residuals)
        end, run, units = _levenberg_marquardt(problem, model, tol, max_steps)
    return minimum_at(problem, end, run, solve, units)


def _as_vector(residuals: Tree) -> Tensor:
    tensors = leaves_of(residuals, "least_squares: the function's result").tensors
    if not (tensors and all(map(is_inexact, tensors))):
        raise ValueError("least_squares: the function must return floating-point tensors.")
    parts = [promote(flat_and_real(x)).to(tensors[0].device) for x in tensors]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _levenberg_marquardt(
    problem: Problem, model: Model, tol: float | None, max_steps: int
) -> tuple[Point, Convergence, Tensor]:
    """The last point, the verdict, and the weights' units in which `J'J` has a diagonal of 1."""
    here, curvature = model.at(problem.start)
    run = Convergence(problem, here, tol, _PATIENCE, is_strict=False)
    scales = model.diagonal(curvature)
    damping = torch.full_like(scales[0], _FIRST_DAMPING)
    growth = torch.full_like(damping, _FIRST_GROWTH)
    for _ in range(max_steps):
        if not in_any_member(run.goes_on):
            break
        scales = torch.maximum(scales, model.diagonal(curvature))
        is_free = run.goes_on & ~problem.is_held(here)
        step, energy = model.step(here, curvature, damping * _positive(scales), is_free)
        is_solved = step.isfinite().all()
        there, new_curvature = model.at(problem.nearest(here.x + torch.where(is_solved, step, 0.0)))

        moved = there.x - here.x
        predicted = here.gradient @ moved + energy(moved)
        change = change_of_loss(here, there)
        is_sound = is_finite(there) & new_curvature.isfinite().all()
        is_taken = run.goes_on & is_sound & (predicted < 0) & (change < 0)
        here = either(is_taken, there, here)
        curvature = torch.where(is_taken, new_curvature, curvature)

        relief = (1 - (2 * change / predicted - 1) ** 3).clamp(min=_MOST_RELIEF)
        damping = (damping * torch.where(is_taken, relief, growth)).clamp(1e-30, 1e30)
        growth = torch.where(is_taken, _FIRST_GROWTH, 2 * growth)
        run.record(here, step, is_taken)
        run.accept_by_model(here, functools.partial(model.response, curvature))
        run.judge(here, run.is_hopeless)
    units = _positive(model.diagonal(curvature)).rsqrt()
    return here, run, units.to(here.x.dtype)


def _positive(diagonal: Tensor) -> Tensor:
    """A weight that the residuals do not depend on has no scale, and any serves."""
    return torch.where((diagonal > 0) & diagonal.isfinite(), diagonal, 1.0)
