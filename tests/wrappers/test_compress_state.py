"""`compress_state`: its bytes, its error against exact state, and its checkpoints."""

import dataclasses
import hashlib

import optree
import pytest
import torch
from torch import nn

import functorch_optim as fo
from benchmarks.six_bytes import eager_peak
from functorch_optim.testing import check_transformation

from ..catalogue import OPTIMIZERS, in_six_bytes, runnable
from ..support import (
    EAGER_FORMS,
    LARGE,
    Run,
    close,
    random_params,
    same,
    sometimes_absent,
    through_a_file,
    trained,
)

both_formats = pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16], ids=str)
SHAPES = {"0.weight": (5, 64), "0.bias": (70,), "gain": ()}


def of_any_layout(dtype=torch.float64):
    """Leaves in whole blocks, with a ragged end, transposed, channels_last and with gaps."""
    shapes = {"a": (40, 64), "b": (41, 57), "c": (30, 70), "d": (4, 8, 3, 3), "e": (9, 20)}
    params = random_params({**shapes, "f": (5,), "g": ()}, dtype)
    params["d"] = params["d"].contiguous(memory_format=torch.channels_last)
    return {**params, "c": params["c"].t(), "e": params["e"][:, ::2]}


def steps_of(tx, grads):
    """The updates of the last step."""
    weights = torch.zeros(4096)
    step, state = fo.make_step(tx), tx.init(weights)
    for grad in grads:
        weights, state = step(grad, state, weights.zero_())
    return weights


@pytest.mark.parametrize(
    ("build", "dtype", "most"),
    [
        (fo.adamw, torch.int8, 2.15),
        (fo.adamw, torch.bfloat16, 4.02),
        (fo.lion, torch.int8, 1.1),
        (fo.ademamix, torch.int8, 3.25),
    ],
)
def test_bytes_a_value(build, dtype, most):
    model = nn.Sequential(nn.Linear(100, 300), nn.LayerNorm(300), nn.Conv2d(64, 64, 3)).bfloat16()
    optimizer = fo.Optimizer(model, in_six_bytes(build(1e-3), dtype))
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()
    held = optree.tree_leaves(optimizer.state_dict()["state"])
    assert sum(t.nbytes for t in held) <= most * sum(p.numel() for p in model.parameters())


@pytest.mark.slow
def test_uncompiled_int8_peaks_below_three_bytes_a_value_with_its_state():
    assert 2.1 < eager_peak("cpu") <= 3


@pytest.mark.slow
@both_formats
@pytest.mark.parametrize("factor", [0.2, 5])
def test_a_slow_second_moment_decays_and_grows(dtype, factor):
    grads = torch.randn(3500, 4096) * torch.tensor([1.0] * 500 + [factor] * 3000)[:, None]
    exact, ours = (
        steps_of(tx, grads) for tx in (fo.adam(1.0), fo.compress_state(fo.adam(1.0), dtype))
    )
    assert float(ours.abs().mean() / exact.abs().mean()) == pytest.approx(1, abs=0.02)
    assert (ours - exact).norm() < 0.1 * exact.norm()


@both_formats
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_an_outlier_neither_blows_up_nor_stalls_its_neighbours(dtype, noise):
    grads = 1 + noise * torch.randn(300, 4096)
    grads[:, ::64] *= 1000
    exact, ours = (
        steps_of(tx, grads) for tx in (fo.adam(1.0), fo.compress_state(fo.adam(1.0), dtype))
    )
    ratios = (ours / exact)[exact.abs() > 0.3]
    assert len(ratios) > 3000 and ratios.min() > 0.5 and ratios.max() < 2


