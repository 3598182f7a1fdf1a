"""The checkpoints of the classes that stand in for torch's. They have torch's keys and no others.

`torch.distributed.checkpoint` fails on any key that the file lacks, so that is what lets a running
job change the import. What else we know goes under one top-level key, which it and torch ignore.
"""

from collections.abc import Mapping
from typing import Any

from ..._plan.plan import Plan
from ..groups.params import ParamGroup
from ..state.unlisted import leaf_forms

UNLISTED = "unlisted"


def with_torchs_keys(
    plan: Plan, checkpoint: dict[str, Any], optional: Mapping[str, Any]
) -> dict[str, Any]:
    """Move our scalars out of the entries. `optional` are the values that the groups lack."""
    forms = leaf_forms(plan)
    state = dict(checkpoint["state"])
    moved = {}
    for group in checkpoint["param_groups"]:
        for leaf in filter(state.__contains__, group["params"]):
            entry = dict(state[leaf])
            keys = entry.keys() & {*plan.tree_scalars, *forms[leaf].anchors}
            moved[leaf] = {key: entry.pop(key) for key in keys}
            if entry and not _would_pass_for_a_history(group, entry, moved[leaf]):
                state[leaf] = entry
            else:
                del state[leaf]
    return {**checkpoint, "state": state, UNLISTED: {"state": moved, "groups": dict(optional)}}


def _would_pass_for_a_history(
    group: ParamGroup, entry: Mapping[str, Any], scalars: Mapping[str, Any]
) -> bool:
    """Whether the entry was never stepped, and torch would not treat it as it treats a new one."""
    would_be_damped = group.get("dampening") and scalars.get("momentum_step") == 0
    lacks_step_size = "step_size" in entry and entry["step"] == 0
    return bool(would_be_damped or lacks_step_size)
