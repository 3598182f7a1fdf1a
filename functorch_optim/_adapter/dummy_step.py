"""Noticing the step with which `torch.distributed.checkpoint` makes an optimizer create its state.

It passes no closure, so SAM would raise, and it must not advance a count or a schedule. All that
sets it apart is that every rate and every gradient is zero.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._trees.shards import is_all_zero
from .agreement import on_device_of
from .groups.params import ParamGroup, params_of


def is_dummy_step(groups: Sequence[ParamGroup], pipeline: Any, is_new: bool) -> bool:
    """The ranks of the process group `pipeline` all get one answer.

    In a first real step, only some of them may have zero gradients, or zero rates. So they confer,
    and an optimizer that `is_new` does that whatever its own rates are.
    """
    rates = [group["lr"] for group in groups]
    stands = not any((isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0 for lr in rates)
    is_idle = stands and _has_only_zeros(groups)
    if pipeline is None or not (stands or is_new):
        return is_idle
    answers = [False] * torch.distributed.get_world_size(pipeline)
    with on_device_of(groups):
        torch.distributed.all_gather_object(answers, is_idle, pipeline)
    return all(answers)


def _has_only_zeros(groups: Sequence[ParamGroup]) -> bool:
    grads = [param.grad for param in params_of(groups) if param.grad is not None]
    dense = all(grad.layout == torch.strided for grad in grads)
    return bool(grads) and dense and all(map(is_all_zero, grads))
