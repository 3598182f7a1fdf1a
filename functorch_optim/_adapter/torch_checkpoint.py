"""Reading a checkpoint of torch.optim. It names no algorithm, but its keys give that away."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._plan.plan import Plan
from .._plan.stage import COUNT, Stage, by_leaf
from .._trees.messages import listing
from .decay_placement import DECOUPLED
from .reader import GroupReader
from .ungrouped import ParamGroup, UngroupedPlan

Entry = dict[str, Any]


def foreign(problem: str) -> ValueError:
    return ValueError(
        f"The checkpoint is of another algorithm: {problem}. Build the matching chain, or pass "
        "strict=False to keep what matches."
    )


def has_been_through_torch(
    entries: Sequence[Entry], groups: Sequence[Mapping[str, Any]] = ()
) -> bool:
    """Once torch has gone on from our checkpoint, our counts are stale floats, or are gone."""
    counts = [entry[COUNT] for entry in entries if COUNT in entry]
    if not counts:
        return any(entries) and any("foreach" in group for group in groups)
    return any(isinstance(count, Tensor) and count.is_floating_point() for count in counts)


def check_torch_groups(
    ungrouped: UngroupedPlan,
    groups: Sequence[ParamGroup],
    saved_groups: Sequence[Mapping[str, Any]],
) -> None:
    for leaf, g in enumerate(ungrouped.group_of):
        saved, owners = saved_groups[g], ungrouped.owners(leaf)
        route = [ungrouped.stages[i] for i in ungrouped.routes[leaf]]
        for key in ("weight_decay", "momentum", "betas"):
            if saved.get(key) and key not in owners:
                raise foreign(f"it sets {key}={saved[key]}, which no stage reads")
        for stage in route:
            names = [name for name in stage.listed() if stage.values[name].field.is_hyperparameter]
            keys = [key for key in map(stage.group_key, names) if key in groups[g]]
            lacking = [key for key in keys if key not in saved]
            if stage.rule.role == "optimizer" and lacking:
                raise foreign(f"it lacks the {listing(lacking[:1])} of {stage.title}")
        # Where our groups have the key, as torch's do, the checkpoint's value replaces it.
        roles = [stage.rule.role for stage in route if not stage.disabled]
        if "decay" in roles and "optimizer" in roles and DECOUPLED not in groups[g]:
            decoupled = roles.index("decay") > roles.index("optimizer")
            if saved.get("weight_decay") and saved.get(DECOUPLED, decoupled) != decoupled:
                raise foreign(f"its weight decay is {'coupled' if decoupled else 'decoupled'}")


def complete_torch_state(
    reader: GroupReader, params: Sequence[Tensor], entries: Sequence[Entry], strict: bool
) -> None:
    """Add the counts that torch does not keep."""
    plan, stale = reader.plan_over(params), has_been_through_torch(entries)
    steps = [int(entry["step"]) for entry in entries if "step" in entry]
    clocks = plan.clocks()
    counted = not stale and any(COUNT in entry for entry in entries)
    if any(entries) and not (steps or counted) and reader.next_values({}):
        raise ValueError(
            "The checkpoint holds no step count, so the chain's schedule cannot continue. "
            "Give the chain a plain rate, and keep torch's scheduler."
        )
    reaching = by_leaf(plan.stages, len(entries), reach=True)
    for leaf, entry in enumerate(entries):
        known: set[str] = set()
        for stage in [plan.stages[i] for i in reaching[leaf]] if entry else ():
            tensors = [stage.prefix + name for name in _tensor_keys(plan, stage, leaf)]
            scalars = {stage.prefix + n: v for n, v in stage.rule.leaf_scalars.items()}
            counts = [key for key, first in scalars.items() if isinstance(first, int)]
            known.update(tensors, scalars)
            for key in {*counts, *clocks} - {"step"} if stale else ():
                entry.pop(key, None)
            if any(key in entry for key in tensors) and (strict or "step" not in counts):
                for key in counts:
                    entry.setdefault(key, entry.get("step", 1))
        unknown = [key for key in entry if key not in known and key not in plan.tree_scalars]
        if unknown and strict:
            raise foreign(f"no stage keeps the state {listing(unknown)}")
        for clock in clocks if entry else ():
            entry.setdefault(clock, max(steps, default=0))


def _tensor_keys(plan: Plan, stage: Stage, leaf: int) -> list[str]:
    """A stage that is disabled for now, as momentum is at 0, may have saved state too."""
    if leaf in stage.members:
        return list(plan.state_specs(stage, leaf))
    return list(plan.ask_for_specs(stage, stage.rule_for(leaf), leaf))
