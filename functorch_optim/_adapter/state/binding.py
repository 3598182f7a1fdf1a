"""Handing `optimizer.state` to the engine, whatever has been done to it since the last step."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._engine.engine import Engine
from ..._engine.storage import Address
from ..._plan.plan import Plan
from ..groups.params import params_of
from .shared_memory import SharedState, is_shared
from .stored import StoredState
from .unlisted import Entries, Unlisted


class Binding:
    """Making one creates the missing state, and moves all of it to where the engine steps it.

    It then tells whether the optimizer's tensors are still those. It holds only shared ones.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, plan: Plan, engine: Engine, unlisted: Unlisted
    ) -> None:
        state = optimizer.state
        params = params_of(optimizer.param_groups)
        stored = StoredState(optimizer, plan, unlisted)
        addresses = engine.storage.addresses
        buffers = engine.bind(params, [stored.tensors[address] for address in addresses])
        self.plain = stored.plain
        self.shared: SharedState | None = None
        bound = dict(zip(addresses, buffers, strict=True))
        if state or stored.of_tree:
            self.shared = _keep_identities(bound, stored.tensors, params)
        stored.tensors.update(bound)

        # These are the leaves whose parameters have an entry from now on.
        self.holders = [
            leaf
            for leaf, param in enumerate(params)
            if param.requires_grad or not plan.frozen[leaf] or state.get(param)
        ]
        _write_entries(optimizer, unlisted, stored, self.holders)
        for leaf in self.holders:
            _drop_replaced_keys(state[params[leaf]], stored, leaf)

        stepped = set()
        for (owner, key), tensor in bound.items():
            if owner is not None and key not in stored.forms[owner].anchors:
                stepped.add(id(tensor))
        self._key_ids = list(map(id, state))
        self._keys_are_params = [isinstance(key, Tensor) for key in state]
        values = self._values(state)
        self._are_watched = [id(value) in stepped for value in values]
        self._watches_all = all(self._are_watched)
        engine.storage.watch(params, list(itertools.compress(values, self._are_watched)))

    def holds(self, engine: Engine, params: Sequence[Tensor], state: Entries) -> bool:
        """It goes by the order of the dicts, because a lookup by parameter is slow."""
        try:
            values = self._values(state)
            if len(values) != len(self._are_watched) or list(map(id, state)) != self._key_ids:
                return False
            if not self._watches_all:
                values = list(itertools.compress(values, self._are_watched))
            return engine.holds(params, values)
        except TypeError:  # The state holds something that is not a tensor.
            return False

    def _values(self, state: Entries) -> list[Any]:
        """Other tools may keep anything under a key that is no parameter."""
        entries = itertools.compress(state.values(), self._keys_are_params)
        return list(itertools.chain.from_iterable(map(dict.values, entries)))


def _keep_identities(
    bound: dict[Address, Tensor], former: Mapping[Address, Tensor], params: Sequence[Tensor]
) -> SharedState | None:
    """As in torch, whoever holds a state tensor or a `state_dict()` goes on seeing the state.

    So `bound` gets the former tensor objects back, pointed at the engine's buffers. A tensor in
    shared memory must stay there, and is copied around each step instead.
    """
    taken = set(map(id, params))
    shared = []
    buffers = []
    for address, buffer in bound.items():
        old = former[address]
        if id(old) in taken:
            continue
        if is_shared(old) and not is_shared(buffer):
            shared.append(old)
            buffers.append(buffer)
            bound[address] = old
        elif _can_point_at(old, buffer):
            taken.add(id(old))
            old.data = buffer
            bound[address] = old
    return SharedState(shared, buffers) if shared else None


def _can_point_at(old: Tensor, buffer: Tensor) -> bool:
    are_plain = type(old) is Tensor and type(buffer) is Tensor
    are_alike = old.dtype == buffer.dtype and old.device == buffer.device
    return are_plain and are_alike and not (old.requires_grad or old.is_inference() or old.is_neg())


def _write_entries(
    optimizer: torch.optim.Optimizer,
    unlisted: Unlisted,
    stored: StoredState,
    holders: Sequence[int],
) -> None:
    """Put each tensor into its parameter's entry, or among the unlisted scalars."""
    state = optimizer.state
    params = params_of(optimizer.param_groups)
    unlisted.tree.update(stored.of_tree)
    for leaf in holders:
        if not state.get(params[leaf]):
            state[params[leaf]] = unlisted.new_entry({}, stored.records[leaf])
    entries: list[Any] = list(map(state.get, params))
    for (owner, key), tensor in stored.tensors.items():
        if owner is None:
            unlisted.tree[key] = tensor
        elif key in stored.forms[owner].anchors:
            stored.records[owner][key] = tensor, stored.forms[owner].anchors[key]
        else:
            entries[owner][key] = tensor
    unlisted.store(optimizer.param_groups, state, stored.records)


def _drop_replaced_keys(entry: dict[str, Any], stored: StoredState, leaf: int) -> None:
    """Remove the keys that are unlisted now, and those that were converted to another format."""
    for key in list(entry):
        is_unlisted = key in stored.tree_keys or key in stored.forms[leaf].anchors
        is_kept = key in stored.of_leaves[leaf] or (leaf, key) in stored.tensors
        if is_unlisted or not (is_kept or entry[key] is None):
            del entry[key]
