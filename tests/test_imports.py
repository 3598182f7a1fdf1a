"""The folders stand on one another in the order that docs/architecture.md gives."""

import ast
import importlib.util
import re

import pytest

from .test_docs import ROOT

PACKAGE = ROOT / "functorch_optim"
_FOLDERS = (ROOT / "docs/architecture.md").read_text("utf-8").split("\n## ")[1]
_TABLE = re.findall(r"^\| `(\w+)/` \|", _FOLDERS, re.M)
# `tx.init` and `tx.update` are methods of the base class, and the step is built on that class.
UPWARD = {("_rule/transformation.py", "_step")}


def _imported(path):
    """The folders of the package from which a file imports, at its top or inside a function."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{base}.{alias.name}" for alias in node.names]
    parts = [name.split(".") for name in names]
    return {(*part, "the package")[1] for part in parts if part[0] == PACKAGE.name}


def test_the_manual_lists_every_folder():
    assert sorted(_TABLE) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))


@pytest.mark.parametrize("folder", [name for name in _TABLE if name.startswith("_")])
def test_a_private_folder_imports_only_those_before_it(folder):
    allowed = set(_TABLE[: _TABLE.index(folder) + 1])
    for path in (PACKAGE / folder).rglob("*.py"):
        file = path.relative_to(PACKAGE).as_posix()
        assert {(file, name) for name in _imported(path) - allowed} <= UPWARD


def test_the_engine_and_the_adapter_know_no_particular_transformation():
    for folder in ("_engine", "_adapter"):
        files = [path for path in (PACKAGE / folder).rglob("*.py") if path.name != "torch_fused.py"]
        imported = {name for path in files for name in _imported(path)}
        assert "_step" in imported
        assert not imported & {"_wrappers", "_schedules", "_transforms"}


def test_no_code_reads_bytecode_or_asks_who_called_it():
    tricks = re.compile(r"import dis\b|currentframe|_getframe|cell_contents|inspect\.stack")
    files = list(PACKAGE.rglob("*.py"))
    assert files and not [path for path in files if tricks.search(path.read_text("utf-8"))]
