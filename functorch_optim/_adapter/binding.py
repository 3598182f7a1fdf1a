"""Handing `optimizer.state` to the engine, whatever has been done to it since the last step."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checkpoint.functional import check_shape
from .._checkpoint.matching import orphaned_tree_keys
from .._compat.torch_keys import TORCH_SCALARS
from .._engine.engine import Engine
from .._engine.storage import Address
from .._plan.plan import Plan
from .._rule.numerics import initial_scalar
from .plain_state import PlainStates
from .shared_memory import SharedState, is_shared
from .ungrouped import params_of
from .unlisted import Entries, LeafForm, Record, Unlisted, leaf_forms, listed


class StoredState(NamedTuple):
    """An optimizer's state as a plan needs it."""

    found: dict[Address, Tensor]  # Each tensor, or its first value if the optimizer has none.
    held: list[dict[str, Any]]  # All that the optimizer has for each parameter.
    tree: dict[str, Any]  # All that it has for the whole tree.
    tree_keys: set[str]
    anchors: list[Mapping[str, str | None]]  # Each leaf's unlisted keys.
    plain: PlainStates | None


def stored_state(optimizer: torch.optim.Optimizer, plan: Plan, unlisted: Unlisted) -> StoredState:
    """Read the state, and change nothing."""
    groups, state = optimizer.param_groups, optimizer.state
    plain, plain_firsts = PlainStates.first(plan) if plan.plain else (None, {})
    tree_keys = {*plan.tree_scalars, *(plain.shared_keys if plain else ())}
    held = [
        {key: tensor for key, (tensor, _) in record.items()} | listed(state.get(param))
        for param, record in zip(params_of(groups), unlisted.records(groups, state), strict=True)
    ]
    held = [plan.in_own_formats(i, own) if own else own for i, own in enumerate(held)]
    given = {key: own[key] for own in reversed(held) for key in tree_keys & own.keys()}
    tree = unlisted.tree_for(state) | given
    for key in orphaned_tree_keys(plan, held):
        tree.pop(key, None)
    forms = leaf_forms(plan)
    found = _found(plan, forms, held, tree, plain_firsts)
    return StoredState(found, held, tree, tree_keys, [form.unlisted for form in forms], plain)


class Binding:
    """Making one creates the missing state, and moves all of it to where the engine steps it.

    It then tells whether the optimizer's tensors are still those. It holds only shared ones.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, plan: Plan, engine: Engine, unlisted: Unlisted
    ) -> None:
        groups, state, addresses = optimizer.param_groups, optimizer.state, engine.storage.addresses
        params, records = params_of(groups), unlisted.records(groups, state)
        found, held, tree, tree_keys, anchors, self.plain = stored_state(optimizer, plan, unlisted)
        buffers = engine.bind(params, [found[address] for address in addresses])
        taken, stepped = set(map(id, params)), bool(state or tree)
        shared: tuple[list[Tensor], list[Tensor]] = [], []
        for address, buffer in zip(addresses, buffers, strict=True):
            old = found[address]
            if stepped and is_shared(old) and not is_shared(buffer) and id(old) not in taken:
                shared[0].append(old)
                shared[1].append(buffer)
            else:
                found[address] = _in_the_same_object(old, buffer, taken) if stepped else buffer
        self.shared = SharedState(*shared) if shared[0] else None

        unlisted.tree.update(tree)
        self.holders = _holders(plan, params, state)
        _store(optimizer, unlisted, records, self.holders, anchors, found)
        for i in self.holders:
            entry = state[params[i]]
            converted = {
                key for key in listed(entry).keys() - held[i].keys() if (i, key) not in found
            }
            for key in (tree_keys | anchors[i].keys() | converted) & entry.keys():
                del entry[key]

        watched = {
            id(found[i, key]) for i, key in addresses if i is not None and key not in anchors[i]
        }
        self._keys, self._are_own = list(map(id, state)), [isinstance(k, Tensor) for k in state]
        values = self._values(state)
        self._watched = [id(value) in watched for value in values]
        self._watches_all = all(self._watched)
        engine.storage.watch(params, list(itertools.compress(values, self._watched)))

    def holds(self, engine: Engine, params: Sequence[Tensor], state: Entries) -> bool:
        """It goes by the order of the dicts, because a lookup by parameter is slow."""
        try:
            values = self._values(state)
            if len(values) != len(self._watched) or list(map(id, state)) != self._keys:
                return False
            if not self._watches_all:
                values = list(itertools.compress(values, self._watched))
            return engine.holds(params, values)
        except TypeError:  # The state holds something that is not a tensor.
            return False

    def _values(self, state: Entries) -> list[Any]:
        """Other tools may keep anything under a key that is no parameter."""
        entries = itertools.compress(state.values(), self._are_own)
        return list(itertools.chain.from_iterable(map(dict.values, entries)))


def _holders(plan: Plan, params: Sequence[Tensor], state: Entries) -> list[int]:
    """The parameters that have an entry from now on."""
    return [
        i
        for i, param in enumerate(params)
        if param.requires_grad or not plan.frozen[i] or state.get(param)
    ]


def _store(
    optimizer: torch.optim.Optimizer,
    unlisted: Unlisted,
    records: list[Record],
    holders: Sequence[int],
    anchors: Sequence[Mapping[str, str | None]],
    found: Mapping[Address, Tensor],
) -> None:
    """Put each tensor into its parameter's entry, or among the unlisted scalars."""
    groups, state = optimizer.param_groups, optimizer.state
    params = params_of(groups)
    for i in [i for i in holders if not state.get(params[i])]:
        state[params[i]] = unlisted.new_entry({}, records[i])
    entries: list[Any] = list(map(state.get, params))
    for (leaf, key), tensor in found.items():
        if leaf is None:
            unlisted.tree[key] = tensor
        elif key in anchors[leaf]:
            records[leaf][key] = tensor, anchors[leaf][key]
        else:
            entries[leaf][key] = tensor
    unlisted.store(groups, state, records)


