"""Finding what a pickle names in a private module that has moved, or is gone.

The first release's pickles name private modules throughout. In any release, so does a class that
is pickled by itself. Such a module is imported as an empty one, which looks its names up.
"""

import functools
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "functorch_optim"
_RENAMED = {"Plain": "PlainFunctions"}
# An optimizer of the first release held these two. `pickles.optimizer_attributes` reads them.
_RETIRED = {
    "Runner": lambda tx, module, compiled: (tx, module, compiled),
    "Passes": lambda runner: None,
}


def _find(former_module: str, name: str) -> Any:
    """The public object of this name, or else the private one, wherever it is defined now."""
    if name in _RETIRED:
        return _RETIRED[name]
    name = _RENAMED.get(name, name)
    package = sys.modules[_PACKAGE]
    if name in package.__all__:
        return getattr(package, name)
    definitions = {}
    for path, module in list(sys.modules.items()):
        if path.startswith(f"{_PACKAGE}."):
            value = vars(module).get(name)
            if getattr(value, "__module__", None) == path:
                definitions[_file_of(path)] = value
    if not definitions:
        raise AttributeError(f"module {former_module!r} has no attribute {name!r}")
    # Where several files define the name, the one that has kept its own name is meant.
    return definitions.get(_file_of(former_module), next(iter(definitions.values())))


def _file_of(module: str) -> str:
    return module.rpartition(".")[2]


class _FormerModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Python asks it last, so it gets only the modules that have no file."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_private = fullname.startswith(f"{_PACKAGE}._") and "__" not in fullname
        may_be_a_folder = fullname.count(".") == 1
        return ModuleSpec(fullname, self, is_package=may_be_a_folder) if is_private else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_find, module.__name__)


def find_former_modules() -> None:
    """Call this once the package has all its public names."""
    sys.meta_path.append(_FormerModules())
