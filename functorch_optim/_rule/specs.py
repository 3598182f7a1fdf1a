"""What state a rule keeps for a leaf, found by asking `init_leaf` about the leaf's real shape."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .numerics import promote, working_dtype
from .rule import Rule, identity_of


class StateSpec(NamedTuple):
    """The shape and dtype of one state tensor. They never change."""

    shape: torch.Size
    dtype: torch.dtype


Specs: TypeAlias = Mapping[str, StateSpec]
_MOST = 4096
_of_builtins: dict[Hashable, Specs] = {}


def has_leaf_state(rule: Rule) -> bool:
    return type(rule).init_leaf is not Rule.init_leaf


def state_specs(rule: Rule, param: Tensor) -> Specs:
    """It allocates no memory and draws no random number, unless `init_leaf` reads values."""
    dtype = working_dtype(param.dtype)
    if torch.compiler.is_compiling():
        return _specs(rule.init_leaf(torch.empty(param.shape, dtype=dtype, device="meta")))
    if not rule._is_builtin:  # it may answer differently another time
        return _ask(rule, param)
    key = identity_of(rule), param.shape, dtype
    if key not in _of_builtins:
        if len(_of_builtins) >= _MOST:
            _of_builtins.clear()
        _of_builtins[key] = _ask(rule, param)
    return _of_builtins[key]


def _ask(rule: Rule, param: Tensor) -> Specs:
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                dtype = working_dtype(param.dtype)
                state = rule.init_leaf(torch.empty(param.shape, dtype=dtype))
        except Exception:  # it may need values, which a meta tensor lacks
            state = rule.init_leaf(promote(param.detach()))
    return _specs(state)


def _specs(state: Mapping[str, Tensor]) -> Specs:
    if not (isinstance(state, Mapping) and all(isinstance(t, Tensor) for t in state.values())):
        raise ValueError("init_leaf must return a dict of tensors. Put counts in leaf_scalars.")
    return {key: StateSpec(tensor.shape, tensor.dtype) for key, tensor in state.items()}
