"""Running a rule on whole leaves of one shape together, so that a product is one call for all."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compose import run_kernel, written
from ..kernel import Batch, Kernel
from ..pieces import KernelSpec, Piece, Result, piece_of


class StackedKernel(Kernel):
    """The stages under `vmap`, over copies of their operands."""

    def __init__(self, spec: KernelSpec, batch_size: int) -> None:
        super().__init__(spec, batch_size)
        self._inner = spec.without_writes()

    def batches(self, pieces: Sequence[Piece]) -> Sequence[Batch]:
        batches: list[Batch] = []
        for _, of_one_shape in itertools.groupby(pieces, lambda piece: piece.param.shape):
            batches += super().batches(list(of_one_shape))
        return batches

    def _run(self, table: Tensor, batch: Batch) -> Sequence[Result]:
        if len(batch) == 1:
            return super()._run(table, batch)
        spec = self.spec
        inner = self._inner

        def one(row: Tensor, *operands: Tensor) -> Any:
            result = run_kernel(inner, row, piece_of(operands, inner.keys))
            return result.sums or result[:3]  # `vmap` takes no `None`.

        rows = [table if table.ndim == 1 else table[piece.row] for piece in batch]
        operands = zip(*[piece.operands(inner.keys) for piece in batch], strict=True)
        stacks = torch.vmap(one)(torch.stack(rows), *map(torch.stack, operands))
        if "sums" in spec.returns:
            return [Result(sums=sums) for sums in zip(*stacks, strict=True)]
        results = [Result(*stacks).of(i) for i in range(len(batch))]
        return [written(spec, piece, new) for piece, new in zip(batch, results, strict=True)]
