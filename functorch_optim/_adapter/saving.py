"""Writing an optimizer's checkpoint, and putting a loaded one in place."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .._checkpoint.functional import FORMAT_VERSION
from .._compat import devices
from .._compat.callers import called_by_distributed_checkpoint
from .._plan.plan import Plan
from .._precision.formats import in_other_format
from .._trees.shards import in_process_group
from .._trees.structure import map_tensors
from .checkpoint import Loaded, LoadReport, read_checkpoint
from .decay_placement import DECOUPLED
from .like_torch import with_torchs_keys, without_unused_entries
from .state import AdapterState
from .ungrouped import VERSION, params_of
from .unlisted import Unlisted, listed


@contextlib.contextmanager
def only_shown_state(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Hide the state of the parameters that no group lists, for which torch has no index."""
    whole = optimizer.state
    shown = set(params_of(optimizer.param_groups))
    optimizer.state = collections.defaultdict(dict)
    for key, entry in whole.items():
        if key in shown or not isinstance(key, torch.Tensor):
            optimizer.state[key] = entry
    try:
        yield
    finally:
        optimizer.state = whole


def completed(
    optimizer: torch.optim.Optimizer, adapter: AdapterState, checkpoint: dict[str, Any]
) -> dict[str, Any]:
    """The base class's checkpoint with the unlisted scalars, and with what torch needs of it."""
    groups, tree = optimizer.param_groups, adapter.unlisted.tree_for(optimizer.state)
    ids = [saved_id for group in checkpoint["param_groups"] for saved_id in group["params"]]
    records = dict(zip(ids, adapter.unlisted.records(groups, optimizer.state), strict=True))
    entries = {key: entry for key, entry in checkpoint["state"].items() if key in records}
    state: dict[Any, Any] = {}
    # The schedules' count needs an entry, even when all of them have been cleared.
    for saved_id, entry in (entries or {saved_id: {} for saved_id in ids[:1] if tree}).items():
        own = {key: tensor for key, (tensor, _) in records[saved_id].items()}
        # safetensors refuses a tensor that is listed twice. The loader reads the first, which
        # is the live one, so a checkpoint that is kept in memory stays of one moment.
        mirrored = map_tensors(torch.clone, tree) if state else tree
        held = {k: x for k, x in listed(entry).items() if k not in tree or x is not tree[k]}
        state[saved_id] = {**mirrored, **own, **held}
    _save_schedules(optimizer, adapter, checkpoint["param_groups"])
    # A released distributed checkpoint lacks this key, and would not load if asked for it.
    if adapter.decoupled and not adapter.optional and not called_by_distributed_checkpoint():
        for group in checkpoint["param_groups"]:
            group.setdefault(DECOUPLED, True)
    checkpoint = {**checkpoint, "state": {**checkpoint["state"], **state}, VERSION: FORMAT_VERSION}
    if in_process_group() and not adapter.is_blank and adapter.compresses:
        _add_other_formats(adapter.current(optimizer).plan_over(params_of(groups)), state)
    if adapter.torch_keys is None:
        return checkpoint
    plan = adapter.current(optimizer).plan_over(params_of(groups))
    if not adapter.optional:
        return checkpoint
    return without_unused_entries(with_torchs_keys(plan, checkpoint, adapter.optional))


def _save_schedules(
    optimizer: torch.optim.Optimizer, adapter: AdapterState, groups: list[dict[str, Any]]
) -> None:
    """Save a scheduled value as a number, although the groups on a GPU show it as a tensor.

    A distributed checkpoint loads a number into either, but a tensor only into a tensor. Earlier
    releases saved tensors on a GPU, so there an optimizer that has yet to step asks for one.
    """
    if not adapter.shown:
        return
    is_new = adapter.is_blank or not optimizer.state
    asks_for_tensors = is_new and not devices.is_on_host(adapter.plan(optimizer).device)

    def saved(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(saved, value))
        if isinstance(value, torch.Tensor) and value.is_meta:
            return value.clone()
        return float(value)

    for g, key, place in [source for source in adapter.shown if source.group < len(groups)]:
        groups[g][key] = value = saved(groups[g][key])
        if asks_for_tensors and place is None:
            groups[g][key] = torch.as_tensor(value, dtype=torch.float64, device="cpu")


def _add_other_formats(plan: Plan, state: dict[int, dict[str, Any]]) -> None:
    """Sharding decides whether some leaves can have int8 state, so these are saved in both ways."""
    for leaf, entry in state.items():
        for stage in plan.route(leaf):
            stored_as = plan.kept(stage, leaf).format
            if stored_as is not None and stage.stored_as[leaf] == torch.int8:
                entry |= in_other_format(entry, stage.prefix, stored_as, plan.leaves.tensors[leaf])


class Load:
    """One call of `load_state_dict`. The base class runs the user's hooks, but sees no state.

    It would cast all state to the parameter's dtype.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, adapter: AdapterState, strict: bool
    ) -> None:
        self._optimizer, self._adapter, self._strict = optimizer, adapter, strict
        self._before = optimizer.state, optimizer.param_groups, adapter.unlisted, adapter.shown
        self._loaded: Loaded | None = None
        self.over = False  # a hook that an interrupt has left behind does nothing

    def take_out(self, _: Any, checkpoint: dict[str, Any]) -> dict[str, Any] | None:
        if self.over:
            return None
        self._loaded = read_checkpoint(checkpoint, self._optimizer, self._adapter, self._strict)
        groups = [{**group, "params": range(len(group["params"]))} for group in self._loaded.groups]
        return {"state": {}, "param_groups": groups}

    def put_in(self, _: Any) -> None:
        if self.over or self._loaded is None:
            return
        optimizer, adapter, saved = self._optimizer, self._adapter, self._loaded.state
        groups, unlisted = optimizer.param_groups, Unlisted()
        unlisted.tree.update(saved.tree)
        for param, entry, record in zip(
            params_of(groups), saved.entries, saved.records, strict=True
        ):
            if entry is not None:
                optimizer.state[param] = unlisted.new_entry(entry, record)
        unlisted.store(groups, optimizer.state, saved.records)
        optimizer.state.update(self._loaded.foreign)
        adapter.unlisted, adapter.shown, adapter.is_blank = unlisted, {}, False
        adapter.is_new = False
        adapter.adopt(None)
        adapter.show_schedules(optimizer)

    def undo(self) -> None:
        self.over, adapter = True, self._adapter
        if self._loaded is not None:
            state, groups, adapter.unlisted, adapter.shown = self._before
            self._optimizer.__setstate__({"state": state, "param_groups": groups})
            adapter.adopt(None)

    def report(self) -> LoadReport:
        assert self._loaded is not None
        return self._loaded.report
