"""Adam."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .._core.fields import Betas, NonNegative
from .._core.formula import LeafState, Scalars, Stepped
from .._core.numerics import safe_sqrt
from .._core.transformation import Rule


@dataclass(frozen=True)
class AdamMoments(Rule):
    """The two moments and their bias corrections, which Adam's relatives share."""

    betas: Betas = (0.9, 0.999)
    _: KW_ONLY
    eps: NonNegative = 1e-8

    role = "optimizer"
    leaf_scalars: ClassVar[Mapping[str, float]] = {"step": 0}

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"exp_avg": torch.zeros_like(param), "exp_avg_sq": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        step, (beta1, beta2) = s.step + 1, s.betas[:2]
        bias1, root_bias2 = 1 - beta1**step, (1 - beta2**step).sqrt()
        return {
            "step": step,
            "gain1": 1 - beta1,
            "gain2": 1 - beta2,
            "bias1": bias1,
            "root_bias2": root_bias2,
            # Both corrections move out of the fraction, which leaves one division a value.
            "floor": s.eps * root_bias2,
            "correction": root_bias2 / bias1,
        }

    def _direction(self, m: Tensor, v: Tensor, s: Scalars) -> Tensor:
        direction: Tensor = m / (safe_sqrt(v) + s.floor) * s.correction
        return direction

    def _moments(self, grad: Tensor, state: LeafState, s: Scalars) -> LeafState:
        return {
            "exp_avg": torch.lerp(state["exp_avg"], grad, s.gain1),
            "exp_avg_sq": torch.lerp(state["exp_avg_sq"], grad * grad, s.gain2),
        }


@dataclass(frozen=True, kw_only=True)
class scale_by_adam(AdamMoments):
    """Adam's direction, with torch's numerics and defaults.

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g^2
        u = (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)

    Args:
        betas: The decays `b1` and `b2`.
        eps: Keeps the denominator away from 0.
        amsgrad: Use the largest `v` so far.
        raw_eps: Add `eps` to the root of the raw `v`, before bias correction, as TensorFlow does.

    Examples:
        >>> tx = fo.chain(fo.scale_by_adam(betas=(0.9, 0.95)), fo.scale_by_learning_rate(3e-4))

    Kingma and Ba, "Adam: a method for stochastic optimization", 2015.
    """

    amsgrad: bool = False
    raw_eps: bool = False

    leaf_options = ("amsgrad",)

    def init_leaf(self, param: Tensor) -> LeafState:
        largest = {"max_exp_avg_sq": torch.zeros_like(param)} if self.amsgrad else {}
        return {**super().init_leaf(param), **largest}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        moments = super().scalars(s)
        return {**moments, "floor": s.eps} if self.raw_eps else moments

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        new = self._moments(grad, state, s)
        v = new["exp_avg_sq"]
        if self.amsgrad:
            v = new["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], v)
        return self._direction(new["exp_avg"], v, s), new
