"""Refusing a weight decay that is set in a group or in the chain, and that could not act."""

from collections.abc import Sequence

from ..._plan.builder import stages_without_leaves
from ..._rule.fields import is_number
from ..._rule.transformation import GradientTransformation
from .params import ParamGroup
from .ungrouped import UngroupedPlan
from .values import names_under

_KEY = "weight_decay"


def check_decay_is_read(ungrouped: UngroupedPlan, group: ParamGroup, start: int) -> None:
    """For a new group, whose first parameter is the leaf `start`."""
    decay = group.get(_KEY)
    if decay is None or (is_number(decay) and decay == 0):
        return
    leaves = range(start, start + len(group["params"]))
    if leaves and not any(_KEY in ungrouped.owners(leaf) for leaf in leaves):
        raise ValueError(
            f"A param group sets weight_decay={decay}, but no stage reads it, so nothing would be "
            "decayed. Add fo.add_decayed_weights() to the chain, or remove the key."
        )


def check_decay_is_kept(tx: GradientTransformation, groups: Sequence[ParamGroup]) -> None:
    """For the groups that an optimizer is built with. They may override a default of the chain."""
    if not all(is_number(group.get(_KEY)) and group[_KEY] == 0 for group in groups):
        return
    for stage in stages_without_leaves(tx):
        for name in names_under(stage, _KEY):
            if stage.was_given(name) and not stage.values[name].distinct[0].is_zero:
                raise ValueError(
                    f"Every param group sets weight_decay=0, which would override the decay of "
                    f"{stage.title}. Remove one of the two. In the transformers Trainer, set "
                    "TrainingArguments(weight_decay=...), or use ChainTrainer."
                )
