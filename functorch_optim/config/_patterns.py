"""Selectors from a config: a glob, a mapping, or a list of these of which any may match."""

import functools
import operator
from typing import Any

from .._trees.selectors import Selector, glob, min_ndim, regex
from ._reading import arguments, convert, fail, inside, placed, section

_NOTHING = ~min_ndim(0)


def selector(value: Any, where: str) -> Selector:
    if isinstance(value, str):
        return glob(value)
    if isinstance(value, list):
        if value and all(isinstance(item, str) for item in value):
            return glob(*value)
        found = [selector(item, f"{where}[{i}]") for i, item in enumerate(value)]
        return _any_of(found) if found else _NOTHING
    if not isinstance(value, dict):
        raise fail(
            where, f"must be a glob, a list, or a mapping such as {{regex: ...}}, but is {value!r}."
        )
    given = arguments(_keys, section(value, where), where)
    by_name: list[Selector] = []
    optional = given.get("optional", False)
    for kind in (glob, regex):
        place, patterns = inside(where, kind.__name__), given.get(kind.__name__)
        if patterns is not None:
            texts = convert(
                list[str], patterns if isinstance(patterns, list) else [patterns], place
            )
            with placed(place):
                by_name.append(kind(*texts, optional=optional) if texts else _NOTHING)
    conditions = [functools.reduce(operator.or_, by_name)] if by_name else []
    with placed(where):
        if "min_ndim" in given:
            conditions.append(min_ndim(given["min_ndim"]))
        if "max_ndim" in given:
            conditions.append(~min_ndim(given["max_ndim"] + 1))
    if "exclude" in given:
        conditions.append(~selector(given["exclude"], inside(where, "exclude")))
    if not conditions:
        raise fail(where, "selects by nothing. Give glob, regex, min_ndim, max_ndim or exclude.")
    return functools.reduce(operator.and_, conditions)


def _any_of(selectors: list[Selector]) -> Selector:
    """As a balanced tree, so that a long list does not nest deeply."""
    half = (len(selectors) + 1) // 2
    return _any_of(selectors[:half]) | _any_of(selectors[half:]) if selectors[1:] else selectors[0]


def _keys(
    glob: Any, regex: Any, min_ndim: int, max_ndim: int, exclude: Any, optional: bool
) -> None:
    """The keys of a pattern's mapping, with their types."""
