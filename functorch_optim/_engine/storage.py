"""The engine's hold on parameters and state. It points into their memory, and owns none of it."""

import bisect
import itertools
import operator
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from .._compat.torch_private import copy_all, is_efficient_zero, non_owning
from .._plan.plan import Plan
from .._rule.numerics import initial_scalar, scalar_dtype
from .._trees.leaves import is_dtensor
from .._trees.pairs import as_pairs
from .._trees.shards import as_shard_of, local
from .blocks import Grads
from .bundles import Block
from .distributed.owners import Deal
from .layout import Layout
from .pieces import SCRATCH_PREFIX
from .presence import Presence
from .strides import require_memory, standalone
from .watch import Watch

Item = TypeVar("Item")
Address: TypeAlias = tuple[int | None, str]  # A leaf, or `None` for the tree, and a state key.


def check_writable(plan: Plan, shards: Sequence[Tensor]) -> None:
    seen: dict[tuple[torch.device, int], str] = {}
    for name, shard, frozen in zip(plan.leaves.names, shards, plan.frozen, strict=True):
        if not frozen and type(shard) is Tensor:
            require_memory(shard, repr(name))
        if frozen or not (shard.numel() and shard.data_ptr()):  # A meta tensor has no memory.
            continue
        if 0 in (strides := shard.stride()) and any(
            size > 1 and not step for size, step in zip(shard.shape, strides, strict=True)
        ):
            raise ValueError(f"{name!r} is an expanded view, which cannot be written to. Clone it.")
        twin = seen.setdefault((shard.device, shard.data_ptr()), name)
        if twin != name:
            raise ValueError(
                f"{twin!r} and {name!r} share memory, so an in-place step would update it twice. "
                "List a tied weight once, as named_parameters() does."
            )


