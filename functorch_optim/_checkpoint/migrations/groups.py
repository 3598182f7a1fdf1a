"""The param groups that earlier releases have saved, where they differ from today's."""

from typing import Any

import torch

from ..._compat import devices


def as_released_rate(value: Any, device: torch.device) -> Any:
    """A scheduled value, as a new optimizer must show it to a distributed checkpoint.

    Such a checkpoint loads a number into either form, but a tensor only into a tensor. The first
    releases saved a tensor on a GPU.
    """
    if devices.is_on_host(device):
        return value
    return torch.as_tensor(value, dtype=torch.float64, device="cpu")
