"""Schedules of one phase, with Optax's arguments and values."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._rule.fields import Level
from .._rule.promise import traceable
from .base import BuiltinSchedule, Exponent, SomeSteps, Steps, half_cosine, line, progress, raised


@traceable
@dataclass(frozen=True)
class constant_schedule(BuiltinSchedule):
    """Always `value`.

    Args:
        value: The value at every step.

    Examples:
        >>> float(fo.constant_schedule(0.1)(7))
        0.1
    """

    value: Level

    def _at(self, t: Tensor) -> Tensor:
        return torch.zeros_like(t) + self.value


@traceable
@dataclass(frozen=True)
class polynomial_schedule(BuiltinSchedule):
    """`end + (init - end) * (1 - p)^power`, as `p` goes from 0 to 1.

    Args:
        init_value: The value until `transition_begin`.
        end_value: The value after the transition.
        power: The exponent.
        transition_steps: The transition's length. With 0 the value stays `init_value`.
        transition_begin: The transition's first step.

    Examples:
        >>> float(fo.polynomial_schedule(1.0, 0.0, 2, 10)(5))
        0.25
    """

    init_value: Level
    end_value: Level
    power: Exponent
    transition_steps: Steps
    transition_begin: Steps = 0

    def _at(self, t: Tensor) -> Tensor:
        return line(self.end_value, self.init_value, raised(_left(self, t), self.power))


@traceable
@dataclass(frozen=True)
class linear_schedule(BuiltinSchedule):
    """A straight line from `init_value` to `end_value`: `polynomial_schedule` with power 1.

    Args:
        init_value: The value until `transition_begin`.
        end_value: The value after the transition.
        transition_steps: The transition's length. With 0 the value stays `init_value`.
        transition_begin: The transition's first step.

    Examples:
        >>> float(fo.linear_schedule(0.0, 1.0, 10)(5))
        0.5
    """

    init_value: Level
    end_value: Level
    transition_steps: Steps
    transition_begin: Steps = 0

    def _at(self, t: Tensor) -> Tensor:
        return line(self.end_value, self.init_value, _left(self, t))


def _left(schedule: linear_schedule | polynomial_schedule, t: Tensor) -> Tensor:
    """The share of the transition that is still to come."""
    steps = schedule.transition_steps
    left = 1 - progress(t, schedule.transition_begin, steps)
    if isinstance(steps, Tensor):
        return torch.where(steps > 0, left, 1.0)
    return left if steps else torch.ones_like(t)


@traceable
@dataclass(frozen=True)
class cosine_decay_schedule(BuiltinSchedule):
    """`init * (alpha + (1 - alpha) * ((1 + cos(pi * p)) / 2)^exponent)`, as `p` goes from 0 to 1.

    Args:
        init_value: The first value.
        decay_steps: The decay's length.
        alpha: The last value, as a share of the first.
        exponent: Sharpens the decay.

    Examples:
        >>> float(fo.cosine_decay_schedule(1.0, 10)(5))
        0.5
    """

    init_value: Level
    decay_steps: SomeSteps
    alpha: Level = 0.0
    exponent: Exponent = 1.0

    def _at(self, t: Tensor) -> Tensor:
        height = raised(half_cosine(progress(t, 0, self.decay_steps)), self.exponent)
        return line(self.alpha, 1.0, height) * self.init_value


@traceable
@dataclass(frozen=True)
class exponential_decay(BuiltinSchedule):
    """`init * decay_rate^((t - transition_begin) / transition_steps)`.

    Args:
        init_value: The value until `transition_begin`.
        transition_steps: The steps in which the value changes by `decay_rate`.
        decay_rate: The factor.
        transition_begin: The decay's first step.
        staircase: Round the exponent down.
        end_value: Where to stop.

    Examples:
        >>> float(fo.exponential_decay(1.0, 10, 0.5, staircase=True)(25))
        0.25
    """

    init_value: Level
    transition_steps: SomeSteps
    decay_rate: Exponent
    transition_begin: Steps = 0
    staircase: bool = False
    end_value: Level | None = None

    def _at(self, t: Tensor) -> Tensor:
        return decayed(self, self.init_value, t)


def decayed(schedule: Any, first: Level, t: Tensor) -> Tensor:
    """`exponential_decay` from `first`, by the fields of those names that `schedule` has."""
    periods = (t - schedule.transition_begin).clamp(min=0) / schedule.transition_steps
    value: Tensor = schedule.decay_rate ** (periods.floor() if schedule.staircase else periods)
    value = value * first
    if schedule.end_value is None:
        return value
    end = torch.zeros_like(value) + schedule.end_value
    if isinstance(schedule.decay_rate, Tensor):
        return torch.where(schedule.decay_rate < 1, value.maximum(end), value.minimum(end))
    return value.maximum(end) if schedule.decay_rate < 1 else value.minimum(end)
