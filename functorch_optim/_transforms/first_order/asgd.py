"""Averaged stochastic gradient descent."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ..._rule.fields import NonNegative
from ..._rule.numerics import lerp
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from ..._wrappers.chain import chain
from ..stages.decay import add_decayed_weights
from ..stages.scaling import negate_if


@traceable
@dataclass(frozen=True)
class scale_by_asgd(Rule):
    """The step of torch's ASGD. It is its chain's rate stage.

        u = -eta * (g + lambd * w),   then eta = lr / (1 + lambd * lr * t)^alpha

    From step `t0` on, the state `ax` averages the weights. As in torch, reading it is up to you.
    `fo.metrics` reports `eta` as the rate.

    Args:
        lr: The learning rate.
        lambd: The decay of both the weights and the step size `eta`.
        alpha: The power by which `eta` falls.
        t0: The step at which averaging starts.

    Examples:
        >>> tx = fo.scale_by_asgd(1e-2, t0=1000)
    """

    lr: NonNegative = 1e-2
    _: KW_ONLY
    lambd: NonNegative = 1e-4
    alpha: NonNegative = 0.75
    t0: NonNegative = 1e6

    role = "rate"
    leaf_scalars = {"step": 0, "eta": 0.0, "mu": 1.0}

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"ax": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        step = s.step + 1
        return {
            "lr": torch.where(s.step == 0, s.lr, s.eta),
            "average_weight": s.mu,
            "step": step,
            "eta": s.lr / (1 + s.lambd * s.lr * step) ** s.alpha,
            "mu": 1 / (step - s.t0).clamp(min=1),
        }

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        update = torch.addcmul(grad, param, s.lambd) * -s.lr
        return update, {"ax": lerp(state["ax"], param + update, s.average_weight)}


@ready_made
def asgd(
    lr: NonNegative = 1e-2,
    *,
    lambd: NonNegative = 1e-4,
    alpha: NonNegative = 0.75,
    t0: NonNegative = 1e6,
    weight_decay: NonNegative = 0.0,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.ASGD`: weight decay, then `scale_by_asgd`.

    Args:
        lr: The learning rate.
        lambd: The decay of both the weights and the step size `eta`.
        alpha: The power by which `eta` falls.
        t0: The step at which averaging starts.
        weight_decay: An L2 penalty: this multiple of the weights is added to the gradient.
        maximize: Climb the objective instead of descending it.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.asgd(1e-2, t0=1000)
    """
    step = scale_by_asgd(lr, lambd=lambd, alpha=alpha, t0=t0)
    return chain(negate_if(maximize), add_decayed_weights(weight_decay, mask), step)
