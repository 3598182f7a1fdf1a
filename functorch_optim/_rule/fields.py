"""The annotations of a rule's fields: what each accepts, and how the plan treats it."""

import math
import numbers
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias, TypeGuard

from torch import Tensor
from typing_extensions import TypeAliasType

from .._compat.optax_keywords import refuse_optax_keywords
from .._compat.torch_private import is_traced
from .._trees.leaves import by_name
from .._trees.selectors import Mask, Selector, check_mask
from .._trees.structure import is_tree


def _short_repr(self: Any) -> str:
    """A dataclass without the fields that have their defaults, so that signatures stay short."""
    given = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
    return (
        f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"
    )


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

    __repr__ = _short_repr

    def __contains__(self, value: float) -> bool:
        low = value > self.above if self.at_least is None else value >= self.at_least
        high = value < self.below if self.at_most is None else value <= self.at_most
        return bool(low and high)

    def __str__(self) -> str:
        low = f"({self.above:g}" if self.at_least is None else f"[{self.at_least:g}"
        high = f"{self.below:g})" if self.at_most is None else f"{self.at_most:g}]"
        return f"{low}, {high}"


@dataclass(frozen=True, kw_only=True)
class Traits:
    """How a rule's field is treated, as in `Annotated[fo.Hyper, fo.Traits(zeroed_by_mask=True)]`.

    Args:
        zeroed_by_mask: The rule's `mask` sets this hyperparameter to 0 for the leaves that it
            leaves out. Without such a field, the mask takes those leaves out of the rule.
        off_at_zero: The rule skips a leaf, and keeps no state for it, while this field is a plain
            0 or False there. A rule has at most one such field.
        same_for_all: Groups may not give this hyperparameter different values, because a scalar
            of the whole tree depends on it.
        with_next: Hooks also get this hyperparameter's value at the next step, as `next_<name>`.
        group_key: The key under which param groups show the field, if not its name.
        listed: False keeps the field out of the param groups.
        yields_key: Keep the field out of the param groups if an earlier stage shows the same key.
            Otherwise that is an error.

    Examples:
        >>> from typing import Annotated
        >>> Decay = Annotated[fo.Hyper, fo.Range(at_least=0), fo.Traits(zeroed_by_mask=True)]
    """

    zeroed_by_mask: bool = False
    off_at_zero: bool = False
    same_for_all: bool = False
    with_next: bool = False
    group_key: str | None = None
    listed: bool = True
    yields_key: bool = False

    __repr__ = _short_repr


class Check(NamedTuple):
    """An annotation for an option that no simple type describes."""

    canonical: Callable[[str, Any], Any]  # It does what `checked` does.


HYPERPARAMETER, MASK = "hyperparameter", "mask"
_NO_TRAITS = Traits()

Schedule: TypeAlias = Callable[[Tensor], Tensor | float]
"""A function from the step count, which starts at 0, to a value."""

# `help` shows an alias of this type by its name, and not as the long union that it stands for.
Hyper = TypeAliasType(
    "Hyper",
    Annotated[float | Tensor | Schedule | Mapping[Any, Any] | Sequence[Any], HYPERPARAMETER],
)
"""A hyperparameter: a number, a 0-d tensor, a schedule, or a tree of these like the params."""

NonNegative = TypeAliasType("NonNegative", Annotated[Hyper, Range(at_least=0)])
Positive = TypeAliasType("Positive", Annotated[Hyper, Range(above=0)])
Bound = TypeAliasType("Bound", Annotated[Hyper, Range(above=0, at_most=math.inf)])
Fraction = TypeAliasType("Fraction", Annotated[Hyper, Range(at_least=0, at_most=1)])
Decay = TypeAliasType("Decay", Annotated[Hyper, Range(at_least=0, below=1)])
Betas = TypeAliasType("Betas", tuple[Decay, Decay])
ThreeBetas = TypeAliasType("ThreeBetas", tuple[Decay, Decay, Decay])
MaskedDecay = TypeAliasType("MaskedDecay", Annotated[NonNegative, Traits(zeroed_by_mask=True)])
Level = TypeAliasType("Level", Annotated[float | Tensor, Range()])
Size = TypeAliasType("Size", Annotated[float | Tensor, Range(at_least=0)])
Tolerance = TypeAliasType("Tolerance", Annotated[float, Range(at_least=0)])
Count = TypeAliasType("Count", Annotated[int, Range(at_least=0)])
PositiveCount = TypeAliasType("PositiveCount", Annotated[int, Range(at_least=1)])
Seed = TypeAliasType(
    "Seed", Annotated[int | Tensor, Range(at_least=0, below=2**32), Traits(listed=False)]
)
Unlisted = TypeAliasType("Unlisted", Annotated[bool, Traits(listed=False)])


class Field(NamedTuple):
    """What an annotation says about a field."""

    kind: Any  # HYPERPARAMETER, MASK, a tuple of allowed values, or else the annotated type
    bounds: Range = Range()
    items: tuple["Field", ...] = ()  # Only a tuple of fixed length, such as `betas`, has items.
    optional: bool = False
    traits: Traits = _NO_TRAITS
    check: Check | None = None

    @property
    def is_hyperparameter(self) -> bool:
        """Whether the value enters a step as a tensor, so that it may change at any step."""
        return self.kind is HYPERPARAMETER or any(item.is_hyperparameter for item in self.items)

    @property
    def is_option(self) -> bool:
        """Whether hooks read the value from `self`, and not from their scalars."""
        return not (self.is_hyperparameter or self.kind is MASK)


