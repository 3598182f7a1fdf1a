"""Making param groups that show a chain's groups, parts and hyperparameters."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.nn.parameter import is_lazy

from ..._plan.stage import Stage
from ..._plan.values import PerLeaf, Value
from ..._rule.transformation import GradientTransformation
from .lost_decay import check_decay_is_read
from .params import PER_PARAM_KEYS, ModelFacts, ParamGroup, params_of, with_names
from .ungrouped import UngroupedPlan
from .values import TWO_SCHEDULES, first_shown, is_scheduled, names_under

_NAMED_HERE = "named by the chain"  # This marks a group until its name is settled.
_LARGE = (1024,) * 4


class NewGroups(NamedTuple):
    """The groups to add to an optimizer, and the chain's values for `optimizer.defaults`."""

    groups: list[ParamGroup]
    defaults: dict[str, Any]


def split_groups(
    tx: GradientTransformation,
    model: ModelFacts,
    existing: Sequence[ParamGroup],
    added: Sequence[ParamGroup],
    partial: bool,
) -> NewGroups:
    """The added groups, split wherever the chain treats their leaves differently.

    With `partial`, the existing parameters are not looked at.
    """
    every = list(existing)
    for group in added:
        every.append(with_names(group, model.names, every))
    new = every[len(existing) :]
    seen = new if partial else every
    ungrouped = UngroupedPlan(tx, seen, model, partial=partial)
    if any(map(is_lazy, params_of(seen))):
        _check_lazy(ungrouped, UngroupedPlan(tx, seen, model, _LARGE, partial))
    defaults = _defaults(ungrouped)
    declared = ungrouped.builder.declared
    start = len(ungrouped.group_of) - len(params_of(new))
    split = []
    for group in new:
        check_decay_is_read(ungrouped, group, start)
        subgroups = _subgroups(ungrouped, group, start)
        if len(every) == 1 and len(declared) == 1:
            subgroups = _with_empty_groups(subgroups, group, declared[0])
        if defaults.get("maximize"):
            for subgroup in subgroups:
                subgroup.setdefault("maximize", False)  # The default is that of another part.
        split += subgroups or [dict(group)]
        start += len(group["params"])
    if not existing:
        split = [{**defaults, **group} for group in split]
    _tell_apart(split, existing)
    return NewGroups(split, defaults)


def _defaults(ungrouped: UngroupedPlan) -> dict[str, Any]:
    """The chain's values for the leaves that no named group takes. Those have the last label."""
    labels = ungrouped.builder.labels[: len(ungrouped.group_of)]
    leaves = sorted(range(len(labels)), key=labels.__getitem__, reverse=True)
    preference = {leaf: place for place, leaf in enumerate(leaves)}

    def misses_the_best_leaf(stage: Stage) -> bool:
        return not (leaves and leaves[0] in stage.reach)

    defaults: dict[str, Any] = {}
    for stage in sorted(ungrouped.stages, key=misses_the_best_leaf):
        leaf = min(stage.reach, key=preference.__getitem__, default=None)
        for key in stage.group_keys():
            if key not in defaults:
                defaults[key] = first_shown(stage, key, leaf)
    return defaults


def _check_lazy(as_scalars: UngroupedPlan, as_large: UngroupedPlan) -> None:
    if as_scalars.builder.labels != as_large.builder.labels:
        raise ValueError(
            "The chain's groups or parts go by shape, but a lazy module has none yet. Run one "
            "forward pass before you build the optimizer."
        )


def _tell_apart(added: Sequence[ParamGroup], existing: Sequence[ParamGroup]) -> None:
    """Number a chain's name that is in use: Lightning's rate monitor refuses two alike."""
    taken = {group.get("name") for group in existing}
    for place, group in enumerate(added, start=len(existing)):
        if group.pop(_NAMED_HERE, False) and group["name"] in taken:
            group["name"] = f"{group['name']}/{place}"
        taken.add(group.get("name"))


