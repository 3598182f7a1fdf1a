"""The control flow of a step, which the pure update and the engine share.

A step alternates between scalar work, done here for all leaves at once, and passes over the
leaves, which an `Executor` makes in its own way: purely, or fused and in place.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._plan.plan import Plan
from .._plan.settling import IS_MEMBER
from .._plan.stage import COUNT, METRICS, Stage
from .._plan.table import Values
from .._precision.random_bits import RANDOM_KEY, step_keys
from .._rule.numerics import scalar_dtype
from .._rule.roles import Ascent, Gate
from .._rule.rule import Rule
from .._rule.scalars import Scalars


class StageInputs(NamedTuple):
    """A stage with its scalars and flags at one step.

    Each tensor is 0-d, or has one entry for each leaf. A flag that is `None` is true everywhere.
    """

    stage: Stage
    values: Values
    on: Tensor | None  # Where this is true, the state advances and terms count in sums.
    passes: Tensor | None  # Where this is false, the next stage gets zeros.


class Executor(Protocol):
    """Runs the leaf hooks over the leaves. It may put off `apply` until the result is needed."""

    def scalars(self, stage: Stage, hook: str, values: Values) -> Values:
        """What the rule's `prepare` or `scalars` returns."""

    def measure(self, given: StageInputs) -> Sequence[Tensor]:
        """The rule's sums."""

    def apply(self, given: StageInputs) -> None:
        """Replace the updates by those of the rule."""

    def call(self, given: StageInputs, tree_on: Tensor | None) -> Tensor | None:
        """Call plain functions. If they return `None` for some leaves, say which ones remain."""


class Inputs(NamedTuple):
    """What a pass reads besides the leaves' tensors."""

    hypers: Sequence[Values]  # There is one entry for each stage.
    scalars: Mapping[str, Tensor]  # This is the scalar state.
    has_grad: Tensor | None
    was_open: Mapping[int, Tensor]  # These are the gates' answers in SAM's first pass.
    streams: Tensor | None  # `Plan.leaf_streams` gives these.
    due: Tensor | None = None  # True if the ascent acts at this step.
    only: Tensor | None = None  # If other passes take some leaves, this marks the rest.
    loss: Tensor | None = None


class Outcome(NamedTuple):
    """What a pass finds besides the leaves' tensors."""

    scalars: Values  # This is the scalar state that has changed.
    opened: dict[int, Tensor]  # Each gate's own answer is under its position.
    rates: dict[int, Tensor]  # A rule that works out its own `lr` has it under its position.


