"""Arithmetic for the rules that keep a matrix for each axis of a block."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..._rule.numerics import in_float64
from ..._rule.scalars import Scalars

_RIDGE = 1e-30


def bounded(grad: Tensor) -> Tensor:
    """The gradient, scaled down if the sum of its squares could overflow.

    An infinite statistic would stay so for ever. In float32 this takes elements above 1e14 or so.
    """
    if not grad.numel():
        return grad
    limit: float = (torch.finfo(grad.dtype).max / grad.numel()) ** 0.5 / 2
    return grad / (grad.detach().abs().amax() / limit).clamp(min=1)


def unfolded(x: Tensor, axis: int) -> Tensor:
    """A matrix with one row for each index of the axis."""
    return x.contiguous().movedim(axis, 0).unsqueeze(-1).flatten(1)


def averaged_gram(grad: Tensor, axis: int, old: Tensor, s: Scalars) -> Tensor:
    """Shampoo's statistic of one axis: `b * L + (1 - b) * g g'`. It has no derivative."""
    rows = unfolded(grad, axis)
    return torch.addcmul((rows * s.one_minus_shampoo_beta) @ rows.T, old, s.shampoo_beta).detach()


def eigh(gram: Tensor) -> tuple[Tensor, Tensor]:
    """A statistic's eigenvalues and eigenvectors in float64, on a device that has that.

    In float32, LAPACK may fail on a low rank. In any precision it may fail on many rows of zeros,
    as an embedding's unused rows give. A ridge far below the rounding of the other rows cures that.
    """
    wide = in_float64(gram)
    ridge = wide.diagonal().sum() * _RIDGE
    values, vectors = torch.linalg.eigh(wide + ridge.expand(len(wide)).diag_embed())
    return values, vectors


def multiplied(x: Tensor, factors: Mapping[int, Tensor]) -> Tensor:
    """`A' x B` for a matrix, with a factor for each of some axes. A vector is a diagonal factor.

    A product's last digits depend on the layout, which a loaded checkpoint may not have kept.
    """
    for axis, factor in factors.items():
        x, later = x.contiguous(), x.ndim - 1 - axis
        if factor.ndim == 1:
            x = x * factor.view(-1, *[1] * later)
        elif later:
            x = torch.unflatten(factor.T @ x.flatten(axis + 1), -1, x.shape[axis + 1 :])
        else:
            x = x @ factor
    return x


def transposed(factors: Mapping[int, Tensor]) -> dict[int, Tensor]:
    return {axis: factor.t() for axis, factor in factors.items()}
