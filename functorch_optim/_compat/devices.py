"""What differs between devices: copies from the host, and the capture of CUDA graphs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def is_capturing(device: torch.device) -> bool:
    """Whether operations on this device are going into a CUDA graph."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return False
    return bool(torch.cuda.is_current_stream_capturing())


def cannot_capture(cause: str, fix: str) -> RuntimeError:
    return RuntimeError(f"This step cannot be captured in a CUDA graph: {cause}. {fix}")


def uploaded(
    tensor: Tensor, device: torch.device, dtype: torch.dtype, into: Tensor | None = None
) -> Tensor:
    """The tensor on the device, without waiting for a CUDA device.

    CUDA has read unpinned memory by the time the call returns. MPS before torch 2.13 reads it
    later, when it may have been freed (pytorch#189690), so any other device is waited for.
    """
    if tensor.is_cpu and is_capturing(device):
        raise cannot_capture(
            "it would copy a value from the CPU, which a replay cannot repeat",
            "Take a step with the same hyperparameters and gradients just before the capture, and "
            "keep hyperparameters that are tensors on the GPU.",
        )
    waits = device.type != "cuda"
    if into is None:
        return tensor.to(device, dtype, non_blocking=not waits)
    return into.copy_(tensor, non_blocking=not waits)


def as_device_tensor(values: Sequence[Any], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Python's numbers on the device, without waiting for it."""
    return uploaded(torch.tensor(values, dtype=dtype, device="cpu"), device, dtype)


def is_on_host(device: torch.device) -> bool:
    """Whether reading a tensor there waits for nothing. Tests have a CPU say no, too."""
    return device.type == "cpu"
