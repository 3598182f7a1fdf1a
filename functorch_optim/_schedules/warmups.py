"""Schedules that begin with a linear warm-up."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._rule.fields import Level
from .._rule.promise import traceable
from .base import (
    BuiltinSchedule,
    Exponent,
    SomeSteps,
    Steps,
    are_numbers,
    half_cosine,
    line,
    progress,
    raised,
)
from .decays import decayed


def _after_warmup(t: Tensor, start: Level, peak: Level, steps: Steps, later: Tensor) -> Tensor:
    return torch.where(t < steps, line(start, peak, progress(t, 0, steps)), later)


@traceable
@dataclass(frozen=True)
class warmup_cosine_decay_schedule(BuiltinSchedule):
    """A line from `init_value` to `peak_value`, then half a cosine to `end_value`, as in Optax.

    Args:
        init_value: The first value.
        peak_value: The value at step `warmup_steps`.
        warmup_steps: The warm-up's length.
        decay_steps: The whole schedule's length, warm-up included.
        end_value: The value from step `decay_steps` on.
        exponent: Sharpens the decay.

    Examples:
        >>> schedule = fo.warmup_cosine_decay_schedule(0.0, 1.0, 10, 110)
        >>> [float(schedule(t)) for t in (5, 10, 60, 110)]
        [0.5, 1.0, 0.5, 0.0]
    """

    init_value: Level
    peak_value: Level
    warmup_steps: Steps
    decay_steps: SomeSteps
    end_value: Level = 0.0
    exponent: Exponent = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if (
            are_numbers(self.decay_steps, self.warmup_steps)
            and self.decay_steps <= self.warmup_steps
        ):
            raise ValueError(
                f"decay_steps ({self.decay_steps}) includes the warm-up, so it must be above "
                f"warmup_steps ({self.warmup_steps})."
            )

    def _at(self, t: Tensor) -> Tensor:
        done = progress(t, self.warmup_steps, self.decay_steps - self.warmup_steps)
        later = line(self.end_value, self.peak_value, raised(half_cosine(done), self.exponent))
        return _after_warmup(t, self.init_value, self.peak_value, self.warmup_steps, later)


@traceable
@dataclass(frozen=True)
class warmup_constant_schedule(BuiltinSchedule):
    """A line from `init_value` to `peak_value`, which it then keeps.

    Args:
        init_value: The first value.
        peak_value: The value from step `warmup_steps` on, also if that is 0.
        warmup_steps: The warm-up's length.

    Examples:
        >>> [float(fo.warmup_constant_schedule(0.0, 1.0, 10)(t)) for t in (5, 50)]
        [0.5, 1.0]
    """

    init_value: Level
    peak_value: Level
    warmup_steps: Steps

    def _at(self, t: Tensor) -> Tensor:
        return line(self.init_value, self.peak_value, progress(t, 0, self.warmup_steps))


@traceable
@dataclass(frozen=True)
class warmup_exponential_decay_schedule(BuiltinSchedule):
    """A line from `init_value` to `peak_value`, then `exponential_decay`.

    Args:
        init_value: The first value.
        peak_value: The value at step `warmup_steps`.
        warmup_steps: The warm-up's length.
        transition_steps: The steps in which the value changes by `decay_rate`.
        decay_rate: The factor.
        transition_begin: The steps between the warm-up and the decay.
        staircase: Round the exponent down.
        end_value: Where to stop.

    Examples:
        >>> float(fo.warmup_exponential_decay_schedule(0.0, 1.0, 10, 20, 0.5)(30))
        0.5
    """

    init_value: Level
    peak_value: Level
    warmup_steps: Steps
    transition_steps: SomeSteps
    decay_rate: Exponent
    transition_begin: Steps = 0
    staircase: bool = False
    end_value: Level | None = None

    def _at(self, t: Tensor) -> Tensor:
        later = decayed(self, self.peak_value, t - self.warmup_steps)
        return _after_warmup(t, self.init_value, self.peak_value, self.warmup_steps, later)


@traceable
@dataclass(frozen=True)
class warmup_stable_decay_schedule(BuiltinSchedule):
    """A line up to `peak_value`, a plateau, and a line down to `end_value`.

    Args:
        init_value: The first value.
        peak_value: The plateau.
        warmup_steps: The warm-up's length.
        total_steps: The whole schedule's length.
        cooldown_steps: The length of the final decay.
        end_value: The value from step `total_steps` on.

    Examples:
        >>> schedule = fo.warmup_stable_decay_schedule(0.0, 1.0, 10, 100, 20)
        >>> [float(schedule(t)) for t in (5, 50, 90, 100)]
        [0.5, 1.0, 0.5, 0.0]
    """

    init_value: Level
    peak_value: Level
    warmup_steps: Steps
    total_steps: SomeSteps
    cooldown_steps: Steps
    end_value: Level = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        phases = self.warmup_steps + self.cooldown_steps
        if are_numbers(phases, self.total_steps) and phases > self.total_steps:
            raise ValueError(
                f"warmup_steps ({self.warmup_steps}) and cooldown_steps ({self.cooldown_steps}) "
                f"must fit into total_steps ({self.total_steps})."
            )

    def _at(self, t: Tensor) -> Tensor:
        done = progress(t, self.total_steps - self.cooldown_steps, self.cooldown_steps)
        later = line(self.end_value, self.peak_value, 1 - done)
        return _after_warmup(t, self.init_value, self.peak_value, self.warmup_steps, later)


@traceable
@dataclass(frozen=True)
class inverse_sqrt_schedule(BuiltinSchedule):
    """A line from `init_value` to `peak_value`, then `peak_value * sqrt(warmup_steps / t)`.

    Args:
        init_value: The first value.
        peak_value: The value at step `warmup_steps`.
        warmup_steps: The warm-up's length.

    Examples:
        >>> schedule = fo.inverse_sqrt_schedule(0.0, 1.0, 100)
        >>> [float(schedule(t)) for t in (50, 100, 400)]
        [0.5, 1.0, 0.5]
    """

    init_value: Level
    peak_value: Level
    warmup_steps: SomeSteps

    def _at(self, t: Tensor) -> Tensor:
        later = (t / self.warmup_steps).clamp(min=1).rsqrt() * self.peak_value
        return _after_warmup(t, self.init_value, self.peak_value, self.warmup_steps, later)
