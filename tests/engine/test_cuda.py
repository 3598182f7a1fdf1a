"""The engine on a GPU. All of this is skipped where there is none.

`make gpu-report` runs this file alone, so it must need no conftest and no plugin.
"""

import contextlib
import os

import pytest
import torch

import functorch_optim as fo
from functorch_optim._engine import sizing
from functorch_optim.testing import check_transformation

from ..catalogue import EVERYTHING, NAMES, covering, in_six_bytes, runnable
from ..support import (
    Run,
    batch,
    close,
    headline,
    loss_of,
    network,
    random_params,
    same,
    sometimes_absent,
    trained,
    wavy,
    weights,
)

DEVICE = torch.device(os.environ.get("FUNCTORCH_OPTIM_TEST_DEVICE", "cuda"))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not torch.get_device_module(DEVICE).is_available(), reason="needs a CUDA device"
    ),
]
only_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="has no meaning on a CPU")
ROWS = sizing.PACK_BELOW // 128
SHAPES = {"0.weight": (5, 3), "0.bias": (5,), "1.weight": (ROWS + 1, 128), "2.weight": (128, ROWS)}
IN_PLACE = ["step", "adapter", "compiled step", "compiled adapter"]
SCHEDULE = fo.cosine_decay_schedule(0.01, 20)


def on_gpu(params):
    return {name: w.to(DEVICE) for name, w in params.items()}


def on_cpu(params):
    return {name: w.cpu() for name, w in params.items()}


def _without_galore(names):
    """A singular vector's sign differs between libraries, and GaLore's moments depend on it."""
    return [name for name in names if "galore" not in name]


def test_galore_equals_the_cpu_until_its_second_decomposition():
    tx, params = fo.galore(0.01, rank=1), random_params(SHAPES)
    close(on_cpu(trained("adapter", tx, on_gpu(params))), trained("pure", tx, params))


@pytest.mark.parametrize("name", _without_galore(NAMES))
def test_the_gpu_equals_the_cpu(name):
    tx, params = runnable(name), random_params(SHAPES)
    expected = trained("pure", tx, params, 4, sometimes_absent)
    for form in ("pure", "step", "adapter"):
        close(on_cpu(trained(form, tx, on_gpu(params), 4, sometimes_absent)), expected)


@pytest.mark.parametrize("name", _without_galore(covering()))
def test_every_rule_compiled_equals_the_cpu(name):
    tx, params = runnable(name), random_params(SHAPES)
    close(on_cpu(trained("compiled adapter", tx, on_gpu(params))), trained("pure", tx, params))


@pytest.mark.parametrize("name", sorted(set(EVERYTHING) - set(NAMES)))
def test_a_stage_that_needs_more_than_gradients_keeps_the_contract(name):
    check_transformation(runnable(name), on_gpu(random_params({"weight": (5, 3), "bias": (5,)})))


def test_sparse_and_complex_gradients_equal_the_cpu():
    def gradient(params, t):
        return {name: (w + t).sin().to_sparse(1) for name, w in params.items()}

    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.sparse_adam(0.1))
    params = {name: w * (1 + 2j) if "0" in name else w for name, w in random_params(SHAPES).items()}
    for form in ("pure", "adapter"):
        ours = trained(form, tx, on_gpu(params), 3, gradient)
        close(on_cpu(ours), trained("pure", tx, params, 3, gradient))


