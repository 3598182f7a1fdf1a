"""The time of the first steps, each measured in a new process."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

from .contenders import Problem, adapter
from .shapes import WORKLOADS, small_tensors

SHAPES = {**WORKLOADS, "small10000": lambda: small_tensors(5000)}
YARDSTICK = "torch.compile of one multiplication"


def cold_and_warm(workload: str, device: str) -> tuple[float, float]:
    """Seconds for construction and three steps: with empty compiler caches, and with full ones."""
    command = [sys.executable, "-m", __name__, workload, device, str(torch.get_num_threads())]
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled header under the temporary folder, whatever its cache is.
        empty = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder}
        cold, *warm = (float(subprocess.check_output(command, env=empty)) for _ in range(4))
    return cold, statistics.median(warm)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[3]))
    name, device = sys.argv[1:3]
    problem = Problem({"w": (1 << 20,)} if name == YARDSTICK else SHAPES[name](), device)
    start = time.perf_counter()
    if name == YARDSTICK:
        step = functools.partial(torch.compile(lambda x: x * 2), problem.weights["w"])
    else:
        step = adapter(problem)
    for _ in range(3):
        step()
    torch.get_device_module(problem.device).synchronize()
    print(time.perf_counter() - start)
