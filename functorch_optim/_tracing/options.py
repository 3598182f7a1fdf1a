"""A rule's options as a key, under which rules that compute the same can share their graphs."""

import dataclasses
import enum
import functools
import inspect
import numbers
from collections.abc import Hashable
from typing import Any

import torch

from .._rule.fields import attributes_of
from .._rule.scalars import Unavailable
from .._rule.transformation import GradientTransformation

_IMMUTABLE = (
    type(None),
    str,
    bytes,
    range,
    enum.Enum,
    torch.dtype,
    torch.device,
    torch.memory_format,
    Unavailable,
)


class MutableOption(Exception):
    """An option can be changed in place, which a graph would not follow."""


def options_key(rule: GradientTransformation) -> Hashable:
    """It goes by types and values, because `==` takes 1 for True, and a namedtuple for a tuple."""
    keys = []
    for name, value in attributes_of(rule).items():
        try:
            keys.append((name, _key_of(value)))
        except MutableOption as kind:
            raise MutableOption(f"its option {name!r} holds a {kind}, which may change") from None
    return type(rule), *keys


def _key_of(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, _IMMUTABLE) or inspect.isfunction(value):
        return kind, value
    if isinstance(value, numbers.Number):
        return kind, repr(value)  # The text tells 0.0 from -0.0.
    if isinstance(value, tuple):
        return kind, *map(_key_of, value)
    if isinstance(value, frozenset):
        return kind, frozenset(map(_key_of, value))
    if isinstance(value, functools.partial):
        return kind, _key_of((value.func, value.args, *value.keywords.items()))
    if dataclasses.is_dataclass(value) and kind.__dataclass_params__.frozen:
        return kind, _key_of(tuple(attributes_of(value).items()))
    raise MutableOption(kind.__name__)
