"""Keeping the results of a pure update apart in memory, so that a caller may overwrite any."""

import contextlib
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch_private import inside_func_transform
from .._plan.plan import Plan
from .._rule.transformation import State
from .._trees.shards import local
from .._trees.structure import flatten, map_tensors

_STORAGE = Tensor.untyped_storage
_IS_SPARSE = operator.attrgetter("is_sparse")


def apart(
    plan: Plan, updates: list[Any], new: State, old: State, grads: Iterable[Any]
) -> tuple[list[Any], State]:
    """The results, with a copy of each tensor that would change along with another.

    A rule may return its gradient or the weights as new state, and its state as the update.
    """
    if torch.compiler.is_compiling():
        # `while_loop` and `cond` refuse results that share memory. Inductor drops these copies.
        return updates, map_tensors(torch.clone, new)
    of_caller = _memory_of([*grads, *plan.leaves.tensors])
    of_state = _memory_of(_tensors_in(plan, new) + _tensors_in(plan, old))
    if not of_state.isdisjoint(of_caller):
        new = map_tensors(lambda x: _outside(of_caller, x), new)
        of_state = _memory_of(_tensors_in(plan, new) + _tensors_in(plan, old))
    if not of_state.isdisjoint(_memory_of(updates)):
        updates = [_outside(of_state, update) for update in updates]
    return updates, new


def _tensors_in(plan: Plan, state: State) -> list[Any]:
    if plan.plain:
        return flatten(state).values
    tensors: list[Any] = []
    for held in state.values():
        if type(held) is dict:
            tensors += held.values()
        else:
            tensors.append(held)
    return tensors


def _memory_of(values: list[Any]) -> set[torch.UntypedStorage]:
    """The storages of the dense tensors. A step copies what it takes from a sparse one."""
    are_plain = set(map(type, values)) <= {Tensor, nn.Parameter} and not inside_func_transform()
    if are_plain:
        # A tensor that has outlived its transform is still a wrapper, and has no storage.
        with contextlib.suppress(NotImplementedError):
            return _storages(values)
    return _storages([_unwrapped(value) for value in values if isinstance(value, Tensor)])


def _storages(tensors: list[Tensor]) -> set[torch.UntypedStorage]:
    return set(map(_STORAGE, itertools.filterfalse(_IS_SPARSE, tensors)))


def _unwrapped(tensor: Tensor) -> Tensor:
    """The tensor that has the memory, beneath the wrappers of `torch.func` and of a DTensor."""
    shard = local(torch.func.debug_unwrap(tensor))
    plain: Tensor = torch.func.debug_unwrap(shard)
    return plain


def _outside(memory: set[torch.UntypedStorage], value: Any) -> Any:
    return value if memory.isdisjoint(_memory_of([value])) else value.clone()
