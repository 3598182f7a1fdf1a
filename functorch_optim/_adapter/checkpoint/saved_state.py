"""A checkpoint's entries as the state of a plan."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._checkpoint.functional import check_count, check_shape
from ..._checkpoint.matching import (
    continued_clocks,
    is_taken_over,
    matching_keys,
    orphaned_tree_keys,
)
from ..._engine.storage import Address
from ..._plan.plain_formats import in_format_of
from ..._plan.plan import Plan
from ..._rule.numerics import initial_dtype, scalar_dtype
from ..._step.evaluation import has_eval_weights
from ..._tracing.specs import StateSpec
from ..._trees.messages import listing
from ..._trees.shards import distributed_like
from ..._trees.sparse import made_dense
from ..state.evaluation import TRAIN_PARAMS
from ..state.plain_state import PlainStates
from ..state.unlisted import LeafForm, Record, leaf_forms
from .completeness import check_leaf, check_plain
from .contents import SavedEntry
from .report import LoadReport, damaged


class SavedState:
    """Checked copies of what is to be loaded, on the plan's devices and in its dtypes.

    A strict load takes all or raises. Any other keeps what matches, and reports the rest.
    """

    def __init__(
        self,
        plan: Plan,
        saved: Sequence[SavedEntry],
        others: Mapping[str, SavedEntry],
        strict: bool,
        exact: bool,
    ) -> None:
        """`others` are the entries of dropped parameters. `exact` demands all tree scalars."""
        self._plan = plan
        self._clocks = plan.clocks()
        self._tree_keys = set(plan.tree_scalars)
        self._plain_firsts: Mapping[Address, Tensor] = {}
        if plan.plain and any(saved):
            plain, self._plain_firsts = PlainStates.first(plan)
            self._tree_keys |= plain.tree_keys

        every = [*saved, *others.values()]
        has_state = any(every)
        tree = _merged(every, self._tree_keys)
        of_leaves = [self._of_leaf(leaf, entry) for leaf, entry in enumerate(saved)]
        if strict:
            kept = of_leaves  # That includes the state of the stages that are disabled for now.
            for leaf, entry in enumerate(of_leaves):
                check_leaf(plan, leaf, entry)
        else:
            kept = [self._matching(leaf, entry) for leaf, entry in enumerate(of_leaves)]
            tree = self._continued(tree, kept, every) if has_state else tree
        lacking = [key for key in plan.tree_scalars if has_state and key not in tree]
        if strict and exact and lacking:
            raise damaged(f"no entry has {listing(lacking)}")
        if strict:
            check_plain(plan, self._plain_firsts, tree, of_leaves)

        self.tree = {key: self._copied_for_tree(key, value) for key, value in tree.items()}
        self.entries: list[SavedEntry | None] = []
        self.records: list[Record] = []
        self.report = LoadReport(lacking, [])
        for leaf, (entry, form) in enumerate(zip(kept, leaf_forms(plan), strict=False)):
            self._add_leaf(leaf, entry if saved[leaf] else None, form)
            if has_state:
                self._report(plan.leaves.names[leaf], form.specs, of_leaves[leaf], entry)
        for name, entry in others.items():
            self._report(name, {}, self._without_tree_keys(entry), {})

    def _without_tree_keys(self, entry: SavedEntry) -> SavedEntry:
        return {key: value for key, value in entry.items() if key not in self._tree_keys}

    def _of_leaf(self, leaf: int, saved: SavedEntry) -> SavedEntry:
        """A leaf's own state. That of plain functions is compressed as their first state is."""
        entry = self._without_tree_keys(saved)
        for key, value in entry.items():
            first = self._plain_firsts.get((leaf, key))
            if first is not None:
                stages = [stage for stage in self._plan.plain if key.startswith(stage.plain_key)]
                compresses = any(leaf in stage.stored_as for stage in stages)
                entry[key] = in_format_of(value, first, compresses)
        return entry

    def _matching(self, leaf: int, entry: SavedEntry) -> SavedEntry:
        """The part of a leaf's state that a changed chain or model can go on from."""
        plan = self._plan
        of_stages = {key: value for key, value in entry.items() if key != TRAIN_PARAMS}
        kept = {key: entry[key] for key in matching_keys(plan, leaf, of_stages)}
        for key, value in of_stages.items():
            if (leaf, key) in self._plain_firsts and self._fits_plain(leaf, key, value):
                kept[key] = value
        has_weights = TRAIN_PARAMS in entry and has_eval_weights(plan)
        if has_weights and entry[TRAIN_PARAMS].shape == plan.leaves.tensors[leaf].shape:
            kept[TRAIN_PARAMS] = entry[TRAIN_PARAMS]
        return kept

    def _continued(
        self, tree: SavedEntry, kept: Sequence[SavedEntry], every: Sequence[SavedEntry]
    ) -> SavedEntry:
        """The tree's scalars that a changed chain goes on from."""
        orphaned = set(orphaned_tree_keys(self._plan, kept))
        continued = {}
        for key, value in tree.items():
            if key not in orphaned and self._fits_plain(None, key, value):
                continued[key] = value
        return continued | continued_clocks(self._plan, _merged(every, set().union(*every)), every)

    def _fits_plain(self, leaf: int | None, key: str, value: Any) -> bool:
        first = self._plain_firsts.get((leaf, key))
        return first is None or getattr(value, "shape", ()) == first.shape

    def _add_leaf(self, leaf: int, entry: SavedEntry | None, form: LeafForm) -> None:
        copies = {}
        record = {}
        for key, value in (entry or {}).items():
            copied = self._copied_for_leaf(leaf, key, value, form.specs)
            if key in form.anchors:
                record[key] = copied, form.anchors[key]
            else:
                copies[key] = copied
        self.entries.append(None if entry is None else copies)
        self.records.append(record)

    def _report(
        self, name: str, needed: Mapping[str, Any], saved: SavedEntry, kept: SavedEntry
    ) -> None:
        self.report.missing_keys.extend([f"{key}/{name}" for key in needed if key not in kept])
        for key in saved:
            if key not in kept and not is_taken_over(self._plan, key):
                self.report.unexpected_keys.append(f"{key}/{name}")

    def _copied_for_tree(self, key: str, value: Any) -> Tensor:
        plan = self._plan
        what = f"The checkpoint's {key!r}"
        if (None, key) in self._plain_firsts:
            return _copied_like(what, value, self._plain_firsts[None, key])
        if key not in plan.tree_scalars:  # A plain function keeps something that is no number.
            copied: Tensor = copy.deepcopy(value)
            return copied
        spec = StateSpec(torch.Size(), initial_dtype(plan.tree_scalars[key], plan.device))
        return _copied(what, value, spec, plan.device, is_count=key in self._clocks)

    def _copied_for_leaf(
        self, leaf: int, key: str, value: Any, specs: Mapping[str, StateSpec]
    ) -> Any:
        plan = self._plan
        param = plan.leaves.tensors[leaf]
        what = f"The checkpoint's {key!r} for {plan.leaves.names[leaf]!r}"
        if (leaf, key) in self._plain_firsts:
            return _copied_like(what, value, self._plain_firsts[leaf, key])
        if key == TRAIN_PARAMS:
            spec = StateSpec(param.shape, param.dtype)
        elif key not in specs:
            return copy.deepcopy(value)
        elif not _is_leaf_scalar(plan, leaf, key):
            spec = specs[key]
        elif key == "step":  # It is a float, as in torch.
            spec = specs[key]._replace(dtype=scalar_dtype(plan.device))
            return _copied(what, value, spec, plan.device, is_count=True)
        else:
            return _copied(what, value, specs[key], plan.device)
        return distributed_like(_copied(what, value, spec, param.device), param)


