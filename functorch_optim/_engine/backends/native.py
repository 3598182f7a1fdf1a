"""An elementwise kernel on a CPU, as generated code over a table of pointers.

That code trusts its pointers, and a wrong one would corrupt memory. So no tensor gets into a table
unless its size, its layout and its dtype are those that the code was made for.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._native import platform
from ..._native.launch import Gradients, Leaf, launch, read_from
from ..._native.leaf_loop import ROW
from ..._native.program import Instruction, Program
from ..._rule.numerics import working_dtype
from ..kernel import Batch, Call, Calls, Kernel
from ..pieces import START, Piece, Result
from ..strides import has_layout_of, is_dense, require_memory
from .native_loop import Loop, keys_in_memory, loop_for

_NO_RESULT = Result()
_LOWEST_ADDRESS = 1 << 40  # No view lies this far into its storage.


class GradientTable:
    """The gradients of some pieces, for all steps at which they have the forms of these."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.addresses = Gradients(len(pieces))
        self._in_other_layouts = {}
        self._last: list[int] = []
        for place, piece in enumerate(pieces):
            if not has_layout_of(piece.param, piece.grad):
                self._in_other_layouts[place] = piece.param

    def fill(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        """It returns the tensors that the table points to, which the caller must keep alive."""
        if self._in_other_layouts:
            grads = list(grads)
            for place, param in self._in_other_layouts.items():
                grads[place] = torch.empty_like(param, dtype=grads[place].dtype).copy_(grads[place])
        addresses = list(map(Tensor.data_ptr, grads))
        if addresses != self._last:
            # The memory of a freed view begins at its offset from 0.
            if min(addresses) < _LOWEST_ADDRESS:
                for grad in grads:
                    require_memory(grad, "a gradient")
            self.addresses.point_at(addresses)
            self._last = addresses
        return grads


class NativeKernel(Kernel):
    """A batch that the code cannot take runs on torch's operations, as in the base class."""

    def batches(self, pieces: Sequence[Piece]) -> Sequence[Batch]:
        if "update" in self.spec.returns:
            return super().batches(pieces)
        return [pieces] if pieces else []  # It makes no temporaries.

    def instruction(
        self,
        table: Tensor,
        pieces: Sequence[Piece],
        gradients: GradientTable,
        sums: Sequence[Tensor],
        places: Sequence[int],
    ) -> Instruction | None:
        """The call of a kernel that returns only sums, if any. Each piece has a place in those."""
        loop = self._loop_for(table, pieces)
        if loop is None:
            return None
        return self._launch(loop, table, pieces, gradients, sums, places, [()] * len(pieces))

    def prepared(self, table: Tensor, batches: Sequence[Batch]) -> Calls:
        if "update" in self.spec.returns or not batches:
            return super().prepared(table, batches)
        (pieces,) = batches
        gradients = GradientTable(pieces)
        sums = self._new_sums(table, pieces)
        instruction = self.instruction(table, pieces, gradients, sums.unbind(), range(len(pieces)))
        if instruction is None:
            return super().prepared(table, batches)
        program = Program([instruction])
        form = table.shape, table.dtype

        def call(table: Tensor, grads: Sequence[Tensor]) -> Sequence[Result]:
            assert (table.shape, table.dtype) == form
            table = table.contiguous()
            grads = gradients.fill(grads)
            read_from(instruction, table)
            program.run()
            if not len(sums):
                return [_NO_RESULT] * len(grads)
            return [Result(sums=of_piece) for of_piece in _by_piece(sums.clone())]

        def calls(table: Tensor, grads: Sequence[Tensor]) -> list[Call]:
            return [functools.partial(call, table, grads)]

        return calls

    def _run(self, table: Tensor, batch: Batch) -> Sequence[Result]:
        """Each call has new tensors to return, and so needs a new table."""
        loop = self._loop_for(table, batch)
        if loop is None:
            return super()._run(table, batch)
        table = table.contiguous()
        gradients = GradientTable(batch)
        grads = gradients.fill([piece.grad for piece in batch])
        results = [_empty_result(loop.returned, piece) for piece in batch]
        outputs = list(map(_tensors_in, results))
        sums = self._new_sums(table, batch)
        arguments = gradients, sums.unbind(), range(len(batch)), outputs
        Program([self._launch(loop, table, batch, *arguments)]).run()
        del grads
        if not len(sums):
            return results
        return [x._replace(sums=of_x) for x, of_x in zip(results, _by_piece(sums), strict=True)]

    def _new_sums(self, table: Tensor, pieces: Sequence[Piece]) -> Tensor:
        return table.new_empty(self.spec.sum_count, len(pieces))

    def _loop_for(self, table: Tensor, pieces: Sequence[Piece]) -> Loop | None:
        target = platform.target()
        assert target is not None
        keys = keys_in_memory(self.spec)
        dtypes = tuple([x.dtype for x in pieces[0].operands(keys)])
        if not table.is_cpu or table.dtype is not working_dtype(dtypes[1]):
            return None
        scales = {key for stage in self.spec.stages for key in stage.scales}
        are_scales = [False, False, *[key in scales for key in keys]]
        for piece in pieces:
            operands = piece.operands(keys)
            has_row = table.ndim == 1 or 0 <= piece.row < len(table)
            if not (has_row and self._fits(operands, dtypes, are_scales)):
                return None
        return loop_for(self.spec, dtypes, table.shape[-1], target.width)

    def _fits(
        self, operands: Sequence[Tensor], dtypes: Sequence[torch.dtype], are_scales: Sequence[bool]
    ) -> bool:
        grad, param = operands[:2]
        # Random bits and int8 blocks go by an element's place in the flattened leaf.
        if not (param.is_contiguous() if START in self.spec.keys else is_dense(param)):
            return False
        for x, dtype, is_scales in zip(operands, dtypes, are_scales, strict=True):
            if x.dtype is not dtype or not _has_plain_memory(x):
                return False
            if is_scales:
                has_form = x.is_contiguous() and x.numel() == -(-param.numel() // ROW)
            else:
                has_form = x.shape == param.shape and (x is grad or has_layout_of(param, x))
            if not has_form:
                return False
        return True

    def _launch(
        self,
        loop: Loop,
        table: Tensor,
        pieces: Sequence[Piece],
        gradients: GradientTable,
        sums: Sequence[Tensor],
        places: Sequence[int],
        outputs: Sequence[Sequence[Tensor]],
    ) -> Instruction:
        keys = keys_in_memory(self.spec)
        row_bytes = table.shape[1] * table.element_size() if table.ndim > 1 else 0
        leaves = []
        for piece, place, returned in zip(pieces, places, outputs, strict=True):
            first = int(piece.state[START]) if START in self.spec.keys else 0
            addresses = [x.data_ptr() for x in (*piece.operands(keys)[1:], *returned)]
            leaves.append(Leaf(piece.param.numel(), place, piece.row * row_bytes, first, addresses))
        only_reads = "sums" in self.spec.returns
        return launch(loop.source, leaves, gradients.addresses, table, sums, only_reads)


def _has_plain_memory(x: Tensor) -> bool:
    """A subclass, a negated view and autograd's zeros do not have their values at their address."""
    if type(x) not in (Tensor, torch.nn.Parameter) or not x.is_cpu or x.is_neg():
        return False
    return x.layout is torch.strided and (not x.numel() or bool(x.data_ptr()))


def _by_piece(sums: Tensor) -> Any:
    return zip(*[row.unbind() for row in sums], strict=True)


def _empty_result(dtypes: Any, piece: Piece) -> Result:
    def like_weights(dtype: torch.dtype) -> Tensor:
        return torch.empty_like(piece.param, dtype=dtype)

    return Result(
        dtypes.update and like_weights(dtypes.update),
        {
            key: torch.empty_like(piece.state[key], dtype=dtype)
            for key, dtype in dtypes.state.items()
        },
        {key: like_weights(dtype) for key, dtype in dtypes.remembered.items()},
    )


def _tensors_in(result: Result) -> list[Tensor]:
    update = [] if result.update is None else [result.update]
    return [*update, *result.state.values(), *result.remembered.values()]
