"""Two gloo ranks against one process. The scenarios are in `distributed_worker.py`."""

import os
import pathlib
import subprocess
import sys

import pytest

from ..catalogue import OPTIMIZERS
from .distributed_worker import ELEMENTWISE, SCENARIOS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("distributed")]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("ranks"), pathlib.Path(__file__).parents[2]
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.engine.distributed_worker"]
    ranks = [
        subprocess.Popen([*command, str(rank), folder], cwd=root, env=loopback) for rank in range(2)
    ]
    try:
        for rank in ranks:
            rank.wait(600)
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_both_ranks(outcomes, name):
    for rank in range(2):
        outcome = (outcomes / f"{name}.{rank}").read_text()
        assert outcome == "ok", outcome


def test_only_rules_that_need_whole_matrices_cannot_be_sharded():
    assert set(OPTIMIZERS) - set(ELEMENTWISE) == {"adafactor", "muon"}
