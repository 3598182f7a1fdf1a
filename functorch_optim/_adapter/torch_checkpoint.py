"""Reading a checkpoint of torch.optim. It names no algorithm, but its keys give that away."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._plan.stage import Stage
from .._trees.messages import listing
from .reader import GroupReader


def foreign(problem: str) -> ValueError:
    return ValueError(
        f"The checkpoint is of another algorithm: {problem}. Build the matching chain."
    )


def check_torch_groups(reader: GroupReader, saved_groups: Sequence[Mapping[str, Any]]) -> None:
    plan = reader.plan
    for leaf, g in enumerate(reader.draft.group_of):
        saved, owners = saved_groups[g], reader.draft.owners(leaf)
        route = plan.route(leaf)
        for key in ("weight_decay", "momentum", "betas"):
            if saved.get(key) and key not in owners:
                raise foreign(f"it sets {key}={saved[key]}, which no stage reads")
        for stage in route:
            names = [name for name in stage.listed() if stage.values[name].field.is_hyperparameter]
            lacking = [key for key in map(stage.group_key, names) if key not in saved]
            if stage.rule.role == "optimizer" and lacking:
                raise foreign(f"it lacks the {listing(lacking[:1])} of {stage.title}")
        roles = [stage.rule.role for stage in route]
        if "decay" in roles and "optimizer" in roles and "decoupled_weight_decay" in saved:
            decoupled = roles.index("decay") > roles.index("optimizer")
            if saved["decoupled_weight_decay"] != decoupled:
                raise foreign(f"its weight decay is {'coupled' if decoupled else 'decoupled'}")


def complete_torch_state(reader: GroupReader, state: dict[Tensor, dict[str, Any]]) -> None:
    """Add the counts that torch does not keep."""
    plan = reader.plan
    steps = [int(entry["step"]) for entry in state.values() if "step" in entry]
    clocks = {stage.clock for stage in plan.stages} & plan.tree_scalars.keys()
    if state and not steps and reader.next_values({}):
        raise ValueError(
            "The checkpoint holds no step count, so the chain's schedule cannot continue. "
            "Give the chain a plain rate, and keep torch's scheduler."
        )
    for leaf, param in enumerate(reader.params):
        entry = state.get(param, {})
        known = set(plan.tree_scalars)
        for stage in plan.stages:
            tensors = [stage.prefix + name for name in _tensor_keys(reader, stage, leaf, entry)]
            scalars = {stage.prefix + n: v for n, v in stage.rule.leaf_scalars.items()}
            known.update(tensors, scalars)
            if any(key in entry for key in tensors):
                for key in [key for key, first in scalars.items() if isinstance(first, int)]:
                    entry.setdefault(key, entry.get("step", 1))
        unknown = [key for key in entry if key not in known]
        if unknown:
            raise foreign(f"no stage keeps the state {listing(unknown)}")
        for clock in clocks if entry else ():
            entry.setdefault(clock, max(steps, default=0))


def _tensor_keys(reader: GroupReader, stage: Stage, leaf: int, entry: dict[str, Any]) -> list[str]:
    """A stage that is disabled for now, as momentum is at 0, may have saved state too."""
    plan = reader.plan
    if stage.members[leaf] or not (entry and stage.reach[leaf]):
        return list(plan.state_specs(stage, leaf))
    return list(plan.ask_for_specs(stage, stage.rule_for(leaf), leaf))
