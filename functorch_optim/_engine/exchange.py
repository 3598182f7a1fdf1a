"""Making sharded tensors whole on some rank, and handing the results back as shards."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._compat.torch_private import copy_all
from .._trees.shards import Sharding, placements_for

_ALIGNMENT = 16
Form: TypeAlias = tuple[tuple[int, ...], torch.dtype]


class ShardedTensor(NamedTuple):
    """One tensor of a leaf, as all ranks hold it together."""

    shape: torch.Size
    placements: Sequence[Any]


class ShardedLeaf(NamedTuple):
    """A sharded leaf as all ranks hold it together."""

    shape: torch.Size
    placements: Sequence[Any]
    sharding: Sharding
    state_shapes: Mapping[str, torch.Size]

    def tensors(self, keys: Sequence[str]) -> list[ShardedTensor]:
        """Any key but those of the state stands for a tensor like the parameter."""
        shapes = [self.state_shapes.get(key, self.shape) for key in keys]
        return [ShardedTensor(shape, placements_for(shape, self)) for shape in shapes]


def can_have_owners(leaf: ShardedLeaf) -> bool:
    from torch.distributed.tensor import Shard

    axes = leaf.sharding.axes
    return len(axes) == 1 and type(leaf.placements[axes[0]]) is Shard


class ByOwners:
    """The leaves of a batch are dealt out to the ranks, in one collective each way."""

    counts = True  # Whether this rank's sums are to be added in.

    def __init__(self, sharding: Sharding) -> None:
        mesh, (self._axis,) = sharding
        self._group, self._device = mesh.get_group(self._axis), mesh.device_type
        self.takers, self._rank = mesh.size(self._axis), mesh.get_local_rank(self._axis)

    def _dealt(self, count: int) -> list[range]:
        """Each rank's leaves. They are neighbours, which are the likeliest to share a shape."""
        ends = [-(-count * rank // self.takers) for rank in range(self.takers + 1)]
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def _axis_of(self, part: ShardedTensor) -> int | None:
        placement = part.placements[self._axis]
        return None if placement.is_replicate() else int(placement.dim)

    def _shard_shapes(self, part: ShardedTensor) -> list[tuple[int, ...]]:
        """Each rank's, as `torch.chunk` splits."""
        shape, axis = part.shape, self._axis_of(part)
        if axis is None:
            return [tuple(shape)] * self.takers
        most = -(-shape[axis] // self.takers)
        sizes = [min(max(shape[axis] - rank * most, 0), most) for rank in range(self.takers)]
        return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]

    def gather(
        self, shards: Sequence[Sequence[Tensor]], parts: Sequence[Sequence[ShardedTensor]]
    ) -> dict[int, list[Tensor]]:
        """From each leaf's shards, the whole tensors of this rank's leaves, by their places."""
        dealt = self._dealt(len(shards))
        mine = [
            (i, shard, part)
            for i in dealt[self._rank]
            for shard, part in zip(shards[i], parts[i], strict=True)
        ]
        received = self._exchanged(
            [[shard for i in own for shard in shards[i]] for own in dealt],
            [
                [(self._shard_shapes(part)[rank], shard.dtype) for _, shard, part in mine]
                for rank in range(self.takers)
            ],
        )
        wholes: dict[int, list[Tensor]] = {i: [] for i in dealt[self._rank]}
        for (i, shard, part), *others in zip(mine, *received, strict=True):
            axis = self._axis_of(part)
            wholes[i].append(shard if axis is None else torch.cat(others, axis).to(shard.device))
        return wholes

    def scatter(
        self,
        wholes: Mapping[int, Sequence[Tensor]],
        parts: Sequence[Sequence[ShardedTensor]],
        dtypes: Sequence[torch.dtype],
        device: torch.device,
    ) -> list[list[Tensor]]:
        """The opposite of `gather`."""
        split = [
            self._split(whole, part)
            for i, own in wholes.items()
            for whole, part in zip(own, parts[i], strict=True)
        ]
        received = self._exchanged(
            [[shards[rank] for shards in split] for rank in range(self.takers)],
            [
                [
                    (self._shard_shapes(part)[self._rank], dtype)
                    for i in own
                    for part, dtype in zip(parts[i], dtypes, strict=True)
                ]
                for own in self._dealt(len(parts))
            ],
        )
        shards = (shard.to(device).detach() for own in received for shard in own)
        return [[next(shards) for _ in dtypes] for _ in parts]

    def _split(self, whole: Tensor, part: ShardedTensor) -> Sequence[Tensor]:
        axis = self._axis_of(part)
        if axis is None:
            return [whole] * self.takers
        return whole.split_with_sizes([shape[axis] for shape in self._shard_shapes(part)], axis)

    def _exchanged(
        self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[Form]]
    ) -> list[list[Tensor]]:
        """Send each rank its tensors, and return those from each rank."""
        forms = [[(tuple(x.shape), x.dtype) for x in own] for own in outgoing]
        sent, sent_sizes, places = _in_one_buffer(forms, self._device)
        copy_all(list(itertools.chain(*places)), list(itertools.chain(*outgoing)))
        received, received_sizes, tensors = _in_one_buffer(incoming, self._device)
        torch.distributed.all_to_all_single(received, sent, received_sizes, sent_sizes, self._group)
        return tensors


def _in_one_buffer(
    forms: Sequence[Sequence[Form]], device: str
) -> tuple[Tensor, list[int], list[list[Tensor]]]:
    """Bytes for each rank's tensors: the buffer, its size for each rank, and the tensors."""

    def size_of(form: Form) -> int:
        return math.prod(form[0]) * form[1].itemsize

    padded = [[size_of(form) + -size_of(form) % _ALIGNMENT for form in own] for own in forms]
    buffer = torch.empty(sum(map(sum, padded)), dtype=torch.uint8, device=device)
    chunks = iter(buffer.split_with_sizes(list(itertools.chain(*padded))))
    tensors = [[next(chunks)[: size_of(f)].view(f[1]).view(f[0]) for f in own] for own in forms]
    return buffer, list(map(sum, padded)), tensors


class Everyone:
    """Every rank takes every leaf, through DTensor's own collectives. It serves any placement."""

    takers = 1

    def __init__(self, sharding: Sharding) -> None:
        self._mesh = sharding.mesh
        self.counts = not any(self._mesh.get_local_rank(axis) for axis in sharding.axes)

    def gather(
        self, shards: Sequence[Sequence[Tensor]], parts: Sequence[Sequence[ShardedTensor]]
    ) -> dict[int, list[Tensor]]:
        from torch.distributed.tensor import DTensor

        def whole(shard: Tensor, part: ShardedTensor) -> Tensor:
            shape, stride = part.shape, torch.empty(part.shape, device="meta").stride()
            joined = DTensor.from_local(
                shard.contiguous(), self._mesh, part.placements, shape=shape, stride=stride
            )
            return joined.full_tensor().to(shard.device)

        return {i: list(map(whole, own, parts[i])) for i, own in enumerate(shards)}

    def scatter(
        self,
        wholes: Mapping[int, Sequence[Tensor]],
        parts: Sequence[Sequence[ShardedTensor]],
        dtypes: Sequence[torch.dtype],
        device: torch.device,
    ) -> list[list[Tensor]]:
        from torch.distributed.tensor import distribute_tensor

        def shard(whole: Tensor, part: ShardedTensor) -> Tensor:
            split = distribute_tensor(whole, self._mesh, part.placements, src_data_rank=None)
            return split.to_local().to(device)

        return [list(map(shard, own, parts[i])) for i, own in wholes.items()]
