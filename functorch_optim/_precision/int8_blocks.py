"""State in 8 bits a value: small floating-point numbers, with a scale for each block of 64.

A block is 64 consecutive values of the flattened tensor. A code has a sign only if the block has a
negative value, and 3 to 6 bits of mantissa: the most that leave enough exponent for the block's
range. The float32 scale is the value of code 1, a power of two. Its own sign and mantissa say which
layout the codes have. All zeros stand for zeros.

So the grid does not move with the block's largest value, and a value that a step hardly changes is
hardly ever rounded. With the absmax scales of other libraries, each step rounds each value anew.
"""

import math

import torch
from torch import Tensor

from .._compat.inductor import computed_once
from .._compat.stacks import bitcast
from .random_bits import BITS

BLOCK = 64
_FRACTION = 23  # the bits of a float32's mantissa
_EXPONENT = 0xFF << _FRACTION
_LAYOUT = _FRACTION - 3  # where a scale keeps the number of its codes' mantissa bits
_SIGN = -(1 << 31)
_SIZE = (1 << 31) - 1  # all bits but the sign
_ONE = 127 << _FRACTION


def scales_shape(shape: torch.Size) -> torch.Size:
    """Where no block spans two rows, the scales have the tensor's rows, and are sharded like it."""
    if fills_rows(shape):
        return torch.Size([shape[0], math.prod(shape[1:]) // BLOCK])
    return torch.Size([-(-math.prod(shape) // BLOCK)])


def fills_rows(shape: torch.Size) -> bool:
    return len(shape) > 1 and math.prod(shape[1:]) % BLOCK == 0


def in_blocks(tensor: Tensor) -> Tensor:
    if tensor.ndim == 2 and tensor.shape[1] == BLOCK:
        return tensor
    spare = -tensor.numel() % BLOCK
    flat = tensor.reshape(-1)
    return (torch.nn.functional.pad(flat, (0, spare)) if spare else flat).view(-1, BLOCK)


def shaped_like(blocks: Tensor, like: Tensor) -> Tensor:
    if like.ndim == 2 and like.shape[1] == BLOCK:
        return blocks
    return blocks.reshape(-1)[: like.numel()].view(like.shape)


# The bits of floats without a sign are in the order of their values. So the two functions below
# compare integers, which takes one instruction and needs no care for NaN.


def decoded(codes: Tensor, scales: Tensor) -> Tensor:
    """The values in float32."""
    header = _bits(scales.reshape(-1, 1))
    mantissa = (header >> _LAYOUT) & 7
    dropped = _FRACTION - mantissa
    last_size = 255 - ((header >> 24) & 128)
    word = in_blocks(codes).int() << dropped
    spread = (word & (last_size << dropped)) + _ONE
    # Subnormal codes have no leading 1, so this stretches their sizes from [1, 2) to [0, 2).
    stretched = torch.add(scales.new_full((), -2), _floats(spread), alpha=2)
    signed = _floats(torch.minimum(spread, _bits(stretched)) | (word & (header & _SIGN)))
    unit = _floats(header & _EXPONENT) * _power_of_two(mantissa - 1)
    return shaped_like(signed * unit + 0.0, codes)  # The sum makes 0 of -0.


def encoded(values: Tensor, random_bits: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes, still in int32, and a column of scales.

    It rounds without bias, or else to the nearest code. But a value below half of code 1 becomes 0,
    because rounding it up would multiply its step. A positive value among no negative ones never
    becomes 0, because a step may divide by it. An infinity counts as the largest float32, which
    rounds up to an infinity again, and leaves its block finite. A block with a NaN does not come
    back finite.
    """
    raw = _bits(computed_once(in_blocks(values.detach().float())))
    sizes = raw & _SIZE
    sizes = sizes - (sizes == _EXPONENT).int()  # The largest float32 lies just below the infinity.
    header = computed_once(_header(raw, sizes))
    mantissa = (header >> _LAYOUT) & 7
    unit = _floats(header & _EXPONENT)
    is_signed = header >> 31  # All of its bits are alike.
    # On this scale the subnormal codes end at 4.
    first_code = _power_of_two(2 - mantissa)
    spread = _bits(_floats(sizes) * computed_once(first_code / unit))
    is_kept = sizes > ((_bits(unit * 0.5) - 1) & is_signed)
    spread = torch.where(is_kept, torch.maximum(spread, _bits(first_code) & ~is_signed), 0)
    # Those codes are evenly spaced, as the floats from 2 to 4 are, whose exponent is 0b10000000.
    subnormal = torch.add(unit.new_full((), 2), _floats(spread), alpha=0.5)
    bits = torch.maximum(spread, _bits(subnormal))
    # The code fills the highest byte, and the random bits lie just below it.
    chance = 1 << (BITS - 1) if random_bits is None else in_blocks(random_bits)
    word = ((bits << (mantissa + 1)) + chance) | (raw & (header & _SIGN))
    return shaped_like(word >> BITS, values), _floats(header)


def _bits(x: Tensor) -> Tensor:
    return bitcast(x, torch.int32)


def _floats(bits: Tensor) -> Tensor:
    return bitcast(bits, torch.float32)


def _power_of_two(exponent: Tensor) -> Tensor:
    return _floats((exponent + 127) << _FRACTION)


def _header(raw: Tensor, sizes: Tensor) -> Tensor:
    """The bits of each block's scale, from the bits of its values and of their sizes."""
    signed = ((raw ^ _SIGN).amax(1, keepdim=True) > 0).int()  # -0 does not count.
    unsigned = 1 - signed
    largest = _floats(sizes.amax(1, keepdim=True))
    # Zeros count only beside a sign. Taking 1 from each size wraps them around to the end.
    least_positive = (((sizes - 1) & _SIZE).amin(1, keepdim=True) + 1) & _SIZE
    smallest = _floats(torch.where(signed > 0, sizes.amin(1, keepdim=True), least_positive))
    span = torch.where(largest == 0, 0.0, largest / smallest)
    without_sign = (span <= 2.0**14).int() + (span <= 2.0**6).int() + (span <= 2.0**2).int()
    # A signed value may be near 0 by chance, so it needs fewer exact digits than a positive one.
    # Whether it cancels to exactly 0 depends on a last digit, which must not choose the layout.
    mantissa = 3 + signed * (span <= 2.0**10).int() + unsigned * without_sign
    exponents = (128 << unsigned) >> mantissa
    last_code = ((2 << mantissa) - 1).float() * _power_of_two(exponents - 2)
    least = (largest / last_code * 2).clamp(min=torch.finfo(torch.float32).tiny)
    scales = _floats(_bits(least) & _EXPONENT) * (1 + mantissa.float() / 8)
    return _bits(scales) | (signed << 31)
