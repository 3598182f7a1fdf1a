"""Making param groups that show a chain's groups, parts and hyperparameters."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.fields import is_number
from .._core.names import aliases_in
from .._core.pure import value_at
from .._core.stage import Setting, Stage, split_name
from .._core.transformation import GradientTransformation
from .layout import UNNAMED, GroupLayout, ParamGroup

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


def with_names(
    group: ParamGroup, aliases: dict[Tensor, list[str]], earlier: Sequence[ParamGroup]
) -> ParamGroup:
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
        names.setdefault(param, aliases[param][0] if param in aliases else name or old)
    copy = {key: value for key, value in group.items() if key != "param_names"}
    copy["params"] = list(names)
    if aliases or any(names.values()) or any("param_names" in other for other in earlier[:1]):
        spare = f"{UNNAMED}{len(earlier)}."
        copy["param_names"] = [name or f"{spare}{i}" for i, name in enumerate(names.values())]
    return copy


def _settings(stage: Stage, key: str, leaf: int | None) -> dict[int | None, Setting]:
    """A key's settings for a leaf, by their place in a tuple such as `betas`."""
    columns = {name: stage.columns[name] for name in stage.shown() if stage.group_key(name) == key}
    return {
        split_name(n)[1]: c.settings[0] if leaf is None else c[leaf] for n, c in columns.items()
    }


def _shown(settings: dict[int | None, Setting]) -> Any:
    values = []
    for setting in settings.values():
        value = setting.value
        if setting.scheduled:
            value = float(value_at(setting, torch.tensor(0, device="cpu"), torch.device("cpu")))
        values.append(
            value if is_number(setting.factor) and setting.factor == 1 else value * setting.factor
        )
    return values[0] if None in settings else tuple(values)


def _identity(setting: Setting) -> Hashable:
    return tuple([id(x) if callable(x) or isinstance(x, Tensor) else x for x in setting[:2]])


def chain_defaults(layout: GroupLayout) -> dict[str, Any]:
    """The chain's values for the leaves that no named group takes."""
    labels = layout.site.labels[: len(layout.group_of)]
    leaves = sorted(range(len(labels)), key=labels.__getitem__, reverse=True)
    defaults: dict[str, Any] = {}
    for stage in sorted(layout.stages, key=lambda s: not (leaves and s.reach[leaves[0]])):
        leaf = next((i for i in leaves if stage.reach[i]), None)
        for key in dict.fromkeys(stage.group_key(name) for name in stage.shown()):
            if key not in defaults:
                defaults[key] = _shown(_settings(stage, key, leaf))
    return defaults


def resolve(
    tx: GradientTransformation,
    module: nn.Module | None,
    existing: Sequence[ParamGroup],
    added: Sequence[ParamGroup],
) -> tuple[list[ParamGroup], dict[str, Any]]:
    """The added groups, split wherever the chain treats their leaves differently, and defaults."""
    aliases = aliases_in(module)
    given = list(existing)
    for group in added:
        given.append(with_names(group, aliases, given))
    layout = GroupLayout(tx, given, module)
    defaults = chain_defaults(layout)
    start = sum(len(group["params"]) for group in existing)
    resolved = []
    for group in given[len(existing) :]:
        parts = _split(layout, group, start)
        if len(given) == 1 and len(layout.site.declared) == 1:
            parts = _with_empty_groups(parts, group, layout.site.declared[0])
        resolved += [{**defaults, **part} for part in parts or [group]]
        start += len(group["params"])
    if not existing:
        _warn_about_decay(layout, given)
    return resolved, defaults


def _split(layout: GroupLayout, group: ParamGroup, start: int) -> list[ParamGroup]:
    buckets: dict[Hashable, list[int]] = {}
    varied = [
        (stage, stage.group_key(name), stage.columns[name])
        for stage in layout.stages
        for name in stage.shown()
        if stage.group_key(name) not in group
    ]
    for leaf in range(start, start + len(group["params"])):
        readers = layout.readers(leaf)
        values = frozenset(
            [(key, _identity(c[leaf])) for s, key, c in varied if readers.get(key) is s]
        )
        buckets.setdefault((layout.site.labels[leaf], values), []).append(leaf)
    parts = []
    for leaves in sorted(buckets.values(), key=lambda leaves: layout.site.labels[leaves[0]]):
        part = dict(group)
        for key in ("params", "param_names"):
            if key in group:
                part[key] = [group[key][leaf - start] for leaf in leaves]
        for key, stage in layout.readers(leaves[0]).items():
            if key in group:
                part[key] = _own_value(key, group[key], [_settings(stage, key, i) for i in leaves])
            else:
                part[key] = _shown(_settings(stage, key, leaves[0]))
        label = layout.site.label(leaves[0])
        if label and ("name" not in group or len(buckets) > 1):
            part["name"] = f"{group['name']}/{label}" if "name" in group else label
        parts.append(part)
    return parts


def _own_value(key: str, value: Any, settings: Sequence[dict[int | None, Setting]]) -> Any:
    if any(setting.scheduled for by_place in settings for setting in by_place.values()):
        raise ValueError(TWO_SCHEDULES.format(key=key, other="a param group sets its own"))
    return tuple(value) if isinstance(value, list) else value


def _with_empty_groups(
    parts: list[ParamGroup],
    group: ParamGroup,
    declared: dict[str, dict[str, Any]],
) -> list[ParamGroup]:
    """Keep a group that took no leaf, so that the layout does not depend on the model."""
    if "name" in group or not all(part.get("name") in declared for part in parts):
        return parts
    complete = []
    for name, values in declared.items():
        plain = {key: value for key, value in values.items() if _is_plain(value)}
        empty = {**plain, **group, "params": [], "name": name}
        if "param_names" in group:
            empty["param_names"] = []
        complete += [part for part in parts if part["name"] == name] or [empty]
    return complete


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float)
    )


def _warn_about_decay(layout: GroupLayout, groups: Sequence[ParamGroup]) -> None:
    key = "weight_decay"
    own = [group.get(key) for group in groups]
    stages = [s for s in layout.stages if key in [s.group_key(name) for name in s.shown()]]
    chain_decays = any(not setting.off for s in stages for setting in s.columns[key].settings)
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
