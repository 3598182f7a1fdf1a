"""A plan whose hyperparameters are read from the param groups at every step."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.fields import Field, checked, is_number, is_tree
from .._core.plan import Plan
from .._core.pure import value_at
from .._core.stage import Setting, Stage, split_name
from .._core.torch_private import version
from .._core.transformation import GradientTransformation
from .._engine.storage import param_form
from .groups import TWO_SCHEDULES
from .layout import GroupLayout, ParamGroup, params_of


class Source(NamedTuple):
    """A place in the param groups."""

    group: int
    key: str
    place: int | None  # within a tuple such as `betas`


class _Watch(NamedTuple):
    stage: Stage
    column: str
    field: Field
    setting: Setting


def read(groups: Sequence[ParamGroup], source: Source) -> Any:
    value = groups[source.group][source.key]
    return value if source.place is None else value[source.place]


def _write(groups: Sequence[ParamGroup], source: Source, value: Any) -> None:
    group = groups[source.group]
    if source.place is not None:
        value = tuple(value if i == source.place else x for i, x in enumerate(group[source.key]))
    group[source.key] = value


def _checked(source: Source, value: Any, field: Field) -> Any:
    where = f"param_groups[{source.group}][{source.key!r}]"
    if field.live and (callable(value) or is_tree(value)):
        raise ValueError(
            f"{where} must be a number or a tensor. Put a schedule or a tree in the chain, "
            "with fo.with_groups for a part of the model."
        )
    if field.live and is_number(value) and -1e-12 < value < 0:
        return 0.0  # a scheduler's rounding on its way to 0
    return checked(where, value, field)


class LivePlan:
    def __init__(
        self,
        tx: GradientTransformation,
        module: nn.Module | None,
        groups: Sequence[ParamGroup],
        has_state: Callable[[Tensor], bool],
    ) -> None:
        self.layout = layout = GroupLayout(tx, groups, module)
        self.params = params_of(groups)
        self.form = param_form(self.params)
        self._sizes = [len(group["params"]) for group in groups]
        # Parameters that torch has frozen take no memory until they get a gradient.
        self.asleep = []
        for i, param in enumerate(self.params):
            idle = not (param.requires_grad or param.grad is not None or has_state(param))
            if idle and not layout.site.frozen[i]:
                layout.site.frozen[i] = True
                self.asleep.append(i)
        self._watches: dict[Source, _Watch] = {}
        for stage in layout.stages:
            for column in stage.shown():
                self._watch(stage, column, groups)
        self._check_unread(groups)
        self.plan = Plan(layout.site, layout.stages)
        self._sources = list(self._watches)
        self._places = {source: i for i, source in enumerate(self._sources)}
        self._scheduled = [s for s, watch in self._watches.items() if watch.setting.scheduled]
        self._seen = [read(groups, source) for source in self._sources]
        self._values = {source: watch.setting.value for source, watch in self._watches.items()}
        self._on_device: dict[Source, tuple[Tensor, int]] = {}

    def _watch(self, stage: Stage, name: str, groups: Sequence[ParamGroup]) -> None:
        layout, key, column = self.layout, stage.group_key(name), stage.columns[name]
        owners: list[int | None] = [None] * len(column.choice)
        for i, group in enumerate(layout.group_of):
            owners[i] = group if layout.readers(i).get(key) is stage else None

        def from_group(setting: Setting, group: int) -> Setting:
            source = Source(group, key, split_name(name)[1])
            if key not in groups[group]:
                raise ValueError(f"param_groups[{group}] lacks {key!r}. Use add_param_group.")
            field = stage.formula._fields[split_name(name)[0]]
            if source.place is not None and not (
                is_tree(groups[group][key]) and len(groups[group][key]) == len(field.parts)
            ):
                checked(f"param_groups[{group}][{key!r}]", groups[group][key], field)
            if not setting.scheduled:
                value = _checked(source, read(groups, source), column.field)
                setting = Setting(value, hidden=setting.hidden)
            self._watches[source] = _Watch(stage, name, column.field, setting)
            return setting._replace(source=source)

        stage.columns[name] = column.refined(owners, from_group)

    def _check_unread(self, groups: Sequence[ParamGroup]) -> None:
        for i, group in enumerate(groups):
            unread = group.get("maximize") and (i, "maximize", None) not in self._watches
            if unread and group["params"]:
                raise ValueError(
                    f"param_groups[{i}] sets maximize=True, but no stage reads it. "
                    "Begin the chain with fo.scale(-1)."
                )

    def holds(self, groups: Sequence[ParamGroup], params: Sequence[Tensor]) -> bool:
        """Whether the groups still have the parameters that this plan was made for."""
        sizes = [len(group["params"]) for group in groups]
        return sizes == self._sizes and all(map(operator.is_, params, self.params))

    def refresh(self, groups: Sequence[ParamGroup]) -> bool | None:
        """Read the groups. Return whether a value changed, or `None` if a new plan is needed."""
        try:
            now = [groups[g][k] if p is None else groups[g][k][p] for g, k, p in self._sources]
        except (KeyError, IndexError, TypeError):
            return None
        self._check_unread(groups)
        if all(map(operator.is_, now, self._seen)):
            return False
        values = {}
        for source, value, seen in zip(self._sources, now, self._seen, strict=True):
            stage, column, field, setting = self._watches[source]
            if value is not seen and not setting.scheduled:
                new = Setting(_checked(source, value, field))
                if column == stage.formula._switch and new.off != setting.off:
                    return None
                structural = not field.live or column in stage.formula._uniform
                if structural and (isinstance(new.value, Tensor) or new.value != setting.value):
                    return None
                values[source] = new.value
        self._values.update(values)
        self._seen = now
        return bool(values)

    def values_for(self, settings: Sequence[Setting]) -> list[Any]:
        return [s.value if s.source is None else self._values[s.source] for s in settings]

    def next_values(self, counts: Mapping[str, Tensor]) -> dict[Source, Tensor]:
        """What each scheduled hyperparameter will be at the next step."""
        known: dict[tuple[int, str], Tensor] = {}
        values = {}
        for source in self._scheduled:
            stage, _, _, setting = self._watches[source]
            key = id(setting.value), stage.clock
            if key not in known:
                count = (
                    counts[stage.clock] if stage.clock in counts else torch.tensor(0, device="cpu")
                )
                known[key] = value_at(setting, count, count.device)
            plain = is_number(setting.factor) and setting.factor == 1
            values[source] = known[key] if plain else known[key] * setting.factor
        return values

    def show_schedules(
        self, groups: Sequence[ParamGroup], counts: Mapping[str, Tensor], shown: dict[Source, Any]
    ) -> None:
        for source, value in self.next_values(counts).items():
            if value.device.type == "cpu":
                shown[source] = float(value)
            else:
                # Reading it would wait for the GPU. One lasting tensor also suits CUDA graphs.
                home = (
                    self._on_device[source][0].copy_(value)
                    if source in self._on_device
                    else value.clone()
                )
                shown[source], self._on_device[source] = home, (home, version(home))
            self._seen[self._places[source]] = shown[source]
            _write(groups, source, shown[source])

    def check_schedules(
        self,
        groups: Sequence[ParamGroup],
        counts: Mapping[str, Tensor],
        shown: Mapping[Source, Any],
    ) -> None:
        """Raise if something else has written to a value that the chain schedules."""
        for source in self._scheduled:
            value = read(groups, source)
            home, written = self._on_device.get(source, (None, None))
            if value is shown.get(source) and (home is None or version(home) == written):
                continue
            expected = float(self.next_values(counts)[source])
            if not math.isclose(float(value), expected, rel_tol=1e-6):
                other = f"something else set it to {float(value):g} in place of {expected:g}"
                raise ValueError(TWO_SCHEDULES.format(key=source.key, other=other))
