"""Real DeepSpeed and torchtitan on two ranks, against torch.optim in the same framework."""

import os
import pathlib
import sys

import pytest

from ..engine.ranks import check, launch, selected
from . import frameworks_worker

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]
INSTALLED = pathlib.Path(sys.prefix) / "frameworks"


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    assert INSTALLED.is_dir(), "`make test-full` installs the frameworks."
    folder = tmp_path_factory.mktemp("frameworks")
    launch(
        frameworks_worker,
        2,
        folder,
        {case["name"] for case in selected(request)},
        PYTHONPATH=str(INSTALLED),
        PATH=f"{INSTALLED / 'bin'}{os.pathsep}{os.environ['PATH']}",  # DeepSpeed needs ninja.
        DS_ACCELERATOR="cpu",
        TORCH_EXTENSIONS_DIR=str(folder / "extensions"),
        TRITON_CACHE_DIR=str(folder / "triton"),
    )
    return folder


@pytest.mark.parametrize("name", frameworks_worker.SCENARIOS)
def test_on_both_ranks(outcomes, name):
    check(outcomes, name, 2)
