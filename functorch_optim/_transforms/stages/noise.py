"""Gradient noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._precision.random_bits import scrambled, stream_of
from ..._rule.fields import NonNegative, Seed
from ..._rule.numerics import safe_sqrt
from ..._rule.promise import traceable
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars


@traceable
@dataclass(frozen=True)
class add_noise(Rule):
    """Add Gaussian noise of variance `eta / t^gamma`, where `t` counts from 1.

    The draws depend only on the state `noise_seed`, the leaf's name and `t`. So they are the same
    on every rank and after a resume, and torch's global generator is left alone.

    Args:
        eta: The first variance.
        gamma: How fast it falls.
        seed: The first value of `noise_seed`. Two noise stages of a chain need different seeds.

    Examples:
        >>> tx = fo.chain(fo.add_noise(0.01, 0.55, seed=7), fo.sgd(0.1))
    """

    eta: NonNegative
    gamma: NonNegative
    seed: Seed = 0

    elementwise = False  # a draw depends on its element's place in the leaf
    takes_complex = True
    leaf_scalars = {"noise_step": 0, "noise_stream": 0}

    def init_leaf_scalars(self, name: str) -> Mapping[str, float]:
        return {"noise_step": 0, "noise_stream": stream_of(name)}

    def init_tree_scalars(self) -> Mapping[str, float | Tensor]:
        return {"noise_seed": self.seed}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        step = s.noise_step + 1
        first, second = noise_keys(s.noise_seed.long(), s.noise_stream.long(), step.long())
        keys = {"key1": first.to(step.dtype), "key2": second.to(step.dtype)}
        return {"noise_step": step, "deviation": safe_sqrt(s.eta / step**s.gamma), **keys}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad + gaussian(grad, s.key1.long(), s.key2.long(), s.deviation), {}


def noise_keys(seed: Tensor, leaf: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """Two keys for one leaf's draws at one step. Each has 24 bits, which a float32 holds."""
    stream = scrambled(scrambled(seed) ^ leaf)
    first = scrambled(stream ^ scrambled(step))
    return first >> 8, scrambled(first + stream + 1) >> 8


def gaussian(like: Tensor, key1: Tensor, key2: Tensor, deviation: Tensor | float) -> Tensor:
    places = torch.arange(like.numel(), device=like.device).view(like.shape)
    bits = scrambled(scrambled(scrambled(places) ^ key1) ^ key2)
    uniform = ((bits >> 9).to(like.dtype) + 0.5) / 2**22 - 1  # strictly between -1 and 1
    return torch.erfinv(uniform) * (math.sqrt(2) * deviation)
