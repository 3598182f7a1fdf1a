"""Sparing a pass for a norm that follows from one which was measured before."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._plan.stage import Stage
from .._step.program import StageInputs
from .._tracing.formula import LeafFormula
from .._tracing.tracer import Tracer
from .flags import conditions_of, without
from .jobs import as_rows, sums_of
from .layout import Layout


def formulas_of(layout: Layout, stage: Stage) -> set[LeafFormula]:
    return {bundle.stages[stage.position].formula for bundle in layout.bundles_at[stage.position]}


def place_of_norm(layout: Layout, stage: Stage) -> int | None:
    """Which of the stage's sums is that of the squares of its gradients, if any is."""
    places = {formula.place_of_norm for formula in formulas_of(layout, stage)}
    return places.pop() if len(places) == 1 else None


def measures_norm(layout: Layout, stage: Stage) -> bool:
    return len(stage.rule.sums) == 1 and place_of_norm(layout, stage) is not None


class KnownNorm:
    """The squares of some leaves' updates. It holds while later stages only scale or drop them."""

    def __init__(
        self,
        layout: Layout,
        tracer: Tracer,
        measured: StageInputs,
        squares: Tensor,
        partials: Sequence[Tensor] | None,
    ) -> None:
        """`squares` is the stage's sum, and `partials` are what it was added up from, if known."""
        self._layout = layout
        self._tracer = tracer
        self._members = measured.stage.members
        self._counted = conditions_of(measured.on, tracer)
        self._squares = squares
        self._partials = partials
        self._factors: list[Tensor] = []
        self._passed: list[Tensor] = []  # Where one of these is false, the update has become zero.

    def survives(self, applied: StageInputs) -> bool:
        """Follow a stage, and say whether the norm is still known after it."""
        stage = applied.stage
        if stage.members.isdisjoint(self._members):
            return True
        if stage.members != self._members:
            return False
        self._passed += conditions_of(applied.passes, self._tracer)
        formulas = formulas_of(self._layout, stage)
        if all(formula.changes_nothing for formula in formulas):
            return True
        name, *others = {formula.factor for formula in formulas}
        if others or name is None or name not in applied.values or applied.values[name].ndim:
            return False
        self._factors.append(applied.values[name])
        return True

    def squares_for(self, asked: StageInputs) -> Tensor | None:
        stage = asked.stage
        if stage.members != self._members or not measures_norm(self._layout, stage):
            return None
        conditions = [*conditions_of(asked.on, self._tracer), *self._passed]
        further = without(conditions, self._counted)
        if without(self._counted, conditions) or any(flag.ndim for flag in further):
            return None
        squares = self._squares
        if squares.ndim and not stage.rule.sums_per_leaf:
            squares = squares.sum()
        elif stage.rule.sums_per_leaf and not squares.ndim:
            if self._partials is None:
                return None
            (squares,) = as_rows(sums_of(self._layout, stage, self._partials))
        for factor in self._factors:  # After an overflow, a clip's factor is 0.
            squares = torch.where(factor == 0, 0.0, squares) * factor * factor
        for flag in further:
            squares = torch.where(flag, squares, 0.0)
        return squares
