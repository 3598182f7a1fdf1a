"""Moving many small tensors into a pack and back, where a copy's overhead exceeds its work."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.raw_copy import copy_bytes, memory_of
from .._compat.torch_private import copy_all

_WORTH_A_CAT = 8


class Mirror:
    """Parameters and their places in a pack. Neither moves in memory while this lives.

    On a CPU, where both sides have the same strides, their bytes are copied directly.
    """

    def __init__(self, params: Sequence[Tensor], places: Sequence[Tensor], on_cpu: bool) -> None:
        self._params, self._places = params, places
        plain = on_cpu and all(
            type(param) is Tensor and not param.is_neg() and _alike(param, place)
            for param, place in zip(params, places, strict=True)
        )
        self._bytes = [list(map(memory_of, side)) for side in (params, places)] if plain else None

    def load(self) -> None:
        if self._bytes is None:
            copy_all(self._places, self._params)
        else:
            copy_bytes(self._bytes[1], self._bytes[0])

    def store(self, chosen: Sequence[bool] | None) -> None:
        sides: Any = self._bytes or (self._params, self._places)
        if chosen is not None:
            sides = [list(itertools.compress(side, chosen)) for side in sides]
        (copy_bytes if self._bytes else copy_all)(*sides)


def _alike(param: Tensor, place: Tensor) -> bool:
    return (param.is_contiguous() and place.is_contiguous()) or param.stride() == place.stride()


class Gatherer:
    """Copies new tensors into their places. A CPU is faster with one `cat` a run of one shape."""

    def __init__(self, places: Sequence[Tensor], on_cpu: bool) -> None:
        self._runs: list[tuple[slice, Tensor]] = []
        self._others: list[int] = []
        start = 0
        for end in range(1, len(places) + 1):
            if end == len(places) or not _follows(places[end - 1], places[end]):
                first = places[start]
                if on_cpu and end - start >= _WORTH_A_CAT:
                    flat = first.as_strided([first.numel() * (end - start)], [1])
                    self._runs.append((slice(start, end), flat.view(-1, *first.shape[1:])))
                else:
                    self._others += range(start, end)
                start = end
        self._other_places = [places[i] for i in self._others]

    def load(self, tensors: list[Tensor]) -> None:
        for run, joined in self._runs:
            torch.cat(tensors[run], out=joined)
        copy_all(self._other_places, list(map(tensors.__getitem__, self._others)))


def _follows(first: Tensor, second: Tensor) -> bool:
    flush = second.storage_offset() == first.storage_offset() + first.numel()
    plain = first.ndim > 0 and first.numel() > 0 and first.is_contiguous()
    return bool(
        flush and plain and (first.shape, first.stride()) == (second.shape, second.stride())
    )
