"""Dividing by the root of accumulated squares, with torch's numerics and defaults."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from .._core.fields import Fraction, NonNegative, Size
from .._core.formula import LeafState, Scalars, Stepped
from .._core.numerics import safe_sqrt
from .._core.transformation import Rule


@dataclass(frozen=True)
class scale_by_rms(Rule):
    """RMSprop's direction, as in torch: `eps` is outside the root.

        v = alpha * v + (1 - alpha) * g^2
        u = g / (sqrt(v) + eps)

    With `centered`, the square of the gradient's own average is first taken from `v`.

    Examples:
        >>> tx = fo.chain(fo.scale_by_rms(0.99), fo.scale_by_learning_rate(1e-2))

    Tieleman and Hinton, "Neural networks for machine learning", lecture 6.5, 2012.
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

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"step": s.step + 1, "gain": 1 - s.alpha}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        v = torch.lerp(state["square_avg"], grad * grad, s.gain)
        new = {"square_avg": v}
        if self.centered:
            mean = new["grad_avg"] = torch.lerp(state["grad_avg"], grad, s.gain)
            v = (v - mean * mean).clamp(min=0)  # rounding can take it below
        return grad / (safe_sqrt(v) + s.eps), new


@dataclass(frozen=True, kw_only=True)
class scale_by_rss(Rule):
    """Adagrad's direction, as in torch: the gradient over the root of its sum of squares.

        v = v + g^2,   from `initial_accumulator_value`
        u = g / (sqrt(v) + eps) / (1 + (t - 1) * lr_decay)

    Examples:
        >>> tx = fo.chain(fo.scale_by_rss(), fo.scale_by_learning_rate(1e-2))

    Duchi et al., "Adaptive subgradient methods for online learning", 2011.
    """

    initial_accumulator_value: Size = 0.0
    eps: NonNegative = 1e-10
    lr_decay: NonNegative = 0.0

    role = "optimizer"
    leaf_scalars = {"step": 0}
    leaf_options = ("initial_accumulator_value",)

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"sum": torch.full_like(param, self.initial_accumulator_value)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"step": s.step + 1, "fading": 1 / (1 + s.step * s.lr_decay)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        v = torch.addcmul(state["sum"], grad, grad)
        return grad / (safe_sqrt(v) + s.eps) * s.fading, {"sum": v}


@dataclass(frozen=True)
class scale_by_adadelta(Rule):
    """Adadelta's direction, as in torch: the gradient, in the units of earlier updates.

        v = rho * v + (1 - rho) * g^2
        u = g * sqrt(d + eps) / sqrt(v + eps)
        d = rho * d + (1 - rho) * u^2

    SAM has a `rho` too, so wrap one of the two in `fo.named`.

    Examples:
        >>> tx = fo.chain(fo.scale_by_adadelta(0.9), fo.scale_by_learning_rate(1.0))

    Zeiler, "ADADELTA: an adaptive learning rate method", 2012.
    """

    rho: Fraction = 0.9
    _: KW_ONLY
    eps: NonNegative = 1e-6

    role = "optimizer"
    leaf_scalars = {"step": 0}

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"square_avg": torch.zeros_like(param), "acc_delta": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"step": s.step + 1, "gain": 1 - s.rho}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        v = torch.lerp(state["square_avg"], grad * grad, s.gain)
        update = safe_sqrt(state["acc_delta"] + s.eps) / safe_sqrt(v + s.eps) * grad
        d = torch.lerp(state["acc_delta"], update * update, s.gain)
        return update, {"square_avg": v, "acc_delta": d}
