"""Putting a checkpoint in place, between the hooks of torch's base class."""

from typing import Any

import torch

from ..groups.params import params_of
from ..state.adapter import AdapterState
from ..state.unlisted import Unlisted
from .read import Loaded, read_checkpoint
from .report import LoadReport


class Load:
    """One call of `load_state_dict`. The base class runs the user's hooks, but sees no state.

    It would cast all state to the parameter's dtype.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, adapter: AdapterState, strict: bool
    ) -> None:
        self.is_over = False  # From then on, a hook that an interrupt has left behind does nothing.
        self._optimizer = optimizer
        self._adapter = adapter
        self._strict = strict
        self._former = {"state": optimizer.state, "param_groups": optimizer.param_groups}
        self._former_unlisted = adapter.unlisted
        self._loaded: Loaded | None = None

    def take_out(self, _: Any, checkpoint: dict[str, Any]) -> dict[str, Any] | None:
        """As the last hook before the load, read the checkpoint and pass on only the groups."""
        if self.is_over:
            return None
        self._loaded = read_checkpoint(checkpoint, self._optimizer, self._adapter, self._strict)
        groups = [{**group, "params": range(len(group["params"]))} for group in self._loaded.groups]
        return {"state": {}, "param_groups": groups}

    def put_in(self, _: Any) -> None:
        """As the first hook after the load, install the state."""
        if self.is_over or self._loaded is None:
            return
        optimizer = self._optimizer
        adapter = self._adapter
        saved = self._loaded.state
        unlisted = Unlisted()
        unlisted.tree.update(saved.tree)
        params = params_of(optimizer.param_groups)
        for param, entry, record in zip(params, saved.entries, saved.records, strict=True):
            if entry is not None:
                optimizer.state[param] = unlisted.new_entry(entry, record)
        unlisted.store(optimizer.param_groups, optimizer.state, saved.records)
        optimizer.state.update(self._loaded.foreign)
        adapter.unlisted = unlisted
        adapter.is_blank = False
        adapter.is_new = False
        adapter.views.clear()
        adapter.show_schedules(optimizer)

    def undo(self) -> None:
        self.is_over = True
        if self._loaded is not None:
            self._optimizer.__setstate__(self._former)
            self._adapter.unlisted = self._former_unlisted
            self._adapter.views.clear()

    def report(self) -> LoadReport:
        assert self._loaded is not None
        return self._loaded.state.report
