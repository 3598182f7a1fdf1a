"""The state of plain-function stages, whatever its structure, as entries of `optimizer.state`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from .._core.numerics import initial_scalar
from .._core.plan import Plan
from .._engine.storage import Address


def _as_tensor(leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf
    return (
        torch.tensor(leaf) if isinstance(leaf, bool) else initial_scalar(leaf, torch.device("cpu"))
    )


class PlainStates:
    """A leaf that sits under a parameter's name goes in that parameter's entry, the rest in all."""

    def __init__(self, plan: Plan) -> None:
        params = [param.detach() for param in plan.leaves.tensors]
        places = {name: i for i, name in enumerate(plan.leaves.names)}
        self._trees: dict[str, tuple[Any, list[Address | None], list[Any]]] = {}
        self.firsts: dict[Address, Tensor] = {}
        for key, state in plan.first_plain_states(params).items():
            paths, leaves, spec = optree.tree_flatten_with_path(state)
            addresses: list[Address | None] = []
            for path, leaf in zip(paths, leaves, strict=True):
                if not isinstance(leaf, Tensor | int | float):
                    addresses.append(None)  # a constant, which `init` gives again
                    continue
                owner = places.get(path[-1]) if path else None
                owner = None if owner is None or plan.site.frozen[owner] else owner
                folders = path if owner is None else path[:-1]
                addresses.append((owner, "/".join([key, *map(str, folders)])))
                self.firsts[owner, "/".join([key, *map(str, folders)])] = _as_tensor(leaf).clone()
            self._trees[key] = (
                spec,
                addresses,
                [Tensor if isinstance(x, Tensor) else x for x in leaves],
            )

    def read(self, entries: Sequence[Any], shared: Mapping[str, Tensor]) -> dict[str, Any]:
        states = {}
        for key, (spec, addresses, kinds) in self._trees.items():
            leaves = []
            for address, kind in zip(addresses, kinds, strict=True):
                if address is None:
                    leaves.append(kind)
                else:
                    tensor = (shared if address[0] is None else entries[address[0]])[address[1]]
                    leaves.append(tensor if kind is Tensor or tensor.ndim else tensor.item())
            states[key] = optree.tree_unflatten(spec, leaves)
        return states

    def tensors(self, states: Mapping[str, Any]) -> Iterator[tuple[Address, Tensor]]:
        for key, (_, addresses, _) in self._trees.items():
            for address, leaf in zip(addresses, optree.tree_leaves(states[key]), strict=True):
                if address is not None:
                    yield address, _as_tensor(leaf)
