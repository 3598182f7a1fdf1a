"""Making a leaf's tensors whole on the rank that works on it, and handing the results back."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from ..._compat.torch_private import copy_all
from ..._trees.shards import Sharding

_ALIGNMENT = 16
Form: TypeAlias = tuple[tuple[int, ...], torch.dtype]
ByLeaf: TypeAlias = Mapping[int, Sequence[Tensor]]


class ShardedTensor(NamedTuple):
    """One tensor of a leaf, as all ranks hold it together."""

    shape: torch.Size
    placements: Sequence[Any]
    shard: Form  # This rank's part.


class Parcel(NamedTuple):
    """The tensors of a leaf that travel, and the taker that works on it."""

    owner: int
    tensors: Sequence[ShardedTensor]


Parcels: TypeAlias = Mapping[int, Parcel]


class Exchange:
    """How ranks divide the leaves. This base class serves leaves that a rank holds whole."""

    takers = 1  # The number of ranks that each take other leaves.
    taker = 0  # This rank's place among those.
    counts = True  # Whether this rank's sums are to be added in.

    def gather(self, shards: ByLeaf, parcels: Parcels) -> ByLeaf:
        """From each leaf's shards, the whole tensors of this rank's leaves."""
        return shards

    def scatter(self, wholes: ByLeaf, parcels: Parcels, device: torch.device) -> ByLeaf:
        """From the whole tensors of this rank's leaves, this rank's shards of all leaves."""
        return wholes

    def share_sums(self, sums: Tensor) -> Tensor:
        """Each leaf's sums, which are 0 but on its owner, ready to be added up over the shards."""
        return sums


class ByOwners(Exchange):
    """Each leaf goes to one of the ranks that shard it, in one collective each way for a batch."""

    def __init__(self, sharding: Sharding) -> None:
        mesh, (self._axis,) = sharding
        self._group = mesh.get_group(self._axis)
        self._device = mesh.device_type
        self.takers = mesh.size(self._axis)
        self.taker = mesh.get_local_rank(self._axis)

    def _axis_of(self, part: ShardedTensor) -> int | None:
        placement = part.placements[self._axis]
        return None if placement.is_replicate() else int(placement.dim)

    def _shard_shapes(self, part: ShardedTensor) -> list[tuple[int, ...]]:
        """Each rank's, as `torch.chunk` splits."""
        shape = part.shape
        axis = self._axis_of(part)
        if axis is None:
            return [tuple(shape)] * self.takers
        most = -(-shape[axis] // self.takers)
        sizes = [min(max(shape[axis] - rank * most, 0), most) for rank in range(self.takers)]
        return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]

    def gather(self, shards: ByLeaf, parcels: Parcels) -> ByLeaf:
        dealt = _by_taker(parcels, self.takers)
        mine = []
        for i in dealt[self.taker]:
            for shard, part in zip(shards[i], parcels[i].tensors, strict=True):
                mine.append((i, shard, part))
        outgoing = []
        incoming = []
        for rank, leaves in enumerate(dealt):
            outgoing.append([shard for i in leaves for shard in shards[i]])
            incoming.append([(self._shard_shapes(part)[rank], x.dtype) for _, x, part in mine])
        received = self._exchanged(outgoing, incoming)
        wholes: dict[int, list[Tensor]] = {i: [] for i in dealt[self.taker]}
        for (i, shard, part), *others in zip(mine, *received, strict=True):
            axis = self._axis_of(part)
            wholes[i].append(shard if axis is None else torch.cat(others, axis).to(shard.device))
        return wholes

    def scatter(self, wholes: ByLeaf, parcels: Parcels, device: torch.device) -> ByLeaf:
        dealt = _by_taker(parcels, self.takers)
        split: list[Sequence[Tensor]] = []
        for i in dealt[self.taker]:
            split += map(self._split, wholes[i], parcels[i].tensors)
        outgoing = [[shards[rank] for shards in split] for rank in range(self.takers)]
        return _by_leaf(self._exchanged(outgoing, _forms(dealt, parcels)), dealt, parcels, device)

    def _split(self, whole: Tensor, part: ShardedTensor) -> Sequence[Tensor]:
        axis = self._axis_of(part)
        if axis is None:
            return [whole] * self.takers
        return whole.split_with_sizes([shape[axis] for shape in self._shard_shapes(part)], axis)

    def _exchanged(
        self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[Form]]
    ) -> list[list[Tensor]]:
        """Send each rank its tensors, and return those from each rank."""
        forms = [[(tuple(x.shape), x.dtype) for x in to_rank] for to_rank in outgoing]
        sent, sent_sizes, places = _in_one_buffer(forms, self._device)
        copy_all(list(itertools.chain(*places)), list(itertools.chain(*outgoing)))
        received, received_sizes, tensors = _in_one_buffer(incoming, self._device)
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self._group)
        return tensors


