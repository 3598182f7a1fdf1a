"""What state a rule keeps for a leaf, found by asking `init_leaf` about the leaf's real shape."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._rule.numerics import promote, working_dtype
from .._rule.rule import Rule
from .draws import WithoutDraws


class StateSpec(NamedTuple):
    """The shape and dtype of one state tensor. They never change."""

    shape: torch.Size
    dtype: torch.dtype


Specs: TypeAlias = Mapping[str, StateSpec]


def has_leaf_state(rule: Rule) -> bool:
    return type(rule).init_leaf is not Rule.init_leaf


def state_specs(rule: Rule, param: Tensor) -> Specs:
    """It draws no random number, and allocates no memory unless `init_leaf` reads values."""
    dtype = working_dtype(param.dtype)
    if torch.compiler.is_compiling():
        return _specs(rule.init_leaf(torch.empty(param.shape, dtype=dtype, device="meta")))
    with WithoutDraws():
        try:
            with torch.device("meta"):
                state = rule.init_leaf(torch.empty(param.shape, dtype=dtype))
        except Exception:  # It may need values, which a meta tensor lacks.
            state = rule.init_leaf(promote(param.detach()))
    return _specs(state)


def _specs(state: Mapping[str, Tensor]) -> Specs:
    if not (isinstance(state, Mapping) and all(isinstance(t, Tensor) for t in state.values())):
        raise ValueError("init_leaf must return a dict of tensors. Put counts in leaf_scalars.")
    return {key: StateSpec(tensor.shape, tensor.dtype) for key, tensor in state.items()}
