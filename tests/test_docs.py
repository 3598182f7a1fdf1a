"""The README, the manual and the notebooks run, and the reference lists every public name."""

import ast
import dataclasses
import doctest
import inspect
import pathlib
import re

import nbclient
import nbformat
import optree
import pytest
import torch
import yaml

import functorch_optim as fo
from functorch_optim import config, optim, testing
from functorch_optim.integrations import lightning, transformers
from functorch_optim.testing import strategies

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.stem == "tutorial"))  # It compiles.
        for page in PAGES
        if blocks(page, "python")
    ],
    ids=lambda p: p.name,
)
@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
@pytest.mark.filterwarnings("ignore:.*LeafSpec.*:FutureWarning", "ignore:.*pin_memory")
@pytest.mark.usefixtures("separate_kernels")
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), {"__name__": __name__})


@pytest.mark.parametrize(
    "text", [text for page in PAGES for text in blocks(page, "yaml")], ids=lambda text: text[:20]
)
def test_each_config_in_the_manual_builds(text):
    tx = config.from_config(yaml.safe_load(text), epochs=100, steps_per_epoch=100)
    assert isinstance(tx, fo.GradientTransformation)


def _public_names():
    modules = [fo, config, config.dlk, config.genforce, config.openocr, lightning, transformers]
    modules += [testing, strategies, optim, fo.tree, fo.projections]
    found = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def test_the_reference_lists_every_public_name_once():
    text = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/reference/*.md"))
    assert sorted(re.findall(r"^::: (\S+)", text, re.M)) == sorted(_public_names())


def _documented():
    """Public functions and classes, and the public methods that those define."""
    found = {}
    for name, value in _public_names().items():
        if inspect.isfunction(value) or inspect.isclass(value):
            found[name] = value
        # A rule's hooks are described once, in `Rule`, and a framework's by the framework.
        if inspect.isclass(value) and "integrations" not in name and not _is_a_rule(value):
            own = {key: f for key, f in vars(value).items() if inspect.isfunction(f)}
            found |= {f"{name}.{key}": f for key, f in own.items() if not key.startswith("_")}
    return found


def _is_a_rule(cls):
    return issubclass(cls, fo.Rule | fo.TreeRule) and cls not in (fo.Rule, fo.TreeRule)


def test_every_public_function_says_what_each_argument_means():
    for name, value in _documented().items():
        assert value.__doc__, name
        if value is transformers.SAMTrainer or ".optim." in name:  # they have another's arguments
            continue
        section = inspect.getdoc(value).partition("Args:\n")[2].partition("\n\n")[0]
        described = set(re.findall(r"^    \**(\w+):", section, re.M))
        assert described == set(inspect.signature(value).parameters) - {"self"}, name


def test_every_class_says_what_it_is():
    for path in (ROOT / "functorch_optim").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            assert not isinstance(node, ast.ClassDef) or ast.get_docstring(node), node.name


@pytest.mark.parametrize(
    "name", [n for n, v in _documented().items() if ">>>" in (v.__doc__ or "")]
)
def test_a_docstrings_example_runs(name):
    names = {"fo": fo, "torch": torch, "optree": optree, "dataclasses": dataclasses}
    text = inspect.getdoc(_documented()[name])
    example = doctest.DocTestParser().get_doctest(
        text, names | {"__name__": __name__}, name, None, 0
    )
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_notebook_is_stored_with_its_plots_and_runs_shortened(path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not any(output.get("name") == "stderr" for output in outputs)
    monkeypatch.setenv("SHORT_NOTEBOOKS", "1")
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": path.parent}}).execute()
