"""The control flow of a step, shared by the pure runner and the engine.

A step alternates between scalar work, done here for all leaves at once, and passes over the
leaves, which a `Sweep` does in its own way: at once and purely, or deferred, fused and in place.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .formula import Scalars
from .numerics import scalar_dtype
from .plain import Plain
from .plan import Plan
from .stage import COUNT, Stage

Values = dict[str, Tensor]


class Sweep(Protocol):
    """Values and `on` are 0-d, or have one entry a leaf. `on=None` means everywhere."""

    def measure(self, stage: Stage, values: Values, on: Tensor | None) -> Sequence[Tensor]: ...

    def apply(self, stage: Stage, values: Values, on: Tensor | None) -> None: ...

    def call(
        self, stage: Stage, plain: Plain, tree_on: Tensor | None, on: Tensor | None
    ) -> None: ...


class Outcome(NamedTuple):
    scalars: Values  # the scalar state that changed
    gate_sums: dict[int, Sequence[Tensor]]  # what SAM's first pass hands to the gates of its second


def run(
    plan: Plan,
    stages: Sequence[Stage],
    hypers: Sequence[Values],
    scalars: Mapping[str, Tensor],
    present: Tensor | None,
    sweep: Sweep,
    carried: Mapping[int, Sequence[Tensor]],
    rate_metrics: Mapping[str, tuple[Stage, int]],
) -> Outcome:
    """Run `stages`. `present` says which leaves have a gradient."""
    dtype = scalar_dtype(plan.device)
    changed: Values = {COUNT: scalars[COUNT] + 1} if COUNT in scalars else {}
    gate_sums: dict[int, Sequence[Tensor]] = {}
    # Inside each gate, and at the top (-1): whether the tree moves, and which leaves do.
    tree_open: dict[int, Tensor | None] = {-1: None}
    leaves_open: dict[int, Tensor | None] = {-1: present}
    previous: tuple[Stage, Values] | None = None
    for stage in stages:
        formula = stage.variants[0]
        scope = _scope(stage)
        tree_on, on = tree_open[scope], leaves_open[scope]
        if isinstance(formula, Plain):
            sweep.call(stage, formula, tree_on, on)
            previous = None
            continue

        leaf_keys = {name: stage.vector_key(name) for name in formula.leaf_scalars}
        tree_keys = {name: stage.tree_key(name) for name in formula._first_tree_scalars()}
        values = dict(hypers[stage.index])
        for name, key in (*leaf_keys.items(), *tree_keys.items()):
            values[name] = scalars[key].to(dtype)
        if formula.role == "ascent":
            values[COUNT] = scalars[stage.clock].to(dtype)
        had_grad = on
        if formula._fills_gaps:
            everywhere = torch.ones((), dtype=dtype, device=plan.device)
            values["has_grad"] = everywhere if on is None else on.to(dtype)
            on = tree_on

        values.update(formula.prepare(Scalars(values)))
        if formula.sums:
            sums = _known_norm(*previous, stage) if previous else None
            sums = sums or sweep.measure(stage, values, on)
            if stage.index in carried:
                sums = [a + b for a, b in zip(sums, carried[stage.index], strict=True)]
            if formula.role == "gate":
                gate_sums[stage.index] = sums
            values.update(dict(zip(formula.sums, sums, strict=True)))
        computed = formula.scalars(Scalars(values))
        values.update(computed)
        sweep.apply(stage, values, on)
        previous = stage, values

        for name, key in leaf_keys.items():
            if name in computed:
                changed[key] = _next(computed[name], scalars[key], on)
        for name, key in tree_keys.items():
            if name in computed:
                value = _of_leaf(computed[name], _first_member(stage))
                changed[key] = _next(value, scalars[key], tree_on)
        for key, (owner, leaf) in rate_metrics.items():
            if owner.index == stage.index:
                changed[key] = _next(_of_leaf(values["lr"], leaf), scalars[key], tree_on)

        if formula.role == "gate":
            opened = _and(tree_on, computed["open"] > 0)
            stepped = _and(computed["stepped"] > 0 if formula._fills_gaps else had_grad, opened)
            tree_open[stage.index], leaves_open[stage.index] = opened, stepped
            if formula._fills_gaps:
                _reopen(leaves_open, stage, stepped)
    return Outcome(changed, gate_sums)


def _known_norm(previous: Stage, values: Values, stage: Stage) -> Sequence[Tensor] | None:
    """A sum of squares that the stage before has measured and only rescaled. It saves a pass."""
    name, formulas = previous.formula._factor, [*previous.variants, *stage.variants]
    if name is None or values[name].ndim or not all([f._measures_norm() for f in formulas]):
        return None
    if previous.members != stage.members or _scope(previous) != _scope(stage):
        return None
    factor, squares = values[name], values[previous.formula.sums[0]]
    return [torch.where(factor == 0, 0.0, squares) * factor * factor]  # an overflow clips to 0


def _scope(stage: Stage) -> int:
    return -1 if stage.gate is None else stage.gate.index


def _reopen(leaves_open: dict[int, Tensor | None], gate: Stage, stepped: Tensor) -> None:
    """Leaves that `gate` steps without a gradient must reach the stages after it too."""
    outer: Stage | None = gate
    while outer is not None:
        on = leaves_open[_scope(outer)]
        leaves_open[_scope(outer)] = None if on is None else on | stepped
        outer = outer.gate


def _and(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first & second


def _first_member(stage: Stage) -> int:
    return stage.members.index(True) if True in stage.members else 0


def _of_leaf(value: Tensor, leaf: int) -> Tensor:
    return value[leaf] if value.ndim else value


def _next(new: Tensor, old: Tensor, on: Tensor | None) -> Tensor:
    new = new.to(old.dtype)
    if on is not None:
        return torch.where(on, new, old)
    return new if new.shape == old.shape else new.expand(old.shape)
