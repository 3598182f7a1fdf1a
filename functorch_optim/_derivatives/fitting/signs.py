"""Signs without a pattern. A generator would disturb the user's draws, and `vmap` refuses one."""

import torch
from torch import Tensor


def scrambled_signs(probe: int, like: Tensor) -> Tensor:
    """A vector of 1 and -1. Each odd probe is the opposite of the one before it.

    One of two opposite probes can always leave a bound.
    """
    places = torch.arange(1, len(like) + 1, device=like.device)
    scrambled = places * (probe // 2 * 7919 + 40503) % 65537
    bits = (scrambled * scrambled // 256 + probe) % 2
    return (2 * bits - 1).to(like.dtype)
