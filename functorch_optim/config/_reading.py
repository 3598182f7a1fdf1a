"""Calling a function with one section of a config, checked against the function's signature."""

import contextlib
import functools
import inspect
import itertools
import operator
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from torch import Tensor

from .._rule.fields import HYPERPARAMETER, unaliased
from .._trees.messages import suggestion

Result = TypeVar("Result")
Section = dict[str, Any]
MOST_LEVELS, MOST_ITEMS = 32, 50_000  # a real recipe has about 5 and 100


class ConfigError(ValueError):
    """An error whose message already begins with its place in the config."""


def fail(where: str, problem: str) -> ConfigError:
    return ConfigError(f"{where or 'config'}: {problem}")


def inside(where: str, key: object) -> str:
    return f"{where}.{key}" if where else str(key)


def plain(config: Any, where: str) -> Any:
    """A copy made of dicts and lists, whatever mappings and sequences the config library uses."""
    items = itertools.count()

    def copied(value: Any, outer: tuple[int, ...]) -> Any:
        if next(items) > MOST_ITEMS:
            problem = f"has over {MOST_ITEMS:,} items once its aliases are expanded. Use patterns."
            raise fail(where, problem)
        if isinstance(value, str | bytes) or not isinstance(value, Mapping | Sequence):
            return value
        if id(value) in outer:
            raise fail(where, "contains itself. Remove the alias that points at its own parent.")
        if len(outer) >= MOST_LEVELS:
            raise fail(where, f"is nested more than {MOST_LEVELS} levels deep. Flatten it.")
        if isinstance(value, Mapping):
            return {key: copied(value[key], (*outer, id(value))) for key in value}
        return [copied(item, (*outer, id(value))) for item in value]

    return copied(config, ())


def folded(text: object) -> str:
    return str(text).strip().lower().replace("-", "_")


def section(value: Any, where: str) -> Section:
    """A mapping's entries under lower-case keys, without those that are null."""
    value = plain(value, where)
    if not isinstance(value, Mapping):
        raise fail(where, f"must be a mapping of keys to values, but is {value!r}.")
    entries: Section = {}
    for key, item in value.items():
        if item is not None:
            if folded(key) in entries:
                raise fail(inside(where, key), "is given twice, in two spellings. Keep one.")
            entries[folded(key)] = item
    return entries


def named_sections(value: Any, where: str) -> list[tuple[str, Any, str]]:
    """Each name, section and place, in order: from a mapping, or a list of sections with `name`."""
    if not isinstance(value, list):
        if not isinstance(value, Mapping):
            raise fail(where, f"must map names to sections, but is {value!r}.")
        return [(str(k), item, inside(where, k)) for k, item in value.items() if item is not None]
    found: dict[str, tuple[str, Any, str]] = {}
    for i, item in enumerate(value):
        given = section(item, f"{where}[{i}]")
        name = str(given.pop("name", i))
        if name in found:
            raise fail(f"{where}[{i}].name", f"{name!r} is given twice.")
        found[name] = name, given, f"{where}[{i}]"
    return list(found.values())


def unknown(where: str, kind: str, word: object, known: Iterable[str]) -> ConfigError:
    known = sorted(known)
    hint = suggestion(str(word), known)
    return fail(where, f"unknown {kind} {word!r}.{hint} Known: {', '.join(known) or 'none'}.")


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The arguments that can be given by name, with their annotations resolved."""
    found = inspect.signature(function, eval_str=True).parameters
    return {n: p for n, p in found.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def arguments(function: Callable[..., Any], given: Section, where: str) -> Section:
    """The section's values, converted to the types of the function's arguments."""
    known = {folded(name): parameter for name, parameter in parameters(function).items()}
    every = inspect.signature(function).parameters.values()
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in every)
    converted = {}
    for key, value in given.items():
        if key in known:
            converted[known[key].name] = convert(_hint(known[key]), value, inside(where, key))
        elif takes_any:
            converted[key] = convert(GUESSED, value, inside(where, key))
        else:
            raise unknown(inside(where, key), "key", key, known)
    return converted


def call(function: Callable[..., Result], values: Section, where: str) -> Result:
    for name, parameter in parameters(function).items():
        if parameter.default is parameter.empty and name not in values:
            raise fail(inside(where, name), "is required.")
    with placed(where):
        return function(**values)


@contextlib.contextmanager
def placed(where: str) -> Iterator[None]:
    """Put the place in the config in front of the library's own errors."""
    try:
        yield
    except ConfigError:
        raise
    except ValueError as error:
        raise fail(where, str(error)) from None


