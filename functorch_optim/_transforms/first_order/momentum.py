"""Running averages of the updates, and SGD."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._rule.fields import Decay, Fraction, NonNegative, Traits, is_number
from ..._rule.numerics import lerp
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from .descent import descend


@traceable
@dataclass(frozen=True)
class trace(Rule):
    """Momentum, with the numerics of torch's SGD.

    `b = momentum * b + (1 - dampening) * g`, where the first `b` is the undamped `g`.
    The update is `b`, or with Nesterov `g + momentum * b`.

    Args:
        momentum: The buffer's decay. With a plain 0 there is no buffer.
        dampening: How much of each gradient to leave out.
        nesterov: Whether to look one step ahead.

    Examples:
        >>> tx = fo.chain(fo.trace(0.9, nesterov=True), fo.scale_by_learning_rate(0.1))
    """

    momentum: Annotated[NonNegative, Traits(off_at_zero=True)]
    _: KW_ONLY
    dampening: Fraction = 0.0
    nesterov: bool = False

    leaf_scalars = {"momentum_step": 0}
    leaf_options = ("nesterov",)

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"momentum_buffer": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        # torch skips momentum, and so its dampening, on a step where the momentum is 0.
        undamped = (s.momentum_step == 0) | (s.momentum == 0)
        grad_weight = torch.where(undamped, 1.0, 1 - s.dampening)
        return {"momentum_step": s.momentum_step + 1, "grad_weight": grad_weight}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        buffer = torch.addcmul(grad * s.grad_weight, state["momentum_buffer"], s.momentum)
        update = torch.addcmul(grad, buffer, s.momentum) if self.nesterov else buffer
        return update, {"momentum_buffer": buffer}


@ready_made
def sgd(
    lr: NonNegative = 1e-3,
    *,
    momentum: NonNegative = 0.0,
    dampening: Fraction = 0.0,
    weight_decay: NonNegative = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.SGD`: weight decay, `trace`, then the learning rate.

    Args:
        lr: The learning rate.
        momentum: The momentum buffer's decay rate. With a plain 0 there is no buffer.
        dampening: How much of each gradient to leave out of the buffer.
        weight_decay: An L2 penalty: this multiple of the weights is added to the gradient.
        nesterov: Whether to look one step ahead.
        maximize: Climb the objective instead of descending it.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.sgd(0.1, momentum=0.9, nesterov=True)
    """
    direction = trace(momentum, dampening=dampening, nesterov=nesterov)
    if nesterov and (
        (is_number(momentum) and not momentum) or (is_number(dampening) and dampening)
    ):
        raise ValueError("sgd: nesterov=True needs a momentum above 0 and a dampening of 0.")
    return descend(direction, lr, weight_decay, mask, maximize)


@traceable
@dataclass(frozen=True)
class ema(Rule):
    """Replace the updates by their moving average, as in Optax.

    `m = decay * m + (1 - decay) * g`, divided by `1 - decay^t` if `debias`. For an average of the
    weights, see `fo.average_weights`.

    Args:
        decay: The average's decay rate.
        debias: Whether to correct for the average starting at 0.

    Examples:
        >>> tx = fo.chain(fo.ema(0.9), fo.scale_by_learning_rate(0.1))
    """

    decay: Decay
    _: KW_ONLY
    debias: bool = True

    leaf_scalars = {"ema_step": 0}

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"ema": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        step = s.ema_step + 1
        return {
            "ema_step": step,
            "one_minus_decay": 1 - s.decay,
            "correction": 1 / (1 - s.decay**step),
        }

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m = lerp(state["ema"], grad, s.one_minus_decay)
        return m * s.correction if self.debias else m, {"ema": m}
