"""Making param groups that show a chain's groups, parts and hyperparameters."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._plan.stage import Stage
from .._plan.values import PerLeaf, Value, split_name
from .._rule.fields import is_number
from .._rule.transformation import GradientTransformation
from .ungrouped import UNNAMED, Names, ParamGroup, UngroupedPlan, params_of

_NAMED_HERE = "named by the chain"  # This marks a group until its name is settled.
TWO_SCHEDULES = (
    "{key!r} has two schedules: the chain holds one, and {other}. Keep one owner: give the chain "
    "a plain number and use torch's scheduler, or drop the other and scale with fo.times."
)


def as_given(params: Any) -> list[ParamGroup]:
    """The constructor's first argument as a list of groups."""
    if isinstance(params, nn.Module):
        params = params.parameters()
    if isinstance(params, Tensor | set):
        raise TypeError(
            f"params must be a module or an ordered iterable, not a {type(params).__name__}."
        )
    items = list(params)
    if not items:
        raise ValueError("The optimizer got no parameters. Was the iterator already used up?")
    return items if isinstance(items[0], dict) else [{"params": items}]


def module_of(params: Any, module: nn.Module | None) -> nn.Module | None:
    """The model, from the constructor's `module` or else from its first argument."""
    return params if module is None and isinstance(params, nn.Module) else module


def with_names(group: ParamGroup, aliases: Names, earlier: Sequence[ParamGroup]) -> ParamGroup:
    """A copy of the group, its parameters in a list and named wherever the others are."""
    if not isinstance(group, dict):
        raise TypeError(f"A param group must be a dict, not a {type(group).__name__}.")
    given = group["params"]
    if isinstance(given, set):
        raise TypeError("A group's params must be ordered: use a list instead of a set.")
    items = [given] if isinstance(given, Tensor) else list(given)
    pairs = [item if isinstance(item, tuple) else (None, item) for item in items]
    for _, param in pairs:
        if not isinstance(param, Tensor):
            raise TypeError(f"An optimizer takes tensors, but got a {type(param).__name__}.")
    # A tied weight is listed once, so that it has one state and one update.
    names: dict[Tensor, Any] = {}
    for (name, param), old in zip(
        pairs, [*group.get("param_names", ()), *[None] * len(pairs)], strict=False
    ):
        names.setdefault(param, aliases[param][0] if aliases and param in aliases else name or old)
    copy = {key: value for key, value in group.items() if key != "param_names"}
    copy["params"] = list(names)
    if aliases or any(names.values()) or any("param_names" in other for other in earlier[:1]):
        spare = f"{UNNAMED}{len(earlier)}."
        copy["param_names"] = [name or f"{spare}{i}" for i, name in enumerate(names.values())]
    return copy


def _values(stage: Stage, key: str, leaf: int | None) -> dict[int | None, Value]:
    """A key's values for a leaf, by their place in a tuple such as `betas`."""
    own = {name: stage.values[name] for name in stage.listed() if stage.group_key(name) == key}
    return {split_name(n)[1]: v.distinct[0] if leaf is None else v.of(leaf) for n, v in own.items()}


def is_masked(stage: Stage, key: str, leaf: int) -> bool:
    values = _values(stage, key, leaf).values()
    return leaf not in stage.members or all(value.rank == 0 for value in values)


def is_scheduled(stage: Stage, key: str, leaf: int) -> bool:
    return any(value.scheduled for value in _values(stage, key, leaf).values())


def _shown(stage: Stage, key: str, leaf: int | None) -> Any:
    """What a param group holds under `key` before the first step."""
    shown, cpu = {}, torch.device("cpu")
    options = [stage.group_key(name) for name, own in stage.values.items() if own.field.is_option]
    for place, value in _values(stage, key, leaf).items():
        first = value.given
        if value.scheduled and key not in options:
            first = float(value.unscaled(torch.tensor(0, device=cpu), cpu))
        shown[place] = value.scaled(first, for_groups=True)
    return shown[None] if None in shown else tuple(shown.values())


def _identity(value: Value) -> Hashable:
    return tuple([x if isinstance(x, int | float | str | tuple) else id(x) for x in value[:2]])


def chain_defaults(ungrouped: UngroupedPlan) -> dict[str, Any]:
    """The chain's values for the leaves that no named group takes."""
    labels = ungrouped.builder.labels[: len(ungrouped.group_of)]
    leaves = sorted(range(len(labels)), key=labels.__getitem__, reverse=True)
    defaults: dict[str, Any] = {}
    rank = {leaf: place for place, leaf in enumerate(leaves)}
    for stage in sorted(ungrouped.stages, key=lambda s: not (leaves and leaves[0] in s.reach)):
        leaf = min(stage.reach, key=rank.__getitem__, default=None)
        for key in stage.group_keys():
            if key not in defaults:
                defaults[key] = _shown(stage, key, leaf)
    return defaults


