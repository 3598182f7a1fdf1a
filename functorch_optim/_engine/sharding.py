"""DTensors: the engine works on local shards, and adds up its sums across ranks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._trees.leaves import is_dtensor


class Sharding(NamedTuple):
    """The mesh, and its axes along which a leaf is split."""

    mesh: Any
    axes: tuple[int, ...]


def sharding_of(param: Any) -> Sharding | None:
    if not is_dtensor(param):
        return None
    axes = tuple(i for i, placement in enumerate(param.placements) if not placement.is_replicate())
    return Sharding(param.device_mesh, axes) if axes else None


def local(tensor: Any, like: Any = None) -> Tensor:
    """This rank's shard of a tensor, once it is laid out like the parameter `like`."""
    if is_dtensor(tensor):
        if like is not None and tensor.placements != like.placements:
            tensor = tensor.redistribute(like.device_mesh, like.placements)
        tensor = tensor.to_local()
    shard: Tensor = tensor
    return shard


def whole(tensor: Any) -> Tensor:
    gathered: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return gathered


def as_shard_of(shard: Tensor, param: Any) -> Tensor:
    """This rank's `shard` as a tensor that is distributed like `param`."""
    if not is_dtensor(param):
        return shard
    from torch.distributed.tensor import DTensor

    like = shard if sharding_of(param) is None else param  # replicated state may have any shape
    return DTensor.from_local(
        shard, param.device_mesh, param.placements, shape=like.shape, stride=like.stride()
    )


def distributed_like(tensor: Tensor, param: Any) -> Tensor:
    """A tensor that every rank holds whole, split like `param` without communication."""
    if not is_dtensor(param) or is_dtensor(tensor):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)


def add_across_ranks(sums: Tensor, sharding: Sharding | None) -> Tensor:
    if sharding is not None:
        for axis in sharding.axes:
            torch.distributed.all_reduce(sums, group=sharding.mesh.get_group(axis))
    return sums
