"""RAdam."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._rule.fields import Betas, NonNegative
from ..._rule.numerics import safe_sqrt
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from .adam import AdamMoments, first_moment, second_moment
from .descent import descend


@traceable
@dataclass(frozen=True, kw_only=True)
class scale_by_radam(AdamMoments):
    """Adam that is plain momentum until the second moment can be trusted, as in torch.

        R = 2 / (1 - b2) - 1,   r = R - 2 * t * b2^t / (1 - b2^t)
        k = sqrt((r - 4) * (r - 2) * R / ((R - 4) * (R - 2) * r))
        u = m / (1 - b1^t), and where r > 5, times k * sqrt(1 - b2^t) / (sqrt(v) + eps)

    Args:
        betas: The decay rates `b1` and `b2` of the gradient's average and of its square's.
        eps: Keeps the denominator away from 0.

    Examples:
        >>> tx = fo.chain(fo.scale_by_radam(), fo.scale_by_learning_rate(1e-3))
    """

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        moments, beta2 = super().scalars(s), s.betas[1]
        step, longest = moments["step"], 2 / (1 - beta2) - 1
        length = longest - 2 * step * beta2**step / (1 - beta2**step)
        trusted = length > 5
        # Stand-ins keep the root real, and its derivative finite, where it is not used.
        r, top = torch.where(trusted, length, 6.0), torch.where(trusted, longest, 6.0)
        k = ((r - 4) * (r - 2) * top / ((top - 4) * (top - 2) * r)).sqrt()
        size = torch.where(trusted, k * moments["root_bias2"], 1.0) / moments["bias1"]
        return {**moments, "trusted": trusted.to(size.dtype), "size": size}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m, v = first_moment(grad, state, s), second_moment(grad, state, s)
        denominator = torch.where(s.trusted > 0, safe_sqrt(v) + s.eps, 1.0)
        return m / denominator * s.size, {"exp_avg": m, "exp_avg_sq": v}


@ready_made
def radam(
    lr: NonNegative = 1e-3,
    *,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.RAdam`: weight decay, `scale_by_radam`, then the learning rate.

    Args:
        lr: The learning rate.
        betas: The decay rates `b1` and `b2` of the gradient's average and of its square's.
        eps: Keeps the denominator away from 0.
        weight_decay: An L2 penalty: this multiple of the weights is added to the gradient.
        decoupled_weight_decay: Decay the weights directly, as AdamW does, and not through the
            gradient.
        maximize: Climb the objective instead of descending it.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.radam(1e-3)
    """
    direction = scale_by_radam(betas, eps=eps)
    return descend(direction, lr, weight_decay, mask, maximize, decoupled_weight_decay)
