"""The engine's hold on parameters and state. It points into their memory, and owns none of it."""

import itertools
import operator
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from .._compat.torch_private import copy_all, non_owning
from .._plan.plan import Plan
from .._rule.numerics import initial_scalar, scalar_dtype
from .._trees.leaves import is_dtensor
from .._trees.pairs import as_pairs
from .._trees.shards import as_shard_of, local
from .blocks import Grads
from .bundles import Block
from .distributed.owners import Deal
from .layout import Layout
from .memory import Extents, check_writable, in_memory, shards_of
from .pieces import SCRATCH_PREFIX
from .presence import Presence
from .strides import standalone
from .watch import Watch

Item = TypeVar("Item")
Address: TypeAlias = tuple[int | None, str]  # A leaf, or `None` for the tree, and a state key.


class Storage:
    """The tensors that the engine steps: the caller's parameters, and the buffers of the state.

    After `bind`, the caller must hold those buffers in place of the state that it gave. Once any of
    that memory is freed, all is released until the next `bind`.
    """

    def __init__(self, plan: Plan, tree_scalars: Sequence[str], as_floats: Sequence[str]) -> None:
        self._plan = plan.without_tensors()
        self._as_floats = as_floats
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
        # The state that the last `bind` has left with one rank, and that rank's number.
        self._owned: dict[Address, tuple[weakref.ref[Tensor], int]] = {}
        self.release()

    def release(self) -> None:
        """Free every buffer that has the size of the parameters."""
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
        """End a `bind`. `state` has the buffers that later calls of `holds` will be given."""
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
            param = self.trained(params)[i]
            old = self.trained(self.shards)[i]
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
        plan = self._plan
        shards = shards_of(plan, params)
        check_writable(plan, shards)
        self.shards = list(map(non_owning, shards))
        self._blocks = layout.blocks

        held = dict(zip(self.addresses, state, strict=True))
        in_pairs = {(i, key) for i in plan.complex_leaves for key in plan.complex_keys(i)}
        for address in in_pairs:
            held[address] = as_pairs(held[address].detach())

        adopter = _Adopter(params, self.shards, held)
        of_the_caller = self.trained(shards)
        for bundle in layout.bundles:
            for block in bundle.blocks:
                owned = self._with_owner(bundle.deal, block, params, held)
                adopter.bind(block, owned)
                for key, buffer in block.state.items():
                    if key.startswith(SCRATCH_PREFIX):
                        self.scratch.append(buffer)
                    else:
                        of_the_caller.append(buffer)
                block.disown_state()
        self.memory = [weakref.ref(tensor.untyped_storage()) for tensor in of_the_caller]
        self.written = Extents(of_the_caller + self.scratch)
        self._bind_scalars(held)

        for address in in_pairs:
            held[address] = torch.view_as_complex(held[address]).detach()
        return [held[address] for address in self.addresses]

    def _with_owner(
        self, deal: Deal | None, block: Block, params: Sequence[Tensor], held: dict[Address, Tensor]
    ) -> dict[str, Tensor]:
        """Move a leaf's private state to its owner, and return what this rank holds of it."""
        buffers = {}
        leaf = block.leaves[0]
        for key, dtype in block.signature.state:
            if deal is None or key not in deal.owned_keys:
                continue
            given = held[leaf, key]
            owner = deal.leaves[leaf].owner
            known, old_owner = self._owned.get((leaf, key), (None, None))
            # One rank may bind anew by itself, so state that is in place must need no collective.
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


class _Adopter:
    """Moves state into the blocks, and puts the tensors that then hold it back into `held`."""

    def __init__(
        self, params: Sequence[Tensor], shards: Sequence[Tensor], held: dict[Address, Tensor]
    ) -> None:
        self._params = params
        self._shards = shards
        self._held = held
        self._weights = Extents(shards)
        self._taken: set[int] = set()

    def bind(self, block: Block, owned: dict[str, Tensor]) -> None:
        """`owned` is the state that stays with one rank, which is in its place already."""
        state = {}
        for key, dtype in block.signature.state:
            if key in owned:
                state[key] = [owned[key]]
            else:
                state[key] = [self._unshared(leaf, key, dtype) for leaf in block.leaves]
        for key, buffers in block.bind(self._shards, state).items():
            if key in owned:
                continue
            for leaf, buffer in zip(block.leaves, buffers, strict=True):
                param = self._params[leaf]
                shape = self._held.get((leaf, key), param).shape
                self._held[leaf, key] = as_shard_of(buffer, param, shape)

    def _unshared(self, leaf: int, key: str, dtype: torch.dtype) -> Tensor:
        """This rank's shard of a state tensor, in memory that nothing else of the step uses."""
        shard = self._shards[leaf]
        if key.startswith(SCRATCH_PREFIX):
            return torch.zeros_like(shard, dtype=dtype)
        tensor = in_memory(local(self._held[leaf, key], self._params[leaf]).detach())
        is_shared = tensor.data_ptr() in self._taken or tensor in self._weights
        is_read_only = tensor.is_inference() and not shard.is_inference()
        tensor = tensor.to(shard.device, dtype, copy=is_shared or is_read_only)
        self._taken.add(tensor.data_ptr())
        return tensor


class Pinned:
    """Keeps the caller's memory alive for as long as this lives, or for a `with` block."""

    def __init__(self, storage: Storage) -> None:
        self.storages = list(map(operator.call, storage.memory))

    def __enter__(self) -> None: ...

    def __exit__(self, *error: object) -> None:
        self.storages.clear()