def fields_of(cls: type) -> dict[str, Field]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {
        name: Field(MASK, optional=True) if name == "mask" else field_of(hint)
        for name, hint in hints.items()
        if not name.startswith("_") and typing.get_origin(hint) is not ClassVar
    }


def unaliased(hint: Any) -> Any:
    return unaliased(hint.__value__) if isinstance(hint, TypeAliasType) else hint


def field_of(hint: Any) -> Field:
    hint = unaliased(hint)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple and Ellipsis not in arguments:
        return Field(tuple, items=tuple(field_of(argument) for argument in arguments))
    if origin is Annotated:
        notes = arguments[1:]
        field = Field(HYPERPARAMETER) if HYPERPARAMETER in notes else field_of(arguments[0])
        for note in notes:
            field = _noted(field, note)
        return field
    is_union = origin in (typing.Union, types.UnionType)
    if hint is Selector or (is_union and (Selector in arguments or Mask in arguments)):
        return Field(MASK, optional=True)
    if is_union and arguments[1:] == (type(None),):
        inner = field_of(arguments[0])
        if inner.is_hyperparameter:
            raise TypeError("A hyperparameter cannot be None. Give it a number as its default.")
        return inner._replace(optional=True)
    if origin is Literal:
        return Field(arguments)
    return Field(hint)


def _noted(field: Field, note: object) -> Field:
    if isinstance(note, Traits):
        return field._replace(traits=note, items=tuple(_noted(i, note) for i in field.items))
    if isinstance(note, Check):
        return field._replace(check=note)
    return field._replace(bounds=note) if isinstance(note, Range) else field


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, (float, int)) and not isinstance(value, bool)


def checked(where: str, value: Any, field: Field) -> Any:
    """The value in its canonical form, or a `ValueError` that names `where`."""
    if value is None and field.optional:
        return None
    if field.check is not None:
        return field.check.canonical(where, value)
    if field.items:
        if (
            isinstance(value, str)
            or not isinstance(value, Sequence)
            or len(value) != len(field.items)
        ):
            raise ValueError(f"{where} must be {len(field.items)} values, but is {value!r}.")
        return tuple([checked(f"{where}[{i}]", value[i], p) for i, p in enumerate(field.items)])
    if field.kind is MASK:
        check_mask(where, value)
    elif field.kind is HYPERPARAMETER:
        if not is_tree(value):
            return checked_hyper(where, value, field.bounds)
        for name, leaf in by_name(value, where).items():
            # The params may have `None` there too. For a real leaf, the plan refuses it.
            if leaf is not None:
                checked_hyper(f"{where} at {name!r}", leaf, field.bounds)
    elif field.kind in (float | Tensor, int | Tensor) and isinstance(value, Tensor):
        _check_tensor(where, value, field.bounds)
    elif field.kind == float | Tensor:
        return _checked_number(where, value, field.bounds)
    elif field.kind == int | Tensor:
        return checked(where, value, field._replace(kind=int))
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
        _check_tensor(where, value, bounds)
        return value
    return value if callable(value) else _checked_number(where, value, bounds)


def _check_tensor(where: str, value: Tensor, bounds: Range) -> None:
    if value.numel() != 1:
        raise ValueError(
            f"{where} must hold one value, but has shape {tuple(value.shape)}. For a value "
            "per leaf pass a tree of scalars; for one per element write a "
            "fo.GradientTransformation; for a sweep use torch.func.vmap."
        )
    # Reading it would make a GPU wait, and would break a transform or a trace.
    if not is_traced() and value.is_cpu:
        _checked_number(where, value.item(), bounds)


def _checked_number(where: str, value: Any, bounds: Range) -> Any:
    if not is_number(value) and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        hint = " Convert text with float()." if isinstance(value, str) else ""
        raise ValueError(f"{where} must be a number, but is {value!r}.{hint}")
    if type(value) not in (int, float):
        value = float(value)  # A NumPy scalar would not load with weights_only=True.
    if value not in bounds:
        raise ValueError(f"{where} must be in {bounds}, but is {value!r}.")
    return value


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's own attributes. A dataclass with slots keeps its fields outside `vars`."""
    attributes = dict(getattr(value, "__dict__", {}))
    attributes.pop("_identity", None)  # A chain's identity is made of its other attributes.
    for name in getattr(type(value), "__dataclass_fields__", ()):
        is_slot = isinstance(getattr(type(value), name, None), types.MemberDescriptorType)
        if is_slot:
            attributes[name] = getattr(value, name)
    return attributes


class Checked:
    """A frozen dataclass whose fields are checked against their annotations."""

    _fields: ClassVar[dict[str, Field]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._fields = fields_of(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        refuse_optax_keywords(cls, kwargs, cls._fields)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, field in self._fields.items():
            value = checked(f"{type(self).__name__}: {name}", getattr(self, name), field)
            object.__setattr__(self, name, value)

    # For the subclasses that are no dataclass, or one with eq=False.
    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return attributes_of(self) == attributes_of(other)

    def __hash__(self) -> int:
        return hash(type(self))
