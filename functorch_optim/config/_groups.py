"""The `groups` section."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._plan.builder import stages_without_leaves
from .._plan.values import split_name
from .._rule.fields import HYPERPARAMETER, Field
from .._rule.transformation import GradientTransformation
from .._wrappers.groups import Group, times, with_groups
from ._patterns import selector
from ._reading import GUESSED, convert, fail, inside, named_sections, placed, read, section, unknown


def grouped(
    tx: GradientTransformation, value: Any, rate: Callable[[float, str], Any]
) -> GradientTransformation:
    """`rate` puts a group's own base rate under the config's schedule."""
    fields = {
        stage.group_key(name): stage.rule._fields[split_name(name)[0]]
        for stage in stages_without_leaves(tx)
        for name in stage.listed()
    }
    groups = {}
    for name, entry, where in named_sections(value, "groups"):
        given = section(entry, where)
        values: dict[str, Any] = {}
        for key, item in given.items():
            place = inside(where, key)
            if key == "match":
                continue
            if key not in fields:
                raise unknown(place, "key", key, ["match", *fields])
            if isinstance(item, dict):
                with placed(place):
                    values[key] = times(read(_Multiple, item, place).times)
            else:
                values[key] = convert(_type_of(fields[key]), item, place)
                values[key] = rate(values[key], place) if key == "lr" else values[key]
        if "match" not in given:
            raise fail(inside(where, "match"), "is required.")
        groups[name] = Group(selector(given["match"], inside(where, "match")), **values)
    with placed("groups"):
        return with_groups(tx, groups) if groups else tx


@dataclass(frozen=True)
class _Multiple:
    """A group's value in the form `{times: 10}`."""

    times: float


def _type_of(field: Field) -> Any:
    if field.items:
        return tuple[*map(_type_of, field.items)]  # type: ignore[misc]
    kind: Any = float if field.kind is HYPERPARAMETER else field.kind
    if isinstance(kind, tuple):  # one of some names, which the stage checks
        return GUESSED
    return kind | None if field.optional else kind
