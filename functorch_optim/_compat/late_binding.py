"""Calling a function again with the variables that it saw the first time.

In `for x, y in batches: updater.apply(lambda: loss(x, y))` every lambda reads the same `x`. Called
again after the loop has moved on, each would compute the last micro-batch, and nothing would fail.
"""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from torch import nn

Result = TypeVar("Result")
_UNSET = object()


class _Global:
    """A module's variable, with the interface of a closure's cell."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self._namespace, self._name = namespace, name

    @property
    def cell_contents(self) -> Any:
        return self._namespace.get(self._name, _UNSET)

    @cell_contents.setter
    def cell_contents(self, value: Any) -> None:
        self._namespace[self._name] = value


class EarlyBound(Generic[Result]):
    """A function that is always called with its outer variables as they were when it was given."""

    def __init__(self, function: Callable[[], Result]) -> None:
        self._function = function
        visited: set[int] = set()
        own_call = None if isinstance(function, nn.Module) else type(function).__call__
        self._seen = [*_variables(function, visited), *_variables(own_call, visited)]

    def __call__(self) -> Result:
        with contextlib.ExitStack() as stack:
            for variable, then in self._seen:
                now = _value(variable)
                if now is not then and now is not _UNSET:
                    stack.callback(setattr, variable, "cell_contents", now)
                    variable.cell_contents = then
            return self._function()


def _value(variable: Any) -> Any:
    try:
        return variable.cell_contents
    except ValueError:  # a cell that is not filled yet
        return _UNSET


def _variables(function: Any, visited: set[int]) -> Iterator[tuple[Any, Any]]:
    """The outer variables that a function only reads, and those of the functions behind it."""
    if id(function) in visited or not callable(function) or isinstance(function, type):
        return
    visited.add(id(function))
    for inner in _held_by(function):
        yield from _variables(inner, visited)
    if not isinstance(function, types.FunctionType) or _is_torchs(function):
        return
    loaded, stored = _names(function.__code__)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    variables: dict[str, Any] = {name: _Global(function.__globals__, name) for name in loaded}
    for name, variable in (variables | dict(cells)).items():
        value = _value(variable)
        if name not in stored and value is not _UNSET:
            yield variable, value
            if not _is_imported(value, function):
                yield from _variables(value, visited)


def _is_imported(value: Any, user: types.FunctionType) -> bool:
    """A library's function knows nothing of the loop, unless it wraps one of the user's."""
    if not isinstance(value, types.FunctionType):
        return False
    inside = [value, inspect.unwrap(value), *map(_value, value.__closure__ or ())]
    return all(getattr(each, "__globals__", None) is not user.__globals__ for each in inside)


def _is_torchs(function: types.FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).partition(".")[0] == "torch"


def _held_by(wrapper: Any) -> list[Any]:
    """What a decorator, a partial or a callable object may go on to call."""
    if isinstance(wrapper, functools.partial):
        return [wrapper.func, *wrapper.args, *wrapper.keywords.values()]
    if isinstance(wrapper, types.MethodType):
        return [wrapper.__func__]
    if isinstance(wrapper, nn.Module):
        return []
    held = list(getattr(wrapper, "__dict__", {}).values())
    if isinstance(wrapper, types.FunctionType):
        return [*held, *(wrapper.__defaults__ or ()), *map(_value, wrapper.__closure__ or ())]
    return held


@functools.lru_cache(maxsize=256)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code loads, and the outer variables that it assigns."""
    steps = list(dis.get_instructions(code))
    loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    stored = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for inner in [_names(const) for const in code.co_consts if isinstance(const, types.CodeType)]:
        loaded, stored = loaded | inner[0], stored | inner[1]
    return frozenset(loaded), frozenset(stored)
