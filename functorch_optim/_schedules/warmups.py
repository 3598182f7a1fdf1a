"""Schedules that begin with a linear warm-up."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._core.fields import Count, PositiveCount, Value
from .base import BuiltinSchedule, half_cosine, line, progress
from .decays import Exponent


def _after_warmup(t: Tensor, start: Value, peak: Value, steps: int, later: Tensor) -> Tensor:
    return torch.where(t < steps, line(start, peak, progress(t, 0, steps)), later)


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

    Example:
        >>> schedule = fo.warmup_cosine_decay_schedule(0.0, 1.0, 10, 110)
        >>> [float(schedule(t)) for t in (5, 10, 60, 110)]
        [0.5, 1.0, 0.5, 0.0]
    """

    init_value: Value
    peak_value: Value
    warmup_steps: Count
    decay_steps: PositiveCount
    end_value: Value = 0.0
    exponent: Exponent = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decay_steps <= self.warmup_steps:
            raise ValueError(
                f"decay_steps ({self.decay_steps}) includes the warm-up, so it must be above "
                f"warmup_steps ({self.warmup_steps})."
            )

    def _at(self, t: Tensor) -> Tensor:
        done = progress(t, self.warmup_steps, self.decay_steps - self.warmup_steps)
        later = line(self.end_value, self.peak_value, half_cosine(done) ** self.exponent)
        return _after_warmup(t, self.init_value, self.peak_value, self.warmup_steps, later)
