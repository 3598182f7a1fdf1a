"""The scalar state that `optimizer.state[p]` does not list.

Tools that prune or offload a model treat every key but `step` as a tensor like the parameter. And a
fact about the whole tree must outlive any one entry. So counts and metrics live here. An entry
still answers for them by key, and checkpoints hold them in every entry.

The flattened mode of `torch.distributed.checkpoint` loads only the keys that an entry lists. So
state that was made for it to fill, and has never been stepped, lists them all.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from .._compat.torch_keys import TORCH_SCALARS
from .._plan.plan import Plan
from .._tracing.specs import StateSpec
from .ungrouped import ParamGroup, params_of

Entries: TypeAlias = Mapping[Tensor, dict[str, Any]]
# For each key: its tensor, and the listed key without which it is void, if there is one.
Record: TypeAlias = dict[str, tuple[Tensor, str | None]]


class Entry(dict[str, Any]):
    """One parameter's state. `Unlisted` makes it, and it pickles as a plain dict."""

    __slots__ = ("record", "tree")
    record: Record
    tree: Mapping[str, Any]

    def __missing__(self, key: str) -> Any:
        return self.record[key][0] if key in self.record else self.tree[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self.record or key in self.tree

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __deepcopy__(self, memo: dict[int, Any]) -> "Entry":
        twin = Entry(copy.deepcopy(listed(self), memo))
        twin.record, twin.tree = copy.deepcopy((self.record, self.tree), memo)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (listed(self),)


def listed(entry: Mapping[str, Any] | None) -> dict[str, Any]:
    """What an entry itself holds. torch's SGD has `None` for a buffer that it has yet to make."""
    return {key: value for key, value in (entry or {}).items() if value is not None}


class _Group(NamedTuple):
    """A param group's parameters, by identity, when their records were last stored."""

    ids: list[int]
    records: list[Record]


class Unlisted:
    """The tree's scalars, and a record of each leaf's. It keeps no parameter alive."""

    def __init__(self) -> None:
        self.tree: dict[str, Any] = {}
        self._groups: list[_Group] = []

    def tree_for(self, state: Entries) -> dict[str, Any]:
        """The tree's scalars. If every entry is from an earlier copy, they go back to that too."""
        entries = (entry for key, entry in state.items() if isinstance(key, Tensor))
        trees = (entry.tree if isinstance(entry, Entry) else self.tree for entry in entries)
        first = next(trees, self.tree)
        rolled_back = first is not self.tree and all(tree is first for tree in trees)
        return dict(first if rolled_back else self.tree)

    def records(self, groups: Sequence[ParamGroup], state: Entries) -> list[Record]:
        """For each parameter, the scalars that still have the state to which they belong.

        A record goes with its entry. If that was rebuilt, it goes by the place in the group.
        """
        found = []
        for g, group in enumerate(groups):
            ids, records = self._groups[g] if g < len(self._groups) else ([], [])
            if len(ids) != len(group["params"]):
                by_id = dict(zip(ids, records, strict=True))
                records = [by_id.get(id(param), {}) for param in group["params"]]
            for param, record in zip(group["params"], records, strict=True):
                entry = state.get(param)
                record = entry.record if isinstance(entry, Entry) else record
                held = listed(entry)
                valid = {k: v for k, v in record.items() if v[1] is None or v[1] in held}
                found.append({} if entry is None else valid)
        return found

    def store(self, groups: Sequence[ParamGroup], state: Entries, records: list[Record]) -> None:
        self._groups, start = [], 0
        for group in groups:
            params = group["params"]
            own, start = records[start : start + len(params)], start + len(params)
            self._groups.append(_Group(list(map(id, params)), own))
            for entry, record in zip(map(state.get, params), own, strict=True):
                if isinstance(entry, Entry):
                    entry.record, entry.tree = record, self.tree

    def list_all(self, groups: Sequence[ParamGroup], state: Entries) -> None:
        """Put the scalars into the entries. The next step takes them out again."""
        for param, record in zip(params_of(groups), self.records(groups, state), strict=True):
            if param in state:
                state[param].update({**self.tree, **{key: x for key, (x, _) in record.items()}})

    def new_entry(self, held: Mapping[str, Any], record: Record) -> Entry:
        entry = Entry(held)
        entry.record, entry.tree = record, self.tree
        return entry


class LeafForm(NamedTuple):
    """A leaf's state, and its unlisted keys, each with a listed one whose removal resets it."""

    specs: Mapping[str, StateSpec]
    unlisted: Mapping[str, str | None]


def leaf_forms(plan: Plan) -> list[LeafForm]:
    known: dict[tuple[Any, ...], LeafForm] = {}
    forms = []
    for leaf in range(len(plan.frozen)):
        key = tuple([(s.position, id(plan.state_specs(s, leaf))) for s in plan.route(leaf)])
        if key not in known:
            known[key] = LeafForm(plan.leaf_specs(leaf), _unlisted_keys(plan, leaf))
        forms.append(known[key])
    return forms


def _unlisted_keys(plan: Plan, leaf: int) -> dict[str, str | None]:
    keys: dict[str, str | None] = {}
    any_listed = None
    for stage in plan.route(leaf):
        scalars = [stage.prefix + name for name in stage.rule.leaf_scalars]
        own = [stage.prefix + name for name in plan.state_specs(stage, leaf)]
        own += [key for key in scalars if key in TORCH_SCALARS]
        keys |= {key: next(iter(own), None) for key in scalars if key not in TORCH_SCALARS}
        any_listed = any_listed or next(iter(own), None)
    return {key: anchor or any_listed for key, anchor in keys.items()}