def run(
    plan: Plan, stages: Sequence[Stage], inputs: Inputs, executor: Executor, with_rates: bool
) -> Outcome:
    """Run `stages`. `with_rates` keeps the `lr` metrics in the scalar state."""
    scalars, dtype = inputs.scalars, scalar_dtype(plan.device)
    outcome = Outcome({COUNT: scalars[COUNT] + 1} if COUNT in scalars else {}, {}, {})
    flow = _Flow(inputs.has_grad)
    roundings: list[StageInputs] = []  # They wait for the last pass, as they move others' state.
    sees_skipped = False  # True while the update of a skipped step has not been set to zero.
    for i, stage in enumerate(stages, start=1):
        if stage.position in plan.idle:
            continue
        rule, tree_on, on = stage.variants[0], flow.tree_on(stage.inside), flow.on(stage.inside)
        values = _random_key(plan, stage, inputs, dtype) if plan.drawing else {}
        if stage.plain is not None:
            values.update(inputs.hypers[stage.position])
            if with_rates:
                _note_rates(plan, stage, values, scalars, tree_on, outcome)
            remaining = executor.call(StageInputs(stage, values, on, on), tree_on)
            if remaining is not None:
                flow.set_has_grad(_and(flow.has_grad, remaining))
            continue

        values.update(_first_values(stage, inputs, flow.has_grad, dtype, plan.device))
        if stage is plan.ascent and inputs.due is not None:
            on = _and(on, inputs.due)
        passes = on
        if not rule.needs_grad and flow.has_grad is not None:
            on = _and(tree_on, _true(plan.device) if inputs.only is None else inputs.only)

        if type(rule).prepare is not Rule.prepare:
            values.update(executor.scalars(stage, "prepare", values))
        if rule.sums:
            counted = flow.on(flow.around[stage.inside]) if sees_skipped else on
            sums = executor.measure(StageInputs(stage, values, counted, counted))
            values.update(dict(zip(rule.sums, sums, strict=True)))
        has_scalars = type(rule).scalars is not Rule.scalars
        computed = executor.scalars(stage, "scalars", values) if has_scalars else {}
        values.update(computed)
        for name in rule.branch_scalars:  # A skipped step needs none of the costly work.
            values[name] = _and(on, getattr(Scalars(values), name) > 0).to(dtype)

        if not rule.needs_grad and "has_grad" in computed:
            acts = _and(inputs.only, _and(tree_on, values[IS_MEMBER] > 0))
            had = _true(plan.device) if flow.has_grad is None else flow.has_grad
            flow.set_has_grad(torch.where(acts, computed["has_grad"] > 0, had))
            passes = flow.on(stage.inside)
        if stage.opens is not None and isinstance(rule, Gate):
            opened = outcome.opened[stage.position] = _opened(stage, computed, values)
            flow.add_gate(stage, _and(tree_on, opened))
            passes, clock = flow.on(stage.opens), stage.tree_key(rule.gate_clock)
            outcome.scalars[clock] = scalars[clock] + _and(tree_on, opened)
        if computed:
            _note_scalars(StageInputs(stage, values, on, on), computed, scalars, tree_on, outcome)
        if rule.reports_skipped and stage.inside in flow.around:
            _note_skipped(stage, computed, scalars, flow, sees_skipped, outcome)
        gate = stage.inside if sees_skipped else stage.opens
        sees_skipped = gate in flow.around and _reports_next(stage, gate, stages[i : i + 1])
        passes = flow.on(flow.around[gate]) if sees_skipped else passes
        given = StageInputs(stage, values, on, passes)
        (roundings.append if stage.position in plan.roundings else executor.apply)(given)
        if with_rates and stage.position in plan.rates_of:
            _note_rates(plan, stage, values, scalars, tree_on, outcome)
    for given in roundings:
        executor.apply(given)
    return outcome


class _Flow:
    """Which leaves have an update at this point of the chain, and which gates are open."""

    def __init__(self, has_grad: Tensor | None) -> None:
        self._gates: dict[int | None, Tensor] = {}
        # For each gate that drops updates, and does not save them up: the gate around it.
        self.around: dict[int | None, int | None] = {}
        self.set_has_grad(has_grad)

    def set_has_grad(self, has_grad: Tensor | None) -> None:
        self.has_grad = has_grad
        self._on: dict[int, Tensor] = {}  # A gate's stages share one tensor, to be read once.

    def add_gate(self, gate: Stage, is_open: Tensor) -> None:
        self._gates[gate.opens] = is_open
        if gate.rule.needs_grad:
            self.around[gate.opens] = gate.inside

    def tree_on(self, gate: int | None) -> Tensor | None:
        return None if gate is None else self._gates[gate]

    def on(self, gate: int | None) -> Tensor | None:
        if gate is not None and gate not in self._on:
            self._on[gate] = _and(self.has_grad, self._gates[gate])
        return self.has_grad if gate is None else self._on[gate]


def _random_key(plan: Plan, stage: Stage, inputs: Inputs, dtype: torch.dtype) -> Values:
    if inputs.streams is None or stage.position not in plan.drawing:
        return {}
    keys = step_keys(inputs.streams, plan.drawing[stage.position], inputs.scalars[COUNT])
    return {RANDOM_KEY: keys.to(dtype)}


