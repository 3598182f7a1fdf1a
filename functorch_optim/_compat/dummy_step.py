"""Noticing the step with which `torch.distributed.checkpoint` makes an optimizer create its state.

It passes no closure, so SAM would raise, and it must not advance a count or a schedule. All that
sets it apart is that every rate and every gradient is zero.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def is_dummy_step(groups: Sequence[Mapping[str, Any]]) -> bool:
    rates = [group["lr"] for group in groups]
    if any((isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0 for lr in rates):
        return False
    grads = [p.grad for group in groups for p in group["params"] if p.grad is not None]
    dense = all(grad.layout == torch.strided for grad in grads)
    return bool(grads) and dense and all(map(_is_zero, grads))


def _is_zero(grad: Any) -> bool:
    total = grad.abs().sum()
    return bool((total.full_tensor() if hasattr(total, "full_tensor") else total) == 0)
