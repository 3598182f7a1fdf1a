"""The one reader of param groups, which keeps the plan's table in line with them."""

import functools
import itertools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..._compat.torch_private import version
from ..._engine.watch import Form
from ..._plan.plan import Plan
from ..._plan.stage import Stage
from ..._plan.values import Value, split_name
from ..._rule.fields import Field, Range, checked, is_number
from ..._trees.structure import are_equal, is_tree
from .decay_placement import DECOUPLED, with_decay_as_asked
from .params import CHAIN, VERSION, ParamGroup, params_of, selection_of, with_shapes
from .schedules import ShownSchedules
from .ungrouped import UngroupedPlan
from .values import Source


class _Planned(NamedTuple):
    """The field that a place in the param groups sets, and its value when the plan was made."""

    field: Field
    value: Value


class GroupReader:
    """A plan whose values are those of an optimizer's param groups. It keeps no parameter alive."""

    def __init__(
        self,
        ungrouped: UngroupedPlan,
        groups: Sequence[ParamGroup],
        state: Mapping[Tensor, Any],
        optional: Collection[str],
    ) -> None:
        """A group may lack the `optional` keys. There are some only in a class like torch's."""
        params = params_of(groups)
        self.ungrouped = ungrouped
        self.selection = selection_of(groups)
        self._optional = optional
        self._idle = _idle_leaves(params, state, ungrouped.builder.frozen)
        ungrouped.builder.freeze(self._idle)

        self._planned: dict[Source, _Planned] = {}
        stages = [self._with_group_values(stage, groups) for stage in ungrouped.stages]
        self._unplanned = _UnplannedKeys(groups, self._planned, optional)
        self.stages = with_decay_as_asked(ungrouped, stages, groups)
        self.plan = Plan(ungrouped.builder, self.stages)
        self.form = Form(self.plan.frozen, params)
        self.plan.leaves.tensors.clear()  # The builder holds this list too.

        self.schedules = ShownSchedules(self.plan)
        self._sources = [source for source in self._planned if source not in self.schedules.rows]
        self._seen = [source.read(groups) for source in self._sources]

    def plan_over(self, params: Sequence[Tensor]) -> Plan:
        """The plan with its tensors. The module's other parameters are frozen, and need none."""
        others = [torch.empty(0, device="meta")] * (len(self.plan.frozen) - len(params))
        return self.plan.with_tensors(with_shapes(params) + others)

    def refresh(self, groups: Sequence[ParamGroup]) -> bool:
        """Read groups with the same `selection` into the table. False asks for a new plan."""
        if self._idle and self._has_woken(params_of(groups)):
            return False
        if not self._unplanned.accepts(groups):
            return False
        try:
            now = [
                groups[index][key] if place is None else groups[index][key][place]
                for index, key, place in self._sources
            ]
            for source in self.schedules.rows:
                source.read(groups)
        except (KeyError, IndexError, TypeError):  # Planning anew gives the error that says why.
            return False
        if all(map(operator.is_, now, self._seen)):
            return True
        changed = {}
        for source, given, seen in zip(self._sources, now, self._seen, strict=True):
            if given is not seen:
                new = Value(_checked(source, given, self._planned[source].field))
                if not self._fits_the_plan(source, new, now):
                    return False
                changed[source] = new.given
        self.plan.table.assign(changed)
        self._seen = now
        return True

    def settings(self) -> dict[Source, Any]:
        """What the groups held at the last `refresh`, in a form that `==` can compare."""
        settings = {}
        for source, value in zip(self._sources, self._seen, strict=True):
            settings[source] = (id(value), version(value)) if isinstance(value, Tensor) else value
        return settings

    def _with_group_values(self, stage: Stage, groups: Sequence[ParamGroup]) -> Stage:
        """The stage with each group's values in place of the chain's."""
        values = dict(stage.values)
        leaves = sorted(stage.reach)
        for name in stage.listed():
            key = stage.group_key(name)
            group_of = {}
            for leaf in leaves:
                index = self.ungrouped.group_of[leaf]
                is_left_out = key in self._optional and key not in groups[index]
                if self.ungrouped.owners(leaf).get(key) is stage and not is_left_out:
                    group_of[leaf] = index
            from_group = functools.partial(self._group_value, groups, stage, name)
            values[name] = values[name].refined(group_of, from_group)
        return stage._replace(values=values)

    def _group_value(
        self, groups: Sequence[ParamGroup], stage: Stage, name: str, value: Value, index: int
    ) -> Value:
        """Replace one of the chain's values by that of the group `index`, and note its source."""
        key = stage.group_key(name)
        field_name, place = split_name(name)
        source = Source(index, key, place)
        field = stage.values[name].field
        if key == "lr" and self._optional:  # As in torch, a schedule may overshoot 0.
            field = field._replace(bounds=Range())
        if key not in groups[index]:
            raise ValueError(f"param_groups[{index}] lacks {key!r}. Use add_param_group.")
        if place is not None:
            given = groups[index][key]
            whole = stage.rule._fields[field_name]
            if not (isinstance(given, Sequence) and len(given) == len(whole.items)):
                checked(f"param_groups[{index}][{key!r}]", given, whole)
        if field.is_option or not value.scheduled:
            number = _checked(source, source.read(groups), field)
            value = Value(number, leaf_scale=value.leaf_scale, source=source)
        else:
            value = value._replace(source=source)
        self._planned[source] = _Planned(field, value)
        return value

    def _fits_the_plan(self, source: Source, new: Value, now: Sequence[Any]) -> bool:
        """Whether a new value changes only a number, and not the stages or their options."""
        field, old = self._planned[source]
        if field.traits.off_at_zero and new.is_zero != old.is_zero:
            return False
        if field.is_option or (field.traits.same_for_all and not self._is_shared(source, now)):
            return not isinstance(new.given, Tensor) and are_equal(new.given, old.given)
        return True

    def _is_shared(self, source: Source, now: Sequence[Any]) -> bool:
        """Whether all groups have one value in this place, as a scheduler may keep them."""
        values = set()
        for other, value in zip(self._sources, now, strict=True):
            if other.key == source.key and other.place == source.place:
                values.add(value)
        return len(values) == 1

    def _has_woken(self, params: Sequence[Tensor]) -> bool:
        if self.plan.takes_examples is not None:  # Such a step reads no `.grad`.
            return True in [params[i].requires_grad and not is_lazy(params[i]) for i in self._idle]
        return True in [params[i].grad is not None for i in self._idle]


