"""Prodigy."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from torch import Tensor

from .._core.fields import Betas, NonNegative, Positive, Range
from .._core.formula import LeafState, Scalars, Stepped
from .._core.numerics import safe_divide, safe_sqrt
from .._core.selectors import Mask
from .._core.transformation import Rule

FixedDecay = Annotated[float, Range(at_least=0, below=1)]
FirstEstimate = Annotated[float, Range(above=0)]


@dataclass(frozen=True)
class scale_by_prodigy(Rule):
    """AdamW that estimates its own rate `d`, as in Optax. It is its chain's rate stage.

        k = d * lr * sqrt(1 - b2^t) / (1 - b1^t)
        m, v = Adam's moments of d * g
        s = beta3 * s + k * d / d0 * g
        r = beta3 * r + k * d / d0 * <g, w0 - w>
        d = max(d, estim_lr_coef * r / sum(|s|))
        u = -k * (m / (sqrt(v) + d * eps) + weight_decay * w)

    `fo.metrics` reports `d` as `estim_lr`.

    Args:
        lr: A multiplier of the estimate. Leave it at 1, or pass a schedule that peaks at 1.
        betas: Adam's decays.
        beta3: The decay of the estimate's sums. `None` is `sqrt(b2)`.
        eps: Keeps the denominator away from 0.
        estim_lr0: `d0`, the first estimate.
        estim_lr_coef: Scales the estimate.
        weight_decay: Decoupled decay.
        safeguard_warmup: Weigh `s` by `d` in place of `k`, so that a warm-up cannot inflate `d`.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.scale_by_prodigy(fo.cosine_decay_schedule(1.0, 1000))

    Mishchenko and Defazio, "Prodigy: an expeditiously adaptive parameter-free learner", 2023.
    """

    lr: NonNegative = 1.0
    _: KW_ONLY
    betas: Betas = (0.9, 0.999)
    beta3: FixedDecay | None = None
    eps: NonNegative = 1e-8
    estim_lr0: FirstEstimate = 1e-6
    estim_lr_coef: Positive = 1.0
    weight_decay: NonNegative = 0.0
    safeguard_warmup: bool = False
    mask: Mask | None = None

    role = "rate"
    sums = ("progress", "mass")
    metrics = ("estim_lr",)
    _mask_zeroes = "weight_decay"
    _uniform = ("betas.1", "estim_lr_coef")

    def _first_tree_scalars(self) -> Mapping[str, float]:
        return {"step": 0, "estim_lr": self.estim_lr0, "numerator": 0.0}

    def init_leaf(self, param: Tensor) -> LeafState:
        zeros = {key: torch.zeros_like(param) for key in ("exp_avg", "exp_avg_sq", "grad_sum")}
        return {**zeros, "first_params": param}

    def prepare(self, s: Scalars) -> dict[str, Tensor]:
        t, d, (beta1, beta2) = s.step + 1, s.estim_lr, s.betas
        rate = d * s.lr * (1 - beta2**t).sqrt() / (1 - beta1**t)
        fading = safe_sqrt(beta2) if self.beta3 is None else torch.full_like(beta2, self.beta3)
        weight = (d if self.safeguard_warmup else rate) * d / self.estim_lr0
        return {"t": t, "d": d, "rate": rate, "fading": fading, "weight": weight}

    def _sums(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> LeafState:
        return {
            "first_params": torch.where(s.t > 1, state["first_params"], param),
            "grad_sum": state["grad_sum"] * s.fading + grad * s.weight,
        }

    def measure(
        self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars
    ) -> tuple[Tensor, ...]:
        new = self._sums(grad, state, param, s)
        return grad * (new["first_params"] - param) * s.rate, new["grad_sum"].abs()

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        numerator = s.fading * s.numerator + s.progress * s.d / self.estim_lr0
        estimate = torch.maximum(s.d, s.estim_lr_coef * safe_divide(numerator, s.mass))
        gains = {"gain1": 1 - s.betas[0], "gain2": 1 - s.betas[1]}
        return {"step": s.t, "numerator": numerator, "estim_lr": estimate, **gains}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m = torch.lerp(state["exp_avg"], grad * s.d, s.gain1)
        v = torch.lerp(state["exp_avg_sq"], (grad * s.d).square(), s.gain2)
        direction = m / (safe_sqrt(v) + s.estim_lr * s.eps) + param * s.weight_decay
        new = {**self._sums(grad, state, param, s), "exp_avg": m, "exp_avg_sq": v}
        return direction * -s.rate, new
