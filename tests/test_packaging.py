"""The package as others get it: from a wheel or from git, beside only what it requires."""

import importlib.metadata
import pathlib
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile

import pytest
from packaging.requirements import Requirement

from .test_docs import ROOT, blocks

pytestmark = pytest.mark.xdist_group("packaging")
PACKAGE = ROOT / "functorch_optim"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the package as it is now, with its sdist and a wheel from that."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(PACKAGE, folder / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test", "--no-gpg-sign"]):
        subprocess.check_call([*git, *command], cwd=folder)
    subprocess.check_output([sys.executable, "-m", "build", "--no-isolation"], cwd=folder)
    return folder


def _with_dependencies(requirements):
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            distribution = importlib.metadata.distribution(requirement.name)
            yield distribution
            yield from _with_dependencies(distribution.requires or ())


def _bare_environment(folder):
    """A new environment. The requirements are linked into it, which saves downloading them."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    venv.create(folder, symlinks=True)
    site = pathlib.Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for distribution in _with_dependencies([*project["dependencies"], "setuptools"]):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    return folder / "bin" / "python"


EXTRAS = """
import importlib
for module in "config integrations.lightning integrations.transformers testing.strategies".split():
    try:
        importlib.import_module("functorch_optim." + module)
    except ImportError as error:
        extra = module.removeprefix("integrations.").partition(".")[0]
        print(f"functorch-optim[{extra}]" in str(error))
importlib.import_module("functorch_optim.testing").check_transformation(fo.sgd(0.1))
"""


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.slow
def test_the_readme_runs_without_a_compiler_and_a_missing_extra_is_named(source, tmp_path, origin):
    python = _bare_environment(tmp_path / "environment")
    target = next(source.glob("dist/*.whl")) if origin == "wheel" else f"git+{source.as_uri()}"
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.check_call([*pip, "install", "-q", "--no-index", "--no-build-isolation", target])
    script = "".join(blocks(ROOT / "README.md", "python")) + EXTRAS + "print(fo.__file__)"
    lines = subprocess.check_output(
        [python, "-I", "-c", script], cwd=tmp_path, env={"PATH": str(python.parent)}, text=True
    ).splitlines()
    assert lines[-5:-1] == ["True"] * 4
    assert lines[-1].startswith(str(tmp_path))


@pytest.mark.slow
def test_the_archives_are_complete(source):
    wanted = {
        str(path.relative_to(ROOT))
        for path in [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.pyi"), PACKAGE / "py.typed"]
    }
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert wanted <= set(wheel.namelist())
        metadata = wheel.read(next(n for n in wheel.namelist() if n.endswith("METADATA"))).decode()
    for line in (
        "Requires-Python: >=3.11",
        "Requires-Dist: torch>=2.11",
        "Provides-Extra: config",
        "Summary: JAX-style",
    ):
        assert line in metadata
    with tarfile.open(next(source.glob("dist/*.tar.gz"))) as sdist:
        assert wanted <= {name.partition("/")[2] for name in sdist.getnames()}


@pytest.mark.slow
def test_a_users_script_passes_strict_mypy():
    script = ROOT / "tests" / "typed_user.py"
    subprocess.check_call([sys.executable, "-m", "mypy", "--strict", script], cwd=ROOT)
