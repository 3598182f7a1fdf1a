"""Gates, masks, averages, noise and compensation."""

import pytest
import torch

import functorch_optim as fo

from ..support import (
    COMPILED_ADAPTER,
    EAGER_FORMS,
    LARGE,
    Run,
    batch,
    cloned,
    close,
    headline,
    loss_of,
    network,
    random_params,
    same,
    trained,
    wavy,
)

SCHEDULED = fo.chain(fo.clip_by_global_norm(0.3), fo.adamw(fo.linear_schedule(0.1, 0.01, 4)))


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_three_batches_of_four_equal_one_of_twelve(form):
    model = network()

    def gradient(params, rows, t):
        data = [part[rows] for part in batch(t, 12)]
        return torch.func.grad(
            lambda w: loss_of(lambda x: torch.func.functional_call(model, w, x), data)
        )(params)

    params = dict(model.named_parameters())
    whole = trained(form, SCHEDULED, params, 4, lambda w, t: gradient(w, slice(12), t))
    thirds = trained(
        form,
        fo.multi_steps(SCHEDULED, 3),
        params,
        12,
        lambda w, t: gradient(w, slice(t % 3 * 4, t % 3 * 4 + 4), t // 3),
    )
    close(thirds, whole)


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_accumulation_counts_a_missing_gradient_as_zero_and_skips_a_leaf_with_none(form):
    params, one = random_params({"early": (2,), "never": (2,)}), torch.ones(2, dtype=torch.float64)
    tx = fo.multi_steps(fo.sgd(1.0, weight_decay=0.5), 2)
    moved = trained(form, tx, params, 2, lambda w, t: {"early": None if t else one, "never": None})
    close(moved, {"early": params["early"] / 2 - 0.5, "never": params["never"]})


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_sam_before_multi_steps_is_sam_on_each_micro_batch(form):
    params = random_params()
    moved = [
        trained("pure", fo.chain(fo.sam(0.3), fo.sgd(0.1)), params, 1, lambda w, _, t=t: wavy(w, t))
        for t in range(2)
    ]
    ours = trained(form, fo.chain(fo.sam(0.3), fo.multi_steps(fo.sgd(0.1), 2)), params, 2)
    close(ours, {key: (moved[0][key] + moved[1][key]) / 2 for key in params})


@pytest.mark.parametrize("form", [*EAGER_FORMS, COMPILED_ADAPTER])
@pytest.mark.parametrize(("bad", "bad_call"), [(torch.nan, 0), (torch.inf, 0), (-torch.inf, 1)])
@pytest.mark.usefixtures("separate_kernels")
def test_a_non_finite_step_is_skipped_whole_however_often(form, bad, bad_call):
    params, inner = random_params(), headline(fo.linear_schedule(0.1, 0.01, 4))
    run, calls = Run(form, fo.apply_if_finite(inner), params).step(times=2), []

    def spoiled(weights, t):
        grads = wavy(weights, t)
        if len(calls) % 2 == bad_call:
            grads["a.bias"][2] = bad
        calls.append(t)
        return grads

    before = cloned(run.params)
    same(run.step(spoiled, 30).params, before)
    assert run.metrics()["skipped_steps"] == 30
    run.t = 2
    close(run.step(times=3).params, trained("pure", inner, params, 5))


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_gates_nest(form):
    def spoiled(weights, t):  # steps 1 and 4 are extra
        return wavy(weights, t - (t > 1) - (t > 4)) if t not in (1, 4) else wavy(weights, torch.nan)

    inner, params = fo.multi_steps(SCHEDULED, 2), random_params()
    close(
        trained(form, fo.apply_if_finite(inner), params, 8, spoiled),
        trained("pure", inner, params, 6),
    )


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_masked_never_leaves_raw_gradients_as_updates(form):
    params, head = random_params(), fo.glob("head.*")
    with pytest.raises(ValueError, match=r"raw gradient.*fo\.freeze"):
        Run(form, fo.masked(fo.adam(), head), params)
    adam, sgd = trained(form, fo.adam(), params), trained(form, fo.sgd(), params)
    frozen = trained(form, fo.chain(fo.masked(fo.adam(), head), fo.freeze(~head)), params)
    close(frozen, {**params, "head.weight": adam["head.weight"]})
    both = trained(form, fo.chain(fo.masked(fo.adam(), head), fo.masked(fo.sgd(), ~head)), params)
    close(both, {**sgd, "head.weight": adam["head.weight"]})


def test_the_average_of_the_weights_follows_its_formula():
    tx, average = fo.chain(fo.adam(0.1), fo.average_weights(0.8)), random_params()
    pure, adapter = Run("pure", tx, average), Run("adapter", tx, average)
    for _ in range(5):
        average = {key: 0.8 * average[key] + 0.2 * w for key, w in pure.step().params.items()}
    close(pure.params, trained("pure", fo.adam(0.1), random_params(), 5))
    close(fo.eval_params(tx, pure.state, pure.params), average)
    training = cloned(adapter.step(times=5).params)
    adapter.optimizer.eval()
    close(adapter.params, average)
    with pytest.raises(ValueError, match=r"optimizer\.train\(\)"):
        adapter.step()
    for run in (adapter.resumed(), adapter):
        run.optimizer.train()
        same(run.params, training)


def _noise(seed=0, steps=1):
    tx, zeros = (
        fo.add_noise(4.0, 2.0, seed),
        {"a": torch.zeros(400, 500), "b": torch.zeros(400, 500)},
    )
    state = tx.init(zeros)
    for _ in range(steps):
        noise, state = tx.update(zeros, state)
    return noise


def test_noise_is_gaussian_with_the_papers_variance():
    before = torch.get_rng_state()
    first, third = _noise(), _noise(steps=3)
    draws = [first["a"] / 2, first["b"] / 2, third["a"] * 1.5, _noise(seed=1)["a"] / 2]
    draws = torch.stack([*draws, draws[0].roll(1), draws[0].roll(1, 0)]).flatten(1).double()
    # With 200,000 draws the standard error is 0.003, and 0.02 in the fourth moment.
    assert (draws.cov() - torch.eye(6)).abs().max() < 0.015
    assert draws.mean(1).abs().max() < 0.015
    assert ((draws**4).mean(1) - 3).abs().max() < 0.1
    same(torch.get_rng_state(), before)


def test_the_noises_seed_is_in_the_state():
    tx, zeros = fo.add_noise(4.0, 2.0), {"a": torch.zeros(400, 500), "b": torch.zeros(400, 500)}
    same(tx.update(zeros, {**tx.init(zeros), "noise_seed": torch.tensor(5)})[0], _noise(seed=5))


@pytest.mark.parametrize("form", [*EAGER_FORMS, COMPILED_ADAPTER])
@pytest.mark.usefixtures("separate_kernels")
def test_compensation_keeps_small_updates_to_bf16_weights(form):
    shapes = {"small": (3,), "large": LARGE} if "compiled" in form else {"small": (3,)}
    params = {key: torch.ones(shape, dtype=torch.bfloat16) for key, shape in shapes.items()}
    same(
        trained(form if form == "pure" else "step", fo.sgd(1e-4), params, 50, lambda w, t: params),
        params,
    )
    moved = trained(
        form, fo.chain(fo.sgd(1e-4), fo.compensate_rounding()), params, 1000, lambda w, t: params
    )
    same(moved, {key: torch.full_like(w, 0.9) for key, w in params.items()})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_plus_compensation_follow_the_exact_sum(dtype):
    start = {"w": torch.cat([torch.randn(500), torch.zeros(1), torch.randn(99) * 1e-6]).to(dtype)}
    grads = torch.randn(40, 600).to(dtype)
    run = Run("step", fo.chain(fo.sgd(1e-3), fo.compensate_rounding()), start).step(
        lambda w, t: {"w": grads[t]}, 40
    )
    exact = start["w"].double() - 1e-3 * grads.double().sum(0)
    close(run.params["w"].double() + run.state["compensation"]["w"], exact, 1e-7)


def test_a_nan_gradient_does_not_stop_lion_in_silence():
    moved = trained(
        "pure", fo.lion(0.1), {"w": torch.ones(1)}, 1, lambda w, t: {"w": w["w"] * torch.nan}
    )
    assert moved["w"].isnan().all()
