"""`traceable`: an author's promise that a graph may stand in for some Python."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from .fields import attributes_of
from .rule import Rule
from .transformation import GradientTransformation

Code = TypeVar("Code")

_MARK = "_is_traceable"
# Python, `abc` and this package put these into the namespace of each class.
_BOOKKEEPING = {_MARK, "_abc_impl", "_fields", "_formulas", "_is_builtin"}
# Of the special methods, only these can change what a hook or a schedule computes.
_SPECIAL_HOOKS = {"__call__", "__getattr__", "__getattribute__"}


def traceable(code: Code) -> Code:
    """Promise that a rule's hooks depend only on their arguments and on the rule's options.

    For a schedule, the promise is that its value depends only on the count. As under `jax.jit`, an
    in-place step then runs the Python once, and a graph of its tensor operations from then on. So
    a global that changes later, a call of Python's `random` and a `print` all go unnoticed.

    Without the promise, the Python runs at each step, and is right whatever it reads. A subclass
    that overrides a method needs a promise of its own. `check_transformation` tests the promise.

    Args:
        code: A subclass of `fo.Rule`, or a schedule's function or class. It is also the result.

    Examples:
        >>> @fo.traceable
        ... class halved(fo.Rule):
        ...     def update_leaf(self, grad, state, param, s):
        ...         return grad / 2, {}
        >>> @fo.traceable
        ... def harmonic(count):
        ...     return 1 / (1 + count)
        >>> fo.describe(fo.chain(halved(), fo.sgd(harmonic)), torch.ones(2)).ways[0]
        'halved: fused (is elementwise)'
    """
    if inspect.isfunction(code):
        # `functools.wraps` copies attributes, so the mark says which function it is meant for.
        setattr(code, _MARK, code)
    elif inspect.isclass(code) and _can_be_traced(code):
        setattr(code, _MARK, True)
    else:
        raise TypeError(
            f"fo.traceable takes a subclass of fo.Rule, or a schedule's function or class, but got "
            f"{code!r}. Decorate the class of an instance, and wrap any other callable in a "
            "function. A TreeRule and plain functions always run as Python."
        )
    return code


def _can_be_traced(cls: type) -> bool:
    if issubclass(cls, GradientTransformation):
        return issubclass(cls, Rule)
    return any("__call__" in vars(base) for base in cls.__mro__)


def missing_promise(code: Any) -> str | None:
    """What must be declared before a graph may stand in for a rule or a schedule, if anything.

    An author cannot answer for a function that a user has passed in, so that needs its own promise.
    """
    if isinstance(code, functools.partial):
        held = (code.func, code.args, code.keywords)
    elif inspect.isroutine(code) or inspect.isclass(code):
        if getattr(code, _MARK, None) is code:
            return None
        return f"needs @fo.traceable on the function {getattr(code, '__name__', code)}"
    elif _keeps_promise(type(code)):
        held = tuple(attributes_of(code).values())
    else:
        return f"needs @fo.traceable on the class {type(code).__name__}"
    for inner in _callables_in(held):
        if reason := missing_promise(inner):
            return reason
    return None


def _keeps_promise(cls: type) -> bool:
    """Whether all code of the class is covered by a promise. `Rule`'s own hooks do nothing."""
    if _MARK in vars(cls):
        return True
    covered: set[type] = set()
    for base in cls.__mro__:
        if base is Rule or _MARK in vars(base):
            covered.update(base.__mro__)
    if not covered:
        return False
    for base in cls.__mro__:
        if base not in covered:
            for name, value in vars(base).items():
                if _may_hold_code(cls, name, value) and any(name in vars(c) for c in covered):
                    return False
    return True


def _may_hold_code(cls: type, name: str, value: Any) -> bool:
    """A field's default does not, and neither does a trait such as `role`."""
    if name.startswith("__"):
        return name in _SPECIAL_HOOKS
    if name in _BOOKKEEPING:
        return False
    is_setting = name in getattr(cls, "_fields", ()) or name in Rule.__annotations__
    return not is_setting or isinstance(value, property)


def _callables_in(value: Any) -> Iterator[Any]:
    if callable(value):
        yield value
    elif isinstance(value, Mapping):
        yield from _callables_in(tuple(value.values()))
    elif isinstance(value, tuple | list | frozenset):
        for item in value:
            yield from _callables_in(item)
    elif dataclasses.is_dataclass(value):
        yield from _callables_in(attributes_of(value))
