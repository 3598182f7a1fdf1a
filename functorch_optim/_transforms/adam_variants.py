"""Adam's relatives in torch.optim, with its numerics and defaults."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from .._core.fields import Betas, NonNegative
from .._core.formula import LeafState, Scalars, Stepped
from .._core.numerics import safe_sqrt
from .._core.transformation import Rule
from .adam import AdamMoments


@dataclass(frozen=True)
class scale_by_adamax(Rule):
    """Adam with a decaying maximum in place of the second moment, as in torch.

        m = b1 * m + (1 - b1) * g
        v = max(b2 * v, |g| + eps)
        u = m / (1 - b1^t) / v

    Examples:
        >>> tx = fo.chain(fo.scale_by_adamax(), fo.scale_by_learning_rate(2e-3))

    Kingma and Ba, "Adam: a method for stochastic optimization", 2015.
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
        return {"step": step, "gain": 1 - beta1, "correction": 1 / (1 - beta1**step)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m = torch.lerp(state["exp_avg"], grad, s.gain)
        v = torch.maximum(state["exp_inf"] * s.betas[1], grad.abs() + s.eps)
        return m / v * s.correction, {"exp_avg": m, "exp_inf": v}


@dataclass(frozen=True, kw_only=True)
class scale_by_nadam(AdamMoments):
    """Adam with Nesterov momentum, on torch's momentum schedule.

        mu(t) = b1 * (1 - 0.96^(t * momentum_decay) / 2),   P(t) = mu(1) * ... * mu(t)
        n = (1 - mu(t)) / (1 - P(t)) * g + mu(t + 1) / (1 - P(t + 1)) * m
        u = n / (sqrt(v / (1 - b2^t)) + eps)

    Examples:
        >>> tx = fo.chain(fo.scale_by_nadam(), fo.scale_by_learning_rate(2e-3))

    Dozat, "Incorporating Nesterov momentum into Adam", 2016.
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
            "of_grad": root * (1 - mu) / (1 - product),
            "of_moment": root * mu_next / (1 - product * mu_next),
        }

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        new = self._moments(grad, state, s)
        ahead = torch.addcmul(grad * s.of_grad, new["exp_avg"], s.of_moment)
        return ahead / (safe_sqrt(new["exp_avg_sq"]) + s.floor), new


@dataclass(frozen=True, kw_only=True)
class scale_by_radam(AdamMoments):
    """Adam that is plain momentum until the second moment can be trusted, as in torch.

        R = 2 / (1 - b2) - 1,   r = R - 2 * t * b2^t / (1 - b2^t)
        k = sqrt((r - 4) * (r - 2) * R / ((R - 4) * (R - 2) * r))
        u = m / (1 - b1^t), and where r > 5, times k * sqrt(1 - b2^t) / (sqrt(v) + eps)

    Examples:
        >>> tx = fo.chain(fo.scale_by_radam(), fo.scale_by_learning_rate(1e-3))

    Liu et al., "On the variance of the adaptive learning rate and beyond", 2020.
    """

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        moments, beta2 = super().scalars(s), s.betas[1]
        step, longest = moments["step"], 2 / (1 - beta2) - 1
        length = longest - 2 * step * beta2**step / (1 - beta2**step)
        trusted = length > 5
        # Stand-ins keep the root real, and its derivative finite, where it is not used.
        r, top = torch.where(trusted, length, 6.0), torch.where(trusted, longest, 6.0)
        k = ((r - 4) * (r - 2) * top / ((top - 4) * (top - 2) * r)).sqrt()
        size = torch.where(trusted, k * moments["root_bias2"], 1.0) / moments["bias1"]
        return {**moments, "trusted": trusted.to(size.dtype), "size": size}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        new = self._moments(grad, state, s)
        spread = torch.where(s.trusted > 0, safe_sqrt(new["exp_avg_sq"]) + s.eps, 1.0)
        return new["exp_avg"] / spread * s.size, new
