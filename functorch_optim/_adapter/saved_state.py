"""A checkpoint's entries as the state of a plan."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._checkpoint.functional import check_count, check_shape
from .._checkpoint.matching import continued_clocks, matching_keys, orphaned_tree_keys
from .._engine.storage import Address
from .._plan.plain_formats import in_format_of
from .._plan.plan import Plan
from .._precision.formats import CODES, SCALES
from .._rule.numerics import initial_dtype, scalar_dtype
from .._rule.rule import options_only
from .._step.evaluation import has_eval_weights
from .._tracing.specs import StateSpec
from .._trees.messages import listing
from .._trees.shards import distributed_like
from .._trees.sparse import made_dense
from .evaluation import TRAIN_PARAMS
from .plain_state import PlainStates
from .unlisted import Record, leaf_forms

Entry = dict[str, Any]


def damaged(problem: str) -> ValueError:
    return ValueError(
        f"The checkpoint is damaged, or of another algorithm: {problem}. Load another, or pass "
        "strict=False to keep what matches."
    )


class SavedState:
    """Checked copies of what is to be loaded, on the plan's devices and in its dtypes.

    A strict load takes all or raises. Any other keeps what matches, and names the rest.
    """

    def __init__(
        self,
        plan: Plan,
        saved: Sequence[Entry],
        others: Mapping[str, Entry],
        strict: bool,
        exact: bool,
    ) -> None:
        """`others` are the entries of dropped parameters. `exact` demands all tree scalars."""
        self._plan, self._strict = plan, strict
        self._clocks = plan.clocks()
        everything = [*saved, *others.values()]
        has_state = any(everything)
        plain, self._firsts = PlainStates.first(plan) if plan.plain and any(saved) else (None, {})
        tree_keys = {*plan.tree_scalars, *(plain.shared_keys if plain else ())}
        tree = {key: e[key] for e in reversed(everything) for key in tree_keys & e.keys()}
        own = [{k: v for k, v in entry.items() if k not in tree_keys} for entry in saved]
        for (owner, key), first in self._firsts.items():
            if owner is not None and key in own[owner]:
                stages = [s for s in plan.plain if key.startswith(s.plain_key)]
                compresses = any(owner in stage.stored_as for stage in stages)
                own[owner][key] = in_format_of(own[owner][key], first, compresses)
        kept = [self._kept(leaf, entry) for leaf, entry in enumerate(own)]
        if not strict and has_state:
            tree = self._continued(tree, kept, everything)
        lacking = [key for key in plan.tree_scalars if key not in tree] if has_state else []
        if strict and exact and lacking:
            raise damaged(f"no entry has {listing(lacking)}")

        if strict and plain is not None:
            _check_plain(plan, self._firsts, tree, own)

        self.tree = {key: self._copied(None, key, value, {}) for key, value in tree.items()}
        self.entries: list[Entry | None] = []
        self.records: list[Record] = []
        self.missing, self.unexpected, forms = lacking, list[str](), leaf_forms(plan)
        for leaf, (name, entry) in enumerate(zip(plan.leaves.names, kept, strict=False)):
            specs, anchors = forms[leaf]
            copies = {key: self._copied(leaf, key, value, specs) for key, value in entry.items()}
            self.records.append({k: (copies.pop(k), anchors[k]) for k in anchors if k in copies})
            self.entries.append(copies if saved[leaf] else None)
            self.missing += [f"{key}/{name}" for key in specs if key not in entry and has_state]
            self.unexpected += [f"{key}/{name}" for key in own[leaf] if key not in entry]
        for name, entry in others.items():
            self.unexpected += [f"{key}/{name}" for key in entry if key not in tree_keys]

    def _continued(self, tree: Entry, kept: Sequence[Entry], everything: Sequence[Entry]) -> Entry:
        """The tree's scalars that a changed chain goes on from."""
        orphaned = set(orphaned_tree_keys(self._plan, kept))
        tree = {k: v for k, v in tree.items() if k not in orphaned and self._fits_plain(None, k, v)}
        saved = {key: value for entry in reversed(everything) for key, value in entry.items()}
        return tree | continued_clocks(self._plan, saved, everything)

    def _kept(self, leaf: int, entry: Entry) -> Entry:
        plan = self._plan
        if self._strict:
            _check_complete(plan, leaf, entry)
            return entry  # with the state of the stages that are disabled for now
        keys = matching_keys(plan, leaf, {k: v for k, v in entry.items() if k != TRAIN_PARAMS})
        keys += [
            k
            for k, v in entry.items()
            if (leaf, k) in self._firsts and self._fits_plain(leaf, k, v)
        ]
        if TRAIN_PARAMS in entry and has_eval_weights(plan):
            keys += [TRAIN_PARAMS] * (entry[TRAIN_PARAMS].shape == plan.leaves.tensors[leaf].shape)
        return {key: entry[key] for key in keys}

    def _fits_plain(self, leaf: int | None, key: str, value: Any) -> bool:
        first = self._firsts.get((leaf, key))
        return first is None or getattr(value, "shape", ()) == first.shape

    def _copied(
        self, leaf: int | None, key: str, value: Any, specs: Mapping[str, StateSpec]
    ) -> Any:
        plan = self._plan
        what = f"The checkpoint's {key!r}" + (
            "" if leaf is None else f" for {plan.leaves.names[leaf]!r}"
        )
        if (leaf, key) in self._firsts:  # a plain function's number may have changed its type
            first = self._firsts[leaf, key]
            spec = StateSpec(first.shape, getattr(value, "dtype", first.dtype))
            return distributed_like(_copied(what, value, spec, first.device), first)
        if leaf is None and key in plan.tree_scalars:
            dtype = initial_dtype(plan.tree_scalars[key], plan.device)
            return _copied(
                what, value, StateSpec(torch.Size(), dtype), plan.device, key in self._clocks
            )
        if leaf is None or not (key in specs or key == TRAIN_PARAMS):
            return copy.deepcopy(value)
        param = plan.leaves.tensors[leaf]
        if any(key == s.prefix + name for s in plan.route(leaf) for name in s.rule.leaf_scalars):
            spec = (
                specs[key]._replace(dtype=scalar_dtype(plan.device))
                if key == "step"
                else specs[key]
            )
            return _copied(what, value, spec, plan.device, key == "step")
        spec = specs.get(key) or StateSpec(param.shape, param.dtype)
        return distributed_like(_copied(what, value, spec, param.device), param)


