"""torch.optim's Adam family, with its defaults and numerics."""

from .._core.fields import Betas, NonNegative
from .._core.selectors import Mask
from .._core.transformation import GradientTransformation
from .._transforms.adam import scale_by_adam
from .._transforms.adam_variants import scale_by_adamax, scale_by_nadam, scale_by_radam
from .descent import descend


def adam(
    lr: NonNegative = 1e-3,
    *,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    amsgrad: bool = False,
    decoupled_weight_decay: bool = False,
    raw_eps: bool = False,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.Adam`: coupled decay on the leaves in `mask`, `scale_by_adam`, then the rate.

    With `raw_eps=True` it is TensorFlow's Adam.

    Examples:
        >>> tx = fo.adam(1e-3, betas=(0.5, 0.999))
    """
    direction = scale_by_adam(betas, eps=eps, amsgrad=amsgrad, raw_eps=raw_eps)
    return descend(direction, lr, weight_decay, mask, maximize, decoupled_weight_decay)


def adamw(
    lr: NonNegative = 1e-3,
    *,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 1e-2,
    amsgrad: bool = False,
    raw_eps: bool = False,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.AdamW`: `scale_by_adam`, decay on the leaves in `mask`, then the rate.

    Examples:
        >>> tx = fo.adamw(3e-4, weight_decay=0.1, mask=fo.min_ndim(2))

    Loshchilov and Hutter, "Decoupled weight decay regularization", 2019.
    """
    direction = scale_by_adam(betas, eps=eps, amsgrad=amsgrad, raw_eps=raw_eps)
    return descend(direction, lr, weight_decay, mask, maximize, decoupled=True)


def adamax(
    lr: NonNegative = 2e-3,
    *,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.Adamax`: coupled decay on `mask`, `scale_by_adamax`, then the rate.

    Examples:
        >>> tx = fo.adamax(2e-3)
    """
    return descend(scale_by_adamax(betas, eps=eps), lr, weight_decay, mask, maximize)


def nadam(
    lr: NonNegative = 2e-3,
    *,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    momentum_decay: NonNegative = 4e-3,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.NAdam`: `scale_by_nadam`, with decay on the leaves in `mask`, then the rate.

    Examples:
        >>> tx = fo.nadam(2e-3, weight_decay=0.01, decoupled_weight_decay=True)
    """
    direction = scale_by_nadam(betas, eps=eps, momentum_decay=momentum_decay)
    return descend(direction, lr, weight_decay, mask, maximize, decoupled_weight_decay)


def radam(
    lr: NonNegative = 1e-3,
    *,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.RAdam`: `scale_by_radam`, with decay on the leaves in `mask`, then the rate.

    Examples:
        >>> tx = fo.radam(1e-3)
    """
    direction = scale_by_radam(betas, eps=eps)
    return descend(direction, lr, weight_decay, mask, maximize, decoupled_weight_decay)
