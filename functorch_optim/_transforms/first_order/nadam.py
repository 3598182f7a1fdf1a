"""NAdam."""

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
class scale_by_nadam(AdamMoments):
    """Adam with Nesterov momentum, on torch's momentum schedule.

        mu(t) = b1 * (1 - 0.96^(t * momentum_decay) / 2),   P(t) = mu(1) * ... * mu(t)
        n = (1 - mu(t)) / (1 - P(t)) * g + mu(t + 1) / (1 - P(t + 1)) * m
        u = n / (sqrt(v / (1 - b2^t)) + eps)

    Args:
        betas: The decay rates `b1` and `b2` of the gradient's average and of its square's.
        eps: Keeps the denominator away from 0.
        momentum_decay: How fast the momentum `mu` rises to `b1`.

    Examples:
        >>> tx = fo.chain(fo.scale_by_nadam(), fo.scale_by_learning_rate(2e-3))
    """

    momentum_decay: NonNegative = 4e-3

    leaf_scalars = {"step": 0, "mu_product": 1.0}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        moments = super().scalars(s)
        step, root = moments["step"], moments["root_bias2"]
        mu, mu_next = [
            s.betas[0] * (1 - 0.96 ** (t * s.momentum_decay) / 2) for t in (step, step + 1)
        ]
        product = s.mu_product * mu
        return {
            **moments,
            "mu_product": product,
            "grad_weight": root * (1 - mu) / (1 - product),
            "moment_weight": root * mu_next / (1 - product * mu_next),
        }

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m, v = first_moment(grad, state, s), second_moment(grad, state, s)
        n = torch.addcmul(grad * s.grad_weight, m, s.moment_weight)
        return n / (safe_sqrt(v) + s.corrected_eps), {"exp_avg": m, "exp_avg_sq": v}


@ready_made
def nadam(
    lr: NonNegative = 2e-3,
    *,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    momentum_decay: NonNegative = 4e-3,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.NAdam`: weight decay, `scale_by_nadam`, then the learning rate.

    Args:
        lr: The learning rate.
        betas: The decay rates `b1` and `b2` of the gradient's average and of its square's.
        eps: Keeps the denominator away from 0.
        weight_decay: An L2 penalty: this multiple of the weights is added to the gradient.
        momentum_decay: How fast the momentum `mu` rises to `b1`.
        decoupled_weight_decay: Decay the weights directly, as AdamW does, and not through the
            gradient.
        maximize: Climb the objective instead of descending it.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.nadam(2e-3, weight_decay=0.01, decoupled_weight_decay=True)
    """
    direction = scale_by_nadam(betas, eps=eps, momentum_decay=momentum_decay)
    return descend(direction, lr, weight_decay, mask, maximize, decoupled_weight_decay)
