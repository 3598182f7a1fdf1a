"""The uncompiled ways of large leaves, against the pure update."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import functorch_optim as fo
from benchmarks.contenders import chain
from benchmarks.shapes import gpt2
from functorch_optim._engine.leaf_sums import gathers, leaf_sums

from ..catalogue import covering, runnable
from ..support import (
    Operations,
    Run,
    close,
    headline,
    random_params,
    same,
    sometimes_absent,
    trained,
    wavy,
)

SHAPES = {
    "0.weight": (50, 45),
    "1.weight": (4, 3, 2, 2),
    "2.weight": (4, 6),
    "0.bias": (9,),
    "1.bias": (3,),
}


def _params(dtype=torch.float64):
    params = random_params(SHAPES, dtype)
    params["1.weight"] = params["1.weight"].contiguous(memory_format=torch.channels_last)
    return params


@pytest.mark.parametrize("name", covering())
@pytest.mark.usefixtures("unpacked")
@pytest.mark.sampled(4)
def test_every_rule_gives_the_pure_update(name):
    tx, params = runnable(name), _params()
    expected = Run("pure", tx, params).step(sometimes_absent, 7)
    run = Run("step", tx, params).step(sometimes_absent, 7)
    close(run.params, expected.params)
    close(run.state, expected.state)


@pytest.mark.parametrize(
    "tx",
    [
        headline(),
        fo.chain(fo.clip_by_global_norm(1.0), fo.nadam(0.01), fo.compensate_rounding()),
        fo.apply_if_finite(fo.lamb(0.01)),
    ],
)
@pytest.mark.usefixtures("unpacked")
def test_half_precision_weights_keep_float32_moments(tx):
    params = _params(torch.bfloat16)
    grads = wavy(params, 0)
    runs = [Run(form, tx, params).step(lambda w, t: grads, 3) for form in ("step", "pure")]
    close(runs[0].params, runs[1].params, 2**-7)  # one rounding may fall the other way
    for key in ("exp_avg", "exp_avg_sq"):
        assert {moment.dtype for moment in runs[0].state[key].values()} == {torch.float32}
        close(runs[0].state[key], runs[1].state[key], 1e-6)


@pytest.mark.usefixtures("unpacked")
def test_leaves_keep_their_own_counts_and_rates():
    rates = {name: 0.01 * (1 + i % 2) for i, name in enumerate(SHAPES)}
    for tx in (fo.nadam(rates), fo.adamw(rates)):
        runs = [Run(form, tx, _params()).step(times=2) for form in ("step", "pure")]
        for run in runs:
            run.state["step"]["2.weight"].fill_(40)
        close(runs[0].step(times=2).params, runs[1].step(times=2).params)


@pytest.mark.usefixtures("unpacked")
def test_a_gradient_that_is_not_finite_closes_a_gate_for_its_sums_too():
    tx = fo.apply_if_finite(fo.chain(fo.clip_by_global_norm(1.0), fo.lamb(0.01)))

    def gradient(weights, t):
        return {name: grad / (t != 1) for name, grad in wavy(weights, t).items()}

    close(*[trained(form, tx, _params(), 3, gradient) for form in ("step", "pure")])


@pytest.mark.parametrize("form", ["step", "adapter"])
@pytest.mark.parametrize("last", [fo.adamw(0.01), fo.lamb(0.01), fo.sgd(0.1, weight_decay=0.1)])
@pytest.mark.usefixtures("unpacked")
def test_sam_leaves_its_offset_to_the_last_kernel(form, last):
    tx = fo.chain(fo.sam(0.5), last)
    for gradient in (wavy, sometimes_absent):
        close(*[trained(way, tx, _params(), 4, gradient) for way in (form, "pure")])


@pytest.mark.usefixtures("unpacked")
def test_sam_restores_bit_for_bit_whether_the_step_is_made_or_refused():
    params = _params(torch.float32)
    tx = fo.chain(fo.sam(100.0), fo.trace(0.9), fo.sparse_adam(0.0))
    run = Run("adapter", tx, params).step(times=2)
    same(run.params, params)
    calls = []

    def closure():
        calls.append(None)
        for name, grad in wavy(run.params, 0).items():
            run.named[name].grad = grad.to_sparse() if calls[1:] and name == "0.bias" else grad

    with pytest.raises(ValueError, match="sparse"):
        run.optimizer.step(closure)
    same(run.params, params)


def test_a_stale_gradient_of_a_resized_parameter_is_refused():
    w = torch.nn.Parameter(torch.ones(4))
    w.grad = torch.ones(4)
    w.data = torch.ones(4000)
    with pytest.raises(ValueError, match="Clear it after resizing"):
        fo.Optimizer([w], fo.adamw()).step()
    same(w.detach(), torch.ones(4000))


def _operations_on_meta(tx, dtype=torch.float32):
    named = {
        name: torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"))
        for name, shape in gpt2().items()
    }
    for param in named.values():
        param.grad = torch.empty_like(param)
    optimizer = fo.Optimizer(named.items(), tx)
    for _ in range(2):
        with Operations() as seen:
            optimizer.step()
    return seen


def test_clip_and_adamw_on_gpt2_ask_a_gpu_for_at_most_100_operations():
    seen = _operations_on_meta(chain("adamw"))
    assert "_fused_adamw_" in seen.names
    assert len(seen.names) + len(seen.views) <= 100


def test_other_chains_take_a_gpus_leaves_in_batches():
    names = _operations_on_meta(fo.chain(fo.clip_by_global_norm(1.0), fo.rmsprop())).names
    assert len([name for name in names if not name.startswith("_foreach")]) < 59  # its large pieces


@hypothesis.given(st.lists(st.sampled_from([0, 1, 2, 64, 65, 5000]), max_size=6), st.randoms())
def test_sums_for_each_leaf_keep_an_infinity_to_its_own_leaf(counts, random):
    owners = random.sample(range(8), len(counts))
    terms = torch.rand(2, sum(counts), dtype=torch.float64)
    terms[0, :1] = torch.inf
    expected = torch.zeros(2, 8, dtype=torch.float64)
    for owner, run in zip(owners, terms.split(counts, 1) if counts else (), strict=True):
        expected[:, owner] = run.sum(1)
    close(
        leaf_sums(terms, gathers(list(zip(owners, counts, strict=True)), 8, terms.device)), expected
    )
