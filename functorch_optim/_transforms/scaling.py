"""Multiplying by a number."""

from dataclasses import dataclass

from torch import Tensor

from .._core.fields import Hyper, NonNegative, is_number
from .._core.formula import LeafState, Scalars, Stepped
from .._core.transformation import Rule


@dataclass(frozen=True)
class scale(Rule):
    """Multiply by a factor: `step_size * g`.

    Args:
        step_size: The factor, of either sign.

    Examples:
        >>> halve = fo.scale(0.5)
    """

    step_size: Hyper

    def _negates(self) -> bool:
        return is_number(self.step_size) and self.step_size < 0

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad * s.step_size, {}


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

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"descent": -s.lr}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad * s.descent, {}


@dataclass(frozen=True)
class negate_if(Rule):
    """torch's `maximize` option, with which each ready-made optimizer begins."""

    maximize: bool

    _switch = "maximize"

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return -grad, {}
