"""State in shared memory, as workers that train one model without locks have it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._compat.torch_private import copy_all


def is_shared(tensor: Tensor) -> bool:
    """torch calls every tensor on a GPU shared."""
    return type(tensor) is Tensor and tensor.is_cpu and tensor.is_shared()  # type: ignore[no-untyped-call]


class SharedState:
    """The shared tensors that the engine cannot step where they lie, with its buffers for them."""

    def __init__(self, shared: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
        self._shared = shared
        self._buffers = buffers

    @torch.no_grad()
    def read(self) -> None:
        copy_all(self._buffers, self._shared)

    @torch.no_grad()
    def write(self) -> None:
        copy_all(self._shared, self._buffers)
