"""The pure runner: a map and a sum over the tree, with no code for any one transformation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .formula import LeafState, Scalars, Unavailable, advance_leaf
from .numerics import as_scalar, initial_scalar, promote, scalar_dtype, working_dtype
from .plain import Plain
from .plan import Plan, members_of
from .program import Outcome, Values, run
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
    ) -> tuple["_Sweep", Outcome]:
        sweep = _Sweep(plan, plan.without_frozen(grads), state, scratch, has_params, extras)
        rates = plan.rate_metrics()
        return sweep, run(plan, stages, hypers, scalars, sweep.present, sweep, carried, rates)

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
    scalars = {key: state[key] for key in (*plan.tree_scalars(), *plan.rate_metrics())}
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


class _Sweep:
    def __init__(
        self,
        plan: Plan,
        grads: Sequence[Tensor | None],
        state: State,
        scratch: dict[str, dict[int, Tensor]],
        has_params: bool,
        extras: Mapping[str, Any],
    ) -> None:
        self.plan, self.scratch, self.has_params, self.extras = plan, scratch, has_params, extras
        self.state = {k: dict(v) if type(v) is dict else v for k, v in state.items()}
        self.grads, tensors = grads, plan.leaves.tensors
        self.updates = [
            None if g is None else _like(g, w) for g, w in zip(grads, tensors, strict=True)
        ]
        self.present = None
        if plan.fills_gaps:
            self.present = torch.tensor([g is not None for g in grads], device=plan.device)
            filled = zip(self.filled(), plan.site.frozen, strict=True)
            self.updates = [None if frozen else update for update, frozen in filled]

    def filled(self) -> list[Tensor]:
        """The updates, with zeros for the leaves that are skipped."""
        return [
            torch.zeros_like(w, dtype=working_dtype(w.dtype) if w.is_floating_point() else None)
            if update is None
            else update
            for update, w in zip(self.updates, self.plan.leaves.tensors, strict=True)
        ]

    def _visit(self, stage: Stage, values: Values, on: Tensor | None) -> list[tuple[Any, ...]]:
        """For each leaf to work on: its index, `on`, and the arguments of a leaf hook."""
        plan = self.plan
        cast: dict[tuple[torch.dtype, torch.device], tuple[Values, dict[str, Any]]] = {}
        flags = None if on is None else on.expand(len(self.updates)).unbind()
        missing = None
        if not self.has_params:
            missing = Unavailable(f"{stage.title} needs the params: update(grads, state, params).")
        visits = []
        for i in members_of(stage):
            grad = self.updates[i]
            if grad is None:
                continue
            kind = grad.dtype, grad.device
            if kind not in cast:
                moved = {name: v.to(grad.device, grad.dtype) for name, v in values.items()}
                cast[kind] = moved, {name: v.unbind() for name, v in moved.items() if v.ndim}
            shared, vectors = cast[kind]
            s = Scalars({**shared, **{name: v[i] for name, v in vectors.items()}})
            name = plan.leaves.names[i]
            state = {key: self.state[stage.prefix + key][name] for key in plan.probe(stage, i)}
            for key in stage.formula._scratch:
                held = self.scratch.setdefault(key, {})
                state[key] = held[i] if i in held else torch.zeros_like(grad)
            param: Any = plan.leaves.tensors[i]
            if missing is not None:
                param = missing
            elif not stage.formula._raw_param:
                param = promote(param)
            visits.append(
                (i, None if flags is None else flags[i].to(grad.device), grad, state, param, s)
            )
        return visits

    def measure(self, stage: Stage, values: Values, on: Tensor | None) -> list[Tensor]:
        device = self.plan.device
        zero = torch.zeros((), dtype=scalar_dtype(device), device=device)
        table = [[zero] * max(len(self.updates), 1) for _ in stage.formula.sums]
        for i, flag, *arguments in self._visit(stage, values, on):
            for row, terms in zip(table, stage.formula_for(i).measure(*arguments), strict=True):
                total = terms.sum() if flag is None else torch.where(flag, terms.sum(), 0.0)
                row[i] = total if total.device == device else total.to(device)
        vectors = [torch.stack(row).to(zero.dtype) for row in table]
        return vectors if stage.formula.sums_per_leaf else [vector.sum() for vector in vectors]

    def apply(self, stage: Stage, values: Values, on: Tensor | None) -> None:
        for i, flag, grad, state, param, s in self._visit(stage, values, on):
            update, changed = advance_leaf(stage.formula_for(i), grad, state, param, s, flag)
            self.updates[i] = update if flag is None else torch.where(flag, update, 0.0)
            self._write_leaf(stage, i, changed)

    def _write_leaf(self, stage: Stage, leaf: int, changed: LeafState) -> None:
        for key, tensor in changed.items():
            if key in stage.formula._scratch:
                self.scratch[key][leaf] = tensor
            else:
                # State that is the caller's own tensor would change when that is overwritten.
                borrowed = tensor is self.grads[leaf] or tensor is self.plan.leaves.tensors[leaf]
                kept = tensor.clone() if borrowed else tensor
                self.state[stage.prefix + key][self.plan.leaves.names[leaf]] = kept

    def call(self, stage: Stage, plain: Plain, tree_on: Tensor | None, on: Tensor | None) -> None:
        leaves, key = self.plan.leaves, plain.key(stage)
        params = leaves.tensors if self.has_params else None
        updates, state = plain.call(
            stage, leaves, self.filled(), self.state.get(key, ()), params, self.extras, tree_on
        )
        if key in self.state:
            self.state[key] = state
        for i, update in updates.items():
            if self.updates[i] is not None:
                self.updates[i] = (
                    None if update is None else gated(update, on, i, leaves.tensors[i])
                )

    def write_scalars(self, changed: Values) -> None:
        self.state.update({key: value for key, value in changed.items() if key in self.state})
        for stage in self.plan.main_pass:
            for name in stage.formula.leaf_scalars:
                if stage.vector_key(name) in changed:
                    values = changed[stage.vector_key(name)].unbind()
                    for i in members_of(stage):
                        if self.updates[i] is not None:
                            self.state[stage.prefix + name][self.plan.leaves.names[i]] = values[i]


def gated(update: Tensor, on: Tensor | None, leaf: int, param: Tensor) -> Tensor:
    """A plain function's update in the working dtype, and zero unless the leaf is `on`."""
    update = _like(update, param)
    if on is None:
        return update
    return torch.where((on[leaf] if on.ndim else on).to(update.device), update, 0.0)


def _like(grad: Tensor, param: Tensor) -> Tensor:
    dtype = working_dtype(param.dtype)
    return grad if grad.dtype == dtype else grad.to(dtype)
