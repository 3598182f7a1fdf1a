"""Running averages of the updates."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from .._core.fields import Decay, Fraction, NonNegative
from .._core.formula import LeafState, Scalars, Stepped
from .._core.transformation import Rule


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

    Sutskever et al., "On the importance of initialization and momentum in deep learning", 2013.
    """

    momentum: NonNegative
    _: KW_ONLY
    dampening: Fraction = 0.0
    nesterov: bool = False

    leaf_scalars = {"momentum_step": 0}
    leaf_options = ("nesterov",)
    _switch = "momentum"

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"momentum_buffer": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        # torch skips momentum, and so its dampening, on a step where the momentum is 0.
        undamped = (s.momentum_step == 0) | (s.momentum == 0)
        gain = torch.where(undamped, 1.0, 1 - s.dampening)
        return {"momentum_step": s.momentum_step + 1, "gain": gain}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        buffer = torch.addcmul(grad * s.gain, state["momentum_buffer"], s.momentum)
        update = torch.addcmul(grad, buffer, s.momentum) if self.nesterov else buffer
        return update, {"momentum_buffer": buffer}


@dataclass(frozen=True)
class ema(Rule):
    """Replace the updates by their moving average, as in Optax.

    `m = decay * m + (1 - decay) * g`, divided by `1 - decay^t` if `debias`. For an average of the
    weights, see `fo.average_weights`.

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
        return {"ema_step": step, "gain": 1 - s.decay, "unbias": 1 / (1 - s.decay**step)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m = torch.lerp(state["ema"], grad, s.gain)
        return m * s.unbias if self.debias else m, {"ema": m}
