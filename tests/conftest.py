import math
import os

import hypothesis
import pytest
import torch

from functorch_optim._engine import blocks, compiler, layout, script
from functorch_optim._engine.backends import compiled as backend

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "thorough", hypothesis.settings.get_profile("seeded"), max_examples=200
)
hypothesis.settings.load_profile("seeded")

# Two workers whose threads spin for each other are many times slower than one thread each.
# The variable reaches subprocesses, and keeps Lightning's launcher from raising the number again.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def float64():
    """torch.optim keeps some scalars in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def separate_kernels(monkeypatch):
    """Compile a small tree as a large one is compiled, with kernels that all tests share.

    To spare the compiler, a call takes one leaf, and the scalar work stays uncompiled.
    """
    monkeypatch.setattr(layout, "ONE_GRAPH_BLOCKS", 0)
    monkeypatch.setattr(layout, "LEAVES_A_CALL", 1)
    monkeypatch.setattr(script, "COMPILED_FROM", math.inf)


@pytest.fixture(params=["cpu", "as_on_a_gpu"])
def unpacked(request, monkeypatch):
    """Small leaves go the way of large ones, in slices too: a CPU's way, and then a GPU's."""
    for name in ("PACK_BELOW", "PACK_BELOW_ON_GPU"):
        monkeypatch.setattr(layout, name, 8)
    for name in ("EAGER_SLICE", "TORCH_FUSED_SLICE", "SMALLEST_BATCH"):
        monkeypatch.setattr(layout, name, 1024)
    if request.param == "as_on_a_gpu":
        monkeypatch.setattr(blocks, "is_cpu", lambda device: False)


@pytest.fixture
def graphs(monkeypatch):
    """A list that grows by one for each graph that is compiled, from empty caches."""
    compiled, inductor = [], compiler.inductor
    backend.compiled_kernel.cache_clear()
    monkeypatch.setattr(script, "_shared", {})
    monkeypatch.setattr(compiler, "inductor", lambda *args: compiled.append(1) or inductor(*args))
    return compiled
