"""The one reader of param groups, which keeps the plan's table in line with them."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._compat import devices
from .._compat.autocast import without_autocast
from .._compat.torch_private import version
from .._engine.watch import Form
from .._plan.plan import Plan
from .._plan.stage import METRICS, Stage
from .._plan.values import Value, split_name
from .._rule.fields import Field, Range, checked, is_number
from .._trees.structure import are_equal, is_tree
from .decay_placement import DECOUPLED, with_decay_as_asked
from .groups import TWO_SCHEDULES
from .ungrouped import CHAIN, VERSION, ParamGroup, UngroupedPlan, params_of, with_shapes


class Source(NamedTuple):
    """A place in the param groups."""

    group: int
    key: str
    place: int | None  # This is its index in a tuple such as `betas`.


class _Watch(NamedTuple):
    """The field that a place in the param groups sets, and its value when the plan was made."""

    field: Field
    value: Value


def _read(groups: Sequence[ParamGroup], source: Source) -> Any:
    value = groups[source.group][source.key]
    return value if source.place is None else value[source.place]


def _write(groups: Sequence[ParamGroup], source: Source, value: Any) -> None:
    group = groups[source.group]
    if source.place is not None:
        value = tuple(value if i == source.place else x for i, x in enumerate(group[source.key]))
    group[source.key] = value


def _checked(source: Source, value: Any, field: Field) -> Any:
    where = f"param_groups[{source.group}][{source.key!r}]"
    if field.is_hyperparameter and (callable(value) or is_tree(value)):
        raise ValueError(
            f"{where} must be a number or a tensor. Put a schedule or a tree in the chain, "
            "with fo.with_groups for a part of the model."
        )
    if (
        field.is_hyperparameter
        and is_number(value)
        and -1e-12 < value < 0
        and value not in field.bounds
    ):
        return 0.0  # A scheduler may round below 0 on its way to 0.
    return checked(where, value, field)


def refuse_differentiable(place: str, values: Mapping[str, Any]) -> None:
    if values.get("differentiable"):
        raise ValueError(
            f"{place} has differentiable=True, but a step in place is not differentiable. "
            "Use the pure tx.update to differentiate through the optimizer."
        )


class GroupReader:
    """A plan whose values are those of an optimizer's param groups.

    `refresh` carries changed numbers into the plan's table. In the other direction,
    `show_schedules` writes into the groups what the chain's own schedules will give next.
    It keeps no parameter alive.
    """

    def __init__(
        self,
        ungrouped: UngroupedPlan,
        groups: Sequence[ParamGroup],
        has_state: Callable[[Tensor], bool],
        optional: Collection[str],
    ) -> None:
        """A group may lack the `optional` keys. There are some only in a class like torch's."""
        self._optional, self._switches = optional, [DECOUPLED, *set(optional) - {VERSION, CHAIN}]
        self.ungrouped, params = ungrouped, params_of(groups)
        self._ids = list(map(id, params))
        self._sizes = [len(group["params"]) for group in groups]
        # Parameters that torch has frozen take no memory until they get a gradient.
        idle = [
            is_lazy(p) or not (p.requires_grad or p.grad is not None or has_state(p))
            for p in params
        ]
        self._idle = [
            i for i, is_idle in enumerate(idle) if is_idle and i not in ungrouped.builder.frozen
        ]
        ungrouped.builder.freeze(self._idle)
        self._watches: dict[Source, _Watch] = {}
        stages = [self._from_groups(stage, groups) for stage in ungrouped.stages]
        self._check_unread(groups)
        self._switched = [group.get(key) for group in groups for key in self._switches]
        self.stages = with_decay_as_asked(ungrouped, stages, groups)
        self.plan = plan = Plan(ungrouped.builder, self.stages)
        self.form = Form(plan.frozen, params)
        plan.leaves.tensors.clear()  # The builder holds this list too.
        self.reports_by_leaf = any(METRICS in key for s in stages for key in s.rule.leaf_scalars)
        decays = any(source.key == "weight_decay" for source in self._watches)
        self._unread_decay = None if decays else [group.get("weight_decay") for group in groups]
        self._sources = list(self._watches)
        self._places = {source: i for i, source in enumerate(self._sources)}
        rows = [row for row in self.plan.table.rows if row.value.scheduled and not row.value.ahead]
        self._scheduled = {row.value.source: row for row in rows if row.value.source is not None}
        self._seen = [_read(groups, source) for source in self._sources]
        # No row of the table follows these keys, but `refresh` must notice a change.
        others = [*self._switches, "differentiable", "maximize", *["weight_decay"] * (not decays)]
        self._others = list(itertools.product(range(len(groups)), others))
        self._others_seen = [groups[g].get(key) for g, key in self._others]
        self._on_device: dict[Source, tuple[Tensor, int]] = {}

    def plan_over(self, params: Sequence[Tensor]) -> Plan:
        """The plan with its tensors. The module's other parameters are frozen, and need none."""
        others = [torch.empty(0, device="meta")] * (len(self.plan.frozen) - len(params))
        return self.plan.with_tensors(with_shapes(params) + others)

    def _from_groups(self, stage: Stage, groups: Sequence[ParamGroup]) -> Stage:
        """The stage with each group's own values in place of the chain's."""
        values, group_of = dict(stage.values), self.ungrouped.group_of
        leaves, owners = sorted(stage.reach), self.ungrouped.owners
        for name in stage.listed():
            key = stage.group_key(name)
            own = {i: group_of[i] for i in leaves if owners(i).get(key) is stage}
            if key in self._optional:
                own = {i: g for i, g in own.items() if key in groups[g]}
            values[name] = values[name].refined(
                own, functools.partial(self._watch, groups, stage, name)
            )
        return stage._replace(values=values)

    def _watch(
        self, groups: Sequence[ParamGroup], stage: Stage, name: str, value: Value, group: int
    ) -> Value:
        key, (field_name, place) = stage.group_key(name), split_name(name)
        source, field = Source(group, key, place), stage.values[name].field
        if key == "lr" and self._optional:  # As in torch, a schedule may overshoot 0.
            field = field._replace(bounds=Range())
        if key not in groups[group]:
            raise ValueError(f"param_groups[{group}] lacks {key!r}. Use add_param_group.")
        whole, given = stage.rule._fields[field_name], groups[group][key]
        if place is not None and not (
            isinstance(given, Sequence) and len(given) == len(whole.items)
        ):
            checked(f"param_groups[{group}][{key!r}]", given, whole)
        if field.is_option or not value.scheduled:
            number = _checked(source, _read(groups, source), field)
            value = Value(number, leaf_scale=value.leaf_scale, source=source)
        else:
            value = value._replace(source=source)
        self._watches[source] = _Watch(field, value)
        return value

    def _check_unread(self, groups: Sequence[ParamGroup]) -> None:
        for i, group in enumerate(groups):
            refuse_differentiable(f"param_groups[{i}]", group)
            unread = group.get("maximize") and (i, "maximize", None) not in self._watches
            if unread and group["params"]:
                raise ValueError(
                    f"param_groups[{i}] sets maximize=True, but no stage reads it. "
                    "Begin the chain with fo.scale(-1)."
                )

    def refresh(self, groups: Sequence[ParamGroup]) -> bool:
        """Read the groups into the table. False means that they need a new plan."""
        lists = list(map(operator.itemgetter("params"), groups))
        ids = list(map(id, itertools.chain.from_iterable(lists)))
        if ids != self._ids or list(map(len, lists)) != self._sizes:
            return False
        if self._idle and self._has_woken(params_of(groups)):
            return False
        others = [groups[g].get(key) for g, key in self._others]
        if not (all(map(operator.is_, others, self._others_seen)) or self._accepts(groups)):
            return False
        self._others_seen = others
        try:
            now = [groups[g][k] if p is None else groups[g][k][p] for g, k, p in self._sources]
        except (KeyError, IndexError, TypeError):
            return False
        if all(map(operator.is_, now, self._seen)):
            return True
        changed = {}
        for source, given, seen in zip(self._sources, now, self._seen, strict=True):
            if given is not seen and source not in self._scheduled:
                field, old = self._watches[source]
                new = Value(_checked(source, given, field))
                if field.traits.off_at_zero and new.is_zero != old.is_zero:
                    return False
                structural = field.is_option or (
                    field.traits.same_for_all and not self._is_shared(source, now)
                )
                is_same = not isinstance(new.given, Tensor) and are_equal(new.given, old.given)
                if structural and not is_same:
                    return False
                changed[source] = new.given
        if changed:
            self.plan.table.assign(changed)
        self._seen = now
        return True

    def _is_shared(self, source: Source, now: Sequence[Any]) -> bool:
        """Whether all groups have one value in this place, as a scheduler may keep them."""
        pairs = zip(self._sources, now, strict=True)
        return len({value for other, value in pairs if other[1:] == source[1:]}) == 1

    def _has_woken(self, params: Sequence[Tensor]) -> bool:
        return True in [params[i].grad is not None for i in self._idle]

    def _accepts(self, groups: Sequence[ParamGroup]) -> bool:
        """Whether the plan suits the keys that its table does not follow. It may raise instead."""
        if [group.get(key) for group in groups for key in self._switches] != self._switched:
            return False
        for i, before in enumerate(self._unread_decay or ()):
            if (now_set := groups[i].get("weight_decay")) and now_set != before:
                raise ValueError(
                    f"param_groups[{i}] now sets weight_decay={now_set}, but no stage reads it. "
                    "Add fo.add_decayed_weights() to the chain."
                )
        self._check_unread(groups)
        return True

    def settings(self) -> dict[Source, Any]:
        """What the groups held at the last `refresh`, in a form that `==` can compare."""
        return {
            source: (id(value), version(value)) if isinstance(value, Tensor) else value
            for source, value in zip(self._sources, self._seen, strict=True)
            if source not in self._scheduled
        }

    def next_values(
        self, counts: Mapping[str, Tensor], samples: Mapping[Any, Tensor] | None = None
    ) -> dict[Source, Tensor]:
        """What each scheduled hyperparameter will be at the next step. `samples` spare work."""
        known, values = dict(samples or {}), {}
        for source, row in self._scheduled.items():
            if row.sample not in known:
                count = counts[row.clock] if row.clock in counts else torch.tensor(0, device="cpu")
                # A table of rates may end with the run. If the run goes on, its next step raises.
                with contextlib.suppress(Exception):
                    known[row.sample] = row.value.unscaled(count, count.device)
            if row.sample in known:
                values[source] = row.value.scaled(known[row.sample], for_groups=True)
        return values

    def show_schedules(
        self,
        groups: Sequence[ParamGroup],
        counts: Mapping[str, Tensor],
        shown: dict[Source, Any],
        samples: Mapping[Any, Tensor] | None = None,
    ) -> None:
        if not self._scheduled:
            return
        with torch.no_grad(), without_autocast(self.plan.autocast_types):
            values = self.next_values(counts, samples)
        for source, value in values.items():
            if devices.is_on_host(value.device):
                shown[source] = float(value)
            else:  # Reading it would wait for the GPU.
                with torch.inference_mode(False):  # Inference tensors count no writes.
                    own = value.clone()
                shown[source], self._on_device[source] = own, (own, version(own))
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
            value = _read(groups, source)
            tensor, written = self._on_device.get(source, (None, None))
            if value is shown.get(source) and (tensor is None or version(tensor) == written):
                continue
            expected = float(self.next_values(counts).get(source, value))
            if not math.isclose(float(value), expected, rel_tol=1e-6):
                other = f"something else set it to {float(value):g} in place of {expected:g}"
                raise ValueError(TWO_SCHEDULES.format(key=source.key, other=other))
