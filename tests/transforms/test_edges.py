"""Spikes, leaves that stand still, and the rate that is reported."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

import functorch_optim as fo

from ..catalogue import OPTIMIZERS, runnable
from ..support import (
    COMPILED_STEP,
    EAGER_FORMS,
    FORMS,
    Run,
    close,
    random_params,
    torch_trained,
    trained,
    wavy,
)


def _spike(params, t):
    return {"w": torch.tensor([[3e19 if t == 1 else 1.0, 1.0], [-1.0, 0.5]]).to(params["w"])}


# Adafactor averages the squares themselves, which overflow in torch too.
@pytest.mark.parametrize("name", sorted(set(OPTIMIZERS) - {"adafactor"}))
def test_one_finite_spike_leaves_the_weights_finite(name):
    for form in EAGER_FORMS:
        assert (
            trained(form, runnable(name), {"w": torch.ones(2, 2)}, 5, _spike)["w"].isfinite().all()
        )


@pytest.mark.parametrize("form", ["step", COMPILED_STEP])
@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "NAdam", "Adadelta", "RAdam"])
@pytest.mark.usefixtures("separate_kernels")
def test_after_a_spike_the_weights_are_those_of_torch_in_float64(name, form):
    def theirs(named):
        return getattr(torch.optim, name)(named.values(), 0.01)

    expected = torch_trained(theirs, {"w": torch.ones(2, 2).double()}, 5, _spike)["w"]
    ours = trained(form, getattr(fo, name.lower())(0.01), {"w": torch.ones(2, 2)}, 5, _spike)
    close(ours["w"], expected.float(), 1e-5)


def test_asam_scales_no_bias_whatever_its_name():
    model = nn.Sequential(nn.LSTM(2, 2), nn.MultiheadAttention(2, 1), nn.Linear(2, 2)).double()
    nn.utils.parametrize.register_parametrization(model[2], "bias", nn.Identity())
    params, points = fo.detach(dict(model.named_parameters())), []
    grads, tx = wavy(params, 0), fo.chain(fo.asam(0.5, eta=0.01), fo.sgd())
    tx.update(grads, tx.init(params), params, grad_fn=lambda w: points.append(w) or grads)
    t = {name: w.abs() + 0.01 if w.ndim == 2 else 1.0 for name, w in params.items()}
    norm = torch.cat([(t[name] * g).flatten() for name, g in grads.items()]).norm()
    close(points[0], {k: w + 0.5 * t[k] ** 2 * grads[k] / norm for k, w in params.items()})


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize(
    ("tx", "rates"),
    [
        (fo.schedule_free_adamw(0.1, warmup_steps=2), [0.0, 0.05, 0.1, 0.1]),
        (fo.adafactor(0.6), [0.6, 0.6, 3**-0.5, 0.5]),
        (fo.asgd(1.0, lambd=1.0, alpha=1.0), [1.0, 1 / 2, 1 / 3, 1 / 4]),
    ],
    ids=["schedule_free", "adafactor", "asgd"],
)
def test_a_rule_that_works_out_its_rate_reports_that(form, tx, rates):
    run = Run(form, tx, random_params())
    assert [float(run.step().metrics()["lr"]) for _ in rates] == pytest.approx(rates)


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize("safeguard", [False, True])
def test_a_leaf_at_rate_zero_does_not_hold_prodigys_estimate_down(form, safeguard):
    def gradient(params, t):
        return {name: w - 1 if name == "w" else w + 100 for name, w in params.items()}

    tx, params = fo.prodigy(safeguard_warmup=safeguard), random_params({"w": (3,), "still": (3,)})
    stopped = fo.with_groups(tx, {"still": fo.Group(fo.glob("still"), lr=0.0)})
    alone = trained("pure", tx, {"w": params["w"]}, 30, gradient)
    close(trained(form, stopped, params, 30, gradient), params | alone)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.usefixtures("separate_kernels")
def test_the_average_follows_a_weight_without_a_gradient_as_torchs_does(form):
    def gradient(params, t):
        return {**wavy(params, t), "a.bias": params["a.bias"] if t == 0 else None}

    tx, params = fo.chain(fo.adamw(0.1), fo.average_weights(0.5)), random_params()
    run, averages = Run(form, tx, params), {name: w.clone() for name, w in params.items()}
    for _ in range(5):
        now = run.step(gradient).params
        get_ema_multi_avg_fn(0.5)(list(averages.values()), [now[k] for k in averages], None)
    close(run.params, trained("pure", fo.adamw(0.1), params, 5, gradient))
    if "adapter" in form:
        run.optimizer.eval()
    close(run.params if "adapter" in form else fo.eval_params(tx, run.state, now), averages)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.usefixtures("separate_kernels")
def test_track_norms_reports_each_leaf_and_changes_nothing(form):
    params, adam = random_params(), fo.adam(0.1)
    tx = fo.chain(fo.track_norms("grad"), adam, fo.named("own", fo.track_norms("update")))
    before, after = (trained("pure", adam, params, steps) for steps in (2, 3))
    run = Run(form, tx, params).step(times=3)
    close(run.params, after)
    norms = {f"grad/{name}": g.norm() for name, g in wavy(before, 2).items()}
    norms |= {f"own_update/{name}": (after[name] - w).norm() for name, w in before.items()}
    for each in (run, run.resumed()):
        close({key: x for key, x in each.metrics().items() if key != "lr"}, norms)
