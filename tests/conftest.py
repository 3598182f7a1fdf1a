import hypothesis
import pytest
import torch

from functorch_optim._compat import guards
from functorch_optim._engine import layout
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
torch.set_num_threads(1)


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
    """Compile a small tree as a large one is compiled, with kernels that all tests share."""
    monkeypatch.setattr(layout, "ONE_GRAPH_BLOCKS", 0)


@pytest.fixture
def graphs(monkeypatch):
    """A list that grows by one for each graph that is compiled, from empty caches."""
    compiled, inductor = [], guards.inductor
    monkeypatch.setattr(backend, "_kernels", {})
    monkeypatch.setattr(guards, "inductor", lambda *args: compiled.append(1) or inductor(*args))
    return compiled
