"""torch.optim's optimizers outside the Adam family, with its defaults and numerics."""

from .._core.chain import chain
from .._core.fields import Fraction, NonNegative, Size, is_number
from .._core.selectors import Mask
from .._core.transformation import GradientTransformation
from .._transforms.adafactor import AtLeastOne, NonPositive, scale_by_adafactor
from .._transforms.asgd import scale_by_asgd
from .._transforms.decay import add_decayed_weights
from .._transforms.momentum import trace
from .._transforms.muon import NS_COEFFICIENTS, Adjustment, Iterations, scale_by_muon
from .._transforms.rms import scale_by_adadelta, scale_by_rms, scale_by_rss
from .._transforms.scaling import negate_if
from .._transforms.signs import Etas, scale_by_rprop
from .descent import descend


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

    Examples:
        >>> tx = fo.sgd(0.1, momentum=0.9, nesterov=True)
    """
    direction = trace(momentum, dampening=dampening, nesterov=nesterov)
    if nesterov and (
        (is_number(momentum) and not momentum) or (is_number(dampening) and dampening)
    ):
        raise ValueError("sgd: nesterov=True needs a momentum above 0 and a dampening of 0.")
    return descend(direction, lr, weight_decay, mask, maximize)


def rmsprop(
    lr: NonNegative = 1e-2,
    *,
    alpha: Fraction = 0.99,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    momentum: NonNegative = 0.0,
    centered: bool = False,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.RMSprop`: coupled decay on `mask`, `scale_by_rms`, `trace`, then the rate.

    Examples:
        >>> tx = fo.rmsprop(1e-3, momentum=0.9, centered=True)
    """
    direction = chain(scale_by_rms(alpha, eps=eps, centered=centered), trace(momentum))
    return descend(direction, lr, weight_decay, mask, maximize)


def adagrad(
    lr: NonNegative = 1e-2,
    *,
    lr_decay: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
    initial_accumulator_value: Size = 0.0,
    eps: NonNegative = 1e-10,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.Adagrad`: coupled decay on the leaves in `mask`, `scale_by_rss`, then the rate.

    Examples:
        >>> tx = fo.adagrad(0.1)
    """
    direction = scale_by_rss(
        initial_accumulator_value=initial_accumulator_value, eps=eps, lr_decay=lr_decay
    )
    return descend(direction, lr, weight_decay, mask, maximize)


def adadelta(
    lr: NonNegative = 1.0,
    *,
    rho: Fraction = 0.9,
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.Adadelta`: coupled decay on `mask`, `scale_by_adadelta`, then the rate.

    Examples:
        >>> tx = fo.adadelta()
    """
    return descend(scale_by_adadelta(rho, eps=eps), lr, weight_decay, mask, maximize)


def rprop(
    lr: NonNegative = 1e-2,
    *,
    etas: Etas = (0.5, 1.2),
    step_sizes: tuple[NonNegative, NonNegative] = (1e-6, 50.0),
    maximize: bool = False,
) -> GradientTransformation:
    """`torch.optim.Rprop`: see `scale_by_rprop`.

    Examples:
        >>> tx = fo.rprop(1e-2, etas=(0.5, 1.1))
    """
    return chain(negate_if(maximize), scale_by_rprop(lr, etas=etas, step_sizes=step_sizes))


def asgd(
    lr: NonNegative = 1e-2,
    *,
    lambd: NonNegative = 1e-4,
    alpha: NonNegative = 0.75,
    t0: NonNegative = 1e6,
    weight_decay: NonNegative = 0.0,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.ASGD`: coupled decay on the leaves in `mask`, then `scale_by_asgd`.

    Examples:
        >>> tx = fo.asgd(1e-2, t0=1000)
    """
    step = scale_by_asgd(lr, lambd=lambd, alpha=alpha, t0=t0)
    return chain(negate_if(maximize), add_decayed_weights(weight_decay, mask), step)


def adafactor(
    lr: NonNegative = 1e-2,
    *,
    beta2_decay: NonPositive = -0.8,
    eps: tuple[Size | None, Size] = (None, 1e-3),
    d: AtLeastOne = 1.0,
    weight_decay: NonNegative = 0.0,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.Adafactor`, with decay on the leaves in `mask`: see `scale_by_adafactor`.

    Examples:
        >>> tx = fo.adafactor(1e-2, weight_decay=0.1, mask=fo.min_ndim(2))
    """
    step = scale_by_adafactor(
        lr, beta2_decay=beta2_decay, eps=eps, d=d, weight_decay=weight_decay, mask=mask
    )
    return chain(negate_if(maximize), step)


def muon(
    lr: NonNegative = 1e-3,
    *,
    weight_decay: NonNegative = 0.1,
    momentum: Fraction = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = NS_COEFFICIENTS,
    eps: NonNegative = 1e-7,
    ns_steps: Iterations = 5,
    adjust_lr_fn: Adjustment | None = None,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.Muon`: `scale_by_muon`, decay on the leaves in `mask`, then the rate.

    It takes matrices only, and is meant for the hidden ones. The example gives the rest to AdamW.

    Examples:
        >>> hidden = fo.min_ndim(2) & ~fo.min_ndim(3) & ~fo.glob("embed.*", "head.*")
        >>> tx = fo.partition({"muon": (hidden, fo.muon(0.02)), "adamw": (None, fo.adamw(3e-4))})
    """
    direction = scale_by_muon(
        momentum,
        nesterov=nesterov,
        ns_coefficients=ns_coefficients,
        eps=eps,
        ns_steps=ns_steps,
        adjust_lr_fn=adjust_lr_fn,
    )
    return descend(direction, lr, weight_decay, mask, decoupled=True)
