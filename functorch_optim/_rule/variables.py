"""What a rule's leaf hooks read besides their arguments, found from their bytecode.

A hook may be rerun, packed or compiled only if all that it reads is known. Constants and functions
qualify, because the engine can notice when their names are bound to something else. A list, a
config object or Python's `random` does not.
"""

import builtins
import dataclasses
import dis
import enum
import functools
import itertools
import numbers
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .rule import Rule
from .scalars import Unavailable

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
_MISSING = object()


class Unknown(Exception):
    """The hooks read or write something whose changes cannot be followed. The text says what."""


class Variables:
    """The outer variables of a rule's `measure` and `update_leaf`, with their values now.

    Making one raises `Unknown` if the list cannot be complete.
    """

    def __init__(self, rule: Rule) -> None:
        self.logs: list[list[Any]] = []  # lists that the hooks append to, and never read
        self._watched: list[tuple[Callable[[], Any], Any]] = []
        self._attributes = {"measure", "update_leaf"}
        self._owners: list[Any] = [rule]  # objects and classes of which attributes may be read
        self._visited: set[int] = set()
        done: set[tuple[int, str]] = set()
        while todo := [
            (owner, name)
            for owner, name in itertools.product(self._owners, sorted(self._attributes))
            if (id(owner), name) not in done
        ]:
            for owner, name in todo:
                done.add((id(owner), name))
                self._attribute(owner, name)

    def unchanged(self) -> bool:
        return all(read() is value for read, value in self._watched)

    def identity(self) -> tuple[Any, ...]:
        return tuple(
            [(type(value), value) for _, value in self._watched if type(value) is not list]
        )

    def _watch(self, name: str, read: Callable[[], Any], only_appended: bool = False) -> None:
        value = read()
        self._watched.append((read, value))
        if only_appended and type(value) is list:
            self.logs.append(value)
        else:
            self._value(name, value)

    def _attribute(self, owner: Any, name: str) -> None:
        if not isinstance(owner, type) and name in getattr(owner, "__dict__", ()):
            return self._watch(name, functools.partial(vars(owner).get, name))
        for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
            if cls not in Rule.__mro__ and name in vars(cls):
                self._watch(name, functools.partial(vars(cls).get, name))

    def _value(self, name: str, value: Any) -> None:
        if isinstance(value, _CONSTANTS) or id(value) in self._visited:
            return
        self._visited.add(id(value))
        if isinstance(value, types.FunctionType):
            self._function(name, value)
        elif isinstance(value, types.ModuleType):
            _require_library(value.__name__, name)
        elif isinstance(value, types.BuiltinFunctionType | types.MethodDescriptorType):
            _require_library(getattr(value, "__objclass__", value).__module__, name)
        elif isinstance(value, type) or _is_frozen(value):
            self._owners.append(value)
            self._attributes |= {"__call__", "__init__"} if _is_outside(value) else set()
        else:
            for inner in _held_by(name, value):
                self._value(name, inner)

    def _function(self, name: str, function: types.FunctionType) -> None:
        if hasattr(function, "__wrapped__"):
            self._value(name, function.__wrapped__)
        module = function.__globals__.get("__name__", "")
        # Our own are read too: a built-in rule's hook may call a method that a subclass overrides.
        if _is_library(module) and not module.startswith("functorch_optim."):
            return
        if module.startswith("functorch_optim._"):
            self._attributes |= set(function.__code__.co_names)
            return
        if vars(function).keys() - {"__wrapped__"}:
            raise Unknown(f"reads {name!r}, whose attributes may change")
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._value(f"a default of {function.__name__}", default)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for step, following in _instructions(function.__code__):
            self._instruction(step, following, function.__globals__, cells)

    def _instruction(
        self,
        step: dis.Instruction,
        following: dis.Instruction,
        namespace: dict[str, Any],
        cells: dict[str, types.CellType],
    ) -> None:
        kind, name = step.opname, step.argval
        outer = kind.endswith("_GLOBAL") or (kind.endswith("_DEREF") and name in cells)
        appended = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval == "append"
        if kind.startswith(("STORE_", "DELETE_")) and (outer or kind.endswith("_ATTR")):
            raise Unknown(f"assigns to {name!r}")
        if kind == "IMPORT_NAME":
            _require_library(name, name)
        elif kind in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            if name.startswith("__") and name not in ("__name__", "__class__"):
                raise Unknown(f"reads {name!r}, which may change")
            self._attributes.add(name)
        elif outer and kind.endswith("_DEREF"):
            self._watch(name, functools.partial(_contents, cells[name]), appended)
        elif outer and (name in namespace or not _is_pure_builtin(name)):
            self._watch(name, functools.partial(namespace.get, name, _MISSING), appended)


def _instructions(code: types.CodeType) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    """Each instruction with the next, those of nested functions and comprehensions too."""
    yield from itertools.pairwise(dis.get_instructions(code))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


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
    raise Unknown(f"reads {name!r}, which may change")


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not filled yet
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
        raise Unknown(f"uses {name!r}, which may have state of its own")
