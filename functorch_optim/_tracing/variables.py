"""What a hook or a schedule reads besides its arguments, found from its bytecode.

A graph may stand in for a function only if all that the function reads is known. Constants and
functions qualify, because the engine can notice when their names are bound to something else. A
list, a config object or Python's `random` does not.
"""

import builtins
import contextlib
import copy
import dataclasses
import dis
import enum
import functools
import inspect
import itertools
import numbers
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .._rule.rule import Rule
from .._rule.scalars import Unavailable

_LIBRARIES = ("torch", "math", "operator", "_operator", "functools", "optree", "functorch_optim")
_CONSTANTS = (
    *(type(None), type(...), str, bytes, numbers.Number, enum.Enum, range, Unavailable),
    *(torch.dtype, torch.device, torch.memory_format),
)
_PURE_BUILTINS = (
    *(abs, all, any, bool, dict, divmod, enumerate, filter, float, frozenset, int, isinstance, len),
    *(list, map, max, min, pow, range, reversed, round, set, slice, sorted, str, sum, super, tuple),
    *(type, zip),
)
_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType, types.GetSetDescriptorType)
_MISSING = object()


class _Unknown(Exception):
    """A function reads or writes something whose changes cannot be followed. The text says what."""


class Variables:
    """The outer variables of some methods of an object, or of a function, with their values now."""

    has_changed_before = False

    def __init__(self, owner: Any, methods: Sequence[str]) -> None:
        self.unknown = ""  # Why the list of variables cannot be complete.
        self.logs: list[list[Any]] = []  # Lists that the methods append to, and never read.
        # By the identity of what holds a variable, and by its name: how to read it, and its value.
        self._watched: dict[tuple[int, str], tuple[Callable[[], Any], Any]] = {}
        self._attributes = set(methods)
        self._owners: list[Any] = []  # Objects and classes of which attributes may be read.
        self._seen: set[int] = set()
        done: set[tuple[int, str]] = set()
        try:
            self._value("an attribute of its own", owner)
            while todo := [
                (each, name)
                for each, name in itertools.product(self._owners, sorted(self._attributes))
                if (id(each), name) not in done
            ]:
                for each, name in todo:
                    done.add((id(each), name))
                    self._attribute(each, name)
        except _Unknown as unknown:
            self.unknown, self._watched = str(unknown), {}

    def changed(self) -> bool:
        return any(read() is not value for read, value in self._watched.values())

    @staticmethod
    def any_changed(several: Sequence["Variables"]) -> Callable[[], bool]:
        """A quick test of whether one of them has `changed`."""
        watched = {
            (place, id(value)): (read, value)
            for each in dict.fromkeys(several)
            for place, (read, value) in each._watched.items()
        }
        readers, values = ([pair[i] for pair in watched.values()] for i in range(2))
        return lambda: not all(map(operator.is_, map(operator.call, readers), values))

    def renewed(self) -> "Variables":
        """These variables, or if one has changed, a copy that calls them unknown from now on."""
        if not self.changed():
            return self
        void = copy.copy(self)
        void.unknown, void.has_changed_before = "reads a variable that has changed", True
        void._watched = {}
        return void

    @contextlib.contextmanager
    def unlogged(self) -> Iterator[None]:
        """A trace is no step, so it leaves no entry in the lists that the methods append to."""
        lengths = list(map(len, self.logs))
        try:
            yield
        finally:
            for log, length in zip(self.logs, lengths, strict=True):
                del log[length:]

    def _watch(
        self, holder: Any, name: str, read: Callable[[], Any], only_appended: bool = False
    ) -> None:
        value = read()
        self._watched[id(holder), name] = read, value
        if only_appended and type(value) is list:
            self.logs.append(value)
        else:
            self._value(name, value)

    def _attribute(self, owner: Any, name: str) -> None:
        if not isinstance(owner, type) and name in getattr(owner, "__dict__", ()):
            if type(vars(owner)[name]) is dict and _is_library(type(owner).__module__):
                # The library's own classes never write to a dict that they hold.
                return self._value(name, tuple(vars(owner)[name].items()))
            return self._watch(vars(owner), name, functools.partial(vars(owner).get, name))
        for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
            if cls not in Rule.__mro__ and name in vars(cls):
                self._watch(cls, name, functools.partial(vars(cls).get, name))

    def _value(self, name: str, value: Any) -> None:
        if isinstance(value, _CONSTANTS) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, types.FunctionType):
            self._function(name, value)
        elif isinstance(value, types.ModuleType):
            _require_library(value.__name__, name)
        elif isinstance(value, _NATIVE):
            _require_library(getattr(value, "__objclass__", value).__module__, name)
        elif isinstance(value, type | Rule) or _is_frozen(value):
            self._owners.append(value)
            self._attributes |= {"__call__", "__init__"} if _is_outside(value) else set()
            self._attributes |= {"__call__"} if callable(value) else set()
        else:
            for inner in _held_by(name, value):
                self._value(name, inner)

    def _function(self, name: str, function: types.FunctionType) -> None:
        if hasattr(function, "__wrapped__"):
            self._value(name, function.__wrapped__)
        module = function.__globals__.get("__name__", "")
        # Of our own functions only the names count, since a subclass may override such a method.
        if _is_library(module) and not module.startswith("functorch_optim."):
            return
        if module.startswith("functorch_optim._"):
            names = {name for code in _codes(function.__code__) for name in code.co_names}
            self._attributes |= names
            for helper in filter(inspect.isfunction, map(function.__globals__.get, names)):
                self._value(name, helper)
            return
        if vars(function).keys() - {"__wrapped__"}:
            raise _Unknown(f"reads {name!r}, whose attributes may change")
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._value(f"a default of {function.__name__}", default)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for code in _codes(function.__code__):
            for step, following in itertools.pairwise(dis.get_instructions(code)):
                self._instruction(step, following, function.__globals__, cells)

    def _instruction(
        self,
        step: dis.Instruction,
        following: dis.Instruction,
        namespace: dict[str, Any],
        cells: dict[str, types.CellType],
    ) -> None:
        opname, name = step.opname, step.argval
        outer = opname.endswith("_GLOBAL") or (opname.endswith("_DEREF") and name in cells)
        appended = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval == "append"
        if opname.startswith(("STORE_", "DELETE_")) and (outer or opname.endswith("_ATTR")):
            raise _Unknown(f"assigns to {name!r}")
        if opname == "IMPORT_NAME":
            _require_library(name, name)
        elif opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            if name.startswith("__") and name not in ("__name__", "__class__"):
                raise _Unknown(f"reads {name!r}, which may change")
            self._attributes.add(name)
        elif outer and opname.endswith("_DEREF"):
            self._watch(cells[name], name, functools.partial(_contents, cells[name]), appended)
        elif outer and (name in namespace or not _is_pure_builtin(name)):
            self._watch(namespace, name, functools.partial(namespace.get, name, _MISSING), appended)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _held_by(name: str, value: Any) -> tuple[Any, ...]:
    """The values inside an immutable container or wrapper."""
    if isinstance(value, tuple | frozenset):
        return tuple(value)
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return (value.fget,)
    raise _Unknown(f"reads {name!r}, which may change")


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The cell is not filled yet.
        return _MISSING


def _is_pure_builtin(name: str) -> bool:
    found = getattr(builtins, name, None)
    return found in _PURE_BUILTINS or (isinstance(found, type) and issubclass(found, Exception))


def _is_frozen(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and type(value).__dataclass_params__.frozen  # type: ignore[union-attr]


def _is_outside(value: Any) -> bool:
    """Whether this is a helper of the author's, which a hook may construct or call."""
    cls = value if isinstance(value, type) else type(value)
    return not (issubclass(cls, Rule) or _is_library(cls.__module__))


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _require_library(module: str | None, name: str) -> None:
    if not _is_library(module):
        raise _Unknown(f"uses {name!r}, which may have state of its own")
