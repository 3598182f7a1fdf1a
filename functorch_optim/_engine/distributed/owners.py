"""Which rank works on each whole leaf, and the state that stays with that rank.

Such state is a DTensor with `Partial` placements: the owner holds it, and each other rank holds an
expanded zero. So it has the right value for whoever reads it, at no cost in memory.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._plan.plan import Plan
from ..._trees.leaves import is_dtensor
from ..._trees.shards import distributed_like, joined, local, placements_for
from ..blocks import Signature
from ..pieces import SCRATCH_PREFIX
from .exchange import AmongReplicas, ByOwners, Everyone, Exchange, Parcel, ShardedTensor


class Ranks(NamedTuple):
    """What the caller knows of other ranks, beyond what a DTensor shows."""

    replicas: Any = None  # The process group whose ranks hold the same weights.
    pipeline: Any = None  # The one whose ranks hold other parts of the model.
    takes_owned_state: bool = False  # Whether the caller calls `sharded_again` for a checkpoint.


ALONE = Ranks()


class DealtLeaf(NamedTuple):
    """A leaf as all ranks hold it together, with the taker that works on it."""

    owner: int
    shape: torch.Size
    placements: Sequence[Any]  # A plain tensor has none.
    state_shapes: Mapping[str, torch.Size]

    def parcel(self, shards: Mapping[str, tuple[torch.Size, torch.dtype]]) -> Parcel:
        """Any key but those of the state stands for a tensor like the parameter."""
        tensors = []
        for key, form in shards.items():
            shape = self.state_shapes.get(key, self.shape)
            placements = placements_for(shape, self) if self.placements else ()
            tensors.append(ShardedTensor(shape, placements, form))
        return Parcel(self.owner, tensors)


class Deal(NamedTuple):
    """How the ranks divide the leaves of one bundle. It lasts as long as the layout."""

    exchange: Exchange
    leaves: Mapping[int, DealtLeaf]
    owned_keys: frozenset[str]  # This state stays with each leaf's owner.
    axes: tuple[int, ...]  # Those of the mesh along which the owners lie.

    def held_by_owner(self, leaf: int, state: Any, is_in_place: bool) -> Tensor:
        """What this rank is to hold: all of the state, or a 0-d zero. Moving it is a collective."""
        whole = local(state) if is_in_place or not is_dtensor(state) else joined(state)
        if self.leaves[leaf].owner != self.exchange.taker:
            return whole.new_zeros(())
        return whole if is_in_place else whole.clone(memory_format=torch.contiguous_format)

    def as_state(self, held: Tensor, param: Any, shape: torch.Size) -> Tensor:
        from torch.distributed.tensor import DTensor, Partial, Replicate

        mesh = param.device_mesh
        stride = torch.empty(shape, device="meta").stride()
        placements = [Partial() if axis in self.axes else Replicate() for axis in range(mesh.ndim)]
        return DTensor.from_local(held.expand(shape), mesh, placements, shape=shape, stride=stride)


def sharded_again(state: Any, param: Tensor) -> Any:
    """State that its owner holds, laid out as all other state is. It is a collective."""
    if is_dtensor(state) and any(placement.is_partial() for placement in state.placements):
        return distributed_like(joined(state), param)
    return state


class Dealer:
    """Gives each leaf, the costliest first, to the taker that has the least work so far."""

    def __init__(self, plan: Plan, ranks: Ranks) -> None:
        self._plan = plan
        self._ranks = ranks
        self._work: dict[Any, list[int]] = {}

    def deal(self, signature: Signature, leaves: Sequence[int]) -> Deal:
        plan = self._plan
        sharding = signature.sharding
        replicas = self._ranks.replicas
        params: dict[int, Any] = {i: plan.leaves.tensors[i] for i in leaves}
        exchange = Exchange()
        axes = tuple[int, ...]()
        if sharding is not None:
            has_owners = not signature.in_order and all(map(_is_split_simply, params.values()))
            exchange = ByOwners(sharding) if has_owners else Everyone(sharding)
            is_offloaded = signature.device.type != sharding.mesh.device_type
            axes = sharding.axes if has_owners and not is_offloaded else ()
        if replicas is not None and not signature.in_order:
            device = signature.device if sharding is None else sharding.mesh.device_type
            exchange = AmongReplicas(replicas, exchange, device)
            # Each replica of a plain tensor keeps all state, so that any one can save it.
            of_replicas = _axes_of(replicas, sharding.mesh) if sharding and axes else ()
            axes = (*axes, *of_replicas) if of_replicas else ()
        work = self._work.setdefault((sharding, exchange.takers), [0] * exchange.takers)
        dealt = {}
        for i in sorted(leaves, key=lambda i: -_cost(params[i].shape)):
            owner = work.index(min(work))
            work[owner] += _cost(params[i].shape)
            shapes = {key: spec.shape for key, spec in plan.leaf_specs(i).items()}
            placements = params[i].placements if sharding else ()
            dealt[i] = DealtLeaf(owner, params[i].shape, placements, shapes)
        keeps = bool(axes) and self._ranks.takes_owned_state
        return Deal(exchange, dealt, _private_keys(signature) if keeps else frozenset(), axes)


def _is_split_simply(param: Any) -> bool:
    from torch.distributed.tensor import Shard

    splits = [placement for placement in param.placements if not placement.is_replicate()]
    return len(splits) == 1 and type(splits[0]) is Shard


def _axes_of(group: Any, mesh: Any) -> tuple[int, ...]:
    """The axis of the mesh that has just the ranks of the group, if there is one."""
    ranks = [dist.get_process_group_ranks(mesh.get_group(axis)) for axis in range(mesh.ndim)]
    wanted = dist.get_process_group_ranks(group)
    return tuple([axis for axis in range(mesh.ndim) if ranks[axis] == wanted])


def _cost(shape: torch.Size) -> int:
    """The multiplications of one Newton-Schulz iteration, as a stand-in for any rule's work."""
    shorter = sorted([1, 1, *shape])[-2]
    return shorter * (2 * math.prod(shape) + shorter**2)


def _private_keys(signature: Signature) -> frozenset[str]:
    """The state that only stages on whole leaves read."""
    halves = [half for stage in signature.stages for half in stage.in_halves()]
    keys = {key for half in halves if half.needs_gather for _, key in half.state}
    shared = {key for stage in signature.stages for key in (stage.residual, *stage.anchors)}
    return frozenset([key for key in keys - shared if not key.startswith(SCRATCH_PREFIX)])
