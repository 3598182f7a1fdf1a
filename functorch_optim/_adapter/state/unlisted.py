"""The scalar state that `optimizer.state[p]` does not list.

Tools that prune or offload a model treat every key but `step` as a tensor like the parameter. And a
fact about the whole tree must outlive any one entry. So counts and metrics live here. An entry
still answers for them by key, and checkpoints hold them in every entry.

The flattened mode of `torch.distributed.checkpoint` loads only the keys that an entry lists. So
state that was made for it to fill, and has never been stepped, lists them all.
"""

import copy
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from ..._compat.torch_keys import TORCH_SCALARS
from ..._plan.plan import Plan
from ..._tracing.specs import StateSpec
from ..._trees.shards import local
from ..groups.params import ParamGroup, params_of

Entries: TypeAlias = Mapping[Tensor, dict[str, Any]]
# A leaf's unlisted scalars. Each has an anchor, which is the listed key that it belongs to.
# Deleting that key resets the scalar. Pickles hold these as they are, so they are plain tuples.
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
        twin.record = copy.deepcopy(self.record, memo)
        twin.tree = copy.deepcopy(self.tree, memo)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (listed(self),)


def listed(entry: Mapping[str, Any] | None) -> dict[str, Any]:
    """What an entry itself holds. torch's SGD has `None` for a buffer that it has yet to make."""
    return {key: value for key, value in (entry or {}).items() if value is not None}


def scalars_in(record: Record) -> dict[str, Any]:
    return {key: tensor for key, (tensor, _) in record.items()}


class _Memory:
    """Where a parameter lay. `torch.utils.swap_tensors` forbids a weak reference to the tensor."""

    def __init__(self, param: Tensor) -> None:
        shard = local(param.detach())
        self._storage = weakref.ref(shard.untyped_storage())
        self._offset = shard.storage_offset()

    def holds(self, param: Tensor) -> bool:
        shard = local(param.detach())
        return self._storage() is shard.untyped_storage() and self._offset == shard.storage_offset()


