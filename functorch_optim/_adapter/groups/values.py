"""A stage's hyperparameters under the keys of a param group."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._plan.stage import Stage
from ..._plan.values import Value, split_name
from ..._rule.promise import missing_promise
from ..._trees.structure import are_equal
from .params import ParamGroup

TWO_SCHEDULES = (
    "{key!r} has two schedules: the chain holds one, and {other}. Keep one owner: give the chain "
    "a plain number and use torch's scheduler, or drop the other and scale with fo.times."
)


class Source(NamedTuple):
    """A place in the param groups."""

    group: int
    key: str
    place: int | None  # This is its index in a tuple such as `betas`.

    def read(self, groups: Sequence[ParamGroup]) -> Any:
        value = groups[self.group][self.key]
        return value if self.place is None else value[self.place]

    def write(self, groups: Sequence[ParamGroup], value: Any) -> None:
        group = groups[self.group]
        if self.place is None:
            group[self.key] = value
        else:
            items = list(group[self.key])
            items[self.place] = value
            group[self.key] = tuple(items)


def names_under(stage: Stage, key: str) -> list[str]:
    """The names of the stage's values that a group shows under this key."""
    return [name for name in stage.listed() if stage.group_key(name) == key]


def values_under(stage: Stage, key: str, leaf: int | None) -> dict[int | None, Value]:
    """A key's values for a leaf, by their place in a tuple such as `betas`."""
    values = {}
    for name in names_under(stage, key):
        _, place = split_name(name)
        per_leaf = stage.values[name]
        values[place] = per_leaf.distinct[0] if leaf is None else per_leaf.of(leaf)
    return values


def is_masked(stage: Stage, key: str, leaf: int) -> bool:
    values = values_under(stage, key, leaf).values()
    return leaf not in stage.members or all(value.rank == 0 for value in values)


def is_scheduled(stage: Stage, key: str, leaf: int) -> bool:
    return any(value.scheduled for value in values_under(stage, key, leaf).values())


def first_shown(stage: Stage, key: str, leaf: int | None) -> Any:
    """What a param group holds under `key` before the first step."""
    is_option = any(stage.values[name].field.is_option for name in names_under(stage, key))
    shown = {}
    for place, value in values_under(stage, key, leaf).items():
        first = _at_first_step(value) if value.scheduled and not is_option else value.given
        shown[place] = value.scaled(first, for_groups=True)
    return shown[None] if None in shown else tuple(shown.values())


def _at_first_step(value: Value) -> float:
    """A schedule that is not traceable may count its calls, so only a step may call it."""
    if missing_promise(value.given):
        return math.nan
    cpu = torch.device("cpu")
    return float(value.unscaled(torch.tensor(0, device=cpu), cpu))


def same_value(first: Any, second: Any) -> bool:
    """Equality that survives a file: a list may stand for a tuple, and a tensor for a number."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same_value, first, second))
    if first is second:
        return True
    if _is_one_number(first) and _is_one_number(second):
        both_unknown = math.isnan(float(first)) and math.isnan(float(second))
        return both_unknown or float(first) == float(second)
    return are_equal(first, second)


def _is_one_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
