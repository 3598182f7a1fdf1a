"""Gates that users write, and what a gate does to the leaves outside it."""

import dataclasses

import pytest
import torch

import functorch_optim as fo
from functorch_optim.testing import check_transformation

from ..support import EAGER_FORMS, FORMS, Run, close, random_params, torch_trained, trained, wavy

PARAMS, RATE = random_params(), fo.linear_schedule(0.1, 0.01, 4)


@fo.traceable
@dataclasses.dataclass(frozen=True)
class norm_below(fo.Gate):
    limit: fo.Hyper = 100.0

    sums = ("squares",)

    def measure(self, grad, state, param, s):
        return (grad * grad,)

    def scalars(self, s):
        return {"open": s.squares < s.limit**2}


def _spiky(params, t):
    return {name: g * (1000 if t % 2 else 1) for name, g in wavy(params, t // 2).items()}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("first", [(), (fo.sam(),)], ids=["alone", "sam"])
def test_a_closed_step_is_as_if_it_had_not_been(form, first):
    inner = fo.chain(*first, fo.adamw(RATE))
    expected = trained("pure", inner, PARAMS, 4)
    close(trained(form, fo.gated(inner, norm_below()), PARAMS, 8, _spiky), expected)


def test_a_users_gate_keeps_the_contract():
    check_transformation(fo.gated(fo.multi_steps(fo.adam(RATE), 2), norm_below(46.0)), steps=12)


def test_mistakes_in_a_gate_are_named():
    @fo.traceable
    class silent(fo.Gate):
        pass

    with pytest.raises(ValueError, match=r"takes a fo\.Gate"):
        fo.gated(fo.sgd(), fo.clip(1.0))
    with pytest.raises(ValueError, match="must return 'open'"):
        trained("step", fo.gated(fo.sgd(), silent()), PARAMS)


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize("wrapper", ["partition", "masked"])
def test_multi_steps_does_not_step_a_leaf_outside_it_that_has_no_gradient(form, wrapper):
    def gradient(params, t):
        return {**wavy(params, t), "gain": None} if t % 2 else wavy(params, t)

    slow = fo.glob("a.*")
    tx = {
        "partition": fo.partition(
            {"slow": (slow, fo.multi_steps(fo.sgd(0.1), 2)), "rest": (None, fo.adamw(0.1))}
        ),
        "masked": fo.chain(fo.masked(fo.multi_steps(fo.scale(1.0), 2), slow), fo.adamw(0.1)),
    }[wrapper]
    expected = torch_trained(lambda p: torch.optim.AdamW([p["gain"]], 0.1), PARAMS, 6, gradient)
    close(trained(form, tx, PARAMS, 6, gradient)["gain"], expected["gain"])


def scaled_by(factor):
    return lambda params, t: {name: torch.full_like(w, factor) for name, w in params.items()}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("spike", [1e3, torch.inf, torch.nan])
def test_metrics_show_the_gradient_that_a_gate_has_skipped(form, spike):
    inner = fo.chain(
        fo.track_norms("in"), fo.clip_by_global_norm(1.0), fo.adam(RATE), fo.track_norms("out")
    )
    tx = fo.gated(inner, norm_below()) if spike == 1e3 else fo.apply_if_finite(inner)
    run, size = Run(form, tx, PARAMS).step(scaled_by(0.5)), sum(w.numel() for w in PARAMS.values())
    shown = run.step(scaled_by(spike)).metrics()
    actual = torch.stack([shown[key] for key in ("grad_norm", "in/a.bias", "out/a.bias")])
    expected = actual.new_tensor([spike * size**0.5, spike * 5**0.5, torch.nan])
    torch.testing.assert_close(actual, expected, equal_nan=True)
    unskipped = Run(form, tx, PARAMS).step(scaled_by(0.5), 2)
    close(run.step(scaled_by(0.5)).params, unskipped.params)
    close(run.metrics()["grad_norm"], unskipped.metrics()["grad_norm"])


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_between_two_batches_the_metrics_stay_those_of_the_last(form):
    tx = fo.multi_steps(fo.apply_if_finite(fo.chain(fo.clip_by_global_norm(1.0), fo.sgd())), 2)
    run = Run(form, tx, {"w": torch.zeros(4)}).step(scaled_by(0.5), 2)
    assert run.step(scaled_by(torch.inf)).metrics()["grad_norm"] == 1
    assert run.step(scaled_by(0.5)).metrics()["grad_norm"] == torch.inf


@pytest.mark.parametrize("form", FORMS[:-1])
@pytest.mark.parametrize("mean", [True, False])
@pytest.mark.parametrize(
    "sizes",
    [fo.linear_schedule(1, 4, 3), lambda batches: min(int(batches) + 1, 4)],
    ids=["built in", "Python"],
)
def test_a_schedule_gives_multi_steps_the_size_of_each_batch(form, mean, sizes):
    batches = [[0], [1, 2], [3, 4, 5], [6, 7, 8, 9], [10, 11, 12, 13]]

    def of_batch(params, t):
        grads = [wavy(params, part) for part in batches[t]]
        return {k: sum(g[k] for g in grads) / (len(grads) if mean else 1) for k in params}

    tx = fo.multi_steps(fo.sgd(0.1, momentum=0.5), sizes, use_grad_mean=mean)
    run = Run(form, tx, PARAMS).step(times=4).resumed().step(times=11)
    theirs = torch_trained(lambda w: torch.optim.SGD(w.values(), 0.1, 0.5), PARAMS, 5, of_batch)
    close(run.params, theirs)


def test_dp_sgd_refuses_batches_of_changing_size():
    with pytest.raises(ValueError, match="no schedule"):
        fo.multi_steps(fo.dpsgd(0.1, l2_norm_clip=1, noise_multiplier=1, seed=0), RATE)


def test_a_hyperparameter_that_is_passed_to_update_is_called_one():
    tx = fo.sgd(0.1)
    with pytest.raises(ValueError, match=r"'lr'\. It is a hyperparameter"):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS, lr=0.5)


def test_a_count_that_a_new_gate_takes_over_is_not_reported_as_unexpected():
    old = Run("adapter", fo.adamw(RATE), PARAMS).step(times=2)
    new = Run("adapter", fo.skip_spikes(fo.adamw(RATE)), PARAMS).optimizer
    assert new.load_state_dict(old.checkpoint(), strict=False).unexpected_keys == []
    assert new.param_groups[0]["lr"] == pytest.approx(0.055)


def test_describe_names_a_parameter_once_for_a_stage_that_occurs_twice():
    tx = fo.chain(fo.track_norms("in"), fo.sgd(0.1), fo.track_norms("out"))
    assert max(line.count("gain") for line in str(fo.describe(tx, PARAMS)).splitlines()) == 1
