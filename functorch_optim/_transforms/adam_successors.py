"""Later variations on Adam, with Optax's numerics and defaults."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from .._core.fields import Decay, NonNegative, Size
from .._core.formula import LeafState, Scalars, Stepped
from .._core.numerics import safe_sqrt
from .._core.transformation import Rule
from .adam import AdamMoments

ThreeBetas = tuple[Decay, Decay, Decay]


@dataclass(frozen=True, kw_only=True)
class scale_by_belief(AdamMoments):
    """AdaBelief: Adam whose second moment measures how far the gradient is from its mean.

        v = b2 * v + (1 - b2) * (g - m)^2 + eps_root
        u = (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)

    With `nesterov`, the numerator is `b1 * m / (1 - b1^(t + 1)) + (1 - b1) * g / (1 - b1^t)`.

    Examples:
        >>> tx = fo.chain(fo.scale_by_belief(), fo.scale_by_learning_rate(1e-3))

    Zhuang et al., "AdaBelief optimizer", 2020.
    """

    eps: NonNegative = 1e-16
    eps_root: NonNegative = 1e-16
    nesterov: bool = False

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        moments, beta1 = super().scalars(s), s.betas[0]
        ahead = beta1 * moments["bias1"] / (1 - beta1 ** (moments["step"] + 1))
        return {**moments, "ahead": ahead}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m = torch.lerp(state["exp_avg"], grad, s.gain1)
        v = torch.lerp(state["exp_avg_sq"], (grad - m).square(), s.gain2) + s.eps_root
        mean = m * s.ahead + grad * s.gain1 if self.nesterov else m
        return self._direction(mean, v, s), {"exp_avg": m, "exp_avg_sq": v}


@dataclass(frozen=True, kw_only=True)
class scale_by_yogi(AdamMoments):
    """Adam whose second moment moves by addition, and so forgets large gradients slowly.

        v = v - (1 - b2) * sign(v - g^2) * g^2,   from `initial_accumulator_value`

    Examples:
        >>> tx = fo.chain(fo.scale_by_yogi(), fo.scale_by_learning_rate(1e-2))

    Zaheer et al., "Adaptive methods for nonconvex optimization", 2018.
    """

    eps: NonNegative = 1e-3
    initial_accumulator_value: Size = 1e-6

    def init_leaf(self, param: Tensor) -> LeafState:
        first = torch.full_like(param, self.initial_accumulator_value)
        return {"exp_avg": torch.zeros_like(param), "exp_avg_sq": first}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m, square = torch.lerp(state["exp_avg"], grad, s.gain1), grad * grad
        v = state["exp_avg_sq"] - s.gain2 * torch.sign(state["exp_avg_sq"] - square) * square
        return self._direction(m, v, s), {"exp_avg": m, "exp_avg_sq": v}


@dataclass(frozen=True)
class scale_by_ademamix(AdamMoments):
    """Adam with a second, much slower average of the gradients.

        n = b3 * n + (1 - b3) * g
        u = (m / (1 - b1^t) + alpha * n) / (sqrt(v / (1 - b2^t)) + eps)

    The paper warms up `b3` and `alpha`: pass schedules for that.

    Examples:
        >>> tx = fo.scale_by_ademamix(alpha=fo.linear_schedule(0.0, 5.0, 1000))

    Pagliardini et al., "The AdEMAMix optimizer: better, faster, older", 2024.
    """

    betas: ThreeBetas = (0.9, 0.999, 0.9999)  # type: ignore[assignment]
    _: KW_ONLY
    alpha: NonNegative = 5.0

    def init_leaf(self, param: Tensor) -> LeafState:
        return {**super().init_leaf(param), "exp_avg_slow": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        moments = super().scalars(s)
        return {**moments, "gain3": 1 - s.betas[2], "mix": s.alpha * moments["bias1"]}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        new = self._moments(grad, state, s)
        slow = new["exp_avg_slow"] = torch.lerp(state["exp_avg_slow"], grad, s.gain3)
        return self._direction(new["exp_avg"] + slow * s.mix, new["exp_avg_sq"], s), new


@dataclass(frozen=True)
class scale_by_adan(Rule):
    """Adaptive Nesterov momentum, from averages of the gradient and of its change `d`.

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * d
        n = b3 * n + (1 - b3) * (g + (1 - b2) * d)^2
        u = (m + (1 - b2) * v) / (sqrt(n + eps_root) + eps),   each corrected for its bias

    Examples:
        >>> tx = fo.chain(fo.scale_by_adan(), fo.scale_by_learning_rate(1e-3))

    Xie et al., "Adan: adaptive Nesterov momentum algorithm", 2022.
    """

    betas: ThreeBetas = (0.98, 0.92, 0.99)
    _: KW_ONLY
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 1e-8

    role = "optimizer"
    leaf_scalars = {"step": 0}

    def init_leaf(self, param: Tensor) -> LeafState:
        keys = ("exp_avg", "exp_avg_diff", "exp_avg_sq", "previous_grad")
        return {key: torch.zeros_like(param) for key in keys}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        step = s.step + 1
        gains = {f"gain{i + 1}": 1 - beta for i, beta in enumerate(s.betas)}
        corrections = {f"unbias{i + 1}": 1 / (1 - beta**step) for i, beta in enumerate(s.betas)}
        return {"step": step, **gains, **corrections}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        change = torch.where(s.step > 1, grad - state["previous_grad"], 0.0)
        m = torch.lerp(state["exp_avg"], grad, s.gain1)
        v = torch.lerp(state["exp_avg_diff"], change, s.gain2)
        n = torch.lerp(state["exp_avg_sq"], (grad + change * s.gain2).square(), s.gain3)
        mean = m * s.unbias1 + v * (s.gain2 * s.unbias2)
        new = {"exp_avg": m, "exp_avg_diff": v, "exp_avg_sq": n, "previous_grad": grad}
        return mean / (safe_sqrt(n * s.unbias3 + s.eps_root) + s.eps), new
