"""DTensors as this rank's shards, and back."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .leaves import is_dtensor


class Sharding(NamedTuple):
    """The mesh, and its axes along which a leaf is split."""

    mesh: Any
    axes: tuple[int, ...]


def sharding_of(param: Any) -> Sharding | None:
    if not is_dtensor(param):
        return None
    axes = tuple(i for i, placement in enumerate(param.placements) if not placement.is_replicate())
    return Sharding(param.device_mesh, axes) if axes else None


def placements_for(shape: Sequence[int], param: Any) -> Sequence[Any]:
    """How state of this shape is laid out: like the parameter, or in another shape by rows."""
    from torch.distributed.tensor import Replicate, Shard

    if shape == param.shape:
        return tuple(param.placements)
    split = Shard(0) if shape else Replicate()
    return tuple([own if own.is_replicate() else split for own in param.placements])


def local(tensor: Any, like: Any = None) -> Tensor:
    """This rank's shard of a tensor, once it is laid out as the state of the parameter `like`."""
    if is_dtensor(tensor):
        if like is not None and tensor.placements != (own := placements_for(tensor.shape, like)):
            tensor = tensor.redistribute(like.device_mesh, own)
        tensor = tensor.to_local()
    shard: Tensor = tensor
    return shard


def as_shard_of(shard: Tensor, param: Any, shape: torch.Size | None = None) -> Tensor:
    """This rank's `shard` as distributed state of `param`, whose shape it has by default."""
    if not is_dtensor(param):
        return shard
    from torch.distributed.tensor import DTensor

    shape = param.shape if shape is None else shape
    mesh, placements = param.device_mesh, placements_for(shape, param)
    if shard.device.type != mesh.device_type:
        # Offloaded, where `from_local` would copy the shard to the mesh's device.
        with torch.no_grad():
            made: Tensor = param.new_empty(shape, dtype=shard.dtype).redistribute(mesh, placements)
            local(made).data = shard
        return made
    stride = param.stride() if shape == param.shape else torch.empty(shape, device="meta").stride()
    stride = shard.stride() if sharding_of(param) is None else stride
    return DTensor.from_local(shard, mesh, placements, shape=shape, stride=stride)


def joined(tensor: Any) -> Tensor:
    """A DTensor whole, on every rank. NCCL takes no tensor that was offloaded to the CPU."""
    whole: Tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return whole.to(tensor.device)


def is_all_zero(tensor: Any) -> bool:
    """Whether every value is 0, on all ranks of a DTensor."""
    total = local(tensor).detach().abs().sum()
    if is_dtensor(tensor):
        for group in tensor.device_mesh.get_all_groups():
            total = total.to(tensor.device_mesh.device_type)
            torch.distributed.all_reduce(total, group=group)
    return bool(total == 0)


def split_axes(param: Any) -> list[int]:
    """The parameter's own axes along which it is sharded."""
    sharding = sharding_of(param)
    return [] if sharding is None else [param.placements[axis].dim for axis in sharding.axes]


def first_position(param: Any) -> int:
    """Where this rank's shard begins in the flattened parameter."""
    sharding, position = sharding_of(param), 0
    if sharding is not None:
        sizes = list(param.shape)
        for axis, dim in zip(sharding.axes, split_axes(param), strict=True):
            sizes[dim] = -(-sizes[dim] // sharding.mesh.size(axis))
            step = sizes[dim] * math.prod(param.shape[dim + 1 :])
            position += sharding.mesh.get_local_rank(axis) * step
    return position


def distributed_like(tensor: Tensor, param: Any) -> Tensor:
    """A tensor that every rank holds whole, split as state of `param`, without communication."""
    if not is_dtensor(param) or is_dtensor(tensor):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    placements = placements_for(tensor.shape, param)
    split = distribute_tensor(tensor, param.device_mesh, placements, src_data_rank=None)
    if split.device == param.device:
        return split
    return as_shard_of(local(split).to(param.device), param, tensor.shape)


def in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def has_other_ranks() -> bool:
    return in_process_group() and torch.distributed.get_world_size() > 1
