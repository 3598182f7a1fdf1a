"""Gaussian noise that nobody can reproduce, from the operating system's secure source."""

import secrets
from typing import Any

import torch
from torch import Tensor

from ..._compat.devices import uploaded
from ..._rule.numerics import in_float64

_GRID = 2.0**-24  # This is the spacing of a noisy value, in standard deviations.


def with_secure_noise(total: Tensor, deviation: float | Tensor) -> Tensor:
    """`total + deviation * N(0, I)`, rounded to a grid that does not depend on `total`.

    Without that rounding, the last digits of a floating-point sum would give its terms away, as
    Mironov shows in "On Significance of the Least Significant Bits for Differential Privacy".
    """
    wide = in_float64(total)
    deviations = torch.zeros_like(wide) + deviation  # Under `vmap` it has all batch axes of both.
    noisy: Tensor = wide + deviations * _standard_normal(deviations.detach())
    spacing = deviations * _GRID
    rounding = torch.where(spacing > 0, (noisy / spacing).round() * spacing - noisy, 0.0)
    return (noisy + rounding.detach()).to(total.dtype).to(total.device)


# As an operator it draws anew at each call of a compiled or traced graph. The tag keeps a compiler
# from merging two calls.
@torch.library.custom_op(
    "functorch_optim::secure_normal", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def _standard_normal(like: Tensor) -> Tensor:
    """Each value takes 64 random bits: one for its sign, and 63 for its place in the tail."""
    if not like.numel():
        return like.new_empty(like.shape)
    words = torch.frombuffer(bytearray(secrets.token_bytes(8 * like.numel())), dtype=torch.int64)
    tail = ((words & (2**63 - 1)).double() + 0.5) * 2.0**-64
    below_zero = torch.special.ndtri(tail)
    draws = torch.where(words < 0, below_zero, -below_zero)
    return uploaded(draws.view(like.shape), like.device, like.dtype)


@_standard_normal.register_fake
def _without_values(like: Tensor) -> Tensor:
    return like.new_empty(like.shape)


@_standard_normal.register_vmap
def _for_each_member(info: Any, in_dims: tuple[int], like: Tensor) -> tuple[Tensor, int]:
    """If members shared their noise, the difference of two would have none."""
    return _standard_normal(like), in_dims[0]
