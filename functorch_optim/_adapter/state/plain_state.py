"""The state of plain-function stages, whatever its structure, as entries of `optimizer.state`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._engine.storage import Address
from ..._plan.plan import Plan
from ..._rule.numerics import initial_scalar
from ..._trees.structure import Structure, flatten


class _Tree(NamedTuple):
    """One stage's state: where each of its leaves is stored, and what that was at first."""

    structure: Structure
    addresses: list[Address]
    kinds: list[Any]  # The class `Tensor` stands for a tensor, and anything else for itself.


class PlainStates:
    """Maps the trees of plain functions' state to flat entries, and back. It keeps no tensor.

    A leaf that sits under a parameter's name goes in that parameter's entry, and the rest with the
    tree's scalars. A number is stored as a tensor. Anything else, such as a string, is stored once
    it has changed.
    """

    def __init__(self) -> None:
        self._trees: dict[str, _Tree] = {}
        self._numeric: set[Address] = set()
        self._stored: set[Address] = set()
        self.tree_keys: set[str] = set()

    @classmethod
    def first(cls, plan: Plan) -> tuple["PlainStates", dict[Address, Tensor]]:
        """The mapping for a plan, and the first value of each entry."""
        params = [param.detach() for param in plan.leaves.tensors]
        leaf_named = {name: i for i, name in enumerate(plan.leaves.names) if not plan.frozen[i]}
        mapping = cls()
        firsts = {}
        for stage_key, state in plan.first_plain_states(params).items():
            flat = flatten(state)
            tree = _Tree(flat.structure, [], [])
            for path, value in zip(flat.numbered_paths, flat.values, strict=True):
                leaf = leaf_named.get(path[-1]) if path else None
                folders = path if leaf is None else path[:-1]
                key = "/".join([stage_key, *map(str, folders)])
                tree.addresses.append((leaf, key))
                tree.kinds.append(Tensor if isinstance(value, Tensor) else value)
                if isinstance(value, Tensor | int | float):
                    firsts[leaf, key] = _as_tensor(value)
                if leaf is None:
                    mapping.tree_keys.add(key)
            mapping._trees[stage_key] = tree
        mapping._numeric = set(firsts)
        return mapping, firsts

    def read(self, entries: Sequence[Any], of_tree: Mapping[str, Any]) -> dict[str, Any]:
        """Each stage's state, from the parameters' entries and the scalars of the tree."""
        states = {}
        for stage_key, tree in self._trees.items():
            values = []
            for (leaf, key), kind in zip(tree.addresses, tree.kinds, strict=True):
                entry = of_tree if leaf is None else entries[leaf]
                value = kind
                if key in entry:
                    self._stored.add((leaf, key))
                    value = entry[key]
                is_number = isinstance(kind, int | float) and not value.ndim
                values.append(value.item() if is_number else value)
            states[stage_key] = tree.structure.unflatten(values)
        return states

    def write(
        self, states: Mapping[str, Any], entries: Sequence[Any], of_tree: dict[str, Any]
    ) -> None:
        for stage_key, tree in self._trees.items():
            values = flatten(states[stage_key]).values
            for address, kind, value in zip(tree.addresses, tree.kinds, values, strict=True):
                leaf, key = address
                entry = of_tree if leaf is None else entries[leaf]
                if address in self._numeric:
                    entry[key] = _as_tensor(value)
                elif address in self._stored or not _is_same(value, kind):
                    entry[key] = value


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, bool):
        return torch.tensor(value)
    return initial_scalar(value, torch.device("cpu"))


def _is_same(value: Any, first: Any) -> bool:
    return value is first or (isinstance(value, str) and value == first)