def read(function: Callable[..., Result], value: Any, where: str) -> Result:
    return call(function, arguments(function, section(value, where), where), where)


def convert(hint: Any, value: Any, where: str) -> Any:
    choices = _choices(hint)
    if choices and or_none(value) is not None and folded(value) not in map(folded, choices):
        raise unknown(where, "name", value, map(str, choices))
    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    # In a tuple, because pydantic takes no config for a type that may have its own.
    boxed: Any = types.GenericAlias(tuple, (_lenient(hint),))
    try:
        return pydantic.TypeAdapter(boxed, config=config).validate_python([value])[0]
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part!r}]" for part in first["loc"][1:] if part != "[key]")
        problem = first["msg"].removeprefix("Value error, ")
        raise fail(
            where + place, f"{problem[0].lower()}{problem[1:]}, but is {first['input']!r}."
        ) from None


def _choices(hint: Any) -> tuple[Any, ...]:
    literals = [h for h in (hint, *typing.get_args(hint)) if typing.get_origin(h) is Literal]
    return typing.get_args(literals[0]) if literals else ()


def _hint(parameter: inspect.Parameter) -> Any:
    return GUESSED if parameter.annotation is parameter.empty else parameter.annotation


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("input should be a number")
    try:
        return float(value) if isinstance(value, str) else value  # so that 1e3 is a whole number
    except ValueError:
        return value


def _items(value: Any) -> Any:
    """YAML reads `(0.9, 0.95)` as text."""
    return value.strip().strip("()[]").split(",") if isinstance(value, str) else value


def or_none(value: Any) -> Any:
    return None if isinstance(value, str) and folded(value) in ("none", "null") else value


def _guess(value: Any) -> Any:
    """Where no type is declared, text that is a number counts as that number."""
    if isinstance(value, list):
        return tuple(map(_guess, value))
    return _number(value) if isinstance(value, str) else value


GUESSED = Annotated[Any, pydantic.BeforeValidator(_guess)]


def _lenient(hint: Any) -> Any:
    """The type that pydantic should check, taking values as people type them."""
    hint = unaliased(hint)
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    before = pydantic.BeforeValidator
    if hint is GUESSED:
        return hint
    if origin is Annotated:
        return _lenient(float if HYPERPARAMETER in inner[1:] else inner[0])
    if hint is float or hint is int:
        return Annotated[hint, before(_number)]
    if origin is Literal:
        return Annotated[
            hint, before(lambda text: next((x for x in inner if folded(x) == folded(text)), text))
        ]
    if origin in (typing.Union, types.UnionType):
        kinds = [kind for kind in inner if kind not in (type(None), Tensor)]
        if kinds[1:] and all(typing.get_origin(k) in (tuple, Sequence, Literal) for k in inner):
            return functools.reduce(operator.or_, map(_lenient, kinds))
        one = (
            _lenient(float if float in kinds else kinds[0])
            if len(kinds) == 1 or float in kinds
            else Any
        )
        return Annotated[one | None, before(or_none)] if type(None) in inner else one
    if origin is tuple or origin in (list, Sequence):
        items = tuple(kind if kind is Ellipsis else _lenient(kind) for kind in inner)
        return Annotated[
            types.GenericAlias(tuple if origin is tuple else list, items), before(_items)
        ]
    if origin in (dict, Mapping):
        return types.GenericAlias(dict, tuple(map(_lenient, inner)))
    return hint