class Unlisted:
    """The tree's scalars, and a record of each leaf's. It keeps no parameter alive.

    A record goes with its entry. For an entry that a tool has rebuilt as a plain dict, it is found
    by the parameter. If that was replaced too, it is found by the place in the group.
    """

    def __init__(self) -> None:
        self.tree: dict[str, Any] = {}
        self._by_id: dict[int, Record] = {}
        self._memory_by_id: dict[int, _Memory] = {}  # Only for the records that are not empty.
        self._ids_by_group: dict[int, list[int]] = {}  # They are those of the last `store`.

    def tree_for(self, state: Entries) -> dict[str, Any]:
        """The tree's scalars. If every entry is from an earlier copy, they go back to that too."""
        entries = (entry for key, entry in state.items() if isinstance(key, Tensor))
        trees = (entry.tree if isinstance(entry, Entry) else self.tree for entry in entries)
        first = next(trees, self.tree)
        rolled_back = first is not self.tree and all(tree is first for tree in trees)
        return dict(first if rolled_back else self.tree)

    def records(self, groups: Sequence[ParamGroup], state: Entries) -> list[Record]:
        """For each parameter, the scalars whose anchors are still in its entry."""
        survivors = self._survivors(state)
        records = []
        for index, group in enumerate(groups):
            ids = self._former_ids(index, group["params"], survivors)
            for param, former_id in zip(group["params"], ids, strict=True):
                records.append(self._record(state.get(param), former_id))
        return records

    def _survivors(self, state: Entries) -> set[int]:
        """The `id` of each parameter that has a record and an entry, and was not replaced.

        An equal `id` alone does not show that, because a new parameter may get that of a freed one.
        """
        survivors = set()
        for param, entry in state.items():
            memory = self._memory_by_id.get(id(param))
            if memory is None or not isinstance(param, Tensor):
                continue
            has_its_entry = isinstance(entry, Entry) and entry.record is self._by_id[id(param)]
            if has_its_entry or memory.holds(param):
                survivors.add(id(param))
        return survivors

    def _former_ids(self, index: int, params: Sequence[Tensor], survivors: set[int]) -> list[int]:
        """The `id` of each parameter, or of the one that it has replaced."""
        ids = list(map(id, params))
        former = self._ids_by_group.get(index, [])
        if len(former) != len(ids):
            return ids
        former_ids = []
        for new, old in zip(ids, former, strict=True):
            # A survivor in another place was moved or hidden, and is no part of a replacement.
            is_replacement = new not in survivors and old not in survivors
            former_ids.append(old if is_replacement else new)
        return former_ids

    def _record(self, entry: dict[str, Any] | None, former_id: int) -> Record:
        if entry is None:
            return {}
        record = entry.record if isinstance(entry, Entry) else self._by_id.get(former_id, {})
        held = listed(entry)
        return {
            key: (tensor, anchor)
            for key, (tensor, anchor) in record.items()
            if anchor is None or anchor in held
        }

    def store(self, groups: Sequence[ParamGroup], state: Entries, records: list[Record]) -> None:
        """Keep one record for each of the groups' parameters, and those of hidden parameters."""
        with_state = set(map(id, state))
        self._by_id = {key: record for key, record in self._by_id.items() if key in with_state}
        self._memory_by_id = {k: v for k, v in self._memory_by_id.items() if k in with_state}
        self._ids_by_group = {}
        for index, group in enumerate(groups):
            self._ids_by_group[index] = list(map(id, group["params"]))
        for param, record in zip(params_of(groups), records, strict=True):
            self._by_id[id(param)] = record
            self._memory_by_id.pop(id(param), None)
            if record:
                self._memory_by_id[id(param)] = _Memory(param)
            entry = state.get(param)
            if isinstance(entry, Entry):
                entry.record = record
                entry.tree = self.tree

    def list_all(self, groups: Sequence[ParamGroup], state: Entries) -> None:
        """Put the scalars into the entries. The next step takes them out again."""
        for param, record in zip(params_of(groups), self.records(groups, state), strict=True):
            if param in state:
                state[param].update(self.tree | scalars_in(record))

    def new_entry(self, held: Mapping[str, Any], record: Record) -> Entry:
        entry = Entry(held)
        entry.record = record
        entry.tree = self.tree
        return entry


class LeafForm(NamedTuple):
    """A leaf's state, and the anchor of each of its unlisted keys."""

    specs: Mapping[str, StateSpec]
    anchors: Mapping[str, str | None]


def leaf_forms(plan: Plan) -> list[LeafForm]:
    """Leaves that have the same state share one form, so that large trees are quick."""
    known: dict[tuple[Any, ...], LeafForm] = {}
    forms = []
    for leaf in range(len(plan.frozen)):
        route = plan.route(leaf)
        key = tuple([(stage.position, id(plan.state_specs(stage, leaf))) for stage in route])
        if key not in known:
            known[key] = LeafForm(plan.leaf_specs(leaf), _anchors(plan, leaf))
        forms.append(known[key])
    return forms


def _anchors(plan: Plan, leaf: int) -> dict[str, str | None]:
    """A scalar's anchor is the first listed key of its stage, or else the leaf's first."""
    anchors: dict[str, str | None] = {}
    first_of_leaf = None
    for stage in plan.route(leaf):
        scalars = [stage.prefix + name for name in stage.rule.leaf_scalars]
        listed_keys = [stage.prefix + name for name in plan.state_specs(stage, leaf)]
        listed_keys += [key for key in scalars if key in TORCH_SCALARS]
        first_of_stage = listed_keys[0] if listed_keys else None
        anchors |= {key: first_of_stage for key in scalars if key not in TORCH_SCALARS}
        first_of_leaf = first_of_leaf or first_of_stage
    return {key: anchor or first_of_leaf for key, anchor in anchors.items()}
