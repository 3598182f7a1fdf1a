"""Checking a checkpoint, ours or torch's, and turning it into groups and state.

Nothing here changes the optimizer, so a refused checkpoint leaves it as it was.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._checkpoint.functional import FORMAT_VERSION, check_origin
from ..._checkpoint.migrations.chains import naming_changed_defaults
from ..groups.params import CHAIN, VERSION, ParamGroup, params_of
from ..groups.ungrouped import UngroupedPlan
from ..state.adapter import AdapterState
from ..state.evaluation import TRAIN_MODE, TRAIN_PARAMS
from ..state.unlisted import listed
from . import flattened
from .contents import Contents, SavedEntry, contents_of
from .from_8bit import with_torchs_groups, with_torchs_state
from .from_torch import add_counts, check_torch_values, has_been_through_torch
from .match_groups import Values, check_values, saved_values, warn_of_overrides, with_saved_values
from .match_params import SavedParam, match_params
from .saved_state import SavedState


class Loaded(NamedTuple):
    """A checkpoint that has been seen to fit, as copies that the optimizer can take over."""

    groups: list[ParamGroup]
    state: SavedState
    foreign: dict[Any, Any]  # Other tools keep this under keys that are no parameter.


def read_checkpoint(
    checkpoint: Mapping[str, Any],
    optimizer: torch.optim.Optimizer,
    adapter: AdapterState,
    strict: bool,
) -> Loaded:
    contents = with_torchs_groups(contents_of(checkpoint))
    check_origin(checkpoint.get(VERSION, FORMAT_VERSION), None, None)
    reading = _Reading(contents, optimizer, adapter, strict)
    with naming_changed_defaults(reading.ungrouped.builder.leaves):
        values = reading.values()
        groups = reading.groups_with(values)
        state = reading.state_for(groups, values)
    if strict:
        warn_of_overrides(reading.ungrouped, optimizer.param_groups, values)
    return Loaded(groups, state, contents.foreign)


class _Reading:
    """One checkpoint, with its entries in the order of the optimizer's parameters."""

    def __init__(
        self,
        contents: Contents,
        optimizer: torch.optim.Optimizer,
        adapter: AdapterState,
        strict: bool,
    ) -> None:
        self._contents = contents
        self._optimizer = optimizer
        self._adapter = adapter
        self._strict = strict
        names_a_chain = any(CHAIN in group for group in contents.groups)
        if names_a_chain:
            self._check_chain()
        self._matches = match_params(optimizer.param_groups, contents.groups, strict)
        self._entries = list(map(self._entry_of, self._matches.partners))
        if names_a_chain:
            self._entries = flattened.with_live_scalars(self._entries, optimizer, adapter.unlisted)
        self.ungrouped = UngroupedPlan(adapter.tx, optimizer.param_groups, adapter.model_facts())
        self._has_blank_scalars = flattened.were_never_loaded(self._entries, self.ungrouped.stages)
        self._is_from_torch = (
            not names_a_chain
            or self._has_blank_scalars
            or has_been_through_torch(self._entries, contents.groups)
        )

    def _check_chain(self) -> None:
        adapter = self._adapter
        distinct = {(str(g.get(VERSION)), str(g.get(CHAIN))): g for g in self._contents.groups}
        for group in distinct.values():
            may_differ = self._strict and group.get(CHAIN) != adapter.signature
            check_origin(group.get(VERSION), group.get(CHAIN), adapter.tx if may_differ else None)

    def _entry_of(self, saved: SavedParam | None) -> SavedEntry:
        return {} if saved is None else listed(self._contents.entries.get(saved.id))

    def values(self) -> list[Values]:
        """For each group, the saved hyperparameters that it is to take."""
        groups = self._optimizer.param_groups
        if not self._strict:
            return [{} for _ in groups]
        values = saved_values(self.ungrouped, groups, self._contents.groups, self._matches.partners)
        if self._is_from_torch:
            check_torch_values(self.ungrouped, groups, values)
        else:
            check_values(self.ungrouped, groups, values)
        return values

    def groups_with(self, values: Sequence[Values]) -> list[ParamGroup]:
        adapter = self._adapter
        stamp: dict[str, Any] = {VERSION: FORMAT_VERSION, CHAIN: adapter.signature}
        is_in_train_mode = self._is_in_train_mode()
        if TRAIN_MODE in self._optimizer.param_groups[0]:
            stamp[TRAIN_MODE] = is_in_train_mode
        groups = []
        for group, saved in zip(self._optimizer.param_groups, values, strict=True):
            merged = with_saved_values(group, saved, adapter.decoupled)
            groups.append(adapter.without_optional(merged | stamp))
        return groups

    def _is_in_train_mode(self) -> bool:
        if all(group.get(TRAIN_MODE, True) for group in self._contents.groups):
            return True
        if any(self._entries) and not any(TRAIN_PARAMS in entry for entry in self._entries):
            raise ValueError(
                "The checkpoint was saved in eval mode, but lacks the training weights. With "
                "torch.distributed.checkpoint, call eval() on a new optimizer before "
                "get_state_dict, so that it asks for them. The trainers in "
                "functorch_optim.integrations see to that."
            )
        return False

    def state_for(self, groups: Sequence[ParamGroup], values: Sequence[Values]) -> SavedState:
        """The saved state, as the plan for the loaded groups keeps it."""
        params = params_of(groups)
        reader = self._adapter.read(groups, dict(zip(params, self._entries, strict=True)))
        plan = reader.plan_over(params)
        entries = []
        for leaf, entry in enumerate(self._entries):  # Only one leaf is in float32 at a time.
            entries.append(plan.in_own_formats(leaf, with_torchs_state(entry)))
        has_stepped = bool(self._optimizer.state) and not self._adapter.is_blank
        may_be_flattened = self._strict and has_stepped and not self._is_from_torch
        is_flattened = may_be_flattened and flattened.lack_tree_scalars(plan, entries)
        if is_flattened:
            flattened.check_recoverable(plan, entries)
        if self._has_blank_scalars:
            flattened.drop_scalars(plan, entries)
        lacks_counts = self._is_from_torch or is_flattened
        if lacks_counts:
            add_counts(plan, entries, self._strict and self._is_from_torch)
        others = {other.name: self._entry_of(other) for other in self._matches.others}
        state = SavedState(plan, entries, others, self._strict, exact=not lacks_counts)
        if is_flattened:
            flattened.check_count(reader.schedules, state.tree, values)
        return state
