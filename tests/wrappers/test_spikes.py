"""Which steps `skip_spikes` skips, and that a skipped step leaves no trace."""

import math

import pytest
import torch

import functorch_optim as fo

from ..support import EAGER_FORMS, FORMS, Run, close, random_params, torch_trained, wavy


def taken(norms, form="step", **options):
    """Whether each step moved the weights."""
    run, moved = Run(form, fo.skip_spikes(fo.sign_sgd(1.0), **options), {"w": torch.zeros(4)}), []
    for norm in norms:
        before = run.params["w"].clone()
        run.step(lambda *_, norm=norm: {"w": torch.full([4], norm / 2)})
        moved.append(int(not run.params["w"].equal(before)))
    return moved, int(run.metrics()["skipped_steps"])


@pytest.mark.parametrize("form", FORMS[:-1])
def test_a_run_with_spikes_equals_torchs_without_those_steps(form):
    sizes = [1, 1, 100, 1, math.nan, math.inf, 1, 1e30, 1]
    calm = [t for t, size in enumerate(sizes) if size == 1]

    def spiky(params, t):
        return {key: g * sizes[t] for key, g in wavy(params, t).items()}

    def theirs(named):
        optimizer = torch.optim.AdamW(named.values(), 0.1)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    params, tx = random_params(), fo.skip_spikes(fo.adamw(fo.exponential_decay(0.1, 1, 0.5)))
    run = Run(form, tx, params).step(spiky, 5).resumed().step(spiky, 4)
    close(run.params, torch_trained(theirs, params, 5, lambda w, t: wavy(w, calm[t])))
    assert run.metrics()["skipped_steps"] == 4


def test_the_bound_is_a_multiple_of_the_geometric_mean():
    assert taken([1.0, 4.0, 10.1, 9.9]) == ([1, 1, 0, 1], 1)
    assert taken([1.0, 4.0, 20.1, 19.9], decay=0.0) == ([1, 1, 0, 1], 1)
    assert taken([1.0, 2.1, 1.9], threshold=2) == ([1, 0, 1], 1)


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_a_lasting_rise_is_accepted_and_later_spikes_are_still_seen(form):
    norms = [1, 1, 1e3, 1e3, 1e3, 1e3, 1e5, 1e3]
    assert taken(norms, form, patience=2) == ([1, 1, 0, 0, 1, 1, 0, 1], 3)


def test_patience_never_lets_a_nan_through_and_a_nan_does_not_use_it_up():
    assert taken([1, *[math.nan] * 4, 100, 1], patience=2) == ([1, 0, 0, 0, 0, 0, 1], 5)


def test_a_zero_gradient_makes_no_spike_of_the_next():
    assert taken([0.0, 1.0, 0.0, 0.0, 1.0, 100.0]) == ([0, 1, 0, 0, 1, 0], 1)


def test_a_norm_whose_square_overflows_is_still_finite():
    assert taken([1e25, 1e25, 1e27]) == ([1, 1, 0], 1)


def test_inside_multi_steps_it_judges_only_the_whole_batches():
    tx = fo.multi_steps(fo.skip_spikes(fo.sgd(1.0)), 2)
    sizes = [1.0, 1.0, 1.0, 100.0, 1.0, 1.0]
    for form in EAGER_FORMS:
        run = Run(form, tx, {"w": torch.zeros(1)})
        run.step(lambda _, t: {"w": torch.tensor([sizes[t]])}, 6)
        assert (run.params["w"], run.metrics()["skipped_steps"]) == (-2, 1)


@pytest.mark.parametrize("options", [{"threshold": 1}, {"decay": 1.0}, {"patience": -1}])
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fo.skip_spikes(fo.sgd(), **options)


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_apply_if_finite_lets_the_largest_finite_gradient_through(form, dtype):
    sizes = [torch.finfo(dtype).max, math.inf, -torch.finfo(dtype).max, math.nan, -math.inf, 0.0]
    run = Run(form, fo.apply_if_finite(fo.sign_sgd(1.0)), {"w": torch.zeros(5000, dtype=dtype)})
    run.step(lambda _, t: {"w": torch.full([5000], sizes[t], dtype=dtype)}, 6)
    assert run.metrics()["skipped_steps"] == 3
