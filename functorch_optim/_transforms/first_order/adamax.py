"""Adamax."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ..._rule.fields import Betas, NonNegative
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from .adam import first_moment
from .descent import descend


@traceable
@dataclass(frozen=True)
class scale_by_adamax(Rule):
    """Adam with a decaying maximum in place of the second moment, as in torch.

        m = b1 * m + (1 - b1) * g
        v = max(b2 * v, |g| + eps)
        u = m / (1 - b1^t) / v

    Args:
        betas: The decay rates `b1` and `b2` of the gradient's average and of its maximum.
        eps: Keeps the denominator away from 0.

    Examples:
        >>> tx = fo.chain(fo.scale_by_adamax(), fo.scale_by_learning_rate(2e-3))
    """

    betas: Betas = (0.9, 0.999)
    _: KW_ONLY
    eps: NonNegative = 1e-8

    role = "optimizer"
    leaf_scalars = {"step": 0}

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"exp_avg": torch.zeros_like(param), "exp_inf": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        step, beta1 = s.step + 1, s.betas[0]
        return {"step": step, "one_minus_beta1": 1 - beta1, "correction": 1 / (1 - beta1**step)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m = first_moment(grad, state, s)
        v = torch.maximum(state["exp_inf"] * s.betas[1], grad.abs() + s.eps)
        return m / v * s.correction, {"exp_avg": m, "exp_inf": v}


@ready_made
def adamax(
    lr: NonNegative = 2e-3,
    *,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.Adamax`: weight decay, `scale_by_adamax`, then the learning rate.

    Args:
        lr: The learning rate.
        betas: The decay rates `b1` and `b2` of the gradient's average and of its maximum.
        eps: Keeps the denominator away from 0.
        weight_decay: An L2 penalty: this multiple of the weights is added to the gradient.
        maximize: Climb the objective instead of descending it.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.adamax(2e-3)
    """
    return descend(scale_by_adamax(betas, eps=eps), lr, weight_decay, mask, maximize)
