"""Writing an optimizer's checkpoint, and putting a loaded one in place."""

from typing import Any

import torch

from .._compat.callers import called_by_distributed_checkpoint
from .._step.checkpoint import FORMAT_VERSION
from .._trees.structure import map_tensors
from .checkpoint import VERSION, Loaded, LoadReport, read_checkpoint
from .decay_placement import DECOUPLED
from .state import AdapterState
from .ungrouped import params_of
from .unlisted import Unlisted, listed


def completed(
    optimizer: torch.optim.Optimizer, adapter: AdapterState, checkpoint: dict[str, Any]
) -> dict[str, Any]:
    """The base class's checkpoint with the unlisted scalars, and with what torch needs of it."""
    groups, tree = optimizer.param_groups, adapter.unlisted.tree_for(optimizer.state)
    ids = [saved_id for group in checkpoint["param_groups"] for saved_id in group["params"]]
    records = dict(zip(ids, adapter.unlisted.records(groups, optimizer.state), strict=True))
    # The schedules' count needs an entry, even when all of them have been cleared.
    entries = checkpoint["state"] or {saved_id: {} for saved_id in ids[:1] if tree}
    state: dict[Any, dict[str, Any]] = {}
    for saved_id, entry in entries.items():
        own = {key: tensor for key, (tensor, _) in records.get(saved_id, {}).items()}
        # safetensors refuses a tensor that is listed twice. The loader reads the first, which
        # is the live one, so a checkpoint that is kept in memory stays of one moment.
        mirrored = map_tensors(torch.clone, tree) if state else tree
        state[saved_id] = {**mirrored, **own, **listed(entry)}
    for source, value in adapter.shown.items():
        if isinstance(value, torch.Tensor):  # which the replays of a CUDA graph overwrite
            for group in checkpoint["param_groups"][source.group : source.group + 1]:
                group[source.key] = map_tensors(torch.clone, group[source.key])
    if adapter.decoupled and not called_by_distributed_checkpoint():
        for group in checkpoint["param_groups"]:
            group.setdefault(DECOUPLED, True)
    return {**checkpoint, "state": state, VERSION: FORMAT_VERSION}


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
        groups = self._optimizer.param_groups
        self._loaded = read_checkpoint(checkpoint, groups, self._adapter, self._strict)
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
        adapter.unlisted, adapter.shown = unlisted, {}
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


def without_unused_entries(
    optimizer: torch.optim.Optimizer, adapter: AdapterState, checkpoint: dict[str, Any]
) -> dict[str, Any]:
    """Leave out the entries that are as they were made. torch would take them for a history."""
    params, state = params_of(optimizer.param_groups), checkpoint["state"]
    unused = [i for i in range(len(params)) if i in state and not _has_counted(state[i])]
    if not unused or called_by_distributed_checkpoint():
        return checkpoint
    plan = adapter.current(optimizer).plan_over(params)
    for i in unused:
        first = plan.first_leaf_states({i: params[i].detach()})[i]
        held = {key: x for key, x in state[i].items() if key not in plan.tree_scalars}
        if all(key in first and _equal(held[key], first[key]) for key in held):
            del state[i]
    return checkpoint


def _has_counted(entry: dict[str, Any]) -> bool:
    return any(key.endswith("step") and value != 0 for key, value in entry.items())


def _equal(held: Any, first: torch.Tensor) -> bool:
    return (
        isinstance(held, torch.Tensor) and held.shape == first.shape and first.equal(held.to(first))
    )
