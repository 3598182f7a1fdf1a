"""SAM's first gradient under a `GradScaler`, which expects only one gradient a step."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from ..._engine.distributed.sharding import total_norm
from ..._trees.shards import local
from ..._trees.sparse import stored_values


@torch.no_grad()
def unscale(params: Sequence[Tensor], scaler: GradScaler) -> Tensor:
    """Unscale the gradients, and return NaN if they overflowed, or else 0.

    `scaler.unscale_` may be called only once a step, and that call belongs to the second gradient.
    """
    values = [_values_of(param) for param in params if param.grad is not None]
    scale = scaler.scale(torch.ones((), device=values[0].device))
    for value in values:
        value.div_(scale.to(value.device))
    overflow = total_norm([param.grad for param in params if param.grad is not None]) * 0
    for value in values:  # Some losses raise on the NaN weights that these would make.
        value.nan_to_num_(0.0, 0.0, 0.0)
    return overflow


@torch.no_grad()
def pass_on_overflow(overflow: Tensor, param: Tensor) -> None:
    """The scaler looks only at the second gradient, so the first one's overflow joins it."""
    values = _values_of(param)
    values.add_(overflow.to(values.device))


def _values_of(param: Tensor) -> Tensor:
    """This rank's values of the gradient, to be changed in place."""
    assert param.grad is not None
    if param.grad.is_sparse:
        param.grad = param.grad.coalesce()
    return stored_values(local(param.grad))