def in_memory(tensor: Tensor) -> Tensor:
    """The tensor with its values where a compiled kernel looks: autograd has two lazy forms."""
    if is_efficient_zero(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


class Extents:
    """The memory behind some tensors, to tell whether another tensor lies in it."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        storages = [tensor.untyped_storage() for tensor in tensors if tensor.data_ptr()]
        spans = sorted({(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages})
        self._starts = [start for start, _ in spans]
        # At each place, this is where the spans end that begin before it.
        self._ends = list(itertools.accumulate((end for _, end in spans), max, initial=0))
        self._outside: list[int] = []  # Gradients mostly come back to the same addresses.

    def __contains__(self, tensor: Tensor) -> bool:
        return self._holds_any([tensor.data_ptr()])

    def holds_any(self, tensors: Sequence[Tensor]) -> bool:
        pointers = list(map(Tensor.data_ptr, tensors))
        if pointers == self._outside:
            return False
        if self._holds_any(pointers):
            return True
        self._outside = pointers
        return False

    def _holds_any(self, pointers: Sequence[int]) -> bool:
        places = map(bisect.bisect_right, itertools.repeat(self._starts), pointers)
        return any(map(operator.lt, pointers, map(self._ends.__getitem__, places)))


def shards_of(plan: Plan, params: Sequence[Tensor]) -> list[Tensor]:
    """This rank's shard of each leaf. A frozen leaf is never looked at, and has an empty one."""
    nothing = torch.empty(0, device="meta")
    shards = [
        nothing if still else local(params[i]).detach() for i, still in enumerate(plan.frozen)
    ]
    for i in [i for i in plan.complex_leaves if not plan.frozen[i]]:
        if params[i].is_conj() or is_dtensor(params[i]):
            raise ValueError(
                f"The complex {plan.leaves.names[i]!r} is a conjugated view or a DTensor, which "
                "cannot be stepped in place. Use .resolve_conj(), or torch.view_as_real."
            )
        shards[i] = as_pairs(shards[i]).detach()
    return shards


class Storage:
    """The tensors that the engine steps: the caller's parameters, and the buffers of the state.

    After `bind`, the caller must hold those buffers in place of the state that it gave. Once any of
    that memory is freed, all is released until the next `bind`.
    """

    def __init__(self, plan: Plan, tree_scalars: Sequence[str], as_floats: Sequence[str]) -> None:
        self._plan, self._as_floats = plan.without_tensors(), as_floats
        self.trainable = [not frozen for frozen in plan.frozen]
        self.has_dtensors = any(map(is_dtensor, self.trained(plan.leaves.tensors)))
        self.scalars: dict[str, Tensor] = {}
        self.addresses: list[Address] = []
        for stage in plan.stages:
            for i in stage.member_leaves():
                names = (*plan.state_specs(stage, i), *stage.rule.leaf_scalars)
                self.addresses += [(i, stage.prefix + name) for name in names]
        self.addresses += [(None, key) for key in tree_scalars]
        self._blocks: Sequence[Block] = ()
        # The state that the last `bind` has left with its owners, and who those are.
        self._owned: dict[Address, tuple[weakref.ref[Tensor], int]] = {}
        self.release()

    def release(self) -> None:
        """Free all that has the size of the parameters."""
        self._watch: Watch | None = None
        for block in self._blocks:
            block.release()
        self.shards: list[Tensor] = []
        self.presences: dict[Hashable, Presence] = {}  # Their calls point into the memory.
        self.saved_weights: dict[Tensor, Tensor] = {}  # SAM's copy of each piece.
        self.written = Extents([])  # All that a kernel may write to.
        self.scratch: list[Tensor] = []
        self.memory: list[weakref.ref[Any]] = []  # The caller's storages, the parameters' first.

    def trained(self, by_leaf: Sequence[Item]) -> list[Item]:
        return list(itertools.compress(by_leaf, self.trainable))

    def watch(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> None:
        """End a `bind`, with those of the buffers that `holds` will be given."""
        self._watch = Watch(
            self.trained(params), state, self.memory, self.has_dtensors, self.release
        )

    def holds(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> bool:
        return self._watch is not None and self._watch.unchanged(self.trained(params), state)

    def moved(self, params: Sequence[Tensor]) -> list[int]:
        """The places among the trained parameters of those that now lie in other memory."""
        return [] if self._watch is None else self._watch.moved(self.trained(params))

    def reattach(self, params: Sequence[Tensor], storages: Sequence[Any]) -> None:
        """Undo assignments to `.data`, which a forward pass may make from perturbed weights."""
        for i in self.moved(params):
            param, old = self.trained(params)[i], self.trained(self.shards)[i]
            with torch.no_grad():
                data = old.new_empty(0).set_(
                    storages[i], old.storage_offset(), old.shape, old.stride()
                )
                local(param).data = torch.view_as_complex(data) if param.is_complex() else data

    def apart(self, grads: Grads) -> Grads:
        """The gradients, with a copy of each that lies in the weights, as that of `|w|^2 / 2` may.

        If there is none, it returns the list that it was given.
        """
        dense = [grad for grad in grads if grad is not None and grad.layout is torch.strided]
        if not self.written.holds_any(list(map(local, dense)) if self.has_dtensors else dense):
            return grads
        inside = {id(grad) for grad in dense if local(grad) in self.written}
        return [g.clone() if g is not None and id(g) in inside else g for g in grads]

    def bind(
        self, layout: Layout, params: Sequence[Tensor], state: Sequence[Tensor]
    ) -> list[Tensor]:
        """Take over the state at `addresses`, and return the tensors that now hold it."""
        plan, shards = self._plan, shards_of(self._plan, params)
        check_writable(plan, shards)
        owners = [shard for shard, still in zip(shards, plan.frozen, strict=True) if not still]
        self.shards = shards = list(map(non_owning, shards))
        self._blocks = layout.blocks
        held = dict(zip(self.addresses, state, strict=True))
        in_pairs = {(i, key) for i in plan.complex_leaves for key in plan.complex_keys(i)}
        held |= {address: as_pairs(held[address].detach()) for address in in_pairs}
        weights, taken = Extents(shards), set[int]()

        def own(leaf: int, key: str, dtype: torch.dtype) -> Tensor:
            """This rank's shard of a state tensor, in memory that nothing else of the step uses."""
            if key.startswith(SCRATCH_PREFIX):
                return torch.zeros_like(shards[leaf], dtype=dtype)
            tensor = in_memory(local(held[leaf, key], params[leaf]).detach())
            shared = tensor.data_ptr() in taken or tensor in weights
            shared = shared or (tensor.is_inference() and not shards[leaf].is_inference())
            tensor = tensor.to(shards[leaf].device, dtype, copy=shared)
            taken.add(tensor.data_ptr())
            return tensor

        for deal, block in [(b.deal, block) for b in layout.bundles for block in b.blocks]:
            owned = {} if deal is None else self._with_owner(deal, block, params, held)
            found = {
                key: [owned[key]] if key in owned else [own(i, key, dtype) for i in block.leaves]
                for key, dtype in block.signature.state
            }
            for key, buffers in block.bind(shards, found).items():
                for i, buffer in (
                    zip(block.leaves, buffers, strict=True) if key not in owned else ()
                ):
                    held[i, key] = as_shard_of(
                        buffer, params[i], held.get((i, key), params[i]).shape
                    )
            for key, buffer in block.state.items():
                (self.scratch if key.startswith(SCRATCH_PREFIX) else owners).append(buffer)
            block.disown_state()
        self.memory = [weakref.ref(owner.untyped_storage()) for owner in owners]
        self.written = Extents(owners + self.scratch)
        self._bind_scalars(held)
        held |= {address: torch.view_as_complex(held[address]).detach() for address in in_pairs}
        return [held[address] for address in self.addresses]

    def _with_owner(
        self, deal: Deal, block: Block, params: Sequence[Tensor], held: dict[Address, Tensor]
    ) -> dict[str, Tensor]:
        """Move a leaf's private state to its owner, and return what this rank holds of it."""
        buffers, leaf = {}, block.leaves[0]
        for key, dtype in [entry for entry in block.signature.state if entry[0] in deal.owned_keys]:
            given, owner = held[leaf, key], deal.leaves[leaf].owner
            known, old_owner = self._owned.get((leaf, key), (None, None))
            # One rank may bind anew by itself, so what is in place must need no collective.
            is_in_place = known is not None and known() is given and old_owner == owner
            buffers[key] = deal.held_by_owner(leaf, given, is_in_place).to(dtype)
            held[leaf, key] = deal.as_state(buffers[key], params[leaf], given.shape)
            self._owned[leaf, key] = weakref.ref(held[leaf, key]), owner
        return buffers

    def _bind_scalars(self, held: dict[Address, Tensor]) -> None:
        plan = self._plan
        scalars = {}
        for stage in plan.stages:
            for name, first in stage.rule.leaf_scalars.items():
                vector = initial_scalar(first, plan.device).repeat(len(plan.leaves.names))
                if stage.prefix + name in self._as_floats:
                    vector = vector.to(scalar_dtype(plan.device))
                addresses = [(i, stage.prefix + name) for i in stage.member_leaves()]
                buffers = [standalone(vector[i]) for i, _ in addresses]
                copy_all(buffers, [held[address] for address in addresses])
                held.update(zip(addresses, buffers, strict=True))
                scalars[stage.vector_key(name)] = vector
        firsts = plan.tree_scalars
        for leaf, key in self.addresses:
            if leaf is None:
                buffer = initial_scalar(firsts.get(key, 0.0), plan.device).copy_(held[None, key])
                scalars[key] = held[None, key] = buffer
        self.scalars = scalars


class Pinned:
    """Keeps the caller's memory alive for as long as this lives, or for a `with` block."""

    def __init__(self, storage: Storage) -> None:
        self.storages = list(map(operator.call, storage.memory))

    def __enter__(self) -> None: ...

    def __exit__(self, *error: object) -> None:
        self.storages.clear()
