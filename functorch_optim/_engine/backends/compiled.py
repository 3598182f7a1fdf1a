"""Running a kernel as code from Inductor, which serves every size and every optimizer."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler import Compiled
from ..compose import run_kernel
from ..kernel import Batch, Call, Calls, Kernel
from ..pieces import START, KernelSpec, Piece, Result, piece_of

# Inductor picks threads from the first size that it sees, so small and large get a kernel each.
_WORTH_THREADS = 1 << 14
# It also picks a GPU's blocks from that size, so large leaves are compiled on dummy tensors.
_TYPICAL_SIZE = 1 << 17
_PADDING_SIZE = 4224  # A CPU's sum over at most 4,096 values would be another kernel.
_NO_RESULT = Result()


@functools.cache
def compiled_kernel(spec: KernelSpec, side_by_side: int, in_rows: bool) -> Kernel:
    """`in_rows` says that the pieces are rows of a fixed length."""
    return _SideBySide(spec, side_by_side) if side_by_side else _OneAtATime(spec, in_rows)


class _Batch(NamedTuple):
    """A call of `_SideBySide`, but for its table and its gradients."""

    function: Callable[..., Any]
    part: int  # Which part of the table it takes.
    places: list[int]  # Those that hold no padding.
    operands: list[Any]  # `None` stands for a gradient.


class _SideBySide(Kernel):
    """Each call updates several leaves of any sizes.

    A shorter batch is padded with dummy tensors, so that it needs no new code.
    """

    def __init__(self, spec: KernelSpec, width: int) -> None:
        super().__init__(spec)
        self._width = width
        self._compiled = Compiled(self._function, reads_sizes=START in spec.keys)
        self._paddings: dict[Hashable, list[list[Tensor]]] = {}
        # The start of a piece is one number, and every other operand has a dynamic length.
        self._dynamic_axes = [1, 1, *[int(key != START) for key in spec.keys]]

    def _function(self, table: Tensor, *operands: Tensor) -> list[Result]:
        keys = self.spec.keys
        each = len(operands) // self._width
        pieces = [piece_of(operands[i * each :][:each], keys, i) for i in range(self._width)]
        results = [run_kernel(self.spec, table, piece) for piece in pieces]
        return results if self.spec.returns or self.spec.sum_count else []

    def batches(self, pieces: Sequence[Piece]) -> Sequence[Batch]:
        by_call = itertools.groupby(pieces, lambda piece: piece.row // self._width)
        return [list(batch) for _, batch in by_call]

    def prepared(self, table: Tensor, batches: Sequence[Batch]) -> Calls:
        prepared = [self._prepared(table, batch) for batch in batches]
        each = len(self._dynamic_axes)
        lengths = list(map(len, torch.split(table, self._width)))

        def calls(table: Tensor, grads: Sequence[Tensor]) -> list[Call]:
            parts = table.split_with_sizes(lengths)
            rest = iter(grads)
            made: list[Call] = []
            for function, part, places, others in prepared:
                operands = others.copy()
                for place in places:
                    operands[place * each] = next(rest)
                made.append(functools.partial(_chosen, function, parts[part], operands, places))
            return made

        return calls

    def _prepared(self, table: Tensor, batch: Batch) -> _Batch:
        first = batch[0]
        keys = self.spec.keys
        part = batch[0].row // self._width
        scalars = torch.split(table, self._width)[part]
        axes = [0, *self._dynamic_axes * self._width]
        form = first.grad.dtype, first.param.dtype, first.param.device, first.param.shape[1:]
        if form not in self._paddings:
            typical = itertools.chain(*self._dummies(first, _TYPICAL_SIZE))
            self._compiled.code_for(form, [scalars, *typical], axes)
            self._paddings[form] = self._dummies(first, _PADDING_SIZE)
        given = {piece.row % self._width: piece.operands(keys) for piece in batch}
        operands = [given.get(i, padding) for i, padding in enumerate(self._paddings[form])]
        signature = form, scalars.shape, *[of_piece[1].shape for of_piece in operands]
        flat: list[Any] = list(itertools.chain(*operands))
        function = self._compiled.code_for(signature, [scalars, *flat], axes)
        for place in given:
            flat[place * len(self._dynamic_axes)] = None
        return _Batch(function, part, list(given), flat)

    def _dummies(self, piece: Piece, size: int) -> list[list[Tensor]]:
        like = piece.operands(self.spec.keys)
        rows = size // piece.param.shape[1:].numel()
        pairs = zip(like, self._dynamic_axes, strict=True)
        shapes = [(rows, *x.shape[1:]) if is_dynamic else x.shape for x, is_dynamic in pairs]
        with torch.inference_mode(False):  # A later step outside that mode writes to them.
            return [list(map(Tensor.new_zeros, like, shapes)) for _ in range(self._width)]


def _chosen(
    function: Callable[..., Any], table: Tensor, operands: list[Tensor], places: list[int]
) -> list[Result]:
    results = function(table, *operands)
    return list(map(results.__getitem__, places)) if results else [_NO_RESULT] * len(places)


class _OneAtATime(Kernel):
    """Each call takes a pack, a whole leaf, or a slice of a leaf with int8 state."""

    def __init__(self, spec: KernelSpec, in_rows: bool) -> None:
        super().__init__(spec)
        # A hook on whole leaves may use a size in a way that no symbolic size allows.
        has_python = not all(stage.formula.is_elementwise for stage in spec.stages)
        reads_sizes = has_python or START in spec.keys or not spec.packed
        self._in_rows = in_rows
        self._compiled = Compiled(self._function, has_python, reads_sizes)

    def _function(self, table: Tensor, *operands: Tensor) -> list[Result]:
        return [run_kernel(self.spec, table, piece_of(operands, self.spec.keys))]

    def batches(self, pieces: Sequence[Piece]) -> Sequence[Batch]:
        return [[piece] for piece in pieces]

    def prepared(self, table: Tensor, batches: Sequence[Batch]) -> Calls:
        keys = self.spec.keys
        packed = self.spec.packed
        functions = [self._code_for(table, piece) for (piece,) in batches]
        others = [piece.operands(keys)[1:] for (piece,) in batches]
        rows = [piece.row for (piece,) in batches]

        def calls(table: Tensor, grads: Sequence[Tensor]) -> list[Call]:
            scalars = {row: table if packed else table[row] for row in set(rows)}
            return [
                functools.partial(function, scalars[row], grad, *rest)
                for function, row, grad, rest in zip(functions, rows, grads, others, strict=True)
            ]

        return calls

    def _code_for(self, table: Tensor, piece: Piece) -> Callable[..., Any]:
        grad = piece.grad
        param = piece.param
        operands = piece.operands(self.spec.keys)
        packed = self.spec.packed
        signature: Hashable = param.shape
        if not packed:
            # A single value is not worth compiling, and nor are the few after a leaf's last row.
            if not param.ndim or (self._in_rows and param.ndim == 1):
                return self._function
            table = table[piece.row]
            signature = tuple([(x.shape, x.stride()) for x in operands])
        signature = signature, table.shape, grad.dtype, param.dtype, param.device
        axes = [int(packed), *[1 if self._in_rows else x.ndim for x in operands]]
        is_tall = not self._in_rows and param.ndim == 2 and param.shape[0] > param.shape[1]
        variant = param.numel() >= _WORTH_THREADS, is_tall
        return self._compiled.code_for(signature, [table, *operands], axes, variant)
