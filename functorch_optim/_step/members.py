"""The state of the members of a `vmap`, as in an ensemble."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat.any_member import shared_if_equal
from .._rule.transformation import State
from .._trees.pairs import is_inexact
from .._trees.structure import map_tensors


def batched_like(old: Tensor, new: Tensor) -> Tensor:
    """`new`, batched wherever `old` is.

    `vmap` returns any other tensor expanded, so that all members would share one cell of memory.
    """
    return new + old.new_zeros((), dtype=torch.bool).to(new.device)


def for_each_member(state: State, params: Sequence[Tensor]) -> State:
    """The state, batched wherever a parameter is."""
    batched = torch.zeros((), device=params[0].device if params else None)
    for param in params:
        batched = batched_like(param, batched)
    return map_tensors(lambda x: batched_like(batched, x), state)


def with_shared_counts(state: State) -> State:
    """The state with one value for each count in which the members agree, for Python to read."""
    return map_tensors(lambda x: x if x.ndim or is_inexact(x) else shared_if_equal(x), state)
