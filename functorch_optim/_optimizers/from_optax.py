"""The optimizers that torch.optim lacks, with Optax's defaults and numerics."""

from .._core.chain import chain
from .._core.fields import Betas, Count, NonNegative, Positive
from .._core.selectors import Mask
from .._core.transformation import GradientTransformation
from .._transforms.adam import scale_by_adam
from .._transforms.adam_successors import (
    ThreeBetas,
    scale_by_adan,
    scale_by_ademamix,
    scale_by_belief,
    scale_by_yogi,
)
from .._transforms.decay import add_decayed_weights
from .._transforms.layerwise import scale_by_novograd, scale_by_trust_ratio
from .._transforms.momentum import trace
from .._transforms.prodigy import FirstEstimate, FixedDecay, scale_by_prodigy
from .._transforms.scaling import scale_by_learning_rate
from .._transforms.schedule_free import ScheduleFreeBetas, scale_by_schedule_free
from .._transforms.signs import scale_by_lion
from .descent import descend


def lion(
    lr: NonNegative,
    *,
    betas: Betas = (0.9, 0.99),
    weight_decay: NonNegative = 1e-3,
    mask: Mask | None = None,
) -> GradientTransformation:
    """Optax's Lion: `scale_by_lion`, decay on the leaves in `mask`, then the rate.

    Examples:
        >>> tx = fo.lion(1e-4, weight_decay=0.1)
    """
    return descend(scale_by_lion(betas), lr, weight_decay, mask, decoupled=True)


def lamb(
    lr: NonNegative,
    *,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
    mask: Mask | None = None,
) -> GradientTransformation:
    """Optax's LAMB: `scale_by_adam`, decay on `mask`, `scale_by_trust_ratio`, then the rate.

    Examples:
        >>> tx = fo.lamb(1e-2, weight_decay=0.01)

    You et al., "Large batch optimization for deep learning", 2020.
    """
    return chain(
        scale_by_adam(betas, eps=eps),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(),
        scale_by_learning_rate(lr),
    )


def lars(
    lr: NonNegative,
    *,
    weight_decay: NonNegative = 0.0,
    trust_coefficient: NonNegative = 1e-3,
    eps: NonNegative = 0.0,
    momentum: NonNegative = 0.9,
    nesterov: bool = False,
    mask: Mask | None = None,
    trust_ratio_mask: Mask | None = None,
) -> GradientTransformation:
    """Optax's LARS: decay on `mask`, `scale_by_trust_ratio`, the rate, and only then `trace`.

    Examples:
        >>> weights = fo.min_ndim(2)
        >>> tx = fo.lars(1.0, weight_decay=1e-4, mask=weights, trust_ratio_mask=weights)
    """
    return chain(
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(trust_coefficient=trust_coefficient, eps=eps, mask=trust_ratio_mask),
        scale_by_learning_rate(lr),
        trace(momentum, nesterov=nesterov),
    )


def adabelief(
    lr: NonNegative,
    *,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-16,
    eps_root: NonNegative = 1e-16,
    weight_decay: NonNegative = 0.0,
    nesterov: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """Optax's AdaBelief: `scale_by_belief`, decay on the leaves in `mask`, then the rate.

    Examples:
        >>> tx = fo.adabelief(1e-3)
    """
    direction = scale_by_belief(betas, eps=eps, eps_root=eps_root, nesterov=nesterov)
    return descend(direction, lr, weight_decay, mask, decoupled=True)


def adan(
    lr: NonNegative,
    *,
    betas: ThreeBetas = (0.98, 0.92, 0.99),
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    mask: Mask | None = None,
) -> GradientTransformation:
    """Optax's Adan: `scale_by_adan`, decay on the leaves in `mask`, then the rate.

    Examples:
        >>> tx = fo.adan(1e-3, weight_decay=0.02)
    """
    direction = scale_by_adan(betas, eps=eps, eps_root=eps_root)
    return descend(direction, lr, weight_decay, mask, decoupled=True)


def ademamix(
    lr: NonNegative,
    *,
    betas: ThreeBetas = (0.9, 0.999, 0.9999),
    alpha: NonNegative = 5.0,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    mask: Mask | None = None,
) -> GradientTransformation:
    """Optax's AdEMAMix: `scale_by_ademamix`, decay on the leaves in `mask`, then the rate.

    Examples:
        >>> tx = fo.ademamix(1e-3, weight_decay=0.1)
    """
    direction = scale_by_ademamix(betas, alpha=alpha, eps=eps)
    return descend(direction, lr, weight_decay, mask, decoupled=True)


def yogi(
    lr: NonNegative, *, betas: Betas = (0.9, 0.999), eps: NonNegative = 1e-3
) -> GradientTransformation:
    """Optax's Yogi: `scale_by_yogi`, then the rate.

    Examples:
        >>> tx = fo.yogi(1e-2)
    """
    return chain(scale_by_yogi(betas, eps=eps), scale_by_learning_rate(lr))


def novograd(
    lr: NonNegative,
    *,
    betas: Betas = (0.9, 0.25),
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
    mask: Mask | None = None,
) -> GradientTransformation:
    """Optax's NovoGrad: `scale_by_novograd`, with decay on the leaves in `mask`, then the rate.

    Examples:
        >>> tx = fo.novograd(1e-2, weight_decay=1e-3)
    """
    direction = scale_by_novograd(betas, eps=eps, weight_decay=weight_decay, mask=mask)
    return chain(direction, scale_by_learning_rate(lr))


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
    """Optax's Prodigy, which finds its own rate: see `scale_by_prodigy`.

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


def schedule_free_adamw(
    lr: NonNegative = 2.5e-3,
    *,
    betas: ScheduleFreeBetas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    warmup_steps: Count = 0,
    weight_lr_power: NonNegative = 2.0,
    mask: Mask | None = None,
) -> GradientTransformation:
    """Optax's schedule-free AdamW: see `scale_by_schedule_free`.

    Evaluate with `fo.eval_params`, or between the adapter's `eval()` and `train()`.

    Examples:
        >>> tx = fo.schedule_free_adamw(2.5e-3, warmup_steps=100)
    """
    step = scale_by_schedule_free(
        lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        warmup_steps=warmup_steps,
        weight_lr_power=weight_lr_power,
        mask=mask,
    )
    return chain(step)
