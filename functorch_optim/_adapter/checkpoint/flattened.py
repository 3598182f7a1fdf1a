"""Getting back the unlisted scalars that `torch.distributed.checkpoint` has not handed over.

In its flattened mode it hands over only the keys that `optimizer.state[p]` lists. And a partial
load of torch's checkpoint leaves the scalars as a new optimizer has them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._plan.plan import Plan
from ..._plan.stage import COUNT, METRICS, Stage
from ..._rule.roles import Gate
from ..._trees.shards import is_all_zero
from ..groups.params import params_of
from ..groups.schedules import ShownSchedules
from ..state.unlisted import Unlisted, leaf_forms, listed, scalars_in
from .contents import SavedEntry
from .report import damaged

_CLEAR = (
    "If it is a flattened distributed checkpoint, call optimizer.state.clear() and "
    "optimizer.zero_grad() before set_state_dict"
)


def with_live_scalars(
    entries: Sequence[SavedEntry], optimizer: torch.optim.Optimizer, unlisted: Unlisted
) -> list[SavedEntry]:
    """If the entries hold the optimizer's own tensors, `dcp.load` has filled its scalars too."""
    groups = optimizer.param_groups
    for saved, param in zip(entries, params_of(groups), strict=True):
        if saved and not _has_same_objects(saved, listed(optimizer.state.get(param))):
            return list(entries)
    tree = unlisted.tree_for(optimizer.state)
    completed = []
    for saved, record in zip(entries, unlisted.records(groups, optimizer.state), strict=True):
        completed.append(tree | scalars_in(record) | saved if saved else {})
    return completed


def _has_same_objects(saved: SavedEntry, live: Mapping[str, Any]) -> bool:
    return saved.keys() == live.keys() and all(saved[key] is live[key] for key in live)


def lack_tree_scalars(plan: Plan, entries: Sequence[SavedEntry]) -> bool:
    """Whether the entries have none of the tree's scalars, as a stepped optimizer lists none."""
    keys = plan.tree_scalars.keys()
    return bool(keys) and any(entries) and all(map(keys.isdisjoint, entries))


def were_never_loaded(entries: Sequence[SavedEntry], stages: Sequence[Stage]) -> bool:
    """Whether all clocks are at 0 although torch's own state shows that there have been steps."""
    of_gates = [s.tree_key(s.rule.gate_clock) for s in stages if isinstance(s.rule, Gate)]
    clocks = _values_under(entries, [COUNT, *of_gates])
    if not (clocks and all(map(_is_zero, clocks))):
        return False
    return not all(map(_is_zero, _values_under(entries, ["step", "momentum_buffer"])))


def _values_under(entries: Sequence[SavedEntry], keys: Sequence[str]) -> list[Any]:
    values = []
    for entry in entries:
        values += [entry[key] for key in keys if key in entry]
    return values


def _is_zero(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return bool(value == 0)
    return value.is_meta or is_all_zero(value)


def drop_scalars(plan: Plan, entries: Sequence[SavedEntry]) -> None:
    for entry, form in zip(entries, leaf_forms(plan), strict=False):
        for key in [*plan.tree_scalars, *form.anchors]:
            entry.pop(key, None)


def check_recoverable(plan: Plan, entries: Sequence[SavedEntry]) -> None:
    """Only the clocks, the metrics and a momentum's first step follow from torch's own keys."""
    clocks = plan.clocks()
    lost = [key for key in plan.tree_scalars if key not in clocks]
    for entry, form in zip(entries, leaf_forms(plan), strict=False):
        if entry:
            lost += [key for key, anchor in form.anchors.items() if anchor != "momentum_buffer"]
    for key in lost:
        if METRICS not in key:
            raise damaged(f"no entry has {key!r}. {_CLEAR}")


def check_count(
    schedules: ShownSchedules, counts: Mapping[str, Tensor], saved: Sequence[Mapping[str, Any]]
) -> None:
    """A count that was taken from the parameters' steps must give the rates that were saved."""
    before = {row.clock: (counts[row.clock] - 1).clamp(min=0) for row in schedules.rows.values()}
    for source in schedules.rows:
        if source.place is not None or source.key not in saved[source.group]:
            continue
        was = float(saved[source.group][source.key])
        values = [schedules.value_at(source, counts)]
        if source not in schedules.traceable:  # Its group shows the value of the last step.
            values.append(schedules.value_at(source, before))
        if not (math.isnan(was) or any(_may_be(value, was) for value in values)):
            problem = f"no entry has {COUNT!r}, and its steps do not give its {source.key}"
            raise damaged(f"{problem}. {_CLEAR}")


def _may_be(value: Tensor | None, saved: float) -> bool:
    return value is None or bool(value.float() == value.new_tensor(saved).float())
