"""Random bits from hashing counters: torch's generators cannot live in a pure state."""

from torch import Tensor


def scrambled(x: Tensor) -> Tensor:
    """A 32-bit hash of int64 values. The multiplier is small enough that nothing overflows."""
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return x ^ (x >> 16)
