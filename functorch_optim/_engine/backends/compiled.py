"""Running a kernel as code from Inductor, which serves every size and every optimizer."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler import Compiled
from ..kernel import (
    START,
    Batch,
    Buffers,
    Call,
    Kernel,
    KernelSpec,
    Piece,
    Result,
    piece_of,
    run_kernel,
)

# Inductor picks threads from the first size that it sees, so small and large get a kernel each.
_WORTH_THREADS = 1 << 14
# It also picks a GPU's blocks from that size, so large leaves are compiled on dummy tensors.
_TYPICAL_SIZE = 1 << 17
_PADDING_SIZE = 4224  # A CPU's sum over at most 4,096 values would be another kernel.


@functools.cache
def compiled_kernel(spec: KernelSpec, side_by_side: int, in_rows: bool) -> Kernel:
    """`in_rows` says that the pieces are rows of a fixed length."""
    return _SideBySide(spec, side_by_side) if side_by_side else _OneAtATime(spec, in_rows)


class _SideBySide(Kernel):
    """Each call updates several leaves of any sizes.

    A shorter batch is padded with dummy tensors, so that it needs no new code.
    """

    def __init__(self, spec: KernelSpec, width: int) -> None:
        super().__init__(spec)
        self._width, self._compiled = width, Compiled(self._function)
        self._paddings: dict[Hashable, list[list[Tensor]]] = {}
        # The start of a piece is one number, and every other operand has a dynamic length.
        self._axes = [0, *[1, 1, *[int(key != START) for key in spec.keys]] * width]

    def _function(self, table: Tensor, *operands: Tensor) -> list[Result]:
        keys, each = self.spec.keys, len(operands) // self._width
        pieces = [piece_of(operands[i * each :][:each], keys, i) for i in range(self._width)]
        return [run_kernel(self.spec, table, piece) for piece in pieces]

    def batches(self, pieces: Sequence[Piece]) -> Sequence[Batch]:
        return [list(own) for _, own in itertools.groupby(pieces, lambda p: p.row // self._width)]

    def calls(self, table: Tensor, batches: Sequence[Batch], buffers: Buffers | None) -> list[Call]:
        return [self._call(table, batch) for batch in batches]

    def _call(self, table: Tensor, batch: Batch) -> Call:
        first, keys = batch[0], self.spec.keys
        start = first.row - first.row % self._width
        scalars = table[start : start + self._width]
        form = first.grad.dtype, first.param.dtype, first.param.device, first.param.shape[1:]
        if form not in self._paddings:
            typical = itertools.chain(*self._dummies(first, _TYPICAL_SIZE))
            self._compiled.call(form, [scalars, *typical], self._axes)
            self._paddings[form] = self._dummies(first, _PADDING_SIZE)
        operands = self._paddings[form].copy()
        for piece in batch:
            operands[piece.row - start] = piece.operands(keys)
        signature = form, scalars.shape, *[own[1].shape for own in operands]
        call = self._compiled.call(signature, [scalars, *itertools.chain(*operands)], self._axes)
        return functools.partial(_chosen, call, [piece.row - start for piece in batch])

    def _dummies(self, piece: Piece, size: int) -> list[list[Tensor]]:
        like, rows = piece.operands(self.spec.keys), size // piece.param.shape[1:].numel()
        pairs = zip(like, self._axes[1:], strict=False)
        shapes = [(rows, *x.shape[1:]) if is_dynamic else x.shape for x, is_dynamic in pairs]
        with torch.inference_mode(False):  # A later step outside that mode writes to them.
            return [list(map(Tensor.new_zeros, like, shapes)) for _ in range(self._width)]


def _chosen(call: Callable[[], Any], places: list[int]) -> list[Result]:
    results = call()
    return [results[place] for place in places]


class _OneAtATime(Kernel):
    """Each call takes a pack, a whole leaf, or a slice of a leaf with int8 state."""

    def __init__(self, spec: KernelSpec, in_rows: bool) -> None:
        super().__init__(spec)
        # A hook on whole leaves may use a size in a way that no symbolic size allows.
        has_python = not all(stage.formula.is_elementwise for stage in spec.stages)
        self._in_rows, self._compiled = in_rows, Compiled(self._function, has_python)

    def _function(self, table: Tensor, *operands: Tensor) -> list[Result]:
        return [run_kernel(self.spec, table, piece_of(operands, self.spec.keys))]

    def calls(self, table: Tensor, batches: Sequence[Batch], buffers: Buffers | None) -> list[Call]:
        return [self._call(table, batch) for batch in batches]

    def batches(self, pieces: Sequence[Piece]) -> Sequence[Batch]:
        return [[piece] for piece in pieces]

    def _call(self, table: Tensor, batch: Batch) -> Call:
        (piece,), packed = batch, self.spec.packed
        grad, param, operands = piece.grad, piece.param, piece.operands(self.spec.keys)
        signature: Hashable = param.shape
        if not packed:
            # Neither one value nor the few after a leaf's last row are worth code of their own.
            if not param.ndim or (self._in_rows and param.ndim == 1):
                return functools.partial(self._run, table, batch)
            table, signature = table[piece.row], tuple([(x.shape, x.stride()) for x in operands])
        signature = signature, table.shape, grad.dtype, param.dtype, param.device
        axes = [int(packed), *[1 if self._in_rows else x.ndim for x in operands]]
        is_tall = not self._in_rows and param.ndim == 2 and param.shape[0] > param.shape[1]
        variant = param.numel() >= _WORTH_THREADS, is_tall
        return self._compiled.call(signature, [table, *operands], axes, variant)