def _merged(entries: Sequence[SavedEntry], keys: set[str]) -> SavedEntry:
    """Each of the keys, from the first entry that has it."""
    merged = {}
    for entry in reversed(entries):
        for key in keys & entry.keys():
            merged[key] = entry[key]
    return merged


def _is_leaf_scalar(plan: Plan, leaf: int, key: str) -> bool:
    for stage in plan.route(leaf):
        if any(key == stage.prefix + name for name in stage.rule.leaf_scalars):
            return True
    return False


def _copied_like(what: str, value: Any, first: Tensor) -> Tensor:
    """A plain function's number may have changed its type since it was first."""
    spec = StateSpec(first.shape, getattr(value, "dtype", first.dtype))
    return distributed_like(_copied(what, value, spec, first.device), first)


def _copied(
    what: str, value: Any, spec: StateSpec, device: torch.device, is_count: bool = False
) -> Tensor:
    if isinstance(value, int | float):
        dtype = torch.float64 if isinstance(value, float) else torch.int64
        value = torch.tensor(value, dtype=dtype)
    check_shape(what, value, spec.shape)
    if is_count:
        check_count(what, value)
    value = made_dense(value)  # torch's SGD keeps a sparse momentum for a sparse gradient.
    copied: Tensor = value.detach().to(device, spec.dtype, copy=True)
    return copied
