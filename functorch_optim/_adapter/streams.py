"""Ordering the steps of a backward pass whose hooks run on several streams, as under FSDP2."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._trees.leaves import is_dtensor


class GradientStreams:
    """The streams on which this step's gradients have arrived."""

    def __init__(self) -> None:
        self._streams: set[Any] = set()

    def note(self, param: Tensor) -> None:
        """Call this in the parameter's hook."""
        if (stream := _current_stream(param)) is not None:
            self._streams.add(stream)

    @contextlib.contextmanager
    def joined(self, params: Sequence[Tensor]) -> Iterator[None]:
        """Around a step. It follows all work on those streams, and their later work follows it.

        The second half keeps a stream from reusing a gradient's memory while the step reads it.
        """
        for device_type in {_offloaded_from(param) for param in params} - {None}:
            # Before torch 2.13, FSDP2 calls the hook while the copy to the host is in flight.
            torch.get_device_module(device_type).synchronize()
        current: Any = _current_stream(params[0]) if params else None
        others = [] if current is None else [s for s in self._streams if s != current]
        for stream in others:
            current.wait_stream(stream)
        yield
        for stream in others:
            stream.wait_stream(current)


def _current_stream(param: Tensor) -> Any:
    """Apple's GPUs have only one, and no function that returns it."""
    module: Any = None if param.is_meta else torch.get_device_module(param.device)
    return module.current_stream(param.device) if hasattr(module, "current_stream") else None


def _offloaded_from(param: Any) -> str | None:
    if is_dtensor(param) and param.device_mesh.device_type != param.device.type:
        return str(param.device_mesh.device_type)
    return None
