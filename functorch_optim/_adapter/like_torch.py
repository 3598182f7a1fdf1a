"""The checkpoints of the classes that stand in for torch's. They have torch's keys and no others.

`torch.distributed.checkpoint` fails on any key that the file lacks, so that is what lets a running
job change the import. What else we know goes under one top-level key, which it and torch ignore.
"""

from collections.abc import Mapping
from typing import Any

from .._plan.plan import Plan
from .unlisted import leaf_forms

UNLISTED = "unlisted"


def with_torchs_keys(
    plan: Plan, checkpoint: dict[str, Any], optional: Mapping[str, Any]
) -> dict[str, Any]:
    """Move our own scalars out of the entries. `optional` are the values that the groups lack."""
    moved, state = {}, dict(checkpoint["state"])
    for i, form in enumerate(leaf_forms(plan)):
        if i in state:
            keys = state[i].keys() & {*plan.tree_scalars, *form.unlisted}
            moved[i] = {key: state[i][key] for key in keys}
            state[i] = {key: value for key, value in state[i].items() if key not in keys}
    return {**checkpoint, "state": state, UNLISTED: {"state": moved, "groups": dict(optional)}}


def with_own_keys(checkpoint: Mapping[str, Any], by_id: dict[str, Any], groups: list[Any]) -> None:
    """Undo `with_torchs_keys` in a checkpoint's entries and groups, unless that part is lost."""
    if UNLISTED in checkpoint:
        groups[:] = [{**checkpoint[UNLISTED]["groups"], **group} for group in groups]
        for saved_id, own in checkpoint[UNLISTED]["state"].items():
            if str(saved_id) in by_id:
                by_id[str(saved_id)] = {**own, **by_id[str(saved_id)]}


def without_unused_entries(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Leave out the empty entries, and the unused ones that torch would take for a history."""
    state = checkpoint["state"]
    for group in checkpoint["param_groups"]:
        for saved_id in filter(state.__contains__, group["params"]):
            entry = state[saved_id]
            scalars = checkpoint[UNLISTED]["state"][saved_id]
            undamped = group.get("dampening") and scalars.get("momentum_step") == 0
            if not entry or undamped or ("step_size" in entry and entry["step"] == 0):
                del state[saved_id]
    return checkpoint
