"""Adadelta."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ..._rule.fields import Fraction, NonNegative
from ..._rule.numerics import average_square, safe_sqrt
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from .descent import descend


@traceable
@dataclass(frozen=True)
class scale_by_adadelta(Rule):
    """Adadelta's direction, as in torch: the gradient, in the units of earlier updates.

        v = rho * v + (1 - rho) * g^2
        u = g * sqrt(d + eps) / sqrt(v + eps)
        d = rho * d + (1 - rho) * u^2

    SAM has a `rho` too, so wrap one of the two in `fo.named`.

    Args:
        rho: The decay rate of both averages.
        eps: Added under both roots. It sets the size of the first steps.

    Examples:
        >>> tx = fo.chain(fo.scale_by_adadelta(0.9), fo.scale_by_learning_rate(1.0))
    """

    rho: Fraction = 0.9
    _: KW_ONLY
    eps: NonNegative = 1e-6

    role = "optimizer"
    leaf_scalars = {"step": 0}

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"square_avg": torch.zeros_like(param), "acc_delta": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"step": s.step + 1, "one_minus_rho": 1 - s.rho}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        v = average_square(state["square_avg"], grad, s.rho, s.one_minus_rho)
        update = safe_sqrt(state["acc_delta"] + s.eps) / safe_sqrt(v + s.eps) * grad
        d = average_square(state["acc_delta"], update, s.rho, s.one_minus_rho)
        return update, {"square_avg": v, "acc_delta": d}


@ready_made
def adadelta(
    lr: NonNegative = 1.0,
    *,
    rho: Fraction = 0.9,
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.Adadelta`: weight decay, `scale_by_adadelta`, then the learning rate.

    Args:
        lr: The learning rate.
        rho: The decay rate of both averages.
        eps: Added under both roots. It sets the size of the first steps.
        weight_decay: An L2 penalty: this multiple of the weights is added to the gradient.
        maximize: Climb the objective instead of descending it.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.adadelta()
    """
    return descend(scale_by_adadelta(rho, eps=eps), lr, weight_decay, mask, maximize)
