"""The optimizers that torch.optim has, with its defaults and numerics."""

from .._core.chain import chain
from .._core.fields import Betas, Fraction, NonNegative, is_number
from .._core.selectors import Mask
from .._core.transformation import GradientTransformation
from .._transforms.adam import scale_by_adam
from .._transforms.decay import add_decayed_weights
from .._transforms.momentum import trace
from .._transforms.scaling import negate_if, scale_by_learning_rate


def _descend(
    direction: GradientTransformation,
    lr: NonNegative,
    weight_decay: NonNegative,
    mask: Mask | None,
    maximize: bool,
    decoupled: bool = False,
) -> GradientTransformation:
    decay = add_decayed_weights(weight_decay, mask)
    middle = (direction, decay) if decoupled else (decay, direction)
    return chain(negate_if(maximize), *middle, scale_by_learning_rate(lr))


def sgd(
    lr: NonNegative = 1e-3,
    *,
    momentum: NonNegative = 0.0,
    dampening: Fraction = 0.0,
    weight_decay: NonNegative = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.SGD`: coupled decay on the leaves in `mask`, `trace`, then the rate.

    Example:
        >>> tx = fo.sgd(0.1, momentum=0.9, nesterov=True)
    """
    direction = trace(momentum, dampening=dampening, nesterov=nesterov)
    if nesterov and (
        (is_number(momentum) and not momentum) or (is_number(dampening) and dampening)
    ):
        raise ValueError("sgd: nesterov=True needs a momentum above 0 and a dampening of 0.")
    return _descend(direction, lr, weight_decay, mask, maximize)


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

    Example:
        >>> tx = fo.adam(1e-3, betas=(0.5, 0.999))
    """
    direction = scale_by_adam(betas, eps=eps, amsgrad=amsgrad, raw_eps=raw_eps)
    return _descend(direction, lr, weight_decay, mask, maximize, decoupled_weight_decay)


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

    Example:
        >>> tx = fo.adamw(3e-4, weight_decay=0.1, mask=fo.min_ndim(2))

    Loshchilov and Hutter, "Decoupled weight decay regularization", 2019.
    """
    direction = scale_by_adam(betas, eps=eps, amsgrad=amsgrad, raw_eps=raw_eps)
    return _descend(direction, lr, weight_decay, mask, maximize, decoupled=True)
