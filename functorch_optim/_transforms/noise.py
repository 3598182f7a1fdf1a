"""Gradient noise, drawn by hashing counters: torch's generators cannot live in a pure state."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from .._core.fields import NonNegative, Range
from .._core.formula import LeafState, Scalars, Stepped
from .._core.numerics import safe_sqrt
from .._core.transformation import Rule

Seed = Annotated[int, Range(at_least=0, below=2**32)]


@dataclass(frozen=True)
class add_noise(Rule):
    """Add Gaussian noise of variance `eta / t^gamma`, where `t` counts from 1.

    The draws depend only on the state `noise_seed`, the leaf's name and `t`. So they are the same
    on every rank and after a resume, and torch's global generator is left alone.

    Args:
        eta: The first variance.
        gamma: How fast it falls.
        seed: The first value of `noise_seed`. Under `vmap`, give each member its own there.

    Examples:
        >>> tx = fo.chain(fo.add_noise(0.01, 0.55, seed=7), fo.sgd(0.1))

    Neelakantan et al., "Adding gradient noise improves learning for very deep networks", 2015.
    """

    eta: NonNegative
    gamma: NonNegative
    seed: Seed = 0

    elementwise = False  # a draw depends on its value's place in the leaf
    leaf_scalars = {"noise_step": 0, "noise_stream": 0}
    _unlisted = ("seed",)

    def _first_leaf_scalars(self, name: str) -> Mapping[str, float]:
        return {"noise_step": 0, "noise_stream": zlib.crc32(name.encode())}

    def _first_tree_scalars(self) -> Mapping[str, float]:
        return {"noise_seed": self.seed}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        step = s.noise_step + 1
        stream = _scrambled(_scrambled(s.noise_seed.long()) ^ s.noise_stream.long())
        first = _scrambled(stream ^ _scrambled(step.long()))
        second = _scrambled(first + stream + 1)
        # 24 bits each, which a float32 holds exactly.
        keys = {"key1": (first >> 8).to(step.dtype), "key2": (second >> 8).to(step.dtype)}
        return {"noise_step": step, "deviation": safe_sqrt(s.eta / step**s.gamma), **keys}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        places = torch.arange(grad.numel(), device=grad.device).view(grad.shape)
        bits = _scrambled(_scrambled(_scrambled(places) ^ s.key1.long()) ^ s.key2.long())
        uniform = ((bits >> 9).to(grad.dtype) + 0.5) / 2**22 - 1  # strictly between -1 and 1
        return grad + torch.erfinv(uniform) * (math.sqrt(2) * s.deviation), {}


def _scrambled(x: Tensor) -> Tensor:
    """A 32-bit hash. The multiplier is small enough that no int64 overflows."""
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return x ^ (x >> 16)
