"""Yogi."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._rule.fields import Betas, NonNegative, Size
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._wrappers.chain import chain
from ..stages.scaling import scale_by_learning_rate
from .adam import AdamMoments, corrected_ratio, first_moment


@traceable
@dataclass(frozen=True, kw_only=True)
class scale_by_yogi(AdamMoments):
    """Adam whose second moment moves by addition, and so forgets large gradients slowly.

        v = v - (1 - b2) * sign(v - g^2) * g^2,   from `initial_accumulator_value`

    Args:
        betas: The decay rates `b1` and `b2` of the gradient's average and of its square's.
        eps: Keeps the denominator away from 0.
        initial_accumulator_value: The first value of `v`.

    Examples:
        >>> tx = fo.chain(fo.scale_by_yogi(), fo.scale_by_learning_rate(1e-2))
    """

    eps: NonNegative = 1e-3
    initial_accumulator_value: Size = 1e-6

    def init_leaf(self, param: Tensor) -> LeafState:
        first = torch.zeros_like(param) + self.initial_accumulator_value
        return {"exp_avg": torch.zeros_like(param), "exp_avg_sq": first}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m, v = first_moment(grad, state, s), state["exp_avg_sq"]
        # The square may overflow, where its sign and the scaled product do not.
        change = torch.sign(grad * grad - v) * s.one_minus_beta2
        v = torch.addcmul(v, grad * change, grad)
        return corrected_ratio(m, v, s), {"exp_avg": m, "exp_avg_sq": v}


@ready_made
def yogi(
    lr: NonNegative, *, betas: Betas = (0.9, 0.999), eps: NonNegative = 1e-3
) -> GradientTransformation:
    """Yogi with Optax's defaults: `scale_by_yogi`, then the learning rate.

    Args:
        lr: The learning rate.
        betas: The decay rates `b1` and `b2` of the gradient's average and of its square's.
        eps: Keeps the denominator away from 0.

    Examples:
        >>> tx = fo.yogi(1e-2)
    """
    return chain(scale_by_yogi(betas, eps=eps), scale_by_learning_rate(lr))
