import math
import os

import hypothesis
import pytest
import torch

from functorch_optim._engine import blocks, compiler, scalar_code, sizing
from functorch_optim._engine.backends import compiled as backend
from functorch_optim._native import platform

from .support import compile_with_inductor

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


@pytest.fixture(autouse=True)
def _compile_with_inductor(request):
    if request.node.get_closest_marker("as_shipped"):
        yield
        return
    with compile_with_inductor():
        yield


@pytest.fixture
def float64():
    """torch.optim keeps some scalars in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def without_native(monkeypatch):
    """A CPU takes torch's operations and Inductor, as on a platform without the native step."""
    monkeypatch.setattr(platform, "target", lambda: None)


@pytest.fixture
def separate_kernels(monkeypatch):
    """To spare the compiler, a call takes one leaf, and the scalar work stays uncompiled."""
    monkeypatch.setattr(sizing, "LEAVES_A_LAUNCH", 1)
    monkeypatch.setattr(scalar_code, "COMPILED_FROM", math.inf)


@pytest.fixture(params=["native", "without_native", "as_on_a_gpu"])
def unpacked(request, monkeypatch):
    """Small leaves go the way of large ones, in slices too, on each kind of device."""
    monkeypatch.setattr(sizing, "PACK_BELOW", 8)
    for name in ("EAGER_SLICE", "FUSED_SLICE", "SMALLEST_BATCH"):
        monkeypatch.setattr(sizing, name, 1024)
    if request.param == "without_native":
        request.getfixturevalue("without_native")
    if request.param == "as_on_a_gpu":
        monkeypatch.setattr(blocks, "is_cpu", lambda device: False)


@pytest.fixture
def graphs(monkeypatch):
    """A list that grows by one for each graph that Inductor compiles, from empty caches."""
    compiled, inductor = [], compiler.inductor
    backend.compiled_kernel.cache_clear()
    monkeypatch.setattr(scalar_code, "_shared", {})
    monkeypatch.setattr(compiler, "inductor", lambda *args: compiled.append(1) or inductor(*args))
    return compiled
