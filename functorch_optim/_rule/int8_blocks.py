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
_HALF = 126 << _FRACTION  # These are the bits of 0.5.


def scales_shape(shape: torch.Size) -> torch.Size:
    """Where no block spans two rows, the scales have the tensor's rows, and are sharded like it."""
    if fills_rows(shape):
        return torch.Size([shape[0], math.prod(shape[1:]) // BLOCK])
    return torch.Size([-(-math.prod(shape) // BLOCK)])


def fills_rows(shape: torch.Size) -> bool:
    return len(shape) > 1 and math.prod(shape[1:]) % BLOCK == 0


def in_blocks(tensor: Tensor) -> Tensor:
    spare = -tensor.numel() % BLOCK
    flat = tensor.reshape(-1)
    return (torch.nn.functional.pad(flat, (0, spare)) if spare else flat).view(-1, BLOCK)


def shaped_like(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.reshape(-1)[: like.numel()].view(like.shape)


def decoded(codes: Tensor, scales: Tensor) -> Tensor:
    """The values in float32."""
    header = _bits(scales.reshape(-1, 1))
    mantissa, unit = (header >> _LAYOUT) & 7, bitcast(header & _EXPONENT, torch.float32)
    byte = in_blocks(codes).float().int()  # Inductor widens to int32 one value at a time
    size = byte & (255 - ((header >> 24) & 128))
    exponent = ((size >> mantissa) - 1).clamp(min=0)
    minus = (byte & header) >> 31  # masks and shifts, because each `where` costs several of them
    units = (((size - (exponent << mantissa)) ^ minus) - minus).float() * (1 << exponent).float()
    return shaped_like(units * unit, codes)


def encoded(values: Tensor, random_bits: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes, still in int32, and a column of scales.

    It rounds without bias, or else to the nearest code. But a value below half of code 1 becomes 0,
    because rounding it up would multiply its step. A positive value among no negative ones never
    becomes 0, because a step may divide by it. A block with an infinity or a NaN does not come back
    finite.
    """
    blocks = computed_once(in_blocks(values.detach().float()))
    sizes = blocks.abs()
    signed = (sizes - blocks).sum(1, keepdim=True) > 0  # a minimum costs four times as much
    mantissa, unit = map(computed_once, _layout(sizes, signed))
    scales = unit * (1 + mantissa.float() / 8)
    scales, per_unit = computed_once(torch.where(signed, -scales, scales)), computed_once(1 / unit)
    units, normal = sizes * per_unit, (1 << mantissa).float()
    # Below `normal`, codes are evenly spaced, as they are in the octave that this moves them to.
    bits = torch.maximum(_bits(units), _bits((units + normal) * 0.5))
    chance = 1 << (BITS - 1) if random_bits is None else in_blocks(random_bits)
    carry, dropped = chance >> (mantissa + (BITS - _FRACTION)), _FRACTION - mantissa
    size = ((bits + carry) >> dropped) - ((126 + mantissa) << mantissa)
    size = size & ((_HALF - 1 - _bits(units)) >> 31)
    size = torch.maximum(size, torch.minimum(_bits(sizes), (_bits(scales) >> 31) + 1))
    codes = (size ^ (~((_bits(blocks) & _bits(scales)) >> 24) & 128)) - 128
    return shaped_like(codes, values), scales


def _bits(x: Tensor) -> Tensor:
    return bitcast(x, torch.int32)


def _layout(sizes: Tensor, signed: Tensor) -> tuple[Tensor, Tensor]:
    """For each block, the bits of its mantissas and the value of code 1."""
    largest = sizes.amax(1, keepdim=True)
    span = largest / torch.where(sizes > 0, sizes, math.inf).amin(1, keepdim=True)
    without_sign = (span <= 2.0**14).int() + (span <= 2.0**6).int() + (span <= 2.0**2).int()
    # A signed value may be near 0 by chance, so it needs fewer exact digits than a positive one.
    # Whether it cancels to exactly 0 depends on a last digit, which must not choose the layout.
    with_sign = (span <= 2.0**10) & (sizes.sign().sum(1, keepdim=True) == BLOCK)
    mantissa = 3 + torch.where(signed, with_sign.int(), without_sign)
    exponents = (256 - 128 * signed.int()) >> mantissa
    last_code = ((2 << mantissa) - 1).float() * (1 << (exponents - 2)).float()
    least = (largest / last_code * 2).clamp(min=torch.finfo(torch.float32).tiny)
    return mantissa, bitcast(_bits(least) & _EXPONENT, torch.float32)
