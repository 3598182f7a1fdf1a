"""Prodigy."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._rule.fields import Betas, Decay, MaskedDecay, NonNegative, Positive, Range, Traits
from ..._rule.numerics import safe_divide, safe_sqrt
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from ..._wrappers.chain import chain
from .adam import first_moment, second_moment

FixedDecay = Annotated[float | Tensor, Range(at_least=0, below=1)]
FirstEstimate = Annotated[float | Tensor, Range(above=0)]
_SAME_FOR_ALL = Traits(same_for_all=True)


@traceable
@dataclass(frozen=True)
class scale_by_prodigy(Rule):
    """AdamW that estimates its own rate `d`. It is its chain's rate stage.

        k = d * lr * sqrt(1 - b2^t) / (1 - b1^t)
        m, v = Adam's moments of d * g
        s = beta3 * s + k * d / d0 * g
        r = beta3 * r + k * d / d0 * <g, w0 - w>
        d = max(d, estim_lr_coef * r / sum(|s|))
        u = -k * (m / (sqrt(v) + d * eps) + weight_decay * w)

    `fo.metrics` reports `d` as `estim_lr`. A leaf whose `lr` is 0 adds nothing to `s` or `r`.

    Args:
        lr: A multiplier of the estimate. Leave it at 1, or pass a schedule that peaks at 1.
        betas: The decay rates `b1` and `b2` of the gradient's average and of its square's.
        beta3: The decay rate of the estimate's sums. `None` is `sqrt(b2)`.
        eps: Keeps the denominator away from 0.
        estim_lr0: `d0`, the first estimate.
        estim_lr_coef: Scales the estimate.
        weight_decay: Decoupled weight decay, at the estimated rate.
        safeguard_warmup: Weigh `s` by `d` in place of `k`, so that a warm-up cannot inflate `d`.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.scale_by_prodigy(fo.cosine_decay_schedule(1.0, 1000))

    The authors' code is at github.com/konstmish/prodigy. This is its `use_bias_correction=True`.
    """

    lr: NonNegative = 1.0
    _: KW_ONLY
    betas: tuple[Decay, Annotated[Decay, _SAME_FOR_ALL]] = (0.9, 0.999)
    beta3: FixedDecay | None = None
    eps: NonNegative = 1e-8
    estim_lr0: FirstEstimate = 1e-6
    estim_lr_coef: Annotated[Positive, _SAME_FOR_ALL] = 1.0
    weight_decay: MaskedDecay = 0.0
    safeguard_warmup: bool = False
    mask: Mask | None = None

    role = "rate"
    sums = ("progress", "mass")
    metrics = ("estim_lr",)
    anchor_keys = ("first_params",)

    def init_tree_scalars(self) -> Mapping[str, float | Tensor]:
        return {"step": 0, "estim_lr": self.estim_lr0, "numerator": 0.0}

    def init_leaf(self, param: Tensor) -> LeafState:
        zeros = {key: torch.zeros_like(param) for key in ("exp_avg", "exp_avg_sq", "grad_sum")}
        return {**zeros, "first_params": param}

    def prepare(self, s: Scalars) -> dict[str, Tensor]:
        t, d, (beta1, beta2) = s.step + 1, s.estim_lr, s.betas
        k = d * s.lr * (1 - beta2**t).sqrt() / (1 - beta1**t)
        beta3 = safe_sqrt(beta2) if self.beta3 is None else torch.zeros_like(beta2) + self.beta3
        weight = torch.where(s.lr > 0, d, 0.0) if self.safeguard_warmup else k
        return {"t": t, "d": d, "k": k, "sum_decay": beta3, "weight": weight * d / self.estim_lr0}

    def measure(
        self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars
    ) -> tuple[Tensor, ...]:
        new = _estimates_state(grad, state, param, s)
        return grad * (new["first_params"] - param) * s.k, new["grad_sum"].abs()

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        numerator = s.sum_decay * s.numerator + s.progress * s.d / self.estim_lr0
        return {
            "step": s.t,
            "numerator": numerator,
            "estim_lr": torch.maximum(s.d, s.estim_lr_coef * safe_divide(numerator, s.mass)),
            "beta2": s.betas[1],
            "one_minus_beta1": 1 - s.betas[0],
            "one_minus_beta2": 1 - s.betas[1],
        }

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        scaled = grad * s.d
        m, v = first_moment(scaled, state, s), second_moment(scaled, state, s)
        direction = m / (safe_sqrt(v) + s.estim_lr * s.eps) + param * s.weight_decay
        new = {**_estimates_state(grad, state, param, s), "exp_avg": m, "exp_avg_sq": v}
        return direction * -s.k, new


def _estimates_state(grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> LeafState:
    """`w0` and the new `s`."""
    return {
        "first_params": torch.where(s.t > 1, state["first_params"], param),
        "grad_sum": state["grad_sum"] * s.sum_decay + grad * s.weight,
    }


@ready_made
def prodigy(
    lr: NonNegative = 1.0,
    *,
    betas: Betas = (0.9, 0.999),
    beta3: FixedDecay | None = None,
    eps: NonNegative = 1e-8,
    estim_lr0: FirstEstimate = 1e-6,
    estim_lr_coef: Positive = 1.0,
    weight_decay: NonNegative = 0.0,
    safeguard_warmup: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """Prodigy with Optax's defaults, which finds its own rate: see `scale_by_prodigy`.

    Args:
        lr: A multiplier of the estimate. Leave it at 1, or pass a schedule that peaks at 1.
        betas: The decay rates `b1` and `b2` of the gradient's average and of its square's.
        beta3: The decay rate of the estimate's sums. `None` is `sqrt(b2)`.
        eps: Keeps the denominator away from 0.
        estim_lr0: `d0`, the first estimate.
        estim_lr_coef: Scales the estimate.
        weight_decay: Decoupled weight decay, at the estimated rate.
        safeguard_warmup: Weigh `s` by `d` in place of `k`, so that a warm-up cannot inflate `d`.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.prodigy(weight_decay=0.01)
    """
    step = scale_by_prodigy(
        lr,
        betas=betas,
        beta3=beta3,
        eps=eps,
        estim_lr0=estim_lr0,
        estim_lr_coef=estim_lr_coef,
        weight_decay=weight_decay,
        safeguard_warmup=safeguard_warmup,
        mask=mask,
    )
    return chain(step)
