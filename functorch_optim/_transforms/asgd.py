"""Averaged stochastic gradient descent."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from .._core.fields import NonNegative
from .._core.formula import LeafState, Scalars, Stepped
from .._core.transformation import Rule


@dataclass(frozen=True)
class scale_by_asgd(Rule):
    """The step of torch's ASGD. It is its chain's rate stage.

        u = -eta * (g + lambd * w),   then eta = lr / (1 + lambd * lr * t)^alpha

    From step `t0` on, the state `ax` averages the weights. As in torch, reading it is up to you.

    Examples:
        >>> tx = fo.scale_by_asgd(1e-2, t0=1000)

    Polyak and Juditsky, "Acceleration of stochastic approximation by averaging", 1992.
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
            "descent": -torch.where(s.step == 0, s.lr, s.eta),
            "share": s.mu,
            "step": step,
            "eta": s.lr / (1 + s.lambd * s.lr * step) ** s.alpha,
            "mu": 1 / (step - s.t0).clamp(min=1),
        }

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        update = torch.addcmul(grad, param, s.lambd) * s.descent
        return update, {"ax": torch.lerp(state["ax"], param + update, s.share)}
