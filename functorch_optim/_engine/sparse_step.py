"""Stepping the leaves with sparse gradients in place, at a cost in the rows that those have."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from .._step.pure_executor import PureExecutor
from .._step.sparse import SparseRows, narrowed, state_keys
from .._step.updates import add_update
from .layout import Layout


class SparseStep:
    """Takes copies of the touched rows through the pure update, beside the other leaves' kernels.

    The rows and the kernels get the same scalars, and their sums are added. Only `write` writes.
    """

    def __init__(
        self, layout: Layout, shards: Sequence[Tensor], rows: Mapping[int, SparseRows]
    ) -> None:
        plan = layout.plan
        self.rows = rows
        self._shards = shards
        self._state: dict[str, dict[str, Tensor]] = {}
        for block in layout.blocks:
            for i in filter(rows.__contains__, block.leaves):
                for key in state_keys(plan, i):
                    self._state.setdefault(key, {})[plan.leaves.names[i]] = block.state_of(i, key)
        self._plan, state, grads = narrowed(
            plan.with_tensors(shards), self._state, [None] * len(shards), rows
        )
        self.executor = PureExecutor(self._plan, grads, state, {}, True, {}, only=True)

    def catch_up(self) -> None:
        self.executor.catch_up(list(self.rows))

    def write(self) -> None:
        for i, rows in self.rows.items():
            name = self._plan.leaves.names[i]
            update = self.executor.updates[i]
            for key in state_keys(self._plan, i):
                rows.put_into(self._state[key][name], self.executor.state[key][name])
            assert update is not None
            rows.put_into(self._shards[i], add_update(self._plan.leaves.tensors[i], update))
