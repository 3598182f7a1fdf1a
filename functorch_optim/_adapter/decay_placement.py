"""The group key `decoupled_weight_decay`, which moves a stage and is a field of none."""

from collections.abc import Sequence

from .._plan.builder import stages_without_leaves
from .._plan.stage import Stage
from .._rule.transformation import GradientTransformation
from .ungrouped import ParamGroup, UngroupedPlan

DECOUPLED = "decoupled_weight_decay"


def decays_after_normalising(tx: GradientTransformation) -> bool:
    """Whether the chain is one that torch would describe with `decoupled_weight_decay=True`."""
    roles = [stage.rule.role for stage in stages_without_leaves(tx)]
    return [role for role in roles if role in ("optimizer", "decay")] == ["optimizer", "decay"]


def with_decay_as_asked(
    ungrouped: UngroupedPlan, stages: Sequence[Stage], groups: Sequence[ParamGroup]
) -> list[Stage]:
    """The stages, with each group's decay on the side of the optimizer that the group asks for."""
    asked = {
        leaf: bool(groups[g][DECOUPLED])
        for leaf, g in enumerate(ungrouped.group_of)
        if groups[g].get(DECOUPLED) is not None
    }
    movers: dict[tuple[int, int], set[int]] = {}  # by the decay's place, and where it goes
    for leaf, decoupled in asked.items():
        route = [(i, stages[i].rule.role) for i in ungrouped.routes[leaf]]
        optimizers = [i for i, role in route if role == "optimizer"]
        decays = [i for i, role in route if role == "decay" and not stages[i].prefix]
        rates = [i for i, role in route if role == "rate" and i > max(optimizers, default=0)]
        if optimizers and decays and rates:
            if (decays[0] > optimizers[0]) != decoupled:
                target = rates[0] if decoupled else optimizers[0]
                movers.setdefault((decays[0], target), set()).add(leaf)
        else:
            _check_as_it_is(ungrouped, leaf, groups[ungrouped.group_of[leaf]], decoupled)
    edited: list[list[Stage]] = [[stage] for stage in stages]
    for (source, target), leaves in movers.items():
        decay = edited[source][-1]
        moving, staying = frozenset(leaves), decay.members - leaves
        edited[source][-1] = decay._replace(members=staying)
        edited[target].insert(0, decay._replace(members=moving, inside=stages[target].inside))
    return [stage for own in edited for stage in own]


def _check_as_it_is(
    ungrouped: UngroupedPlan, leaf: int, group: ParamGroup, decoupled: bool
) -> None:
    """A rule that owns its rate decays the weights directly. Any other decays the gradient."""
    owner = ungrouped.owners(leaf).get("weight_decay")
    decays = owner is not None and leaf in owner.members and group["weight_decay"]
    if owner is not None and decays and (owner.rule.role == "rate") != decoupled:
        raise ValueError(
            f"param_groups[{ungrouped.group_of[leaf]}] sets {DECOUPLED}={decoupled}, but the "
            f"decay in {owner.title} cannot be moved in this chain. Remove the key, and order the "
            "stages as you need them."
        )
