"""Completing the checkpoint that torch's base class makes of an optimizer."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._checkpoint.functional import FORMAT_VERSION
from ..._checkpoint.migrations.groups import as_released_rate
from ..._plan.plan import Plan
from ..._precision.formats import in_other_format
from ..._trees.shards import in_process_group
from ..._trees.structure import map_tensors
from ..groups.decay_placement import DECOUPLED
from ..groups.params import VERSION, ParamGroup, params_of
from ..state.adapter import AdapterState
from ..state.unlisted import listed, scalars_in
from .to_torch import with_torchs_keys


@contextlib.contextmanager
def only_shown_state(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Hide the state of the parameters that no group lists, for which torch has no index."""
    whole = optimizer.state
    shown = set(params_of(optimizer.param_groups))
    optimizer.state = collections.defaultdict(dict)
    for key, entry in whole.items():
        if key in shown or not isinstance(key, Tensor):
            optimizer.state[key] = entry
    try:
        yield
    finally:
        optimizer.state = whole


def completed(
    optimizer: torch.optim.Optimizer, adapter: AdapterState, checkpoint: dict[str, Any]
) -> dict[str, Any]:
    """The base class's checkpoint with the unlisted scalars, and with what torch needs of it."""
    params = params_of(optimizer.param_groups)
    entries = _with_scalars(optimizer, adapter, checkpoint)
    _save_schedules(optimizer, adapter, checkpoint["param_groups"])
    if adapter.decoupled and not adapter.is_like_torch:
        for group in checkpoint["param_groups"]:
            # torch.optim needs a value that is true. torch.distributed.checkpoint must not see one:
            # it fails unless the file and the optimizer have the same leaves, and released files
            # lack this key. So the value is a true one without leaves.
            group.setdefault(DECOUPLED, {"yes": {}})
    may_be_resharded = in_process_group() and not adapter.is_blank
    if may_be_resharded and any(stage.stored_as for stage in adapter.plan(optimizer).stages):
        _add_other_formats(adapter.current(optimizer).plan_over(params), entries)
    checkpoint = {**checkpoint, "state": checkpoint["state"] | entries, VERSION: FORMAT_VERSION}
    if not adapter.is_like_torch:
        return checkpoint
    plan = adapter.current(optimizer).plan_over(params)
    return with_torchs_keys(plan, checkpoint, adapter.optional)


def _with_scalars(
    optimizer: torch.optim.Optimizer, adapter: AdapterState, checkpoint: dict[str, Any]
) -> dict[int, dict[str, Any]]:
    """The parameters' entries, each with its own scalars and with those of the tree."""
    tree = adapter.unlisted.tree_for(optimizer.state)
    ids: list[Any] = params_of(checkpoint["param_groups"])
    records = adapter.unlisted.records(optimizer.param_groups, optimizer.state)
    record_of = dict(zip(ids, records, strict=True))
    saved = {key: entry for key, entry in checkpoint["state"].items() if key in record_of}
    if tree and ids and not saved:  # The schedules' count needs an entry, even if all were cleared.
        saved[ids[0]] = {}
    entries: dict[int, dict[str, Any]] = {}
    for saved_id, entry in saved.items():
        # safetensors refuses a tensor that is listed twice. The loader reads the first, which
        # is the live one, so a checkpoint that is kept in memory stays of one moment.
        whole = map_tensors(torch.clone, tree) if entries else tree
        whole = whole | scalars_in(record_of[saved_id])
        for key, value in listed(entry).items():
            if value is not tree.get(key):
                whole[key] = value
        entries[saved_id] = whole
    return entries


def _save_schedules(
    optimizer: torch.optim.Optimizer, adapter: AdapterState, groups: list[ParamGroup]
) -> None:
    """Save a scheduled value as a number, although the groups on a GPU show it as a tensor."""
    if adapter.views.latest is None or not adapter.views.latest.reader.schedules.rows:
        return
    reader = adapter.current(optimizer)
    is_a_template = adapter.is_blank or not optimizer.state
    for source in reader.schedules.rows:
        value = source.read(groups)
        value = value.clone() if isinstance(value, Tensor) and value.is_meta else float(value)
        if is_a_template and source.place is None:
            value = as_released_rate(value, reader.plan.device)
        source.write(groups, value)


def _add_other_formats(plan: Plan, entries: dict[int, dict[str, Any]]) -> None:
    """Sharding decides whether some leaves can have int8 state, so these are saved in both ways."""
    for leaf, entry in entries.items():
        for stage in plan.route(leaf):
            stored_as = plan.kept(stage, leaf).format
            if stored_as is not None and stage.stored_as[leaf] == torch.int8:
                entry |= in_other_format(entry, stage.prefix, stored_as, plan.leaves.tensors[leaf])