def _fixed(params):
    """Gradients that rounding cannot change, far enough from 0 for Adam's ratio to be stable."""
    grads = {name: g + g.sign() for name, g in wavy(params, 0).items()}
    return lambda weights, t: {k: g.to(weights[k].device) for k, g in grads.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "last",
    [
        fo.adamw(SCHEDULE, amsgrad=True, mask=fo.min_ndim(2)),
        fo.adam(0.01, weight_decay=0.01, maximize=True),
        fo.sgd(SCHEDULE, momentum=0.9, nesterov=True, weight_decay=0.1),
        fo.adagrad(SCHEDULE, lr_decay=0.1),
    ],
)
def test_torchs_fused_kernels_give_the_pure_update(last, dtype):
    tx, params = fo.chain(fo.clip_by_global_norm(400.0), last), random_params(SHAPES, dtype)
    stepped = trained("adapter", tx, on_gpu(params), 3, _fixed(params))
    expected = trained("pure", tx, params, 3, _fixed(params))
    close(on_cpu(stepped), expected, 1e-5 if dtype == torch.float32 else 3 * 2**-7)


def test_a_compiled_step_with_sam_gives_the_pure_update():
    tx, params = fo.apply_if_finite(headline(SCHEDULE)), random_params(SHAPES, torch.float32)
    stepped = trained("compiled adapter", tx, on_gpu(params), 3, _fixed(params))
    close(on_cpu(stepped), trained("pure", tx, params, 3, _fixed(params)), 1e-5)


def test_a_small_model_as_one_graph_gives_the_pure_update(monkeypatch):
    monkeypatch.undo()
    tx, params = headline(SCHEDULE), random_params(dtype=torch.float32)
    assert "the whole step" in str(fo.describe(tx, on_gpu(params), compile=True))
    stepped = trained("compiled adapter", tx, on_gpu(params), 3, _fixed(params))
    close(on_cpu(stepped), trained("pure", tx, params, 3, _fixed(params)), 1e-5)


@only_cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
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


def _captured(step):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        step()
    return graph


@only_cuda
@pytest.mark.parametrize("form", IN_PLACE)
@pytest.mark.parametrize("rate", ["schedule", "tensor"])
def test_a_cuda_graph_captures_a_step(form, rate):
    params, lr = on_gpu(random_params(SHAPES, torch.float32)), torch.tensor(0.01, device=DEVICE)
    tx = headline(SCHEDULE if rate == "schedule" else lr)
    gradient, captured = _fixed(params), Run(form, tx, params)
    plain = Run("pure", tx, params).step(gradient, 3)
    graph = _captured(lambda: captured.step(gradient))
    for _ in range(4):
        lr.mul_(0.5)
        graph.replay()
        plain.step(gradient)
    close(captured.params, plain.params, 1e-5)


@only_cuda
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_step_that_replays_could_not_repeat_says_so():
    params = on_gpu(random_params(SHAPES))
    gradient, run = _fixed(params), Run("step", fo.chain(fo.sam(every=2), fo.adam()), params)
    with pytest.raises(RuntimeError, match="cannot be captured"):
        _captured(lambda: run.step(gradient))


@only_cuda
def test_sam_replays_the_gpus_dropout_under_float16():
    model, masks = network(torch.nn.Dropout(), dtype=torch.float32).cuda(), []
    model[1].register_forward_hook(lambda _, __, output: masks.append(output == 0))
    scaler, before = torch.amp.GradScaler("cuda", init_scale=8.0), weights(model)
    updater = fo.Updater(model, fo.Optimizer(model, headline()), grad_scaler=scaler)
    with torch.autocast("cuda", torch.float16):
        updater.apply(lambda: loss_of(model, [part.cuda() for part in batch(dtype=torch.float32)]))
    same(masks[0], masks[1])
    assert not torch.equal(weights(model)[0], before[0])


@pytest.mark.parametrize("form", ["adapter", "compiled adapter"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16], ids=str)
def test_six_bytes_draw_the_bits_that_a_cpu_draws(form, dtype):
    tx, params = in_six_bytes(fo.adamw(0.01), dtype), random_params(SHAPES, torch.bfloat16)
    expected, found = trained("pure", tx, params, 3), on_cpu(trained(form, tx, on_gpu(params), 3))
    differing = sum(int((found[name] != expected[name]).sum()) for name in params)
    assert differing < 0.005 * sum(w.numel() for w in params.values())
