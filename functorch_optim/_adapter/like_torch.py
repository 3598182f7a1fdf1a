"""The checkpoints of the classes that stand in for torch's. They have torch's keys and no others.

`torch.distributed.checkpoint` fails on any key that the file lacks, so that is what lets a running
job change the import. What else we know goes under one top-level key, which it and torch ignore.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._compat.callers import called_by_distributed_checkpoint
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


def without_unused_entries(plan: Plan, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Leave out the entries that are as they were made. torch would take them for a history."""
    params, state = plan.leaves.tensors, checkpoint["state"]
    unused = [i for i in range(len(params)) if i in state and not _has_counted(state[i])]
    for i in [] if not unused or called_by_distributed_checkpoint() else unused:
        first = plan.first_leaf_states({i: params[i].detach()})[i]
        held = {key: x for key, x in state[i].items() if key not in plan.tree_scalars}
        if all(key in first and _equal(held[key], first[key]) for key in held):
            del state[i]
    return checkpoint


def _has_counted(entry: dict[str, Any]) -> bool:
    return any(key.endswith("step") and value != 0 for key, value in entry.items())


def _equal(held: Any, first: torch.Tensor) -> bool:
    return isinstance(held, Tensor) and held.shape == first.shape and first.equal(held.to(first))
