"""Random bits from hashing counters: torch's generators cannot live in a pure state."""

import zlib

import torch
from torch import Tensor

from .._compat.torch_private import is_traced
from .._trees.shards import first_position, local

RANDOM_KEY = "random key"  # among a stage's scalars, under a name that no rule can give to one
_SEED_DIGITS = 10
BITS = 24  # which a float32 holds exactly


def scrambled(x: Tensor) -> Tensor:
    """A 32-bit hash of int64 values. The multiplier is small enough that nothing overflows."""
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return x ^ (x >> 16)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def stream_of(name: str) -> int:
    """A number that tells one leaf, or one stage, from another, in every process."""
    return zlib.crc32(name.encode())


def seeded_stream(name: str, seed: int | Tensor, device: torch.device) -> int | Tensor:
    """The stream of a name that is followed by the seed's digits, also for a seed under `vmap`."""
    if not (isinstance(seed, Tensor) and is_traced()):
        stream: int = stream_of(f"{name}{int(seed) if isinstance(seed, Tensor) else seed}")
        return stream
    # A CRC is linear: each digit flips the same bits, whatever the other digits are.
    seed = seed.reshape(()).to(device, torch.int64)
    of_zeros: Tensor = torch.zeros_like(seed) + stream_of(name + "0")
    flipped: Tensor = torch.zeros_like(seed)
    for place in range(_SEED_DIGITS):
        zeros = "0" * place
        of_zeros = torch.where(seed >= 10**place, stream_of(f"{name}0{zeros}"), of_zeros)
        digit = seed // 10**place % 10
        for bit in range(4):
            flips = stream_of(f"{1 << bit}{zeros}") ^ stream_of(f"0{zeros}")
            flipped = flipped ^ ((digit >> bit) & 1) * flips
    return of_zeros ^ flipped


def step_keys(leaves: Tensor, stage: int | Tensor, count: Tensor) -> Tensor:
    """One key for each leaf at this step, from the streams of the leaves and of the stage."""
    return scrambled(scrambled((count & 0xFFFFFFFF) ^ stage) ^ leaves) >> (32 - BITS)


def positions_in(tensor: Tensor) -> Tensor:
    """Each element's place in the flattened tensor, whatever its order in memory is."""
    places = torch.arange(tensor.numel(), dtype=torch.int32, device=tensor.device)
    return places.view(tensor.shape)


def as_int32(number: int) -> int:
    """The number's last 32 bits."""
    return (number + 2**31) % 2**32 - 2**31


def element_bits(positions: Tensor, key: Tensor, draw: int) -> Tensor:
    """`BITS` random bits for each int32 position. `draw` tells a step's draws apart.

    The products wrap around, which halves the cost of `scrambled`.
    """
    offset = key.to(torch.int32) * 0x2545F491 + as_int32(draw * 0x9E3779B9)
    x = positions * 0x7FEB352D + offset * 0x7FEB352D  # All draws share the first product.
    x = (x ^ ((x >> 15) & 0x1FFFF)) * as_int32(0x846CA68B)
    bits: Tensor = (x >> (32 - BITS)) & (2**BITS - 1)
    return bits


def bits_like(leaf: Tensor, key: Tensor, draw: int) -> Tensor:
    """`element_bits` for a whole leaf, or for this rank's shard of it."""
    shard = local(leaf)
    positions = positions_in(shard) + as_int32(first_position(leaf))
    return element_bits(positions, key.to(shard.device), draw)


def uniform(bits: Tensor) -> Tensor:
    """What `element_bits` gave, as float32 values in [0, 1)."""
    return bits.to(torch.float32) * 2.0**-BITS