def _first_values(
    stage: Stage, inputs: Inputs, has_grad: Tensor | None, dtype: torch.dtype, device: torch.device
) -> Values:
    """The scalars that `prepare` gets."""
    rule, values = stage.rule, dict(inputs.hypers[stage.position])
    for name in rule.leaf_scalars:
        values[name] = _as(dtype, inputs.scalars[stage.vector_key(name)])
    for name in stage.tree_scalars():
        values[name] = _as(dtype, inputs.scalars[stage.tree_key(name)])
    if isinstance(rule, Ascent):
        values[COUNT] = inputs.scalars[stage.clock].to(dtype)
    if stage.opens is not None:
        was_open = inputs.was_open.get(stage.position)
        values["was_open"] = (_true(device) if was_open is None else was_open).to(dtype)
    if not rule.needs_grad:
        values["has_grad"] = (_true(device) if has_grad is None else has_grad).to(dtype)
    if rule.needs_value:
        if inputs.loss is None:
            raise ValueError(f"{stage.title} needs the loss. Pass value=loss.")
        values["value"] = inputs.loss
    return values


def _opened(gate: Stage, computed: Values, values: Values) -> Tensor:
    if "open" not in computed:
        raise ValueError(
            f"{gate.title} is a gate, so its `scalars` must return 'open': 1 on the steps on which "
            "the stages inside it run, and 0 on the others."
        )
    return (of_leaf(computed["open"], _first_member(gate)) > 0) & (values["was_open"] > 0)


def _note_scalars(
    given: StageInputs,
    computed: Values,
    scalars: Mapping[str, Tensor],
    tree_on: Tensor | None,
    outcome: Outcome,
) -> None:
    stage = given.stage
    for name in stage.rule.leaf_scalars:
        if name in computed:
            key = stage.vector_key(name)
            outcome.scalars[key] = _next(computed[name], scalars[key], given.on)
    for name in stage.rule.init_tree_scalars():
        if name in computed:
            key, new = stage.tree_key(name), of_leaf(computed[name], _first_member(stage))
            outcome.scalars[key] = _next(new, scalars[key], tree_on)
    if stage.has_rate and "lr" in computed:
        outcome.rates[stage.position] = computed["lr"]


def _note_rates(
    plan: Plan,
    stage: Stage,
    values: Values,
    scalars: Mapping[str, Tensor],
    tree_on: Tensor | None,
    outcome: Outcome,
) -> None:
    for key, leaf in plan.rates_of.get(stage.position, {}).items():
        outcome.scalars[key] = _next(of_leaf(values["lr"], leaf), scalars[key], tree_on)


def _reports_next(stage: Stage, gate: int | None, following: Sequence[Stage]) -> bool:
    """Whether the next stage is to measure this one's update, even if their gate is closed."""
    return any(
        [
            s.rule.reports_skipped and s.inside == gate and s.members == stage.members
            for s in following
        ]
    )


def _note_skipped(
    stage: Stage,
    computed: Values,
    scalars: Mapping[str, Tensor],
    flow: _Flow,
    sees_skipped: bool,
    outcome: Outcome,
) -> None:
    """Write the metrics on a skipped step too. They are NaN if the update did not get this far."""
    arrives = flow.tree_on(flow.around[stage.inside] if sees_skipped else stage.inside)
    gate, rule = stage.inside, stage.rule
    while gate in flow.around:
        gate = flow.around[gate]
    names = [name for name in computed if name in rule.metrics or name.startswith(METRICS)]
    shown = {name: computed[name] for name in names}
    if arrives is not None:
        shown = {name: torch.where(arrives, x, torch.nan) for name, x in shown.items()}
    given = StageInputs(stage, shown, flow.on(gate), None)
    _note_scalars(given, shown, scalars, flow.tree_on(gate), outcome)


def _as(dtype: torch.dtype, x: Tensor) -> Tensor:
    """`Tensor.to` is slow to find that it has nothing to do."""
    return x if x.dtype == dtype else x.to(dtype=dtype)


def _true(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.bool, device=device)


def _and(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first & second


def _first_member(stage: Stage) -> int:
    return min(stage.members) if stage.members else 0


def of_leaf(value: Tensor, leaf: int) -> Tensor:
    return value[leaf] if value.ndim else value


def _next(new: Tensor, old: Tensor, on: Tensor | None) -> Tensor:
    new = _as(old.dtype, new)
    if on is not None:
        return torch.where(on, new, old)
    return new if new.shape == old.shape else new.expand(old.shape)
