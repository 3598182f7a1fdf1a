"""The group key `decoupled_weight_decay`, which moves a stage and is a field of none."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._plan.builder import stages_without_leaves
from ..._plan.stage import Stage
from ..._rule.transformation import GradientTransformation
from .params import ParamGroup
from .ungrouped import UngroupedPlan

DECOUPLED = "decoupled_weight_decay"


class _Places(NamedTuple):
    """Where a leaf meets its decay, its optimizer and its rate, as places in the list of stages."""

    decay: int
    optimizer: int
    rate: int


def decays_after_normalising(tx: GradientTransformation) -> bool:
    """Whether the chain is one that torch would describe with `decoupled_weight_decay=True`."""
    roles = [stage.rule.role for stage in stages_without_leaves(tx)]
    return [role for role in roles if role in ("optimizer", "decay")] == ["optimizer", "decay"]


def with_decay_as_asked(
    ungrouped: UngroupedPlan, stages: Sequence[Stage], groups: Sequence[ParamGroup]
) -> list[Stage]:
    """The stages, with each group's decay on the side of the optimizer that the group asks for."""
    # The key is the decay's place, and the place of the stage before which it goes.
    moves: dict[tuple[int, int], set[int]] = {}
    for leaf, index in enumerate(ungrouped.group_of):
        if groups[index].get(DECOUPLED) is None:
            continue
        decoupled = bool(groups[index][DECOUPLED])
        places = _places(stages, ungrouped.routes[leaf])
        if places is None:
            _check_as_it_is(ungrouped, leaf, groups[index], decoupled)
        elif (places.decay > places.optimizer) != decoupled:
            target = places.rate if decoupled else places.optimizer
            moves.setdefault((places.decay, target), set()).add(leaf)
    staying = list(stages)
    inserted: list[list[Stage]] = [[] for _ in stages]
    for (source, target), leaves in moves.items():
        decay = staying[source]
        staying[source] = decay._replace(members=decay.members - leaves)
        moved = decay._replace(members=frozenset(leaves), inside=stages[target].inside)
        inserted[target].insert(0, moved)
    edited = []
    for before, stage in zip(inserted, staying, strict=True):
        edited += [*before, stage]
    return edited


def _places(stages: Sequence[Stage], route: Sequence[int]) -> _Places | None:
    optimizers = [i for i in route if stages[i].rule.role == "optimizer"]
    decays = [i for i in route if stages[i].rule.role == "decay" and not stages[i].prefix]
    if not (optimizers and decays):
        return None
    rates = [i for i in route if stages[i].rule.role == "rate" and i > optimizers[-1]]
    return _Places(decays[0], optimizers[0], rates[0]) if rates else None


def _check_as_it_is(
    ungrouped: UngroupedPlan, leaf: int, group: ParamGroup, decoupled: bool
) -> None:
    """A rule that owns its rate decays the weights directly. Any other decays the gradient."""
    owner = ungrouped.owners(leaf).get("weight_decay")
    if owner is None or leaf not in owner.members or not group["weight_decay"]:
        return
    if (owner.rule.role == "rate") != decoupled:
        raise ValueError(
            f"param_groups[{ungrouped.group_of[leaf]}] sets {DECOUPLED}={decoupled}, but the "
            f"decay in {owner.title} cannot be moved in this chain. Remove the key, and order the "
            "stages as you need them."
        )
