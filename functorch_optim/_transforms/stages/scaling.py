"""Multiplying by a number."""

from dataclasses import dataclass
from typing import Annotated

from torch import Tensor

from ..._rule.fields import Hyper, NonNegative, Schedule, Traits, is_number
from ..._rule.promise import traceable
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._schedules.base import BuiltinSchedule


@traceable
@dataclass(frozen=True)
class scale(Rule):
    """Multiply by a factor: `step_size * g`.

    Args:
        step_size: The factor, of either sign. Of several `scale`s in a chain, param groups show
            the first.

    Examples:
        >>> halve = fo.scale(0.5)
    """

    step_size: Annotated[Hyper, Traits(yields_key=True)]

    on_sparse = "rows"

    def _sign(self) -> int | None:
        if is_number(self.step_size):
            return -1 if self.step_size < 0 else 1
        known = isinstance(self.step_size, BuiltinSchedule) and self.step_size._never_negative()
        return 1 if known else None

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad * s.step_size, {}


def scale_by_schedule(step_size_fn: Schedule) -> GradientTransformation:
    """Multiply by a schedule's value. It is Optax's name for `scale` with a schedule.

    Args:
        step_size_fn: A function from the step count to the factor, of either sign.

    Examples:
        >>> warm_up = fo.scale_by_schedule(fo.linear_schedule(0.0, 1.0, 100))
    """
    return scale(step_size_fn)


@traceable
@dataclass(frozen=True)
class scale_by_learning_rate(Rule):
    """Turn a direction of ascent into a step of descent: `-lr * g`.

    Args:
        lr: The learning rate.

    Examples:
        >>> warm_up = fo.scale_by_learning_rate(fo.linear_schedule(0.0, 1e-3, 100))
    """

    lr: NonNegative

    role = "rate"
    on_sparse = "rows"

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"minus_lr": -s.lr}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad * s.minus_lr, {}


@traceable
@dataclass(frozen=True)
class negate_if(Rule):
    """torch's `maximize` option, with which each ready-made optimizer begins."""

    maximize: Annotated[bool, Traits(off_at_zero=True)]

    on_sparse = "rows"

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return -grad, {}
