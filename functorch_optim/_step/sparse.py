"""Sparse gradients: a leaf steps on the rows that its gradient has, if all its stages allow that.

For any other leaf the gradient is made dense, which gives the same result at the cost of the table.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._plan.plan import Plan
from .._plan.stage import Stage
from .._rule.numerics import working_dtype
from .._rule.roles import Ascent
from .._rule.transformation import State
from .objective import Grads


class SparseRows(NamedTuple):
    """The rows of one leaf that its gradient has, each once, and the gradient there."""

    indices: Tensor
    values: Tensor

    def of(self, table: Tensor) -> Tensor:
        """A copy of these rows. For whole rows, torch has a faster operation than indexing."""
        if len(self.indices) == 1:
            return table.index_select(0, self.indices[0])
        return table[self.indices.unbind()]

    def put_into(self, table: Tensor, rows: Tensor) -> Tensor:
        if len(self.indices) == 1:
            return table.index_copy_(0, self.indices[0], rows)
        return table.index_put_(self.indices.unbind(), rows)


def has_sparse(grads: Grads) -> bool:
    return any([grad is not None and grad.is_sparse for grad in grads])


def split_sparse(
    plan: Plan, stages: Sequence[Stage], grads: Grads
) -> tuple[list[Tensor | None], Mapping[int, SparseRows]]:
    """The dense gradients, with `None` for the leaves that step by rows, and those leaves' rows."""
    dense, by_rows = list(grads), {}
    for i, grad in enumerate(grads):
        if grad is not None and grad.is_sparse:
            # Repeated rows are added up in the working dtype.
            grad = grad.to(working_dtype(grad.dtype)).coalesce()
            if grad.sparse_dim() and _steps_by_rows(plan, stages, i, grad.shape):
                dense[i], by_rows[i] = None, SparseRows(grad.indices(), grad.values())
            else:
                dense[i] = grad.to_dense()
    return dense, by_rows


def _steps_by_rows(plan: Plan, stages: Sequence[Stage], leaf: int, shape: torch.Size) -> bool:
    def takes_rows(stage: Stage) -> bool:
        rule, (specs, _, stored_as) = stage.rule, plan.kept(stage, leaf)
        by_place = stored_as is not None or rule.needs_uniform or not rule.elementwise
        alike = all(spec.shape == shape for spec in specs.values())
        return rule.on_sparse != "dense" and alike and not by_place

    route = [stage for stage in stages if leaf in stage.members]
    whole = [stage for stage in route if not takes_rows(stage)]
    lazy = [stage for stage in route if stage.rule.on_sparse == "lazy"]
    if lazy and whole:
        what = "compressed state" if plan.kept(whole[0], leaf).format else whole[0].title
        raise ValueError(
            f"{lazy[0].title} steps only the rows that the sparse gradient of "
            f"{plan.leaves.names[leaf]!r} has, but {what} needs all rows. Keep that from this "
            "parameter with a mask or fo.partition, or use fo.adam."
        )
    return not whole


def state_keys(plan: Plan, leaf: int) -> list[str]:
    """The keys of the state that has the leaf's rows."""
    route = [stage for stage in plan.route(leaf) if not isinstance(stage.rule, Ascent)]
    return [stage.prefix + key for stage in route for key in plan.state_specs(stage, leaf)]


def narrowed(
    plan: Plan, state: State, grads: Grads, rows: Mapping[int, SparseRows]
) -> tuple[Plan, State, list[Tensor | None]]:
    """The plan, the state and the gradients, with copies of its rows in the place of each table."""
    tensors, grads = list(plan.leaves.tensors), list(grads)
    state = {key: dict(held) if key in plan.state_shapes else held for key, held in state.items()}
    for i, own in rows.items():
        tensors[i], grads[i], name = own.of(tensors[i]), own.values, plan.leaves.names[i]
        for key in state_keys(plan, i):
            state[key][name] = own.of(state[key][name])
    return plan.with_tensors(tensors), state, grads
