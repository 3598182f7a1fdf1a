"""Making pickles name public modules, so that the code behind those can move."""

import copyreg
import functools
import importlib
import inspect
from collections.abc import Mapping
from typing import Any


def publish(namespace: Mapping[str, Any]) -> None:
    """Make pickle name a public module's functions, and instances of its classes, by that module.

    A class keeps its `__module__`, because `inspect.getsource` looks for it there.
    """
    for value in map(namespace.get, namespace["__all__"]):
        if inspect.isfunction(value):
            value.__module__ = namespace["__name__"]
        elif isinstance(value, type):
            copyreg.pickle(value, functools.partial(_reduced, namespace["__name__"]))


def _reduced(module: str, instance: Any) -> Any:
    """The usual recipe for an instance, with a public name in the place of its class."""
    _, (cls, *arguments), *rest = instance.__reduce_ex__(2)
    return _new, (module, cls.__name__, *arguments), *rest


def _new(module: str, name: str, *arguments: Any) -> Any:
    cls = getattr(importlib.import_module(module), name)
    return cls.__new__(cls, *arguments)


_new.__module__ = "functorch_optim.pinned"
