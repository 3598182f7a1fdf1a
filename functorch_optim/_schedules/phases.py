"""Schedules of several phases, with Optax's arguments and values."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from .._rule.fields import Field, Level, Range, Schedule, checked
from .._rule.promise import traceable
from .base import BuiltinSchedule, Exponent, SomeSteps, are_numbers, half_cosine, line, progress
from .warmups import warmup_cosine_decay_schedule

Share = Annotated[float | Tensor, Range(at_least=0, at_most=1)]
_STEP, _SCALE = Field(int, Range(at_least=0)), Field(float | Tensor, Range(at_least=0))
_BOUNDARY = Field(int | Tensor, Range(at_least=0))


class _Piecewise(BuiltinSchedule):
    """A first value, and factors by step, which it checks and sorts."""

    init_value: Level
    boundaries_and_scales: Mapping[int, float | Tensor] | None

    def __post_init__(self) -> None:
        super().__post_init__()
        where = f"{type(self).__name__}: boundaries_and_scales"
        if not isinstance(self.boundaries_and_scales, Mapping | None):
            raise ValueError(f"{where} must map steps to factors, as in {{1000: 0.1}}.")
        given = (self.boundaries_and_scales or {}).items()
        own = {checked(f"{where}: a step", k, _STEP): checked(where, v, _SCALE) for k, v in given}
        object.__setattr__(self, "boundaries_and_scales", dict(sorted(own.items())))

    def __hash__(self) -> int:
        return hash((self.init_value, *(self.boundaries_and_scales or {}).items()))


@traceable
@dataclass(frozen=True)
class piecewise_constant_schedule(_Piecewise):
    """`init_value`, multiplied by each scale from its step on.

    Args:
        init_value: The value before the first boundary.
        boundaries_and_scales: For each step at which the value changes, the factor.

    Examples:
        >>> schedule = fo.piecewise_constant_schedule(1.0, {10: 0.5, 20: 0.5})
        >>> [float(schedule(t)) for t in (9, 10, 20)]
        [1.0, 0.5, 0.25]
    """

    init_value: Level
    boundaries_and_scales: Mapping[int, float | Tensor] | None = None

    __hash__ = _Piecewise.__hash__  # a dataclass would write its own, which a dict defeats

    def _at(self, t: Tensor) -> Tensor:
        value = torch.zeros_like(t) + self.init_value
        for boundary, scale in (self.boundaries_and_scales or {}).items():
            value = torch.where(t < boundary, value, value * scale)
        return value


@traceable
@dataclass(frozen=True)
class piecewise_interpolate_schedule(_Piecewise):
    """From `init_value` through the values of `piecewise_constant_schedule` at its boundaries.

    Args:
        interpolate_type: Join them by a line (`"linear"`), or by half a cosine (`"cosine"`).
        init_value: The first value.
        boundaries_and_scales: For each boundary, its value over that of the one before.

    Examples:
        >>> schedule = fo.piecewise_interpolate_schedule("linear", 1.0, {10: 0.5, 20: 0.5})
        >>> [float(schedule(t)) for t in (5, 10, 30)]
        [0.75, 0.5, 0.25]
    """

    interpolate_type: Literal["linear", "cosine"]
    init_value: Level
    boundaries_and_scales: Mapping[int, float | Tensor] | None = None

    __hash__ = _Piecewise.__hash__  # a dataclass would write its own, which a dict defeats

    def _at(self, t: Tensor) -> Tensor:
        points: list[tuple[int, Any]] = [(0, self.init_value)] * 2
        for boundary, scale in (self.boundaries_and_scales or {}).items():
            points.append((boundary, points[-1][1] * scale))
        is_linear = self.interpolate_type == "linear"
        return _through(t, points, (lambda done: 1 - done) if is_linear else half_cosine)


def _whole(steps: Any) -> Any:
    return steps.floor() if isinstance(steps, Tensor) else int(steps)


def _through(
    t: Tensor, points: Sequence[tuple[Any, Any]], fall: Callable[[Tensor], Tensor]
) -> Tensor:
    """A curve through (step, value) points. `fall` goes from 1 to 0 between two of them."""
    value = torch.zeros_like(t)
    for (begin, start), (end, target) in itertools.pairwise(points):
        between = line(target, start, fall(progress(t, begin, end - begin)))
        value = torch.where(t < begin, value, between)
    return value


@traceable
@dataclass(frozen=True)
class cosine_onecycle_schedule(BuiltinSchedule):
    """Half a cosine up to `peak_value`, and another one down.

    Args:
        transition_steps: The whole length.
        peak_value: The highest value.
        pct_start: The share of the steps that rise.
        div_factor: The peak over the first value.
        final_div_factor: The first value over the last.

    Examples:
        >>> float(fo.cosine_onecycle_schedule(100, 1.0)(30))
        1.0
    """

    transition_steps: SomeSteps
    peak_value: Level
    pct_start: Share = 0.3
    div_factor: Exponent = 25.0
    final_div_factor: Exponent = 1e4

    def _at(self, t: Tensor) -> Tensor:
        steps, first = self.transition_steps, self.peak_value / self.div_factor
        top, last = (_whole(self.pct_start * steps), self.peak_value), first / self.final_div_factor
        return _through(t, [(0, first), top, (steps, last)], half_cosine)


@traceable
@dataclass(frozen=True)
class linear_onecycle_schedule(BuiltinSchedule):
    """Three lines: up to `peak_value`, back to the first value, and on down to the last.

    Args:
        transition_steps: The whole length.
        peak_value: The highest value.
        pct_start: The share of the steps before the peak.
        pct_final: The share of the steps before the first value is reached again.
        div_factor: The peak over the first value.
        final_div_factor: The first value over the last.

    Examples:
        >>> float(fo.linear_onecycle_schedule(100, 1.0)(85))
        0.04
    """

    transition_steps: SomeSteps
    peak_value: Level
    pct_start: Share = 0.3
    pct_final: Share = 0.85
    div_factor: Exponent = 25.0
    final_div_factor: Exponent = 1e4

    def __post_init__(self) -> None:
        super().__post_init__()
        if are_numbers(self.pct_final, self.pct_start) and self.pct_final < self.pct_start:
            raise ValueError(f"pct_final must be at least pct_start ({self.pct_start}).")

    def _at(self, t: Tensor) -> Tensor:
        steps, first = self.transition_steps, self.peak_value / self.div_factor
        top, back = (
            (_whole(self.pct_start * steps), self.peak_value),
            (_whole(self.pct_final * steps), first),
        )
        points = [(0, first), top, back, (steps, first / self.final_div_factor)]
        return _through(t, points, lambda done: 1 - done)


@traceable
@dataclass(frozen=True)
class join_schedules(BuiltinSchedule):
    """One schedule after another. Each counts from 0 at its own start.

    Args:
        schedules: The schedules.
        boundaries: The steps at which the second and later ones start.

    Examples:
        >>> warm_up, hold = fo.linear_schedule(0.0, 1.0, 10), fo.constant_schedule(0.5)
        >>> float(fo.join_schedules([warm_up, hold], [10])(12))
        0.5
    """

    schedules: Sequence[Schedule]
    boundaries: Sequence[int | Tensor]

    def __post_init__(self) -> None:
        boundaries = [
            checked("join_schedules: a boundary", step, _BOUNDARY) for step in self.boundaries
        ]
        if not all(callable(schedule) for schedule in self.schedules):
            raise ValueError("join_schedules takes schedules. Wrap a number in constant_schedule.")
        is_unsorted = are_numbers(*boundaries) and boundaries != sorted(boundaries)
        if len(self.schedules) != len(boundaries) + 1 or is_unsorted:
            raise ValueError(
                f"join_schedules needs rising boundaries, one fewer than its {len(self.schedules)} "
                f"schedules, but got {boundaries}."
            )
        object.__setattr__(self, "schedules", tuple(self.schedules))
        object.__setattr__(self, "boundaries", tuple(boundaries))

    def _at(self, t: Tensor) -> Tensor:
        value = torch.zeros_like(t)
        for begin, schedule in zip((0, *self.boundaries), self.schedules, strict=True):
            value = torch.where(t < begin, value, schedule((t - begin).clamp(min=0).long()))
        return value


def sgdr_schedule(cosine_kwargs: Sequence[Mapping[str, float]]) -> join_schedules:
    """Cosine cycles with warm restarts.

    Args:
        cosine_kwargs: For each cycle, the arguments of `warmup_cosine_decay_schedule`.

    Examples:
        >>> cycle = {"init_value": 0, "peak_value": 1, "warmup_steps": 2, "decay_steps": 10}
        >>> float(fo.sgdr_schedule([cycle, cycle])(11))
        0.5
    """
    try:
        cycles = [warmup_cosine_decay_schedule(**kwargs) for kwargs in cosine_kwargs]  # type: ignore[arg-type]
    except TypeError as error:
        raise ValueError(f"sgdr_schedule: a cycle has the wrong keys: {error}.") from None
    ends = list(itertools.accumulate(cycle.decay_steps for cycle in cycles))
    return join_schedules(cycles, ends[:-1])