@pytest.mark.parametrize("factor", [1e5, 1e7, 1e12])
def test_beyond_a_blocks_range_the_neighbours_step_no_faster(factor):
    grads = 1 + torch.randn(100, 4096)
    grads[:, ::64] *= factor
    exact, ours = (
        steps_of(tx, grads) for tx in (fo.adam(1.0), fo.compress_state(fo.adam(1.0), torch.int8))
    )
    assert ours.abs().max() < 2 * exact.abs().max() and ours.abs().mean() < 1.1 * exact.abs().mean()
    assert factor > 1e5 or ours.abs().mean() > 0.5 * exact.abs().mean()


@both_formats
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sampled(6)
def test_every_optimizer_keeps_the_contract_and_stays_near_exact(name, dtype):
    tx, params = fo.compress_state(runnable(name), dtype), random_params(SHAPES)
    check_transformation(tx, params, steps=4)
    exact, ours = (trained("step", each, params, 5) for each in (runnable(name), tx))
    error, moved = (fo.global_norm([x[k] - exact[k] for k in exact]) for x in (ours, params))
    assert error < 0.1 * moved


@both_formats
@pytest.mark.usefixtures("unpacked")
@pytest.mark.slow
def test_blocks_and_draws_follow_the_flattened_order_in_any_layout(dtype):
    tx = fo.chain(fo.clip_by_block_rms(0.5), fo.compress_state(fo.lamb(0.01), dtype))
    check_transformation(tx, of_any_layout(), steps=4)
    contiguous = {name: w.contiguous() for name, w in of_any_layout().items()}
    close(trained("step", tx, of_any_layout(), 3), trained("step", tx, contiguous, 3))


@pytest.mark.parametrize(("dtype", "ragged"), [(torch.int8, 1), (torch.bfloat16, 0)], ids=str)
@pytest.mark.usefixtures("separate_kernels")
@pytest.mark.slow
def test_six_bytes_when_compiled(dtype, ragged):
    tx = in_six_bytes(fo.adamw(2.0**-7), dtype)
    shapes = {"0.weight": (LARGE[0], LARGE[1] + ragged), "0.bias": (70,), "1.bias": (200,)}
    params = random_params(shapes, torch.bfloat16)

    def grads(_, t):  # of the first weights, so that one rounding does not feed the next
        return sometimes_absent(params, t)

    expected = Run("pure", tx, params).step(grads, 4)
    run = Run("compiled step", tx, params).step(grads, 2)
    twin = run.resumed().step(grads, 2)
    same((twin.params, twin.state), (run.step(grads, 2).params, run.state))
    # A last digit of float32 now and then decides a rounding the other way.
    leaves = [optree.tree_leaves((each.params, each.state)) for each in (run, expected)]
    for ours, theirs in zip(*leaves, strict=True):
        assert (ours != theirs).float().mean() < 0.001


@both_formats
def test_a_skipped_step_and_a_missing_gradient_leave_the_state_bit_for_bit(dtype):
    tx = fo.apply_if_finite(fo.compress_state(fo.adam(), dtype))
    for form in ("pure", "step"):
        run = Run(form, tx, random_params(SHAPES)).step(times=2)
        before = {k: v for k, v in run.checkpoint()["state"].items() if "exp_avg" in k}
        run.step(lambda params, t: {k: w * torch.nan for k, w in params.items()})
        run.step(lambda params, t: dict.fromkeys(params))
        same({key: run.checkpoint()["state"][key] for key in before}, before)


@fo.traceable
@dataclasses.dataclass(frozen=True)
class late_copy(fo.Rule):
    """Its copy begins as zeros, and reaches a second entry only a step later."""

    branches: bool = False

    def init_leaf(self, param):
        zeros = {key: torch.zeros_like(param) for key in ("last", "older", "mean")}
        return {**zeros, "hits": torch.zeros_like(param, dtype=torch.int32)}

    def update_leaf(self, grad, state, param, s):
        weight = 0.2 if self.branches and grad.sum() > 1e9 else 0.1
        mean = state["mean"] + (grad - state["mean"]) * weight
        return mean, {"last": param, "older": state["last"], "mean": mean}


