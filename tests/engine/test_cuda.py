"""The engine on a GPU. All of this is skipped where there is none."""

import contextlib

import pytest
import torch

import functorch_optim as fo
from functorch_optim._engine.layout import PACK_BELOW_ON_GPU

from ..catalogue import NAMES, covering, runnable
from ..support import (
    Run,
    batch,
    close,
    headline,
    loss_of,
    network,
    random_params,
    same,
    trained,
    wavy,
    weights,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SHAPES = {"0.weight": (5, 3), "0.bias": (5,), "1.weight": (PACK_BELOW_ON_GPU // 128 + 1, 128)}
IN_PLACE = ["step", "adapter", "compiled step", "compiled adapter"]
SCHEDULE = fo.cosine_decay_schedule(0.01, 20)


def on_gpu(params):
    return {name: w.cuda() for name, w in params.items()}


def on_cpu(params):
    return {name: w.cpu() for name, w in params.items()}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.usefixtures("separate_kernels")
def test_the_gpu_equals_the_cpu(name):
    tx, params = runnable(name), random_params(SHAPES)
    for form in ["pure", "step", "adapter"] + ["compiled adapter"] * (name in covering()):
        close(on_cpu(trained(form, tx, on_gpu(params))), trained("pure", tx, params))


@pytest.mark.parametrize("form", IN_PLACE)
def test_a_step_never_waits_for_the_gpu_and_resumes(form):
    params, tx = (
        on_gpu(random_params(SHAPES, torch.float32)),
        fo.apply_if_finite(headline(SCHEDULE)),
    )
    run = Run(form, tx, params).step(times=2)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        run.step(times=2)
    same(run.resumed().step(times=2).params, trained(form, tx, params, 6))


@pytest.mark.parametrize("form", IN_PLACE)
@pytest.mark.parametrize("rate", ["schedule", "tensor"])
def test_a_cuda_graph_captures_a_step(form, rate):
    params, lr = on_gpu(random_params(SHAPES)), torch.tensor(0.01, device="cuda")
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(SCHEDULE if rate == "schedule" else lr))
    grads, graph, stream = wavy(params, 0), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    captured, plain = Run(form, tx, params), Run("pure", tx, params).step(lambda w, t: grads, 3)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        captured.step(lambda w, t: grads, 3)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        captured.step(lambda w, t: grads)
    for _ in range(4):
        lr.mul_(0.5)
        graph.replay()
        plain.step(lambda w, t: grads)
    close(captured.params, plain.params)


def test_sam_replays_the_gpus_dropout_under_float16():
    model, masks = network(torch.nn.Dropout(), dtype=torch.float32).cuda(), []
    model[1].register_forward_hook(lambda _, __, output: masks.append(output == 0))
    scaler, before = torch.amp.GradScaler("cuda", init_scale=8.0), weights(model)
    updater = fo.Updater(model, fo.Optimizer(model, headline()), grad_scaler=scaler)
    with torch.autocast("cuda", torch.float16):
        updater.apply(lambda: loss_of(model, [part.cuda() for part in batch(dtype=torch.float32)]))
    same(masks[0], masks[1])
    assert not torch.equal(weights(model)[0], before[0])
