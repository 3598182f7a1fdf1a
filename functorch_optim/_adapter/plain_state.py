"""The state of plain-function stages, whatever its structure, as entries of `optimizer.state`."""

from collections.abc import Iterator, Mapping, Sequence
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

    A leaf that sits under a parameter's name goes in that parameter's entry, and the rest in all.
    A number is stored as a tensor. Anything else, such as a string, is stored once it has changed.
    """

    def __init__(self, plan: Plan) -> None:
        params = [param.detach() for param in plan.leaves.tensors]
        places = {name: i for i, name in enumerate(plan.leaves.names) if not plan.frozen[i]}
        self._trees: dict[str, tuple[Structure, list[Address], list[Any]]] = {}
        self.firsts: dict[Address, Tensor] = {}
        for key, state in plan.first_plain_states(params).items():
            flat = flatten(state)
            addresses: list[Address] = []
            for path, leaf in zip(flat.numbered_paths, flat.values, strict=True):
                owner = places.get(path[-1]) if path else None
                folders = path if owner is None else path[:-1]
                addresses.append((owner, "/".join([key, *map(str, folders)])))
                if _is_numeric(leaf):
                    self.firsts[addresses[-1]] = _as_tensor(leaf)
            kinds = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in flat.values]
            self._trees[key] = flat.structure, addresses, kinds
        self._stored: set[Address] = set(self.firsts)

    def read(self, entries: Sequence[Any], shared: Mapping[str, Any]) -> dict[str, Any]:
        states = {}
        for key, (structure, addresses, kinds) in self._trees.items():
            leaves = []
            for (owner, name), kind in zip(addresses, kinds, strict=True):
                entry = shared if owner is None else entries[owner]
                if name in entry:
                    self._stored.add((owner, name))
                held = entry.get(name, kind)
                leaves.append(held.item() if _is_numeric(kind) and not held.ndim else held)
            states[key] = structure.unflatten(leaves)
        return states

    def entries(self, states: Mapping[str, Any]) -> Iterator[tuple[Address, Any]]:
        for key, (_, addresses, kinds) in self._trees.items():
            for address, kind, leaf in zip(
                addresses, kinds, flatten(states[key]).values, strict=True
            ):
                if address in self.firsts:
                    yield address, _as_tensor(leaf)
                elif address in self._stored or not _is_same(leaf, kind):
                    yield address, leaf


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | int | float)


def _is_same(leaf: Any, first: Any) -> bool:
    return leaf is first or (isinstance(leaf, str) and leaf == first)