class _UnplannedKeys:
    """The keys that no row of the table follows, but whose change must not go unnoticed."""

    def __init__(
        self, groups: Sequence[ParamGroup], planned: Collection[Source], optional: Collection[str]
    ) -> None:
        self._planned = planned
        self._refuse_unread(groups)
        # A change of one of these adds or moves a stage.
        self._switches = [DECOUPLED, *set(optional) - {VERSION, CHAIN}]
        self._first_switches = self._switches_in(groups)
        keys = [*self._switches, "differentiable", "maximize"]
        self._first_decays = []
        if not any(source.key == "weight_decay" for source in planned):
            keys.append("weight_decay")
            self._first_decays = [group.get("weight_decay") for group in groups]
        self._places = list(itertools.product(range(len(groups)), keys))
        self._seen = [groups[index].get(key) for index, key in self._places]

    def accepts(self, groups: Sequence[ParamGroup]) -> bool:
        """Whether the plan still suits the groups. It raises if no plan could."""
        now = [groups[index].get(key) for index, key in self._places]
        if all(map(operator.is_, now, self._seen)):
            return True
        if self._switches_in(groups) != self._first_switches:
            return False
        for index, first in enumerate(self._first_decays):
            decay = groups[index].get("weight_decay")
            if decay and decay != first:
                raise ValueError(
                    f"param_groups[{index}] now sets weight_decay={decay}, but no stage reads it. "
                    "Add fo.add_decayed_weights() to the chain."
                )
        self._refuse_unread(groups)
        self._seen = now
        return True

    def _switches_in(self, groups: Sequence[ParamGroup]) -> list[Any]:
        return [group.get(key) for group, key in itertools.product(groups, self._switches)]

    def _refuse_unread(self, groups: Sequence[ParamGroup]) -> None:
        for index, group in enumerate(groups):
            refuse_differentiable(f"param_groups[{index}]", group)
            is_read = Source(index, "maximize", None) in self._planned
            if group.get("maximize") and group["params"] and not is_read:
                raise ValueError(
                    f"param_groups[{index}] sets maximize=True, but no stage reads it. "
                    "Begin the chain with fo.scale(-1)."
                )


def refuse_differentiable(place: str, values: Mapping[str, Any]) -> None:
    if values.get("differentiable"):
        raise ValueError(
            f"{place} has differentiable=True, but a step in place is not differentiable. "
            "Use the pure tx.update to differentiate through the optimizer."
        )


def _idle_leaves(
    params: Sequence[Tensor], state: Mapping[Tensor, Any], frozen: Collection[int]
) -> list[int]:
    """Parameters that torch has frozen take no memory until they get a gradient."""
    idle = []
    for leaf, param in enumerate(params):
        is_trained = param.requires_grad or param.grad is not None or state.get(param)
        if (is_lazy(param) or not is_trained) and leaf not in frozen:
            idle.append(leaf)
    return idle


def _checked(source: Source, value: Any, field: Field) -> Any:
    where = f"param_groups[{source.group}][{source.key!r}]"
    if field.is_hyperparameter:
        if callable(value) or is_tree(value):
            raise ValueError(
                f"{where} must be a number or a tensor. Put a schedule or a tree in the chain, "
                "with fo.with_groups for a part of the model."
            )
        if _is_just_below_zero(value) and -1e-12 not in field.bounds:
            # A scheduler may round below 0 on its way to 0.
            return value if isinstance(value, Tensor) else 0.0
    return checked(where, value, field)


def _is_just_below_zero(value: Any) -> bool:
    if isinstance(value, Tensor) and value.is_cpu and value.numel() == 1:
        value = value.item()
    return is_number(value) and -1e-12 < value < 0
