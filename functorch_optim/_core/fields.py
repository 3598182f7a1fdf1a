"""Hyperparameter types. A field's annotation says what it accepts, and in which range."""

import math
import numbers
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeGuard

from torch import Tensor

from .trees import by_name


@dataclass(frozen=True, kw_only=True)
class Range:
    """The numbers that a rule's field accepts, as in `Annotated[fo.Hyper, fo.Range(above=0)]`.

    NaN is never accepted, and infinity only through `at_most=math.inf`.

    Args:
        at_least: A closed lower bound.
        above: An open lower bound.
        at_most: A closed upper bound.
        below: An open upper bound.

    Examples:
        >>> print(fo.Range(at_least=0, below=1))
        [0, 1)
    """

    at_least: float | None = None
    above: float = -math.inf
    at_most: float | None = None
    below: float = math.inf

    def __contains__(self, value: float) -> bool:
        low = value > self.above if self.at_least is None else value >= self.at_least
        high = value < self.below if self.at_most is None else value <= self.at_most
        return bool(low and high)

    def __str__(self) -> str:
        low = f"({self.above:g}" if self.at_least is None else f"[{self.at_least:g}"
        high = f"{self.below:g})" if self.at_most is None else f"{self.at_most:g}]"
        return f"{low}, {high}"


LIVE = "hyperparameter"

Schedule: TypeAlias = Callable[[Tensor], Tensor | float]
"""A function from the step count, which starts at 0, to a value."""

Hyper: TypeAlias = Annotated[float | Tensor | Schedule | Mapping[Any, Any] | Sequence[Any], LIVE]
"""A hyperparameter: a number, a 0-d tensor, a schedule, or a tree of these like the params."""

NonNegative: TypeAlias = Annotated[Hyper, Range(at_least=0)]
Positive: TypeAlias = Annotated[Hyper, Range(above=0)]
Bound: TypeAlias = Annotated[Hyper, Range(above=0, at_most=math.inf)]
Fraction: TypeAlias = Annotated[Hyper, Range(at_least=0, at_most=1)]
Decay: TypeAlias = Annotated[Hyper, Range(at_least=0, below=1)]
Betas: TypeAlias = tuple[Decay, Decay]
Value: TypeAlias = Annotated[float | Tensor, Range()]
Size: TypeAlias = Annotated[float, Range(at_least=0)]
Count: TypeAlias = Annotated[int, Range(at_least=0)]
PositiveCount: TypeAlias = Annotated[int, Range(at_least=1)]


class Field(NamedTuple):
    """What an annotation says about a field."""

    kind: Any  # LIVE for a hyperparameter, or else the annotated type
    bounds: Range = Range()
    parts: tuple["Field", ...] = ()  # the members of a fixed-length tuple
    optional: bool = False

    @property
    def live(self) -> bool:
        """Whether the value enters a step as a tensor, so that it may change at any step."""
        return self.kind is LIVE or any(part.live for part in self.parts)


def fields_of(cls: type) -> dict[str, Field]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {
        name: _field(hint)
        for name, hint in hints.items()
        if not name.startswith("_") and typing.get_origin(hint) is not ClassVar
    }


def _field(hint: Any) -> Field:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple and Ellipsis not in arguments:
        return Field(tuple, parts=tuple(_field(argument) for argument in arguments))
    if origin is Annotated:
        ranges = [note for note in arguments[1:] if isinstance(note, Range)]
        kind = LIVE if LIVE in arguments[1:] else arguments[0]
        return Field(kind, ranges[-1] if ranges else Range())
    if origin in (typing.Union, types.UnionType) and arguments[1:] == (type(None),):
        inner = _field(arguments[0])
        if inner.live:
            raise TypeError("A hyperparameter cannot be None. Give it a number as its default.")
        return inner._replace(optional=True)
    if origin is Literal:
        return Field(arguments)
    return Field(hint)


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_tree(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


def checked(where: str, value: Any, field: Field) -> Any:
    """The value in its canonical form, or a `ValueError` that names `where`."""
    if value is None and field.optional:
        return None
    if field.parts:
        if not isinstance(value, list | tuple) or len(value) != len(field.parts):
            raise ValueError(f"{where} must be {len(field.parts)} values, but is {value!r}.")
        return tuple([checked(f"{where}[{i}]", value[i], p) for i, p in enumerate(field.parts)])
    if field.kind is LIVE:
        if not is_tree(value):
            return checked_hyper(where, value, field.bounds)
        for name, leaf in by_name(value, where).items():
            checked_hyper(f"{where} at {name!r}", leaf, field.bounds)
    elif field.kind == float | Tensor and not isinstance(value, Tensor):
        return _checked_number(where, value, field.bounds)
    elif field.kind is int or field.kind is float:
        number = _checked_number(where, value, field.bounds)
        if field.kind is int and number != int(number):
            raise ValueError(f"{where} must be a whole number, but is {value!r}.")
        return field.kind(number)
    elif field.kind is bool and not isinstance(value, bool):
        raise ValueError(f"{where} must be True or False, but is {value!r}.")
    elif isinstance(field.kind, tuple) and value not in field.kind:
        raise ValueError(f"{where} must be one of {field.kind}, but is {value!r}.")
    return value


def checked_hyper(where: str, value: Any, bounds: Range) -> Any:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(
                f"{where} must hold one value, but has shape {tuple(value.shape)}. For a value "
                "per leaf pass a tree of scalars; for one per element write a "
                "fo.GradientTransformation; for a sweep use torch.func.vmap."
            )
        return value
    return value if callable(value) else _checked_number(where, value, bounds)


def _checked_number(where: str, value: Any, bounds: Range) -> Any:
    if not is_number(value) and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        hint = " Convert text with float()." if isinstance(value, str) else ""
        raise ValueError(f"{where} must be a number, but is {value!r}.{hint}")
    if type(value) not in (int, float):
        value = float(value)  # a NumPy scalar would not load with weights_only=True
    if value not in bounds:
        raise ValueError(f"{where} must be in {bounds}, but is {value!r}.")
    return value


class Checked:
    """A frozen dataclass whose fields are checked against their annotations."""

    _fields: ClassVar[dict[str, Field]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._fields = fields_of(cls)

    def __post_init__(self) -> None:
        for name, field in self._fields.items():
            value = checked(f"{type(self).__name__}: {name}", getattr(self, name), field)
            object.__setattr__(self, name, value)