def _copied(
    what: str, value: Any, spec: StateSpec, device: torch.device, counts: bool = False
) -> Tensor:
    if isinstance(value, int | float):
        value = torch.tensor(
            value, dtype=torch.float64 if isinstance(value, float) else torch.int64
        )
    check_shape(what, value, spec.shape)
    if counts:
        check_count(what, value)
    value = made_dense(value)  # torch's SGD keeps a sparse momentum for a sparse gradient
    copied: Tensor = value.detach().to(device, spec.dtype, copy=True)
    return copied


def _check_plain(
    plan: Plan, firsts: Iterable[Address], tree: Entry, entries: Sequence[Entry]
) -> None:
    """Plain functions or a `TreeRule` that have state for a leaf need all of it, and the tree's."""
    for stage in plan.plain:
        needed: dict[int | None, list[str]] = {None: []}
        for leaf, key in firsts:
            if f"{key}/".startswith(f"{stage.plain_key}/"):
                needed.setdefault(leaf, []).append(key)
        for leaf, keys in needed.items():
            held = tree if leaf is None else {**tree, **entries[leaf]}
            missing = [key for key in dict.fromkeys(keys + needed[None]) if key not in held]
            if missing and any(key in held for key in keys):
                owner = "the tree" if leaf is None else repr(plan.leaves.names[leaf])
                raise damaged(f"the state of {owner} lacks {listing(missing)}")


def _check_complete(plan: Plan, leaf: int, entry: Entry) -> None:
    """A stage that has not met the leaf yet has no state for it, but half a state is damage."""
    for stage in plan.route(leaf):
        tensors = list(plan.state_specs(stage, leaf))
        if any(stage.prefix + key not in entry for key in tensors):
            # What only a group's option adds may have been switched on after the last step.
            always = plan.ask_for_specs(stage, options_only(stage.rule), leaf)
            spelled = [key + ending for key in always for ending in ("", CODES, SCALES)]
            tensors = [key for key in tensors if key in spelled]
        keys = [stage.prefix + name for name in (*sorted(tensors), *stage.rule.leaf_scalars)]
        missing = [key for key in keys if key not in entry]
        if 0 < len(missing) < len(keys):
            raise damaged(f"the state of {plan.leaves.names[leaf]!r} lacks {listing(missing)}")
