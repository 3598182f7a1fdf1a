"""A leaf that is stepped where it lies, whole or in slices."""

import itertools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._compat.torch_private import non_owning
from .._rule.numerics import working_dtype
from .blocks import ROW, Grads, Signature, positions_on
from .pieces import START, Piece
from .strides import is_dense, memory_order, shaped_like

SLICE_UNIT = 1024
_shared_starts = weakref.WeakValueDictionary[tuple[int, int, torch.device], Tensor]()


def _row_starts(first: int, rows: int, device: torch.device) -> Tensor:
    """A column with the position of each row. All leaves that are sliced alike share it."""
    starts = _shared_starts.get((first, rows, device))
    if starts is None:
        numbers = torch.arange(first, first + rows * ROW, ROW, device=device)
        starts = _shared_starts[first, rows, device] = numbers.to(torch.int32).view(-1, 1)
    return starts


class Slicing(NamedTuple):
    """How a leaf under elementwise stages is divided into pieces."""

    size: int  # The most elements in one piece.
    width: int | None  # Of their rows. With 1 they are flat, and with `None` of any shape.
    side_by_side: bool  # Whether a piece's row in the table is its place in the bundle.

    @property
    def sums_by_row(self) -> bool:
        return self.width not in (None, 1, ROW)


class Single:
    """One leaf, worked on where it lies: in slices if its stages are elementwise, or else whole."""

    def __init__(
        self, signature: Signature, leaf: int, param: Tensor, slicing: Slicing | None, first: int
    ) -> None:
        self.signature, self.leaves, self.slicing, self.place = signature, [leaf], slicing, 0
        self._order = None if param.is_contiguous() else memory_order(param)
        size, width = param.numel(), 1 if slicing is None else slicing.width or 1
        slices = 1 if slicing is None else math.ceil(size / slicing.size)
        most = max(SLICE_UNIT * math.ceil(size / max(slices, 1) / SLICE_UNIT), 1)
        self._sizes = (
            [size] if slicing is None else [min(most, size - n) for n in range(0, size, most)]
        )
        if size % width and self._sizes[-1] > width:  # What fills no row is a flat piece.
            self._sizes[-1:] = [self._sizes[-1] - size % width, size % width]
        starts = list(itertools.accumulate(self._sizes, initial=first))[:-1]
        self._starts = [
            _row_starts(start, n // ROW, signature.device)
            if width == ROW and n >= ROW
            else positions_on([start], signature.device)
            for start, n in zip(starts, self._sizes, strict=True)
            if signature.draws
        ]
        self._as_it_is = slicing is not None and not (slicing.width or self._order or slices > 1)
        self.partials = [n // width if slicing and slicing.sums_by_row else 1 for n in self._sizes]
        self.runs = [(leaf, sum(self.partials))]
        self.release()

    def release(self) -> None:
        self._param = torch.empty(0)
        self._pieces: list[tuple[Tensor, dict[str, Tensor], int]] = []
        self.state: dict[str, Tensor] = {}

    def _sliced(self, tensor: Tensor) -> Sequence[Tensor]:
        if self.slicing is None or not self._sizes:
            return [tensor] * len(self._sizes)
        if self._as_it_is:
            return [tensor if tensor.is_contiguous() else tensor.contiguous()]
        tensor = tensor if self._order is None else tensor.permute(self._order)
        flat = (tensor if tensor.is_contiguous() else tensor.contiguous()).view(-1)
        slices = flat.split_with_sizes(self._sizes) if self._sizes[1:] else [flat]
        width = self.slicing.width
        if width is None:
            return slices
        return [
            each if width == 1 or len(each) < width else each.view(-1, width) for each in slices
        ]

    def _sliced_scales(self, scales: Tensor) -> Sequence[Tensor]:
        if self.slicing is None:
            return [scales]
        return scales.view(-1, 1).split_with_sizes([-(-size // ROW) for size in self._sizes])

    def _fits(self, tensor: Tensor) -> bool:
        if tensor.shape != self._param.shape or not is_dense(self._param):
            return is_dense(tensor)
        return (tensor if self._order is None else tensor.permute(self._order)).is_contiguous()

    def bind(
        self, params: Sequence[Tensor], state: Mapping[str, list[Tensor]]
    ) -> dict[str, list[Tensor]]:
        """Adopt state where it lies, unless its strides differ from the parameter's."""
        self._param = param = params[self.leaves[0]]
        buffers = {}
        for key, (tensor,) in state.items():
            if key in self.signature.scales:
                tensor = tensor.contiguous()
            elif not self._fits(tensor):
                like = param if tensor.shape == param.shape else tensor.contiguous()
                tensor = torch.empty_like(like, dtype=tensor.dtype).copy_(tensor)
            buffers[key] = [tensor]
        self.state = {key: tensor for key, (tensor,) in buffers.items()}
        return buffers

    def disown_state(self) -> None:
        self.state = {key: non_owning(tensor) for key, tensor in self.state.items()}
        scales = self.signature.scales
        sliced = {
            key: self._sliced_scales(tensor) if key in scales else self._sliced(tensor)
            for key, tensor in self.state.items()
        }
        sliced |= {START: self._starts} if self._starts else {}
        by_place = self.slicing is not None and self.slicing.side_by_side
        self._pieces = [
            (
                piece,
                {key: own[i] for key, own in sliced.items()},
                self.place + i if by_place else self.leaves[0],
            )
            for i, piece in enumerate(self._sliced(self._param))
        ]

    def state_of(self, leaf: int, key: str) -> Tensor:
        return self.state[key]

    def weights(self) -> list[Tensor]:
        return [param for param, _, _ in self._pieces]

    def pieces(
        self, grads: Grads, stepped: Sequence[bool] | None, anew: bool
    ) -> list[Piece | None]:
        grad = grads[self.leaves[0]]
        if grad is None:
            return [None] * len(self._pieces)
        if self._as_it_is and self._pieces:
            return [Piece(grad.contiguous(), *self._pieces[0])]
        return [Piece(g, *rest) for g, rest in zip(self._sliced(grad), self._pieces, strict=True)]

    def unpack(self, updates: Sequence[Tensor]) -> list[Tensor]:
        if not updates:
            return [torch.zeros_like(self._param, dtype=working_dtype(self.signature.dtype))]
        if self.slicing is None or self._as_it_is:
            return [updates[0]]
        return [shaped_like(torch.cat([update.view(-1) for update in updates]), self._param)]