@pytest.mark.parametrize(
    ("tx", "exact"),
    [
        (fo.prodigy(), {"first_params"}),
        (fo.schedule_free_adamw(), {"z"}),
        (fo.asgd(), {"ax"}),
        (fo.lookahead(fo.adam()), {"slow_params"}),
        (
            fo.chain(fo.adam(), fo.average_weights(), fo.compensate_rounding()),
            {"average", "compensation"},
        ),
        (fo.rmsprop(centered=True), {"square_avg", "grad_avg"}),
        (fo.novograd(0.1, weight_decay=0.1), set()),
        (fo.adafactor(), {"row_var", "col_var"}),
        (late_copy(), {"last", "older", "hits"}),
        (late_copy(branches=True), {"last", "older", "hits"}),
    ],
)
def test_what_would_not_survive_stays_exact(tx, exact):
    state = fo.compress_state(tx, torch.bfloat16).init({"w": torch.ones(4, 64)})
    held = {key: own["w"] for key, own in state.items() if isinstance(own, dict) and own["w"].ndim}
    assert {key for key, tensor in held.items() if tensor.dtype != torch.bfloat16} == exact


def plain_momentum():
    def init(params):
        return {"mean": optree.tree_map(torch.zeros_like, params), "first": params, "count": 0}

    def update(updates, state, params):
        mean = optree.tree_map(lambda m, g: 0.9 * m + g, state["mean"], updates)
        return mean, {**state, "mean": mean, "count": state["count"] + 1}

    return fo.chain(fo.GradientTransformation(init, update), fo.scale_by_learning_rate(0.01))


@both_formats
@pytest.mark.parametrize("build", [plain_momentum, lambda: fo.chain(late_copy(), fo.sgd(0.01))])
def test_users_stages_are_compressed_unchanged(build, dtype):
    tx, params = fo.compress_state(build(), dtype), random_params(SHAPES)
    check_transformation(tx, params, steps=4)
    held = Run("pure", tx, params).step().checkpoint()["state"]
    narrow = [key for key, value in held.items() if getattr(value, "dtype", None) == dtype]
    assert len(narrow) == 2 and all("mean" in key for key in narrow)
    close(trained("pure", tx, params), trained("pure", build(), params), 0.01)


def test_masks_nest_and_describe_shows_the_bytes():
    inner = fo.compress_state(fo.adam(), torch.int8, mask=fo.glob("hidden"))
    tx = fo.compress_state(inner, torch.bfloat16, mask=~fo.glob("embed"))
    params = {name: torch.zeros(10, 64) for name in ("embed", "hidden", "head")}
    size = sum(t.nbytes for t in optree.tree_leaves(tx.init(params)) if t.ndim)
    assert size == 640 * (8 + 2.125 + 4)
    assert fo.describe(tx, params).states == (
        "state of scale_by_adam: 9,040 bytes, 4.71 a value; exp_avg, exp_avg_sq in bfloat16; "
        "exp_avg, exp_avg_sq in int8",
    )


@pytest.mark.parametrize("form", EAGER_FORMS[1:])
@pytest.mark.parametrize("build", [lambda: fo.adamw(0.01, amsgrad=True), plain_momentum])
def test_a_checkpoint_loads_into_any_other_format(form, build):
    chains = [build(), in_six_bytes(build()), in_six_bytes(build(), torch.bfloat16)]
    params = random_params(SHAPES)
    expected = trained(form, build(), params, 6)
    for saver in chains:
        saved = Run(form, saver, params).step(times=4)
        for tx in chains:
            run = Run(form, tx, saved.params).load(saved.checkpoint(), 4).step(times=2)
            close(run.params, expected, 4e-3)
            native = Run(form, tx, params).step().checkpoint()["state"]
            forms = [
                optree.tree_map(lambda x: getattr(x, "dtype", None), state)
                for state in (run.checkpoint()["state"], native)
            ]
            assert forms[0] == forms[1]


