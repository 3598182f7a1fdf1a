"""The pure form of torch's param groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from torch import Tensor

from .._core.chain import Wrapper
from .._core.fields import Checked, Range, checked, is_number, is_tree
from .._core.selectors import Mask, check_mask
from .._core.stage import Setting, Site, Stage, split_name
from .._core.trees import listing, nearest
from .claims import check_names, claim, label

DEFAULT = "default"


@dataclass(frozen=True)
class times(Checked):
    """A group's value as a multiple of the chain's own, be that a number or a schedule.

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
        pairs = [(key, tuple(v) if isinstance(v, list) else v) for key, v in values.items()]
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

    def _stages(self, site: Site, within: list[bool]) -> list[Stage]:
        stages = self.tx._stages(site, within)
        masks = {name: group.selector for name, group in self.groups.items()}
        places = claim(site.leaves, within, {**masks, DEFAULT: None})
        for place, (name, group) in enumerate(self.groups.items()):
            for key, value in group.values:
                _set(stages, f"Group {name!r}: {key}", key, value, [p == place for p in places])
        declared = {name: dict(group.values) for name, group in self.groups.items()}
        label(site, places, {**declared, DEFAULT: {}})
        return stages


def _set(stages: Sequence[Stage], where: str, key: str, value: Any, taken: list[bool]) -> None:
    if True in taken:
        stages = [s for s in stages if any(a and b for a, b in zip(s.reach, taken, strict=True))]
    readers = [(s, name) for s in stages for name in s.shown() if s.group_key(name) == key]
    if not readers:
        known = [stage.group_key(name) for stage in stages for name in stage.shown()]
        hint = f" Did you mean {listing(nearest(key, known))}?" if known else ""
        raise ValueError(f"{where} is set, but no stage reads it for these parameters.{hint}")
    for stage, name in readers:
        _set_column(stage, name, where, value, taken, alone=len(readers) == 1)


def _set_column(
    stage: Stage, name: str, where: str, value: Any, taken: list[bool], alone: bool
) -> None:
    column, (field_name, place) = stage.columns[name], split_name(name)
    if place is not None and not isinstance(value, times):
        size = len(stage.formula._fields[field_name].parts)
        if not (isinstance(value, tuple) and len(value) == size):
            raise ValueError(f"{where} must be {size} values, but is {value!r}.")
        value = value[place]
    if column.field.live and is_tree(value):
        raise ValueError(f"{where} must be one value. Give a tree to the stage itself.")
    if not (column.field.live and isinstance(value, times)):
        value = checked(where, value, column.field)

    def change(old: Setting, _: object) -> Setting:
        if isinstance(value, times):
            if is_number(old.value) and is_number(value.factor):
                return old._replace(value=checked(where, old.value * value.factor, column.field))
            return old._replace(factor=old.factor * value.factor)
        new = Setting(value, hidden=old.hidden)
        if old.scheduled and not (new.scheduled or new.off):
            raise ValueError(
                f"{where}={value!r} would drop the chain's schedule. Scale the schedule with "
                "fo.times(...), or pass fo.constant_schedule(...) if you mean a constant."
            )
        return new

    if alone and not taken and len(column.settings) == 1:  # no tree yet, but the error is certain
        change(column.settings[0], None)
    keys = [True if a and b else None for a, b in zip(taken, stage.reach, strict=True)]
    stage.columns[name] = column.refined(keys, change)