def _subgroups(ungrouped: UngroupedPlan, group: ParamGroup, start: int) -> list[ParamGroup]:
    """Split one group, whose first parameter is the leaf `start`."""
    buckets = _treated_alike(ungrouped, group, range(start, start + len(group["params"])))
    subgroups = []
    for leaves in buckets:
        subgroup = dict(group)
        for key in PER_PARAM_KEYS:
            if key in group:
                subgroup[key] = [group[key][leaf - start] for leaf in leaves]
        for key, stage in ungrouped.owners(leaves[0]).items():
            if key in group:
                subgroup[key] = _overriding(stage, key, leaves, group[key])
            else:
                subgroup[key] = first_shown(stage, key, leaves[0])
        label = ungrouped.builder.label(leaves[0])
        if label and ("name" not in group or len(buckets) > 1):
            subgroup["name"] = f"{group['name']}/{label}" if "name" in group else label
            subgroup[_NAMED_HERE] = True
        subgroups.append(subgroup)
    return subgroups


def _treated_alike(ungrouped: UngroupedPlan, group: ParamGroup, leaves: range) -> list[list[int]]:
    """The leaves, in lists that have one label and one value for each key that the group lacks."""
    labels = ungrouped.builder.labels
    buckets: dict[Hashable, list[int]] = {}
    # Most leaves share their owners and their values, so each is worked out once.
    unset_by_owners: dict[int, list[tuple[str, PerLeaf]]] = {}
    values_by_choices: dict[tuple[int, ...], Hashable] = {}
    for leaf in leaves:
        owners = ungrouped.owners(leaf)
        if id(owners) not in unset_by_owners:
            unset_by_owners[id(owners)] = _left_to_the_chain(owners, group)
        unset = unset_by_owners[id(owners)]
        choices = id(owners), *[per_leaf.choice.get(leaf, 0) for _, per_leaf in unset]
        if choices not in values_by_choices:
            values = [(key, _identity(per_leaf.of(leaf))) for key, per_leaf in unset]
            values_by_choices[choices] = frozenset(values)
        buckets.setdefault((labels[leaf], values_by_choices[choices]), []).append(leaf)
    return sorted(buckets.values(), key=lambda bucket: labels[bucket[0]])


def _left_to_the_chain(owners: Mapping[str, Stage], group: ParamGroup) -> list[tuple[str, PerLeaf]]:
    unset = []
    for key, stage in owners.items():
        if key not in group:
            unset += [(key, stage.values[name]) for name in names_under(stage, key)]
    return unset


def _identity(value: Value) -> Hashable:
    """Numbers and texts count by their value, and tensors and schedules by their `id`."""
    parts = value.given, value.factor
    return tuple([x if isinstance(x, int | float | str | tuple) else id(x) for x in parts])


def _overriding(stage: Stage, key: str, leaves: Sequence[int], value: Any) -> Any:
    """A group's own value for a key, in the form in which the chain would show it."""
    if any(is_scheduled(stage, key, leaf) for leaf in leaves):
        raise ValueError(TWO_SCHEDULES.format(key=key, other="a param group sets its own"))
    return tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else value


def _with_empty_groups(
    subgroups: list[ParamGroup], group: ParamGroup, declared: dict[str, dict[str, Any]]
) -> list[ParamGroup]:
    """Keep a group that took no leaf, so that the list of groups does not depend on the model."""
    if "name" in group or not all(subgroup.get("name") in declared for subgroup in subgroups):
        return subgroups
    by_name: dict[str, list[ParamGroup]] = {}
    for subgroup in subgroups:
        by_name.setdefault(subgroup["name"], []).append(subgroup)
    complete = []
    for name, values in declared.items():
        numbers = {key: value for key, value in values.items() if _is_plain(value)}
        empty = {**numbers, **group, "params": [], "name": name}
        if "param_names" in group:
            empty["param_names"] = []
        complete += by_name.get(name, [empty])
    return complete


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float)
