"""The state of plain-function stages, whatever its structure, as entries of `optimizer.state`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._engine.storage import Address
from .._plan.plan import Plan
from .._rule.numerics import initial_scalar
from .._trees.structure import Structure, flatten


def _as_tensor(leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf
    return (
        torch.tensor(leaf) if isinstance(leaf, bool) else initial_scalar(leaf, torch.device("cpu"))
    )


class PlainStates:
    """Maps the trees of plain functions' state to flat entries, and back.

    A leaf that sits under a parameter's name goes in that parameter's entry, and the rest with the
    tree's scalars.
    A number is stored as a tensor. Anything else, such as a string, is stored once it has changed.
    """

    def __init__(self) -> None:
        self._trees: dict[str, tuple[Structure, list[Address], list[Any]]] = {}
        self._numeric: set[Address] = set()
        self._stored: set[Address] = set()
        self.shared_keys: set[str] = set()

    @classmethod
    def first(cls, plan: Plan) -> tuple["PlainStates", dict[Address, Tensor]]:
        """The mapping for a plan, which keeps no tensor, and the first value of each entry."""
        params = [param.detach() for param in plan.leaves.tensors]
        places = {name: i for i, name in enumerate(plan.leaves.names) if not plan.frozen[i]}
        mapping, firsts = cls(), {}
        for key, state in plan.first_plain_states(params).items():
            flat = flatten(state)
            addresses: list[Address] = []
            for path, leaf in zip(flat.numbered_paths, flat.values, strict=True):
                owner = places.get(path[-1]) if path else None
                folders = path if owner is None else path[:-1]
                addresses.append((owner, "/".join([key, *map(str, folders)])))
                if _is_numeric(leaf):
                    firsts[addresses[-1]] = _as_tensor(leaf)
            kinds = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in flat.values]
            mapping._trees[key] = flat.structure, addresses, kinds
            mapping.shared_keys |= {name for owner, name in addresses if owner is None}
        mapping._numeric = set(firsts)
        return mapping, firsts

    def read(self, entries: Sequence[Any], shared: Mapping[str, Any]) -> dict[str, Any]:
        states = {}
        for key, (structure, addresses, kinds) in self._trees.items():
            leaves = []
            for (owner, name), kind in zip(addresses, kinds, strict=True):
                entry = shared if owner is None else entries[owner]
                if name in entry:
                    self._stored.add((owner, name))
                held = entry[name] if name in entry else entry.get(name, kind)
                is_number = kind is not Tensor and _is_numeric(kind) and not held.ndim
                leaves.append(held.item() if is_number else held)
            states[key] = structure.unflatten(leaves)
        return states

    def write(
        self, states: Mapping[str, Any], entries: Sequence[Any], shared: dict[str, Any]
    ) -> None:
        for key, (_, addresses, kinds) in self._trees.items():
            for address, kind, leaf in zip(
                addresses, kinds, flatten(states[key]).values, strict=True
            ):
                entry = shared if address[0] is None else entries[address[0]]
                if address in self._numeric:
                    entry[address[1]] = leaf if type(leaf) is Tensor else _as_tensor(leaf)
                elif address in self._stored or not _is_same(leaf, kind):
                    entry[address[1]] = leaf


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | int | float)


def _is_same(leaf: Any, first: Any) -> bool:
    return leaf is first or (isinstance(leaf, str) and leaf == first)
