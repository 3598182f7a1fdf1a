"""`minimize`: any chain as a solver, with implicit derivatives."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.any_member import in_any_member
from .._plan.order import refuse_climbing
from .._plan.plan import Plan, make_plan
from .._rule.fields import Count, Tolerance, checked, field_of
from .._rule.transformation import GradientTransformation, require_transformation
from .._step.asking import value_and_grads
from .._step.updates import apply_updates, detach, global_norm
from .._transforms.objective.lbfgs import lbfgs
from .._transforms.objective.linesearch import search_states, value_and_grad_from_state
from .._trees.leaves import leaves_of
from .._trees.mapping import selected
from .._trees.structure import Tree, flatten, map_tensors
from .first_order import to_first_order
from .implicit import LinearSolver, as_root
from .linear import solve_cg
from .unroll import require_arguments

_LBFGS = lbfgs()
# After a failed search L-BFGS starts anew. If that fails too, every later step would.
_STALLED = 2


class Minimum(NamedTuple):
    """What `minimize` has found."""

    params: Tree
    value: Tensor
    steps: Tensor
    converged: Tensor


@torch.compiler.disable  # type: ignore[untyped-decorator]
def minimize(
    loss: Callable[..., Tensor],
    params: Tree,
    args: Sequence[Any] = (),
    *,
    tx: GradientTransformation = _LBFGS,
    tol: float | None = None,
    max_steps: int = 1000,
    solve: LinearSolver = solve_cg,
) -> Minimum:
    """Run a chain until the gradient of `loss(params, *args)` is small.

    It also stops where the gradient is not finite, or where a line search makes no more progress.
    Under `vmap`, each member stops by itself.

    The result has the implicit derivatives of `fo.custom_root`, in `args`, in what `loss` closes
    over, and in the params that `tx` freezes. Taking them of a run that has not converged draws a
    warning. So put a penalty into the loss, and not a weight decay or a constraint into `tx`.

    Args:
        loss: A function that gives one number, and the same one at each call.
        params: The first weights.
        args: Further arguments of `loss`.
        tx: Any chain. The default is `fo.lbfgs()`.
        tol: The Euclidean norm of the gradient at which to stop. The default is 1e-6 in float64,
            and 1e-3 otherwise.
        max_steps: The most steps.
        solve: The linear solver for the derivatives, as in `fo.custom_root`.

    Returns:
        A named tuple of `params`, `value`, `steps` and `converged`. The last three are 0-d tensors.

    Examples:
        >>> def loss(w, target):
        ...     return (w - target).square().sum() + w.square().sum()
        >>> found = fo.minimize(loss, torch.zeros(1), (torch.tensor(4.0),))
        >>> found.params, bool(found.converged)
        (tensor([2.]), True)
    """
    require_arguments("minimize", args)
    require_transformation("minimize: tx", tx)
    leaves = leaves_of(params)
    plan = make_plan(tx, leaves)
    refuse_climbing(plan.distinct_routes)
    trained = [i for i, still in enumerate(plan.frozen) if not still]
    if not trained:
        raise ValueError("minimize has nothing to train: no leaf of params is an unfrozen float.")
    if checked("minimize: tol", tol, field_of(Tolerance | None)) is None:
        tol = 1e-6 if all(torch.finfo(leaves.tensors[i].dtype).bits > 32 for i in trained) else 1e-3
    most, fixed = checked("minimize: max_steps", max_steps, field_of(Count)), detach(args)
    with torch.no_grad():
        found, steps, converged = _descend(
            lambda w: loss(w, *fixed), detach(params), tx, plan, trained, tol, most
        )
    ends, names = detach(flatten(found).values), [leaves.names[i] for i in trained]
    frozen = {i: w for i, w in enumerate(leaves.tensors) if plan.frozen[i]}
    form = leaves._replace(tensors=[])

    def whole(own: dict[str, Tensor], frozen: dict[int, Tensor]) -> list[Tensor]:
        return [frozen[i] if i in frozen else own[name] for i, name in enumerate(form.names)]

    def gradient(own: dict[str, Tensor], frozen: dict[int, Tensor], args: Sequence[Any]) -> Tree:
        point = form._replace(tensors=whole(own, frozen))
        grads = value_and_grads(lambda w: loss(w, *args), point, trained)[1]
        return {name: grads[i] for name, i in zip(names, trained, strict=True)}

    is_doubtful = in_any_member(~converged)

    def solve_with_warning(matvec: Callable[[Tree], Tree], b: Tree) -> Tree:
        _warn_if(is_doubtful)
        return solve(matvec, b)

    def unchanged(saved: Any, vectors: Sequence[Tensor], is_transposed: bool) -> Sequence[Tensor]:
        _warn_if(is_doubtful)
        return [x.clone() for x in vectors]

    solution = {name: ends[i] for name, i in zip(names, trained, strict=True)}
    root = as_root(gradient, solution, (frozen, args), solve_with_warning)
    # At a minimum the value does not change with the weights, so its derivative needs no solve.
    value = loss(form.tree(whole(solution, frozen)), *args).reshape(())
    (value,) = to_first_order([value], [value], [], unchanged)
    return Minimum(form.tree(whole(root, frozen)), value, steps, converged)


def _warn_if(is_doubtful: bool) -> None:
    if is_doubtful:
        warnings.warn(
            "minimize has not converged, so its implicit derivative may be far off. Raise "
            "max_steps, or raise tol if the precision does not allow a smaller gradient.",
            stacklevel=2,
        )


def _descend(
    loss: Callable[[Tree], Tensor],
    params: Tree,
    tx: GradientTransformation,
    plan: Plan,
    trained: list[int],
    tol: Any,
    max_steps: int,
) -> tuple[Tree, Tensor, Tensor]:
    """The last weights, the number of steps, and whether the gradient has become small."""
    state, from_state = tx.init(params), value_and_grad_from_state(loss)
    steps = idle = torch.zeros((), dtype=torch.int64, device=plan.device)
    for step in range(max_steps + 1):
        if search_states(state):
            value, grads = from_state(params, state=state)
        else:
            value, flat = value_and_grads(loss, leaves_of(params), trained)
            grads = plan.leaves.tree(flat)
        norm = global_norm(grads)
        goes_on = (norm > tol) & norm.isfinite() & (idle < _STALLED)
        if step == max_steps or not in_any_member(goes_on):
            break
        if some_have_stopped := in_any_member(~goes_on):  # Without a gradient they start no search.
            grads = selected(goes_on, grads, map_tensors(torch.zeros_like, grads))
        updates, state = tx.update(grads, state, params, value=value, value_fn=loss)
        moved = apply_updates(params, updates)
        if plan.search is not None:
            pairs = zip(flatten(moved).values, flatten(params).values, strict=True)
            stays = torch.stack([(a == b).all().to(plan.device) for a, b in pairs]).all()
            idle = torch.where(stays | ~goes_on, idle + 1, 0)
        params, steps = (
            selected(goes_on, moved, params) if some_have_stopped else moved,
            steps + goes_on,
        )
    return params, steps, (norm <= tol) & value.isfinite()