def resolve(
    tx: GradientTransformation,
    aliases: Names,
    existing: Sequence[ParamGroup],
    added: Sequence[ParamGroup],
    partial: bool,
) -> tuple[list[ParamGroup], dict[str, Any]]:
    """The added groups, split wherever the chain treats their leaves differently, and defaults.

    With `partial`, the existing parameters are not looked at.
    """
    given = list(existing)
    for group in added:
        given.append(with_names(group, aliases, given))
    new = given[len(existing) :]
    seen = new if partial else given
    ungrouped = UngroupedPlan(tx, seen, aliases, partial=partial)
    if any(map(is_lazy, params_of(seen))):
        _check_lazy(ungrouped, UngroupedPlan(tx, seen, aliases, (1024,) * 4, partial))
    defaults = chain_defaults(ungrouped)
    start = len(ungrouped.group_of) - len(params_of(new))
    resolved = []
    for group in new:
        subgroups = _split(ungrouped, group, start)
        if len(given) == 1 and len(ungrouped.builder.declared) == 1:
            subgroups = _with_empty_groups(subgroups, group, ungrouped.builder.declared[0])
        for subgroup in subgroups if defaults.get("maximize") else ():
            subgroup.setdefault("maximize", False)  # The default is that of another part.
        resolved += [
            subgroup if existing else {**defaults, **subgroup}
            for subgroup in subgroups or [dict(group)]
        ]
        start += len(group["params"])
    if not existing:
        _warn_about_decay(ungrouped, given)
    _tell_apart(resolved, existing)
    return resolved, defaults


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


def _split(ungrouped: UngroupedPlan, group: ParamGroup, start: int) -> list[ParamGroup]:
    buckets: dict[Hashable, list[int]] = {}
    known: dict[tuple[int, ...], Hashable] = {}
    varied: dict[int, list[tuple[str, PerLeaf]]] = {}  # The key is the id of a leaf's owners.
    for leaf in range(start, start + len(group["params"])):
        owners = ungrouped.owners(leaf)
        if id(owners) not in varied:
            varied[id(owners)] = [
                (key, stage.values[name])
                for key, stage in owners.items()
                for name in stage.listed()
                if stage.group_key(name) == key and key not in group
            ]
        choices = id(owners), *[own.choice.get(leaf, 0) for _, own in varied[id(owners)]]
        if choices not in known:
            known[choices] = frozenset(
                [(key, _identity(own.of(leaf))) for key, own in varied[id(owners)]]
            )
        values = known[choices]
        buckets.setdefault((ungrouped.builder.labels[leaf], values), []).append(leaf)
    subgroups = []
    for leaves in sorted(buckets.values(), key=lambda leaves: ungrouped.builder.labels[leaves[0]]):
        subgroup = dict(group)
        for key in ("params", "param_names"):
            if key in group:
                subgroup[key] = [group[key][leaf - start] for leaf in leaves]
        for key, stage in ungrouped.owners(leaves[0]).items():
            if key in group:
                subgroup[key] = _own_value(
                    key, group[key], [_values(stage, key, i) for i in leaves]
                )
            else:
                subgroup[key] = _shown(stage, key, leaves[0])
        label = ungrouped.builder.label(leaves[0])
        if label and ("name" not in group or len(buckets) > 1):
            subgroup["name"] = f"{group['name']}/{label}" if "name" in group else label
            subgroup[_NAMED_HERE] = True
        subgroups.append(subgroup)
    return subgroups


def _own_value(key: str, value: Any, chains: Sequence[dict[int | None, Value]]) -> Any:
    if any(own.scheduled for by_place in chains for own in by_place.values()):
        raise ValueError(TWO_SCHEDULES.format(key=key, other="a param group sets its own"))
    return tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else value


def _with_empty_groups(
    subgroups: list[ParamGroup],
    group: ParamGroup,
    declared: dict[str, dict[str, Any]],
) -> list[ParamGroup]:
    """Keep a group that took no leaf, so that the list of groups does not depend on the model."""
    if "name" in group or not all(subgroup.get("name") in declared for subgroup in subgroups):
        return subgroups
    complete, by_name = [], dict[str, list[ParamGroup]]()
    for subgroup in subgroups:
        by_name.setdefault(subgroup["name"], []).append(subgroup)
    for name, values in declared.items():
        plain = {key: value for key, value in values.items() if _is_plain(value)}
        empty = {**plain, **group, "params": [], "name": name}
        if "param_names" in group:
            empty["param_names"] = []
        complete += by_name.get(name, [empty])
    return complete


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float)
    )


def _warn_about_decay(ungrouped: UngroupedPlan, groups: Sequence[ParamGroup]) -> None:
    key = "weight_decay"
    own = [group.get(key) for group in groups]
    stages = [s.values[n] for s in ungrouped.stages for n in s.listed() if s.group_key(n) == key]
    chain_decays = any(not value.is_zero for values in stages for value in values.distinct)
    if chain_decays and all(is_number(value) and value == 0 for value in own):
        message = (
            "Every param group sets weight_decay=0, which overrides the chain's decay. In the "
            "transformers Trainer, set TrainingArguments(weight_decay=...)."
        )
    elif not stages and any(is_number(value) and value != 0 for value in own):
        message = (
            "A param group sets weight_decay, but no stage reads it, so nothing is decayed. "
            "Add fo.add_decayed_weights() to the chain."
        )
    else:
        return
    warnings.warn(message, stacklevel=5)