@both_formats
def test_torchs_checkpoint_loads_and_an_entry_may_be_set_by_torchs_key(dtype):
    params = [nn.Parameter(torch.randn(3, 64)) for _ in range(2)]
    theirs = torch.optim.AdamW(params[:1], 0.01)
    ours = fo.Optimizer(params[1:], in_six_bytes(fo.adamw(), dtype))
    for _ in range(5):
        params[0].grad = torch.randn(3, 64)
        theirs.step()
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    for _ in range(2):
        for param, optimizer in zip(params, (theirs, ours), strict=True):
            param.data.zero_()
            param.grad = torch.zeros(3, 64)
            optimizer.step()
            optimizer.state[param]["exp_avg"] = torch.ones(3, 64)
        assert (params[1] - params[0]).norm() < 0.04 * params[0].norm()


def test_codes_without_their_scales_are_refused():
    run = Run("adapter", in_six_bytes(fo.adamw()), random_params(SHAPES)).step()
    checkpoint = run.checkpoint()
    del checkpoint["state"][0]["exp_avg_scales"]
    with pytest.raises(ValueError, match="lacks 'exp_avg_scales'"):
        run.load(checkpoint, 1)


@pytest.mark.parametrize("dtype", [torch.float16, "int8", None])
def test_another_dtype_is_refused(dtype):
    with pytest.raises(ValueError, match=r"must be torch\.bfloat16 or torch\.int8"):
        fo.compress_state(fo.adam(), dtype)


def test_a_large_leaf_begins_in_slices_as_a_small_one_does(monkeypatch):
    tx = fo.compress_state(
        fo.chain(fo.adagrad(initial_accumulator_value=0.1), fo.average_weights()), torch.int8
    )
    expected = tx.init(of_any_layout())
    monkeypatch.setattr("functorch_optim._precision.formats._SLICE", 128)
    same(tx.init(of_any_layout()), expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sampled(4)
def test_beside_a_much_larger_gradient_no_element_steps_much_too_far(name):
    def largest_step(tx):
        torch.manual_seed(0)
        w = torch.full((2, 32), 0.1)
        state, largest = tx.init(w), 0.0
        for _ in range(40):
            grads = torch.randn(2, 32) * 1e-3
            grads[0, 0] *= 1e7
            updates, state = tx.update(grads, state, w)
            largest = max(largest, float(updates.flatten()[1:].abs().max()))
        return largest

    tx = runnable(name)
    assert largest_step(fo.compress_state(tx, torch.int8)) < 2.5 * largest_step(tx)


def dyadic(t):
    """Blocks with and without signs, of many sizes and ranges. Halving one rounds nothing."""
    n = torch.arange(64 * 400 + 7)
    block = n // 64
    signs = torch.where(block // 10 % 2 == 0, 1, 1 - 2 * ((n * 7 + t) % 3 == 0).int())
    exponents = (n * (block % 7)) % (block % 23 + 1) + block % 40
    return (signs * ((n * 2654435761 + t * 40503) % 4093) / 2**exponents).bfloat16()


@pytest.mark.parametrize("form", ["pure", "step"])
@pytest.mark.parametrize(
    ("dtype", "digest"), [(torch.int8, "8c5e1ce7290f022c"), (torch.bfloat16, "6b8f4665a43376e5")]
)
def test_the_stored_bits_are_those_that_release_6bd563d_wrote(form, dtype, digest):
    tx = fo.chain(fo.compress_state(fo.trace(0.5), dtype), fo.scale(-1.0), fo.stochastic_rounding())
    run = Run(form, tx, {"w": dyadic(9)}).step(lambda _, t: {"w": dyadic(t)}, 4)
    stored = [x.reshape(-1).view(torch.uint8) for x in optree.tree_leaves((run.params, run.state))]
    assert hashlib.sha256(torch.cat(stored).numpy()).hexdigest()[:16] == digest
