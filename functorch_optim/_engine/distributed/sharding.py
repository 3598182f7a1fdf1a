"""Sums and norms across ranks."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._rule.numerics import promote
from ..._trees.leaves import is_dtensor
from ..._trees.shards import Sharding, joined, local, sharding_of
from ..._trees.sparse import stored_values


def add_across_ranks(sums: Tensor, sharding: Sharding | None) -> Tensor:
    if sharding is None:
        return sums
    is_on_mesh = sums.device.type == sharding.mesh.device_type
    total = sums if is_on_mesh else sums.to(sharding.mesh.device_type)
    for axis in sharding.axes:
        torch.distributed.all_reduce(total, group=sharding.mesh.get_group(axis))
    return total.to(sums.device)


def mean_across_ranks(value: Tensor, groups: Sequence[Any]) -> Tensor:
    for group in groups:
        value = (value / torch.distributed.get_world_size(group)).contiguous()  # NCCL needs that.
        torch.distributed.all_reduce(value, group=group)
    return value


def total_norm(grads: Sequence[Tensor]) -> Tensor:
    """The joint norm of gradients that may lie on several meshes, or on none."""
    by_sharding: dict[Sharding | None, list[Tensor]] = {}
    for grad in grads:
        grad = _reduced(grad)
        by_sharding.setdefault(sharding_of(grad), []).append(stored_values(local(grad)))
    squares = [
        add_across_ranks(promote(torch.nn.utils.get_total_norm(shards)).square(), sharding)
        for sharding, shards in by_sharding.items()
    ]
    return torch.stack([square.to(squares[0].device) for square in squares]).sum().sqrt()


def _reduced(grad: Any) -> Tensor:
    partial = is_dtensor(grad) and any(placement.is_partial() for placement in grad.placements)
    reduced: Tensor = joined(grad) if partial else grad
    return reduced


@torch.no_grad()
def clip_grad_norm(params: Iterable[Tensor], max_norm: float) -> None:
    """torch's `clip_grad_norm_`, also for a model that is only partly sharded."""
    params = list(params)
    grads = [param.grad for param in params if param.grad is not None]
    if not any(map(is_dtensor, grads)):
        torch.nn.utils.clip_grad_norm_(params, max_norm)
        return
    norm = total_norm(grads)
    for grad in map(local, grads):
        holder = grad.detach()
        holder.grad = grad  # torch's clip takes parameters, and not gradients.
        torch.nn.utils.clip_grads_with_norm_([holder], max_norm, norm)
