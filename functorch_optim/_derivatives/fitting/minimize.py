"""`minimize`: any chain as a solver, with implicit derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._plan.order import refuse_climbing
from ..._plan.plan import make_plan
from ..._rule.fields import Count, Tolerance, checked, field_of
from ..._rule.transformation import GradientTransformation, require_transformation
from ..._transforms.objective.lbfgs import lbfgs
from ..._trees.leaves import leaves_of
from ..._trees.structure import Tree
from ..arguments import require_arguments
from ..implicit.linear import solve_cg
from ..implicit.root import LinearSolver
from .descent import descend
from .problem import Problem
from .result import minimum_at

_LBFGS = lbfgs()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def minimize(
    loss: Callable[..., Any],
    params: Tree,
    args: Sequence[Any] = (),
    *,
    bounds: tuple[Tree, Tree] | None = None,
    tx: GradientTransformation = _LBFGS,
    tol: float | None = None,
    max_steps: int = 1000,
    solve: LinearSolver = solve_cg,
    has_aux: bool = False,
) -> Any:
    """Run a chain until it has found a minimum of `loss(params, *args)`.

    It also stops where the loss is not finite, or where a line search makes no more progress.
    Under `vmap`, each member stops by itself.

    The result has the implicit derivatives of `fo.custom_root`, in `args`, in what `loss` closes
    over, in the bounds, and in the params that `tx` freezes. A derivative of a run that has not
    converged raises an error. Under `vmap`, it is NaN for that member. Convergence is judged by the
    loss alone, so put a penalty into the loss, and not a weight decay into `tx`.

    Args:
        loss: A function that gives one number, and the same one at each call.
        params: The first weights.
        args: Further arguments of `loss`.
        bounds: The pair `(lower, upper)`. Each side is `None`, a number, or a tree like the params
            in which `None` or a number may stand for a subtree. `loss` is only called within them.
        tx: Any chain. The default is `fo.lbfgs()`.
        tol: The Euclidean norm of the gradient at which to stop. By default it runs until the
            weights have settled, whatever the scale of the loss.
        max_steps: The most steps.
        solve: The linear solver for the derivatives, as in `fo.custom_root`.
        has_aux: Whether `loss` returns a pair, of which only the first is the loss.

    Returns:
        A named tuple of `params`, `value`, `steps` and `converged`. The last three are 0-d tensors.
        With `has_aux`, the pair of that tuple and the loss's second result at the minimum.

    Examples:
        >>> def loss(w, target):
        ...     return (w - target).square().sum() + w.square().sum()
        >>> target = torch.tensor([4.0, -4.0])
        >>> found = fo.minimize(loss, torch.zeros(2), (target,), bounds=(0, None))
        >>> found.params, bool(found.converged)
        (tensor([2., 0.]), True)
    """
    require_arguments("minimize", args)
    require_transformation("minimize: tx", tx)
    tol = checked("minimize: tol", tol, field_of(Tolerance | None))
    max_steps = checked("minimize: max_steps", max_steps, field_of(Count))
    leaves = leaves_of(params)
    plan = make_plan(tx, leaves)
    refuse_climbing(plan.distinct_routes)
    trained = [i for i, is_frozen in enumerate(plan.frozen) if not is_frozen]

    def without_aux(*arguments: Any) -> Any:
        result = loss(*arguments)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError("minimize: with has_aux=True, the loss must return (value, aux).")
        return result[0]

    problem = Problem("minimize", without_aux if has_aux else loss, leaves, trained, args, bounds)
    with torch.no_grad():
        end, run = descend(problem, tx, plan, tol, max_steps)
    found = minimum_at(problem, end, run, solve)
    return (found, loss(found.params, *args)[1]) if has_aux else found
