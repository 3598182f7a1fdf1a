"""The pure form of torch's param groups."""

from collections.abc import Mapping, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from torch import Tensor

from .._plan.builder import PlanBuilder
from .._plan.stage import Stage
from .._plan.values import PerLeaf, Value, as_factor, split_name
from .._rule.fields import Checked, Range, checked, is_number
from .._trees.leaves import Members
from .._trees.messages import suggestion
from .._trees.selectors import Mask, both, check_mask
from .._trees.structure import is_tree
from .base import Wrapper
from .claims import check_names, claim

DEFAULT = "default"


@dataclass(frozen=True)
class times(Checked):
    """A group's value as a multiple of the chain's own, be that a number or a schedule.

    Args:
        factor: The multiple: a number from 0 on, or a 0-d tensor.

    Examples:
        >>> faster = fo.Group(fo.glob("head.*"), lr=fo.times(10))
    """

    factor: Annotated[float | Tensor, Range(at_least=0)]


@dataclass(frozen=True, init=False)
class Group:
    """Some parameters, and the hyperparameters that differ for them. See `fo.with_groups`.

    Args:
        selector: The parameters: a selector, or any other mask.
        **values: Under the keys that param groups show: a number, a 0-d tensor, a schedule or
            `fo.times(...)`; a tuple of these for `betas`; or an option such as `amsgrad`.

    Examples:
        >>> fo.Group(fo.glob("*.bias"), weight_decay=0.0)
        Group(glob('*.bias'), weight_decay=0.0)
    """

    selector: Mask
    values: tuple[tuple[str, Any], ...]

    def __init__(self, selector: Mask, **values: Any) -> None:
        check_mask("Group: selector", selector)
        pairs = [
            (key, tuple(v) if isinstance(v, MutableSequence) else v) for key, v in values.items()
        ]
        object.__setattr__(self, "selector", selector)
        object.__setattr__(self, "values", tuple(pairs))

    def __repr__(self) -> str:
        values = [f"{key}={value!r}" for key, value in self.values]
        return f"Group({', '.join([repr(self.selector), *values])})"


@dataclass(frozen=True)
class with_groups(Wrapper):
    """Give groups of parameters their own hyperparameters.

    The first group that matches takes a parameter, and the rest form the group `default`. Only
    hyperparameters change: a global norm stays global. In `fo.Optimizer` each becomes a param
    group with its `name`.

    Setting what no stage reads is an error. So is a number other than 0 over a schedule, which
    would drop the schedule: scale it with `fo.times`.

    Args:
        tx: The transformation.
        groups: A `fo.Group` for each name, in order.

    Examples:
        >>> tx = fo.with_groups(fo.sgd(0.1), {"head": fo.Group(fo.glob("head"), lr=fo.times(10))})
        >>> grads = {"body": torch.ones(1), "head": torch.ones(1)}
        >>> tx.update(grads, tx.init(grads))[0]
        {'body': tensor([-0.1000]), 'head': tensor([-1.])}
    """

    groups: Mapping[str, Group]

    def __post_init__(self) -> None:
        check_names("with_groups", self.groups, '{"head": fo.Group(fo.glob("head.*"), lr=0.1)}')
        for name, group in self.groups.items():
            if not isinstance(group, Group):
                raise ValueError(f"with_groups: {name!r} must be a fo.Group, but is {group!r}.")
        if DEFAULT in self.groups:
            raise ValueError(f"{DEFAULT!r} names the parameters that no group takes. Rename it.")
        object.__setattr__(self, "groups", dict(self.groups))
        super().__post_init__()

    def __eq__(self, other: object) -> bool:
        """As a dataclass would, but the order of the groups counts."""
        if not isinstance(other, with_groups):
            return NotImplemented
        return (self.tx, *self.groups.items()) == (other.tx, *other.groups.items())

    def __hash__(self) -> int:
        return hash((self.tx, *self.groups.items()))

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        stages = builder.stages(self.tx, within)
        masks = {name: group.selector for name, group in self.groups.items()}
        places = claim(builder.leaves, within, {**masks, DEFAULT: None})
        for (name, group), taken in zip(self.groups.items(), places, strict=False):
            for key, given in group.values:
                stages = _with_value(stages, f"Group {name!r}: {key}", key, given, taken)
        declared = {name: dict(group.values) for name, group in self.groups.items()}
        builder.add_labels(places, {**declared, DEFAULT: {}})
        return stages


def _with_value(
    stages: Sequence[Stage], where: str, key: str, given: Any, taken: Members
) -> list[Stage]:
    edited = list(stages)
    reached = [i for i, s in enumerate(stages) if not taken or both(s.reach, taken)]
    readers = [(i, n) for i in reached for n in stages[i].listed() if stages[i].group_key(n) == key]
    if not readers:
        known = [known_key for i in reached for known_key in stages[i].group_keys()]
        hint = suggestion(key, known)
        raise ValueError(f"{where} is set, but no stage reads it for these parameters.{hint}")
    for i, name in readers:
        values = _overridden(edited[i], name, where, given, taken, alone=len(readers) == 1)
        edited[i] = edited[i].with_values(name, values)
    return edited


def _overridden(
    stage: Stage, name: str, where: str, given: Any, taken: Members, alone: bool
) -> PerLeaf:
    values, (field_name, place) = stage.values[name], split_name(name)
    field = values.field
    if place is not None and not isinstance(given, times):
        size = len(stage.rule._fields[field_name].items)
        if not (isinstance(given, tuple) and len(given) == size):
            raise ValueError(f"{where} must be {size} values, but is {given!r}.")
        given = given[place]
    if field.is_hyperparameter and is_tree(given):
        raise ValueError(f"{where} must be one value. Give a tree to the stage itself.")
    if not (field.is_hyperparameter and isinstance(given, times)):
        given = checked(where, given, field)

    def change(old: Value, _: object) -> Value:
        if isinstance(given, times):
            if is_number(old.given) and is_number(given.factor):
                return old._replace(given=checked(where, old.given * given.factor, field))
            return old._replace(factor=old.factor * as_factor(given.factor))
        new = Value(given, leaf_scale=old.leaf_scale)
        if field.is_hyperparameter and old.scheduled and not (new.scheduled or new.is_zero):
            raise ValueError(
                f"{where}={given!r} would drop the chain's schedule. Scale the schedule with "
                "fo.times(...), or pass fo.constant_schedule(...) if you mean a constant."
            )
        return new

    if (
        alone and not values.leaves and len(values.distinct) == 1
    ):  # no tree yet, but the error is certain
        change(values.distinct[0], None)
    return values.refined({i: True for i in sorted(both(taken, stage.reach))}, change)
