"""The pure runner: a map and a sum over the tree, with no code for any one transformation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .numerics import as_scalar, initial_scalar
from .plan import Plan
from .program import Outcome, Values, run
from .pure_sweep import PureSweep
from .stage import Setting, Stage
from .state import State
from .trees import Tree, add_update, pair

NO_SECOND_GRADIENT = (
    "SAM needs the gradient at perturbed weights. Pass the params and grad_fn=, a function from "
    "params to grads."
)


def update(
    plan: Plan,
    grads: Sequence[Tensor | None],
    state: State,
    has_params: bool,
    extras: Mapping[str, Any],
) -> tuple[list[Tensor], State]:
    """Each leaf's update, and the new state."""
    plan.check_extras(extras)
    scalars = _read_scalars(plan, state)
    hypers = [_hypers(plan, stage, scalars) for stage in plan.stages]
    carried: Mapping[int, Sequence[Tensor]] = {}
    scratch: dict[str, dict[int, Tensor]] = {}

    def run_pass(
        stages: Sequence[Stage], grads: Sequence[Tensor | None]
    ) -> tuple[PureSweep, Outcome]:
        sweep = PureSweep(plan, plan.without_frozen(grads), state, scratch, has_params, extras)
        outcome = run(
            plan, stages, hypers, scalars, sweep.present, sweep, carried, plan.rate_metrics
        )
        sweep.catch_up()
        return sweep, outcome

    if plan.ascent is not None:
        grad_fn = extras.get("grad_fn")
        if grad_fn is None or not has_params:
            raise ValueError(NO_SECOND_GRADIENT)
        sweep, outcome = run_pass(plan.first_pass, grads)
        carried = outcome.gate_sums
        grads = _second_gradients(plan, plan.ascent, grads, sweep.updates, grad_fn, scalars)

    sweep, outcome = run_pass(plan.main_pass, grads)
    sweep.write_scalars(outcome.scalars)
    return sweep.filled(), sweep.state


def _second_gradients(
    plan: Plan,
    ascent: Stage,
    first: Sequence[Tensor | None],
    perturbations: Sequence[Tensor | None],
    grad_fn: Callable[[Tree], Tree],
    scalars: Values,
) -> list[Tensor | None]:
    moved = [
        add_update(w, e) if member and e is not None else w
        for w, e, member in zip(plan.leaves.tensors, perturbations, ascent.members, strict=True)
    ]
    second = pair(plan.leaves, grad_fn(plan.leaves.tree(moved)), "the result of grad_fn")
    check_second_gradients(first, second)
    if ascent.formula._period() == 1:
        return second
    # A pure function cannot branch on the count under vmap or torch.compile, so it selects.
    due = scalars[ascent.clock] % ascent.formula._period() == 0
    pairs = zip(first, second, strict=True)
    return [b if a is None or b is None else torch.where(due.to(b.device), b, a) for a, b in pairs]


def check_second_gradients(first: Sequence[Any], second: Sequence[Any]) -> None:
    if all(grad is None for grad in second) and any(grad is not None for grad in first):
        raise ValueError("grad_fn returned no gradient at all. It must map params to grads.")


def _read_scalars(plan: Plan, state: State) -> Values:
    """Tree scalars, and each leaf scalar of all leaves stacked, so that one operation serves."""
    scalars = {key: state[key] for key in (*plan.tree_scalars, *plan.rate_metrics)}
    for stage in plan.stages:
        for name, first in stage.formula.leaf_scalars.items():
            filler = initial_scalar(first, plan.device)
            held = state.get(stage.prefix + name)
            named = zip(plan.leaves.names, stage.members, strict=True)
            column = [held[leaf] if member else filler for leaf, member in named]
            scalars[stage.vector_key(name)] = torch.stack(column or [filler])
    return scalars


def value_at(setting: Setting, count: Tensor, device: torch.device) -> Tensor:
    """A setting's value before its factors, as a 0-d tensor."""
    if not setting.scheduled:
        return as_scalar(setting.value, device)
    return as_scalar(setting.value(count + setting.ahead if setting.ahead else count), device)


def _hypers(plan: Plan, stage: Stage, scalars: Values) -> Values:
    hypers = {}
    for name, column in stage.columns.items():
        if column.field.live:
            values = []
            for setting in column.settings:
                value = value_at(setting, scalars[stage.clock], plan.device)
                factor = setting.factor * setting.hidden
                values.append(
                    value if isinstance(factor, float) and factor == 1 else value * factor
                )
            if len(values) == 1:
                hypers[name] = values[0]
            else:
                hypers[name] = torch.stack([values[choice] for choice in column.choice])
    return hypers
