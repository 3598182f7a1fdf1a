"""What would be slow or wrong only on a GPU, or on very many leaves, shown by counting."""

import sys
import types

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import functorch_optim as fo
from functorch_optim._engine import compiler
from functorch_optim._engine.engine import Engine
from functorch_optim._plan.plan import make_plan
from functorch_optim._trees.leaves import leaves_of


class Reads(TorchFunctionMode):
    """Counts the calls that would wait for a GPU. The rules call `item` only on a CPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in ("__bool__", "__float__", "tolist")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("build", [fo.soap, fo.galore])
def test_reads_for_branches_do_not_grow_with_the_leaves(build):
    def reads(layers):
        model = nn.Sequential(*[nn.Linear(4, 4, bias=False) for _ in range(layers)])
        optimizer = fo.Optimizer(model, build())
        model(torch.ones(4)).sum().backward()
        for _ in range(2):
            optimizer.step()
        with Reads() as counted:
            optimizer.step()
        return counted.count

    assert 0 < reads(2) == reads(20)


def test_the_work_of_a_sparse_step_is_linear_in_the_tables():
    def calls(count):
        tables = [nn.Parameter(torch.zeros(4, 4)) for _ in range(count)]
        optimizer, events = fo.optim.SparseAdam(tables), []
        for table in tables:
            table.grad = torch.ones(4, 4).to_sparse(1)
        optimizer.step()
        sys.setprofile(lambda *event: events.append(None))
        try:
            optimizer.step()
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(200) < 10 * calls(20)


def _compiled_bundles(*shapes):
    params = [torch.empty(shape, device="meta") for shape in shapes]
    return Engine(make_plan(fo.adamw(), leaves_of(params)), True, False).layout.bundles


@pytest.mark.parametrize("shape", [(50257, 1600), (1111, 1111), (50257, 768)])
def test_a_very_large_leaf_is_summed_by_many_thread_blocks_whatever_its_size(shape):
    (bundle,) = _compiled_bundles(shape)
    assert 16 <= bundle.slicing.width <= 128
    assert bundle.partials == [shape[0] * shape[1] / bundle.slicing.width]


def test_a_call_takes_no_more_leaves_than_torch_puts_into_a_launch(monkeypatch):
    monkeypatch.setattr(compiler, "inductor_options", lambda: list(compiler.OPTIONS))
    assert _compiled_bundles((1024, 1024))[0].side_by_side == 12
    monkeypatch.setattr(compiler, "inductor_options", lambda: ["combo_kernels"])  # torch 2.11
    assert _compiled_bundles((1024, 1024))[0].side_by_side == 8


class Copies(TorchDispatchMode):
    """Counts the launches of copies. CUDA takes a list in one only if it has one dtype."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name == "_foreach_copy_":
            self.count += 1 if len({x.dtype for x in args[1]}) == 1 else len(args[1])
        self.count += name in ("clone", "copy_")
        return func(*args, **(kwargs or {}))


def test_sam_keeps_the_buffers_in_two_copies_for_each_dtype():
    def launches(with_buffers):
        model = nn.Sequential(*[nn.BatchNorm1d(4) for _ in range(9)])
        given = model if with_buffers else model.parameters()
        optimizer = fo.Optimizer(given, fo.chain(fo.sam(), fo.sgd(0.1)))

        def closure():
            for param in model.parameters():
                param.grad = torch.ones_like(param)

        with Copies() as counted:
            for _ in range(2):
                counted.count = 0
                optimizer.step(closure)
        return counted.count

    assert launches(True) - launches(False) == 4


def test_sam_rewinds_the_accelerators_on_which_no_parameter_lies(monkeypatch):
    """So it is under CPU offload, and for the replicas of `DataParallel`."""
    generators, drawn = [torch.Generator().manual_seed(seed) for seed in range(2)], []
    cuda = types.SimpleNamespace(
        is_initialized=lambda: True,
        get_rng_state=lambda device: generators[device.index].get_state(),
        set_rng_state=lambda state, device: generators[device.index].set_state(state),
    )
    optimizer = fo.Optimizer([w := nn.Parameter(torch.ones(1))], fo.chain(fo.sam(), fo.sgd()))

    def closure():
        drawn.append([float(torch.rand((), generator=own)) for own in generators])
        w.grad = torch.ones(1)

    optimizer.step(closure)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "get_device_module", lambda device: cuda)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    for _ in range(2):
        optimizer.step(closure)
    assert drawn[0] != drawn[1]
    assert drawn[2] == drawn[3] != drawn[4] == drawn[5]
