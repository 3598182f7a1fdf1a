"""Calling a function again with the variables that it saw the first time.

In `for x, y in batches: updater.apply(lambda: loss(x, y))` every lambda reads the same `x`. Called
again after the loop has moved on, each would compute the last micro-batch, and nothing would fail.
"""

import contextlib
import dis
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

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
        self._seen = list(_variables(function, set()))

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
    """The outer variables that a function only reads, and those of the helpers beside it."""
    while isinstance(function, functools.partial | types.MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    if not isinstance(function, types.FunctionType) or id(function) in visited:
        return
    visited.add(id(function))
    loaded, stored = _names(function.__code__)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    variables: dict[str, Any] = {name: _Global(function.__globals__, name) for name in loaded}
    for name, variable in (variables | dict(cells)).items():
        value = _value(variable)
        if name not in stored and value is not _UNSET:
            yield variable, value
            if isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__:
                yield from _variables(value, visited)


@functools.lru_cache(maxsize=256)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code loads, and the outer variables that it assigns."""
    steps = list(dis.get_instructions(code))
    loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    stored = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for inner in [_names(const) for const in code.co_consts if isinstance(const, types.CodeType)]:
        loaded, stored = loaded | inner[0], stored | inner[1]
    return frozenset(loaded), frozenset(stored)
