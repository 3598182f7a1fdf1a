"""Reading a checkpoint of torch.optim. It names no algorithm, but its keys give that away."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..._plan.plan import Plan
from ..._plan.stage import COUNT, Stage, by_leaf
from ..._trees.messages import listing
from ..groups.decay_placement import DECOUPLED
from ..groups.params import ParamGroup
from ..groups.ungrouped import UngroupedPlan
from .contents import SavedEntry


def _foreign(problem: str) -> ValueError:
    return ValueError(
        f"The checkpoint is of another algorithm: {problem}. Build the matching chain, or pass "
        "strict=False to keep what matches."
    )


def has_been_through_torch(
    entries: Sequence[SavedEntry], groups: Sequence[ParamGroup] = ()
) -> bool:
    """Once torch has gone on from our checkpoint, our counts are stale floats, or are gone."""
    counts = [entry[COUNT] for entry in entries if COUNT in entry]
    if not counts:
        return any(entries) and any("foreach" in group for group in groups)
    return any(isinstance(count, Tensor) and count.is_floating_point() for count in counts)


def check_torch_values(
    ungrouped: UngroupedPlan, groups: Sequence[ParamGroup], values: Sequence[Mapping[str, Any]]
) -> None:
    """Raise unless each leaf's stages read the hyperparameters that torch has saved for it."""
    for leaf, index in enumerate(ungrouped.group_of):
        saved = values[index]
        route = [ungrouped.stages[place] for place in ungrouped.routes[leaf]]
        for key in ("weight_decay", "momentum", "betas"):
            if saved.get(key) and key not in ungrouped.owners(leaf):
                raise _foreign(f"it sets {key}={saved[key]}, which no stage reads")
        for stage in route:
            if stage.rule.role == "optimizer":
                _check_has_values_of(stage, groups[index], saved)
        # Where our groups have the key, as torch's do, the checkpoint's value replaces it.
        if DECOUPLED not in groups[index] and saved.get("weight_decay"):
            _check_place_of_decay(route, saved)


def _check_has_values_of(stage: Stage, group: ParamGroup, saved: Mapping[str, Any]) -> None:
    for name in stage.listed():
        key = stage.group_key(name)
        if stage.values[name].field.is_hyperparameter and key in group and key not in saved:
            raise _foreign(f"it lacks the {key!r} of {stage.title}")


def _check_place_of_decay(route: Sequence[Stage], saved: Mapping[str, Any]) -> None:
    roles = [stage.rule.role for stage in route if not stage.disabled]
    if "decay" in roles and "optimizer" in roles:
        is_decoupled = roles.index("decay") > roles.index("optimizer")
        if bool(saved.get(DECOUPLED, is_decoupled)) != is_decoupled:
            raise _foreign(f"its weight decay is {'coupled' if is_decoupled else 'decoupled'}")


def add_counts(plan: Plan, entries: Sequence[SavedEntry], strict: bool) -> None:
    """Add the counts that torch does not keep."""
    are_stale = has_been_through_torch(entries)
    steps = [int(entry["step"]) for entry in entries if "step" in entry]
    has_count = not are_stale and any(COUNT in entry for entry in entries)
    has_schedule = any(row.value.scheduled for row in plan.table.rows)
    if any(entries) and has_schedule and not (steps or has_count):
        raise ValueError(
            "The checkpoint holds no step count, so the chain's schedule cannot continue. "
            "Give the chain a plain rate, and keep torch's scheduler."
        )
    clocks = plan.clocks()
    latest_step = max(steps, default=0)
    reaching = by_leaf(plan.stages, len(entries), reach=True)
    for leaf, entry in enumerate(entries):
        if not entry:
            continue
        stages = [plan.stages[position] for position in reaching[leaf]]
        if are_stale:
            _drop_counts(entry, stages, clocks)
        _add_leaf_counts(plan, stages, leaf, entry, strict)
        for clock in clocks:
            entry.setdefault(clock, latest_step)


def _count_keys(stage: Stage) -> list[str]:
    scalars = stage.rule.leaf_scalars
    return [stage.prefix + name for name, first in scalars.items() if isinstance(first, int)]


def _drop_counts(entry: SavedEntry, stages: Sequence[Stage], clocks: set[str]) -> None:
    """Of all counts, torch advances only `step`."""
    stale = clocks.union(*map(_count_keys, stages))
    for key in stale - {"step"}:
        entry.pop(key, None)


def _add_leaf_counts(
    plan: Plan, stages: Sequence[Stage], leaf: int, entry: SavedEntry, strict: bool
) -> None:
    known = set(plan.tree_scalars)
    for stage in stages:
        tensors = [stage.prefix + name for name in _tensor_names(plan, stage, leaf)]
        counts = _count_keys(stage)
        known.update(tensors, [stage.prefix + name for name in stage.rule.leaf_scalars])
        if any(key in entry for key in tensors) and (strict or "step" not in counts):
            for key in counts:
                entry.setdefault(key, entry.get("step", 1))
    unknown = [key for key in entry if key not in known]
    if unknown and strict:
        raise _foreign(f"no stage keeps the state {listing(unknown)}")


def _tensor_names(plan: Plan, stage: Stage, leaf: int) -> list[str]:
    """A stage that is disabled for now, as momentum is at 0, may have saved state too."""
    if leaf in stage.members:
        return list(plan.state_specs(stage, leaf))
    return list(plan.ask_for_specs(stage, stage.rule_for(leaf), leaf))
