"""What NCCL, CUDA and MPS demand, on stand-ins."""

import contextlib
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import functorch_optim as fo
from functorch_optim._adapter import agreement
from functorch_optim._adapter.state.adapter import AdapterState
from functorch_optim._engine import compiler

from ..support import network


@pytest.fixture
def mesh():
    """Two ranks, of which only this one exists. Its collectives do nothing."""
    dist.init_process_group("fake", store=FakeStore(), world_size=2, rank=0)
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


def offload(mesh, monkeypatch):
    """Give the mesh a device that differs from the shards', as a GPU does from the host."""
    monkeypatch.setattr(torch, "cpu:0", torch.cpu, raising=False)
    monkeypatch.setattr(type(mesh), "device_type", "cpu:0")


class OnlyOnTheMeshsDevice(TorchFunctionMode):
    """Counts the collectives, and fails one unless its tensor has just been moved there."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.collectives, self.moves = 0, 0
        for module in (dist, _functional_collectives):
            monkeypatch.setattr(module, "all_reduce", self._counted(module.all_reduce))

    def _counted(self, collective):
        def counted(*args, **kwargs):
            assert self.moves, "NCCL takes no tensor on the CPU."
            self.collectives, self.moves = self.collectives + 1, 0
            return collective(*args, **kwargs)

        return counted

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.moves += any(isinstance(x, str) and x == "cpu:0" for x in args)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("act", ["make state", "save owned state"])
def test_offloaded_tensors_are_moved_before_a_collective(mesh, monkeypatch, act):
    model = fully_shard(nn.Sequential(*[nn.Linear(4, 4, bias=False) for _ in "ab"]), mesh=mesh)
    optimizer = fo.Optimizer(model, fo.adamw() if act == "make state" else fo.adafactor())
    if act == "save owned state":
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
    offload(mesh, monkeypatch)
    with OnlyOnTheMeshsDevice(monkeypatch) as checked:
        get_optimizer_state_dict(model, optimizer)
    assert checked.collectives


class Stream(torch.cpu.Stream):
    """Knows the work that is sure to be complete when its next operation begins."""

    def __init__(self, *args, **kwargs):
        self.done = set()

    def wait_stream(self, other):
        self.done |= other.done


def test_a_step_in_backward_waits_for_each_gradients_stream_and_they_for_it(monkeypatch):
    model, step = network(), AdapterState.step
    streams = {name: Stream() for name, _ in model.named_parameters()}
    for name, param in model.named_parameters():

        def on_its_stream(_, name=name):
            monkeypatch.setattr(torch.cpu, "_current_stream", streams[name])
            streams[name].done.add(name)

        param.register_post_accumulate_grad_hook(on_its_stream)

    def checked(self, optimizer, extras, partial):
        done = torch.cpu.current_stream().done
        taken = {name for name, flag in zip(streams, partial.leaves, strict=True) if flag}
        assert taken <= done
        done |= {f"step of {name}" for name in taken}
        step(self, optimizer, extras, partial=partial)

    monkeypatch.setattr(AdapterState, "step", checked)
    monkeypatch.setattr("functorch_optim._adapter.in_backward.BUCKETS", 2)
    optimizer = fo.Optimizer(model, fo.adam(), step_in_backward=True)
    model(torch.ones(4).double()).sum().backward()
    assert all(f"step of {name}" in stream.done for name, stream in streams.items())
    optimizer.step()


def test_a_step_in_backward_waits_for_the_copy_of_an_offloaded_gradient(mesh, monkeypatch):
    model, events = fully_shard(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), mesh=mesh), []
    optimizer = fo.Optimizer(model, fo.adam(), step_in_backward=True)
    monkeypatch.setattr(torch.cpu, "synchronize", lambda: events.append("wait"))
    monkeypatch.setattr(AdapterState, "step", lambda *args, **kwargs: events.append("step"))
    loss = model(torch.ones(4)).sum()
    offload(mesh, monkeypatch)
    loss.backward()
    assert optimizer and events and events == ["wait", "step"] * (len(events) // 2)


def test_objects_are_gathered_on_the_parameters_device(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "device_index", contextlib.nullcontext)
    on_a_gpu = type("OnAGpu", (), {"device": torch.device("cuda", 3)})
    with agreement.on_device_of([{"params": [torch.zeros(1), on_a_gpu]}]) as index:
        assert index == 3


def _step_with_a_product(model, inputs, **options):
    optimizer = fo.Optimizer(model, fo.sophia(1e-3), **options)

    def closure():
        optimizer.zero_grad()
        (loss := model(inputs).square().mean()).backward()
        return loss

    optimizer.step(closure)


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
def test_sophia_reduces_only_contiguous_tensors(monkeypatch):
    reduced = []
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 5, 3))
    model = nn.parallel.DistributedDataParallel(layers)
    monkeypatch.setattr(dist, "all_reduce", lambda x, **_: reduced.append(x.is_contiguous()))
    _step_with_a_product(model, torch.randn(2, 3, 8, 8))
    assert len(reduced) >= 4 and all(reduced)


def test_cudnn_is_off_only_in_the_pass_that_is_differentiated_twice(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    model, seen = nn.LSTM(3, 4), []
    model.register_forward_hook(lambda *call: seen.append(torch.backends.cudnn.enabled))
    model.register_forward_hook(lambda _, __, outputs: outputs[0])
    _step_with_a_product(model, torch.randn(5, 3))
    assert seen == [True, False] and torch.backends.cudnn.enabled


class ProductsPrecisions(TorchFunctionMode):
    """Notes the precision that CUDA would use for each product of two matrices."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("matmul", "__matmul__", "tensordot") and args[1].ndim > 1:
            self.seen.add(torch.backends.cuda.matmul.fp32_precision)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "allow",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
@pytest.mark.parametrize("tx", [fo.shampoo(precondition_frequency=1), fo.scale_by_lbfgs()])
def test_tf32_is_off_where_it_would_spoil_an_update(tx, allow):
    backends, w = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul), torch.randn(4, 4)
    before = [backend.fp32_precision for backend in backends]
    try:
        allow()
        with ProductsPrecisions() as products:
            tx.update(w, tx.init(w), w)
        assert (products.seen, backends[0].fp32_precision) == ({"ieee"}, "tf32")
    finally:
        torch.set_float32_matmul_precision("highest")
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


def test_the_generator_of_mps_is_rewound_under_a_transform(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: generator)
    monkeypatch.setattr(torch.mps, "is_initialized", lambda: True, raising=False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)

    def squared(x):
        return fo.unroll(lambda w, _, x: (w * x, None), torch.ones(()), args=(x,), length=2)[0]

    assert torch.func.grad(squared)(torch.tensor(3.0)) == 6


def test_a_scripts_cuda_graphs_do_not_reach_our_kernels():
    assert compiler.OPTIONS["triton.cudagraphs"] is False
    assert "triton.cudagraphs" in compiler.inductor_options()


def test_the_pure_update_reads_a_rules_branches_once_for_all_leaves(monkeypatch):
    tx, reads = fo.shampoo(), []
    params = {str(i): torch.ones(2, 2) for i in range(5)}
    state = tx.init(params)
    tx.update(params, state, params)
    for name in ("__bool__", "item", "tolist"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, f=read: reads.append(f) or f(x))
    tx.update(params, state, params)
    assert [read.__name__ for read in reads if read.__name__ != "item"] == ["tolist"]