def _found(
    plan: Plan,
    forms: Sequence[LeafForm],
    held: Sequence[dict[str, Any]],
    tree: dict[str, Any],
    plain_firsts: dict[Address, Tensor],
) -> dict[Address, Tensor]:
    """The state at each address: what the optimizer has, or else the first value."""
    found: dict[Address, Tensor] = {}

    def take(leaf: int | None, key: str, shape: torch.Size, first: Any) -> None:
        value = (tree if leaf is None else held[leaf]).get(key)
        tensor = found[leaf, key] = first if value is None else torch.as_tensor(value)
        if tensor.shape != shape:
            owner = "the tree" if leaf is None else repr(plan.leaves.names[leaf])
            check_shape(f"The state {key!r} of {owner}", tensor, shape)

    # In the pure order, and only where needed: `init_leaf` may draw random numbers.
    leaves = [i for i in plan.leaves.pure_order() if not plan.frozen[i]]
    lacking = [i for i in leaves if not forms[i].specs.keys() <= held[i].keys()]
    firsts = plan.first_leaf_states({i: plan.leaves.tensors[i].detach() for i in lacking})
    for leaf in lacking:
        _add_counts(plan, leaf, held[leaf])
    for leaf in leaves:
        own = firsts.pop(leaf, {})
        for key, spec in forms[leaf].specs.items():
            take(leaf, key, spec.shape, own.get(key))
    for key, value in plan.tree_scalars.items():
        take(None, key, torch.Size(), initial_scalar(value, plan.device))
    for address, first in plain_firsts.items():
        take(*address, first.shape, first)
        found[address] = found[address].to(first.device)
    return found


def _add_counts(plan: Plan, leaf: int, held: dict[str, Any]) -> None:
    """A buffer that was put there without its count, as torch's SGD has it, has been stepped."""
    for stage in plan.route(leaf) if held else ():
        if any(stage.prefix + key in held for key in plan.state_specs(stage, leaf)):
            counts = [name for name, first in stage.rule.leaf_scalars.items() if type(first) is int]
            for key in {stage.prefix + name for name in counts} - TORCH_SCALARS:
                held.setdefault(key, 1)


def _in_the_same_object(old: Tensor, buffer: Tensor, taken: set[int]) -> Tensor:
    """As in torch, whoever holds a state tensor or a `state_dict()` goes on seeing the state."""
    alike = type(old) is type(buffer) is Tensor and (old.dtype, old.device) == (
        buffer.dtype,
        buffer.device,
    )
    if not alike or id(old) in taken or old.requires_grad or old.is_inference() or old.is_neg():
        return buffer
    taken.add(id(old))
    old.data = buffer
    return old
