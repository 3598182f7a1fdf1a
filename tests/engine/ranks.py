"""Running a module's scenarios in several gloo processes, and reading how each ended."""

import datetime
import functools
import os
import pathlib
import subprocess
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from functorch_optim._engine import sizing

from ..support import compile_with_inductor


def selected(request):
    """The parameters of the tests in this run that use the fixture which asks."""
    tests = request.session.items
    return [test.callspec.params for test in tests if request.fixturename in test.fixturenames]


def launch(worker, ranks, folder, names, **variables):
    root = pathlib.Path(__file__).parents[2]
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", worker.__name__, folder, str(ranks)]
    processes = [
        subprocess.Popen([*command, str(rank), *names], cwd=root, env=loopback | variables)
        for rank in range(ranks)
    ]
    try:
        for process in processes:
            process.wait(600)
    finally:
        for process in processes:
            process.kill()


def serve(scenarios):
    """What each process of `launch` does."""
    folder, (ranks, rank) = pathlib.Path(sys.argv[1]), map(int, sys.argv[2:4])
    torch.set_num_threads(1)
    sizing.LEAVES_A_LAUNCH = 1
    compile_with_inductor().start()
    dist.init_process_group(
        "gloo", f"file://{folder}/rendezvous{ranks}", datetime.timedelta(minutes=3), ranks, rank
    )
    by_itself()
    for name in [name for name in scenarios if name in sys.argv[4:]]:
        try:
            scenarios[name](folder / name)
            outcome = "ok"
        except (Exception, pytest.fail.Exception):
            outcome = traceback.format_exc()
        (folder / f"{name}.{ranks}.{rank}").write_text(outcome)
    dist.destroy_process_group()


@functools.cache
def by_itself():
    """A process group that holds only this rank. All ranks must ask for it together at first."""
    return dist.new_subgroups(1)[0]


def check(folder, name, ranks):
    for rank in range(ranks):
        outcome = (folder / f"{name}.{ranks}.{rank}").read_text()
        assert outcome == "ok", outcome


def whole_of(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()
