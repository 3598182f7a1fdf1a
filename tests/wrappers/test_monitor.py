"""`monitor`, against norms that are taken by hand around torch's own step."""

import math

import pytest
import torch
from torch import nn

import functorch_optim as fo

from ..support import (
    EAGER_FORMS,
    FORMS,
    Run,
    batch,
    cloned,
    close,
    headline,
    loss_of,
    network,
    random_params,
    same,
    sometimes_absent,
    torch_trained,
    trained,
    wavy,
)

PARAMS = random_params()
CLIPPED = fo.chain(fo.clip_by_global_norm(0.5), fo.adamw(0.1))


def by_hand(before, grads, after):
    norms = {}
    for name, weights in before.items():
        norms[f"grad/{name}"] = grads[name].norm()
        norms[f"update/{name}"] = (after[name] - weights).norm()
        norms[f"weight/{name}"] = weights.norm()
        norms[f"ratio/{name}"] = norms[f"update/{name}"] / weights.norm()
    return norms


def torchs_weights(steps):
    def clip(named):
        nn.utils.clip_grad_norm_(named.values(), 0.5)

    return torch_trained(lambda w: torch.optim.AdamW(w.values(), 0.1), PARAMS, steps, wavy, clip)


def first_nonfinite(run):
    times = {name: float(run.metrics()[f"first_nonfinite/{name}"]) for name in run.params}
    return {name: time for name, time in times.items() if time}


@pytest.mark.parametrize("form", FORMS[:-1])
@pytest.mark.parametrize(("every", "last_report"), [(1, 5), (2, 4), (9, 1)])
def test_it_reports_the_norms_of_torchs_step(form, every, last_report):
    run = Run(form, fo.monitor(CLIPPED, every), PARAMS).step(times=3).resumed().step(times=2)
    before = torchs_weights(last_report - 1)
    expected = by_hand(before, wavy(before, last_report - 1), torchs_weights(last_report))
    close({key: run.metrics()[key] for key in expected}, expected)
    close(run.params, torchs_weights(5))
    assert first_nonfinite(run) == {}


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize(
    "tx",
    [
        headline(),
        fo.skip_spikes(fo.chain(CLIPPED, fo.stochastic_rounding())),
        fo.multi_steps(fo.chain(CLIPPED, fo.average_weights()), 2),
        fo.chain(fo.freeze(fo.glob("gain")), fo.compress_state(fo.lion(0.01), torch.int8)),
        fo.partition(
            {
                "muon": (fo.min_ndim(2), fo.chain(fo.muon(0.1), fo.stochastic_rounding())),
                "rest": (None, fo.chain(fo.sgd(0.1), fo.compensate_rounding())),
            }
        ),
    ],
    ids=["sam", "a gate", "accumulation", "int8", "parts"],
)
def test_it_changes_no_update(form, tx):
    params = random_params(dtype=torch.bfloat16)
    same(*[trained(form, each, params, 6, sometimes_absent) for each in (fo.monitor(tx), tx)])


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_the_first_gradient_that_was_not_finite_shows_after_the_clip_has_spread_it(form, fault):
    def faulty(params, t):
        grads = wavy(params, t)
        return {**grads, "a.bias": grads["a.bias"] * (fault if t == 2 else 1)}

    run = Run(form, fo.monitor(CLIPPED, every=5), PARAMS).step(faulty, 10)
    times = first_nonfinite(run)
    assert times.pop("a.bias") == 3
    assert times.keys() == PARAMS.keys() - {"a.bias"} and min(times.values()) > 3


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_an_update_that_was_not_finite_comes_before_the_gradients_that_it_spoils(form):
    def coupled(params, t):
        total = sum(w.sum() for w in params.values())
        return {name: w * 0 + total * (name != "gain") for name, w in params.items()}

    run = Run(form, fo.monitor(fo.adam(0.1, eps=0.0)), PARAMS).step(coupled, 3)
    assert first_nonfinite(run) == {**dict.fromkeys(PARAMS, 2), "gain": 1.5}


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_a_skipped_step_shows_its_gradients_and_no_update(form):
    run = Run(form, fo.monitor(fo.apply_if_finite(CLIPPED)), PARAMS).step()
    run.step(lambda w, t: {**wavy(w, t), "gain": w["gain"] * math.inf})
    metrics = run.metrics()
    assert [name for name in PARAMS if not metrics[f"grad/{name}"].isfinite()] == ["gain"]
    assert [float(metrics[f"update/{name}"]) for name in PARAMS] == [0] * 4
    assert first_nonfinite(run) == {"gain": 2}


def test_it_follows_steps_in_the_backward_pass():
    model = network()
    optimizer = fo.Optimizer(model, fo.monitor(fo.adamw(0.1)), step_in_backward=True)
    twin = network()
    loss_of(twin, batch()).backward()
    before = cloned(dict(model.named_parameters()))
    loss_of(model, batch()).backward()
    optimizer.step()
    grads = {name: param.grad for name, param in twin.named_parameters()}
    expected = by_hand(before, grads, cloned(dict(model.named_parameters())))
    close({key: optimizer.metrics()[key] for key in expected}, expected)


def test_under_dp_sgd_it_sees_only_the_noisy_gradient():
    private = fo.dpsgd(1.0, l2_norm_clip=1.0, noise_multiplier=1.0, seed=0)
    tx, params = fo.monitor(private), {"w": torch.ones(3)}
    updates, state = tx.update({"w": torch.ones(4, 3)}, tx.init(params), params)
    close(fo.metrics(state)["grad/w"].float(), updates["w"].norm(), 1e-6)


@pytest.mark.parametrize("form", FORMS[1:3])
@pytest.mark.usefixtures("unpacked")
def test_a_profiler_shows_each_pass_with_its_stages_and_changes_no_result(form):
    run = Run(form, CLIPPED, PARAMS).step(times=2)
    with torch.profiler.profile(acc_events=True) as profile:
        run.step()
    assert [event.name for event in profile.events() if "functorch_optim." in event.name] == [
        "functorch_optim.measure: clip_by_global_norm",
        "functorch_optim.finish: clip_by_global_norm, scale_by_adam, add_decayed_weights, "
        "scale_by_learning_rate",
    ]
    same(run.step().params, trained(form, CLIPPED, PARAMS, 4))
