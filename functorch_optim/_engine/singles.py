"""A leaf that is stepped where it lies, whole or in slices."""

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

    def sizes_for(self, size: int) -> list[int]:
        """The sizes of a leaf's pieces, which are about equal."""
        if not size:
            return []
        count = math.ceil(size / self.size)
        most = SLICE_UNIT * math.ceil(size / count / SLICE_UNIT)
        sizes = [min(most, size - start) for start in range(0, size, most)]
        width = self.width or 1
        rest = size % width
        if rest and sizes[-1] > width:  # The elements that fill no row are a flat piece.
            sizes[-1] -= rest
            sizes.append(rest)
        return sizes


class Single:
    """One leaf, worked on where it lies: in slices if its stages are elementwise, or else whole."""

    def __init__(
        self, signature: Signature, leaf: int, param: Tensor, slicing: Slicing | None, first: int
    ) -> None:
        """`first` is the position at which this rank's shard begins in the flattened leaf."""
        self.signature = signature
        self.leaves = [leaf]
        self.slicing = slicing
        self.place = 0  # That of its first piece in its bundle.
        self._order = None if param.is_contiguous() else memory_order(param)
        self._sizes = [param.numel()] if slicing is None else slicing.sizes_for(param.numel())
        width = 1 if slicing is None else slicing.width or 1

        self._starts = []
        for size in self._sizes if signature.draws else ():
            if width == ROW and size >= ROW:
                self._starts.append(_row_starts(first, size // ROW, signature.device))
            else:
                self._starts.append(positions_on([first], signature.device))
            first += size

        is_in_one_piece = slicing is not None and not slicing.width and len(self._sizes) <= 1
        self._as_it_is = is_in_one_piece and self._order is None
        # The number of partial sums of each piece, and of the leaf.
        self.partials = [1] * len(self._sizes)
        if slicing is not None and slicing.sums_by_row:
            self.partials = [size // width for size in self._sizes]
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
        """From here on, only the tensors that `bind` has returned keep the state alive."""
        self.state = {key: non_owning(tensor) for key, tensor in self.state.items()}
        sliced = {}
        for key, tensor in self.state.items():
            is_scales = key in self.signature.scales
            sliced[key] = self._sliced_scales(tensor) if is_scales else self._sliced(tensor)
        if self._starts:
            sliced[START] = self._starts
        by_place = self.slicing is not None and self.slicing.side_by_side
        self._pieces = []
        for i, weights in enumerate(self._sliced(self._param)):
            state = {key: slices[i] for key, slices in sliced.items()}
            row = self.place + i if by_place else self.leaves[0]
            self._pieces.append((weights, state, row))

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
