"""The engine's hold on parameters and state, and how it notices that a caller replaced them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._core.numerics import initial_scalar, working_dtype
from .._core.plan import Plan, members_of
from .._core.torch_private import copy_all
from .._core.trees import is_dtensor
from .blocks import standalone
from .layout import Layout
from .sharding import as_shard_of, local
from .sweep import operand_key

Address: TypeAlias = tuple[int | None, str]  # a leaf, or `None` for the tree, and a state key


def param_form(params: Sequence[Tensor]) -> list[Any]:
    """All that a layout depends on."""
    return [(p.shape, p.dtype, p.device, p.stride(), type(p)) for p in params]


def check_writable(plan: Plan, parts: Sequence[Tensor]) -> None:
    seen: dict[tuple[torch.device, int], str] = {}
    for name, part, frozen in zip(plan.leaves.names, parts, plan.site.frozen, strict=True):
        if frozen or not (part.numel() and part.data_ptr()):  # a meta tensor has no memory
            continue
        if any(
            size > 1 and not stride for size, stride in zip(part.shape, part.stride(), strict=True)
        ):
            raise ValueError(f"{name!r} is an expanded view, which cannot be written to. Clone it.")
        twin = seen.setdefault((part.device, part.data_ptr()), name)
        if twin != name:
            raise ValueError(
                f"{twin!r} and {name!r} share memory, so an in-place step would update it twice. "
                "List a tied weight once, as named_parameters() does."
            )


class Storage:
    def __init__(self, layout: Layout, tree_scalars: Sequence[str]) -> None:
        self._layout, plan = layout, layout.plan
        self.sharded = any(is_dtensor(param) for param in plan.leaves.tensors)
        self.scalars: dict[str, Tensor] = {}
        self.parts: list[Tensor] = []
        self.addresses: list[Address] = []
        for stage in plan.stages:
            for i in members_of(stage):
                names = (*plan.probe(stage, i), *stage.formula.leaf_scalars)
                self.addresses += [(i, stage.prefix + name) for name in names]
        self.addresses += [(None, key) for key in tree_scalars]
        self.bindings = 0
        self._pointers: list[int] | None = None

    def _pointers_of(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, map(local, tensors) if self.sharded else tensors))

    def holds(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> bool:
        """Whether these are the tensors of the last `bind`.

        A pointer cannot have been reused, because the memory behind it is kept alive here.
        """
        return self._pointers == self._pointers_of([*params, *state])

    def bind(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
        """Take over the state at `addresses`, and return the tensors that now hold it."""
        layout, plan = self._layout, self._layout.plan
        parts = [local(param).detach() for param in params]
        check_writable(plan, parts)
        self._pointers, self.parts, self.bindings = None, parts, self.bindings + 1
        plan.leaves.tensors[:] = [param.detach() for param in params]
        held = dict(zip(self.addresses, state, strict=True))
        taken = {part.data_ptr() for part in parts}
        for block, k in zip(layout.blocks, layout.kind_of, strict=True):
            found: dict[str, list[Tensor]] = {}
            for index, names in layout.state_names[k].items():
                for key in [operand_key(plan.stages[index], name) for name in names]:
                    found[key] = [self._part(held, (i, key), taken) for i in block.leaves]
            for key, homes in block.bind(parts, found).items():
                for i, home in zip(block.leaves, homes, strict=True):
                    held[i, key] = as_shard_of(home, params[i])
        self._bind_scalars(held)
        homes = [held[address] for address in self.addresses]
        self._pointers = self._pointers_of([*params, *homes])
        return homes

    def _part(
        self, held: dict[Address, Tensor], address: tuple[int, str], taken: set[int]
    ) -> Tensor:
        """This rank's part of a state tensor, in memory that nothing else of the step uses."""
        param = self._layout.plan.leaves.tensors[address[0]]
        dtype = working_dtype(param.dtype)
        if address[1].startswith("scratch/"):
            return torch.zeros_like(self.parts[address[0]], dtype=dtype)
        tensor = local(held[address], param).detach()
        dtype = dtype if tensor.is_floating_point() else tensor.dtype
        tensor = tensor.to(param.device, dtype, copy=tensor.data_ptr() in taken)
        taken.add(tensor.data_ptr())
        return tensor

    def _bind_scalars(self, held: dict[Address, Tensor]) -> None:
        plan = self._layout.plan
        scalars = {}
        for stage in plan.stages:
            for name, first in stage.formula.leaf_scalars.items():
                vector = initial_scalar(first, plan.device).repeat(len(plan.leaves.names))
                addresses = [(i, stage.prefix + name) for i in members_of(stage)]
                homes = [standalone(vector[i]) for i, _ in addresses]
                copy_all(homes, [held[address] for address in addresses])
                held.update(zip(addresses, homes, strict=True))
                scalars[stage.vector_key(name)] = vector
        firsts = plan.tree_scalars
        for leaf, key in self.addresses:
            if leaf is None:
                home = initial_scalar(firsts.get(key, 0.0), plan.device).copy_(held[None, key])
                scalars[key] = held[None, key] = home
        self.scalars = scalars
