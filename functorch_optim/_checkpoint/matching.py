"""Which saved state a changed chain or model can go on from. Both loaders ask here."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._plan.plan import Plan
from .._plan.stage import COUNT, METRICS


def _has_shape(value: Any, shape: Sequence[int]) -> bool:
    return value.shape == shape if isinstance(value, Tensor) else not shape


def matching_keys(plan: Plan, leaf: int, saved: Mapping[str, Any]) -> list[str]:
    """The keys of a leaf's saved state to keep.

    Half a stage's state would do harm, as a count without its moments does. So a stage begins anew
    unless it finds all of its state, or only adds tensors to the old, as AMSGrad does to Adam.
    """
    specs, kept = plan.leaf_specs(leaf), []
    rank = min(plan.leaves.tensors[leaf].ndim, 1)  # which tells tensors from scalars, if it can
    unclaimed = any(getattr(saved[key], "ndim", 0) >= rank for key in saved.keys() - specs.keys())
    for stage in plan.route(leaf):
        tensors = [stage.prefix + key for key in plan.state_specs(stage, leaf)]
        scalars = [stage.prefix + key for key in stage.rule.leaf_scalars]
        found = [key for key in tensors if key in saved]
        extends = bool(found and scalars) and not unclaimed
        keys = scalars + (found if extends else tensors)
        if all(key in saved and _has_shape(saved[key], specs[key].shape) for key in keys):
            kept += keys
    return kept


def orphaned_tree_keys(plan: Plan, held: Sequence[Mapping[str, Any]]) -> list[str]:
    """The tree scalars of the stages that have lost the tensors of every leaf, and must restart."""
    orphaned: list[str] = []
    for stage in [stage for stage in plan.stages if stage.rule.init_tree_scalars()]:
        keys = [(i, key) for i in stage.member_leaves() for key in plan.state_specs(stage, i)]
        if keys and not any(stage.prefix + key in held[i] for i, key in keys):
            orphaned += map(stage.tree_key, stage.rule.init_tree_scalars())
    return orphaned


def _is_dropped_clock(plan: Plan, key: str) -> bool:
    is_clock = key.partition("/")[0].endswith("_steps") and METRICS not in key
    return is_clock and key not in plan.tree_scalars


def is_taken_over(plan: Plan, key: str) -> bool:
    """Whether `continued_clocks` hands a saved count that the plan lacks to another key."""
    return bool(plan.clocks()) and (key == COUNT or _is_dropped_clock(plan, key))


def continued_clocks(
    plan: Plan, saved: Mapping[str, Any], entries: Iterable[Mapping[str, Any]]
) -> dict[str, int]:
    """The counts that let schedules go on although a gate was added or dropped around them.

    `saved` has the tree's scalars, and `entries` the leaves' own counts.
    """
    saved = {key: value for key, value in saved.items() if not getattr(value, "ndim", 0)}
    steps = [int(entry["step"]) for entry in entries if "step" in entry]
    dropped = [int(value) for key, value in saved.items() if _is_dropped_clock(plan, key)]
    so_far = min(dropped) if dropped else int(saved.get(COUNT, max(steps, default=0)))
    clocks = plan.clocks()
    of_rates = {stage.clock for stage in plan.stages if stage.has_rate} if dropped else set()
    return {clock: so_far for clock in clocks if clock not in saved or clock in of_rates & {COUNT}}
