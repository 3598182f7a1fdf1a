"""RMSprop."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ..._rule.fields import Fraction, NonNegative
from ..._rule.numerics import average_square, lerp, safe_sqrt
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from ..._wrappers.chain import chain
from .descent import descend
from .momentum import trace


@traceable
@dataclass(frozen=True)
class scale_by_rms(Rule):
    """RMSprop's direction, as in torch: `eps` is outside the root.

        v = alpha * v + (1 - alpha) * g^2
        u = g / (sqrt(v) + eps)

    With `centered`, the square of the gradient's own average is first taken from `v`.

    Args:
        alpha: The decay rate of the squared gradient's average.
        eps: Keeps the denominator away from 0.
        centered: Divide by the standard deviation, and not by the root mean square.

    Examples:
        >>> tx = fo.chain(fo.scale_by_rms(0.99), fo.scale_by_learning_rate(1e-2))
    """

    alpha: Fraction = 0.99
    _: KW_ONLY
    eps: NonNegative = 1e-8
    centered: bool = False

    role = "optimizer"
    leaf_scalars = {"step": 0}
    leaf_options = ("centered",)

    def init_leaf(self, param: Tensor) -> LeafState:
        keys = ("square_avg", "grad_avg") if self.centered else ("square_avg",)
        return {key: torch.zeros_like(param) for key in keys}

    def exact_keys(self) -> tuple[str, ...]:
        return ("square_avg", "grad_avg") if self.centered else ()

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"step": s.step + 1, "one_minus_alpha": 1 - s.alpha}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        v = average_square(state["square_avg"], grad, s.alpha, s.one_minus_alpha)
        new = {"square_avg": v}
        if self.centered:
            mean = new["grad_avg"] = lerp(state["grad_avg"], grad, s.one_minus_alpha)
            v = (v - mean * mean).clamp(min=0)  # rounding can take it below
        return grad / (safe_sqrt(v) + s.eps), new


@ready_made
def rmsprop(
    lr: NonNegative = 1e-2,
    *,
    alpha: Fraction = 0.99,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    momentum: NonNegative = 0.0,
    centered: bool = False,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.RMSprop`: weight decay, `scale_by_rms`, `trace`, then the learning rate.

    Args:
        lr: The learning rate.
        alpha: The decay rate of the squared gradient's average.
        eps: Keeps the denominator away from 0.
        weight_decay: An L2 penalty: this multiple of the weights is added to the gradient.
        momentum: The decay rate of a momentum over the normalised gradients.
        centered: Divide by the standard deviation, and not by the root mean square.
        maximize: Climb the objective instead of descending it.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.rmsprop(1e-3, momentum=0.9, centered=True)
    """
    direction = chain(scale_by_rms(alpha, eps=eps, centered=centered), trace(momentum))
    return descend(direction, lr, weight_decay, mask, maximize)
