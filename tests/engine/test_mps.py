"""Apple's GPUs, on stand-ins: meta tensors with MPS's scalars, and torch's table of operators."""

import functools
import importlib.resources
import sys

import optree
import pytest
import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

import functorch_optim as fo
from functorch_optim._engine import layout
from functorch_optim._rule import numerics

from ..catalogue import covering, runnable
from ..support import Run

SHAPES = {"0.weight": (512, 256), "1.weight": (4, 3), "0.bias": (4,)}
_EVERYWHERE = ("MPS", "CompositeExplicitAutograd", "CompositeImplicitAutograd")


@functools.cache
def _operators():
    path = importlib.resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_bytes(), yaml.CSafeLoader)
    return {entry["func"].partition("(")[0]: entry for entry in entries}


def mps_has(name):
    entry = _operators()[name]
    backends = " ".join(entry.get("dispatch", ()))
    if any(backend in backends for backend in _EVERYWHERE):
        return True
    return mps_has(entry["structured_delegate"]) if "structured_delegate" in entry else not backends


def _leaves(kwargs):
    return (kwargs or {}).get("device") == torch.device("cpu")


class OnTheDevice(TorchDispatchMode):
    """Notes the operators and the dtypes that meet the device, and the copies that do not wait."""

    def __init__(self):
        super().__init__()
        self.names, self.dtypes, self.asynchronous = set(), set(), False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default and args[0].is_meta and _leaves(kwargs):
            return torch.zeros(args[0].shape, dtype=args[0].dtype)  # A meta tensor has no values.
        result = func(*args, **(kwargs or {}))
        leaves = optree.tree_leaves((args, kwargs, result))
        there = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_meta]
        if there and func.namespace == "aten":
            self.names.add(func.name().removeprefix("aten::"))
            self.dtypes |= {tensor.dtype for tensor in there}
            copies = func is torch.ops.aten.copy_.default and args[2:] == (True,)
            self.asynchronous |= copies or bool((kwargs or {}).get("non_blocking"))
        return result


@pytest.fixture
def like_mps(monkeypatch):
    real = numerics.scalar_dtype

    def scalar_dtype(device):
        return real(torch.device("mps") if device.type == "meta" else device)

    for name, module in list(sys.modules.items()):
        if name.startswith("functorch_optim.") and vars(module).get("scalar_dtype") is real:
            monkeypatch.setattr(module, "scalar_dtype", scalar_dtype)
    monkeypatch.setattr(layout, "fused_stages", lambda *arguments: None)


def test_the_table_tells_an_operator_that_mps_lacks():
    assert mps_has("add.Tensor") and not mps_has("segment_reduce")


@pytest.mark.parametrize("name", covering())
@pytest.mark.usefixtures("like_mps")
@pytest.mark.slow
def test_a_step_needs_no_float64_no_missing_operator_and_no_asynchronous_copy(name):
    params = {key: torch.empty(shape, device="meta") for key, shape in SHAPES.items()}
    tx = fo.chain(fo.scale(torch.tensor(1.0, dtype=torch.float64)), fo.named("x", runnable(name)))
    with OnTheDevice() as seen:
        for form in ("pure", "adapter"):
            Run(form, tx, params).step(lambda w, t: params).step(
                lambda w, t: {**params, "0.bias": None}
            )
    assert torch.float64 not in seen.dtypes and not seen.asynchronous
    # Before torch 2.14, GaLore needs the fallback to the CPU, as the manual says.
    missing = {operator for operator in seen.names if not mps_has(operator)}
    assert missing <= ({"_linalg_svd"} if name == "galore" else set())
