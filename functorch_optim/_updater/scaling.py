"""A loss scaler on a model that is only partly sharded, which torch's scaler refuses."""

import types
from typing import Any

import torch

from .._adapter.groups.params import params_of
from .._engine.distributed.sharding import total_norm
from .._trees.shards import local


def for_the_scaler(optimizer: torch.optim.Optimizer) -> Any:
    """The optimizer, or if its gradients lie on several meshes, a stand-in with their shards."""
    grads = [param.grad for param in params_of(optimizer.param_groups) if param.grad is not None]
    if len({getattr(grad, "device_mesh", None) for grad in grads}) < 2:
        return optimizer
    with torch.no_grad():
        # The last one is NaN on every rank if any rank has overflowed.
        shards = [*map(local, grads), total_norm(grads) * 0]
    holders = [shard.detach() for shard in shards]
    for holder, shard in zip(holders, shards, strict=True):
        holder.grad = shard
    return types.SimpleNamespace(param_groups=[{"params": holders}], step=optimizer.step)
