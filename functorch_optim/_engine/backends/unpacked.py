"""Running a rule that needs whole leaves on the leaves of a pack, through views."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._compat.torch_private import copy_all
from ..._rule.numerics import working_dtype
from ..kernel import Batch, Kernel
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
        (leaves, split, first_rows), spec, keys = pack.packed, self.spec, self._inner.spec.keys
        views = zip(leaves, *map(split, pack.operands(keys)), strict=True)
        results = self._inner.results(table, [piece_of(own, keys, leaf) for leaf, *own in views])
        dtype = working_dtype(pack.param.dtype)
        if "sums" in spec.returns:  # A leaf's sum counts as that of its first row.
            sums = [
                pack.param.new_zeros(len(pack.param), dtype=dtype) for _ in range(spec.sum_count)
            ]
            for i, by_row in enumerate(sums):
                copy_all([by_row[row] for row in first_rows], [own.sums[i] for own in results])
            return Result(sums=sums)
        if "update" not in spec.returns:
            return Result()

        def joined(values: Sequence[Tensor | None], old: Tensor | None = None) -> Tensor:
            packed = torch.zeros_like(pack.param, dtype=dtype) if old is None else old.clone()
            pairs = [
                (view, x) for view, x in zip(split(packed), values, strict=True) if x is not None
            ]
            copy_all([view for view, _ in pairs], [x for _, x in pairs])
            return packed

        changed = dict.fromkeys(key for own in results for key in own.state)
        return Result(
            joined([own.update for own in results]),
            {
                key: joined([own.state.get(key) for own in results], pack.state[key])
                for key in changed
            },
            {key: joined([own.remembered[key] for own in results]) for key in spec.passed_on},
        )
