"""Running a rule that needs whole leaves on the leaves of a pack, through views."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._compat.torch_private import copy_all
from ..._rule.numerics import working_dtype
from ..kernel import Batch, Kernel
from ..packs import copy_present
from ..pieces import KernelSpec, Piece, Result, piece_of


class UnpackedKernel(Kernel):
    """Takes packs and returns packs, so that the stages around it still run on those."""

    def __init__(self, spec: KernelSpec, inner: Kernel) -> None:
        """`inner` runs the same stages on leaves."""
        super().__init__(spec)
        self._inner = inner

    def _run(self, table: Tensor, batch: Batch) -> Sequence[Result]:
        return [self._on_leaves(table, pack) for pack in batch]

    def _on_leaves(self, table: Tensor, pack: Piece) -> Result:
        assert pack.packed is not None
        leaves, split, first_rows = pack.packed
        keys = self._inner.spec.keys
        pieces = []
        for leaf, *views in zip(leaves, *map(split, pack.operands(keys)), strict=True):
            pieces.append(piece_of(views, keys, leaf))
        results = self._inner.results(table, pieces)
        dtype = working_dtype(pack.param.dtype)

        if "sums" in self.spec.returns:
            sums = []
            for i in range(self.spec.sum_count):  # A leaf's sum counts as that of its first row.
                by_row = pack.param.new_zeros(len(pack.param), dtype=dtype)
                copy_all(
                    [by_row[row] for row in first_rows], [result.sums[i] for result in results]
                )
                sums.append(by_row)
            return Result(sums=sums)
        if "update" not in self.spec.returns:
            return Result()

        def joined(values: Sequence[Tensor | None], old: Tensor | None = None) -> Tensor:
            packed = torch.zeros_like(pack.param, dtype=dtype) if old is None else old.clone()
            copy_present(split(packed), values)
            return packed

        update = joined([result.update for result in results])
        state = {}
        for key in dict.fromkeys(key for result in results for key in result.state):
            state[key] = joined([result.state.get(key) for result in results], pack.state[key])
        remembered = {}
        for key in self.spec.passed_on:
            remembered[key] = joined([result.remembered[key] for result in results])
        return Result(update, state, remembered)
