"""A kernel: a spec as one backend runs it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from .._compat.torch_private import is_traced
from .compose import compose, run_kernel
from .pieces import KernelSpec, Piece, Result

Batch: TypeAlias = Sequence[Piece]
Call: TypeAlias = Callable[[], Sequence[Result]]
# From a step's table and the gradient of each piece: a call for each batch, still to be made.
Calls: TypeAlias = Callable[[Tensor, Sequence[Tensor]], list[Call]]


class Kernel:
    """A spec as one backend runs it. This base class runs it operation by operation.

    A kernel keeps no operand, so it can serve step after step.
    """

    def __init__(self, spec: KernelSpec, batch_size: int = 0) -> None:
        """`batch_size` bounds the elements of one call, and so its temporaries."""
        self.spec = spec
        self._batch_size = batch_size
        # These are the columns on which hooks branch, if this class is to call those.
        self._branches: set[int] = set()
        for stage in spec.stages if type(self) is Kernel else ():
            branches = stage.formula.rule.branch_scalars
            self._branches.update(column for name, column in stage.columns if name in branches)

    def batches(self, pieces: Sequence[Piece]) -> Sequence[Batch]:
        """The pieces in their order, divided into what one call takes."""
        batches: list[list[Piece]] = []
        filled = self._batch_size + 1
        for piece in pieces:
            filled += piece.param.numel()
            if filled > self._batch_size:
                batches.append([])
                filled = piece.param.numel()
            batches[-1].append(piece)
        return batches

    def prepared(self, table: Tensor, batches: Sequence[Batch]) -> Calls:
        """The result serves all tables and gradients with the forms of these, and keeps none."""
        places = [[piece[1:] for piece in batch] for batch in batches]

        def calls(table: Tensor, grads: Sequence[Tensor]) -> list[Call]:
            run = functools.partial(self._run, table)
            rest = iter(grads)
            if self._branches and places and not (table.is_meta or is_traced()):
                # A GPU is waited for once, and not for each leaf.
                run = functools.partial(self._run_branches, table, table.tolist())
            made: list[Call] = []
            for of_batch in places:
                pieces = [Piece(next(rest), *place) for place in of_batch]
                made.append(functools.partial(run, pieces))
            return made

        return calls

    def _run_branches(self, table: Tensor, rows: list[Any], batch: Batch) -> Sequence[Result]:
        def composed(columns: Sequence[Tensor], piece: Piece) -> Result:
            numbers = rows if table.ndim == 1 else rows[piece.row]
            known = [numbers[c] if c in self._branches else x for c, x in enumerate(columns)]
            return compose(self.spec, known, piece)

        return [run_kernel(self.spec, table, piece, composed) for piece in batch]

    def results(self, table: Tensor, pieces: Sequence[Piece]) -> list[Result]:
        calls = self.prepared(table, self.batches(pieces))
        grads = [piece.grad for piece in pieces]
        return [result for call in calls(table, grads) for result in call()]

    def _run(self, table: Tensor, batch: Batch) -> Sequence[Result]:
        return [run_kernel(self.spec, table, piece) for piece in batch]
