"""The state of the members of a `vmap`, as in an ensemble."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat.any_member import shared_if_equal
from .._compat.torch_private import inside_vmap
from .._plan.plan import Plan
from .._rule.promise import missing_promise
from .._rule.transformation import State
from .._trees.pairs import is_inexact
from .._trees.structure import flatten, map_tensors


def batched_like(old: Tensor, new: Tensor) -> Tensor:
    """`new`, batched wherever `old` is.

    `vmap` returns any other tensor expanded, so that all members would share one cell of memory.
    """
    return new + old.new_zeros((), dtype=torch.bool).to(new.device)


def for_each_member(state: State, params: Sequence[Tensor]) -> State:
    """The state, batched wherever a parameter is."""
    batched = torch.zeros((), device=params[0].device if params else None)
    for param in params:
        batched = batched_like(param, batched)
    return map_tensors(lambda x: batched_like(batched, x), state)


def may_branch_on_counts(plan: Plan) -> bool:
    """Whether this update is under `vmap`, and calls Python that has not promised to be traceable.

    Such code may branch on a count, which `vmap` allows only if the count has no batch axis.
    """
    if torch.compiler.is_compiling() or not inside_vmap():
        return False
    rules = [stage.variants[0] for stage in plan.stages]
    schedules = [row.value.given for row in plan.table.rows if row.value.scheduled]
    return bool(plan.plain) or any(map(missing_promise, [*rules, *schedules]))


def with_shared_counts(state: State) -> State:
    """The state with one value for each count in which the members agree, for Python to read."""
    return map_tensors(lambda x: x if x.ndim or is_inexact(x) else shared_if_equal(x), state)


def batched_as_before(old: State, new: State) -> State:
    """The new state, with the batch axes that `with_shared_counts` has taken from the old."""
    flat = flatten(new)
    values = []
    for before, after in zip(flatten(old).values, flat.values, strict=True):
        is_scalar = isinstance(before, Tensor) and isinstance(after, Tensor) and not after.ndim
        values.append(batched_like(before, after) if is_scalar else after)
    return flat.structure.unflatten(values)
