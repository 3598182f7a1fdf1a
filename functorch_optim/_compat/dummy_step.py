"""Noticing the step with which `torch.distributed.checkpoint` makes an optimizer create its state.

It passes no closure, so SAM would raise, and it must not advance a count or a schedule. All that
sets it apart is that every rate and every gradient is zero.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def is_dummy_step(groups: Sequence[Mapping[str, Any]], pipeline: Any, is_new: bool) -> bool:
    """The ranks of the process group `pipeline` all get one answer.

    In a first real step, only some of them may have zero gradients, or zero rates. So they confer,
    and an optimizer that `is_new` does that whatever its own rates are.
    """
    rates = [group["lr"] for group in groups]
    stands = not any((isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0 for lr in rates)
    answers = [stands and _has_only_zeros(groups)]
    if pipeline is not None and (stands or is_new):
        own, answers = answers[0], answers * torch.distributed.get_world_size(pipeline)
        torch.distributed.all_gather_object(answers, own, pipeline)
    return all(answers)


def _has_only_zeros(groups: Sequence[Mapping[str, Any]]) -> bool:
    grads = [p.grad for group in groups for p in group["params"] if p.grad is not None]
    dense = all(grad.layout == torch.strided for grad in grads)
    return bool(grads) and dense and all(map(_is_zero, grads))


def _is_zero(grad: Any) -> bool:
    total = grad.abs().sum()
    return bool((total.full_tensor() if hasattr(total, "full_tensor") else total) == 0)