class Everyone(Exchange):
    """Every rank takes every leaf, through DTensor's own collectives. It serves any placement."""

    def __init__(self, sharding: Sharding) -> None:
        self._mesh = sharding.mesh
        self.counts = not any(self._mesh.get_local_rank(axis) for axis in sharding.axes)

    def gather(self, shards: ByLeaf, parcels: Parcels) -> ByLeaf:
        from torch.distributed.tensor import DTensor

        def whole(shard: Tensor, part: ShardedTensor) -> Tensor:
            shape = part.shape
            stride = torch.empty(part.shape, device="meta").stride()
            joined = DTensor.from_local(
                shard.contiguous(), self._mesh, part.placements, shape=shape, stride=stride
            )
            return joined.full_tensor().to(shard.device)

        return {i: list(map(whole, shards[i], parcels[i].tensors)) for i in shards}

    def scatter(self, wholes: ByLeaf, parcels: Parcels, device: torch.device) -> ByLeaf:
        from torch.distributed.tensor import distribute_tensor

        def shard(whole: Tensor, part: ShardedTensor) -> Tensor:
            split = distribute_tensor(whole, self._mesh, part.placements, src_data_rank=None)
            return split.to_local().to(device)

        return {i: list(map(shard, wholes[i], parcels[i].tensors)) for i in wholes}


class AmongReplicas(Exchange):
    """Each replica takes some leaves through `inner`, and sends the results to the others."""

    def __init__(self, group: Any, inner: Exchange, device: torch.device | str) -> None:
        self._group = group
        self._inner = inner
        self._device = device
        self._size = dist.get_world_size(group)
        self._rank = dist.get_rank(group)
        self.takers = inner.takers * self._size
        self.taker = inner.taker * self._size + self._rank
        self.counts = inner.counts

    def _mine(self, parcels: Parcels) -> Parcels:
        leaves = _by_taker(parcels, self._size)[self._rank]
        return {i: parcels[i]._replace(owner=parcels[i].owner // self._size) for i in leaves}

    def gather(self, shards: ByLeaf, parcels: Parcels) -> ByLeaf:
        mine = self._mine(parcels)
        return self._inner.gather({i: shards[i] for i in mine}, mine) if mine else {}

    def scatter(self, wholes: ByLeaf, parcels: Parcels, device: torch.device) -> ByLeaf:
        mine = self._mine(parcels)
        dealt = _by_taker(parcels, self._size)
        shards = self._inner.scatter(wholes, mine, device) if mine else {}
        buffer, sizes, tensors = _in_one_buffer(_forms(dealt, parcels), self._device)
        copy_all(tensors[self._rank], [shard for i in mine for shard in shards[i]])
        sending = [
            dist.broadcast(part, group=self._group, async_op=True, group_src=rank)
            for rank, part in enumerate(buffer.split_with_sizes(sizes))
            if part.numel()
        ]
        for work in sending:
            work.wait()
        return _by_leaf(tensors, dealt, parcels, device)

    def share_sums(self, sums: Tensor) -> Tensor:
        dist.all_reduce(total := sums.to(self._device), group=self._group)
        return total.to(sums.device)


def _by_taker(parcels: Parcels, takers: int) -> list[list[int]]:
    return [[i for i in parcels if parcels[i].owner % takers == rank] for rank in range(takers)]


def _forms(dealt: Sequence[Sequence[int]], parcels: Parcels) -> list[list[Form]]:
    return [[part.shard for i in leaves for part in parcels[i].tensors] for leaves in dealt]


def _by_leaf(
    received: Sequence[Sequence[Tensor]],
    dealt: Sequence[Sequence[int]],
    parcels: Parcels,
    device: torch.device,
) -> ByLeaf:
    shards = itertools.chain(*received)
    by_leaf = {}
    for leaf in itertools.chain(*dealt):
        by_leaf[leaf] = [next(shards).to(device).detach() for _ in parcels[leaf].tensors]
    return by_leaf


def _in_one_buffer(
    forms: Sequence[Sequence[Form]], device: torch.device | str
) -> tuple[Tensor, list[int], list[list[Tensor]]]:
    """Bytes for each rank's tensors: the buffer, its size for each rank, and the tensors."""
    sizes = [sum(map(_padded_size, of_rank)) for of_rank in forms]
    buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    chunks = iter(buffer.split_with_sizes(list(map(_padded_size, itertools.chain(*forms)))))
    tensors = [[_as_tensor(next(chunks), form) for form in of_rank] for of_rank in forms]
    return buffer, sizes, tensors


def _size(form: Form) -> int:
    shape, dtype = form
    return math.prod(shape) * dtype.itemsize


def _padded_size(form: Form) -> int:
    return _size(form) + -_size(form) % _ALIGNMENT


def _as_tensor(chunk: Tensor, form: Form) -> Tensor:
    shape, dtype = form
    return chunk[: _size(form)].view(dtype).view(shape)
