"""Chains that climb."""

import pytest
import torch

import functorch_optim as fo

from ..support import EAGER_FORMS, close, random_params, trained

PARAMS, RATE = random_params(), fo.cosine_decay_schedule(0.1, 10)


@pytest.mark.parametrize("form", ["step", "adapter"])
@pytest.mark.parametrize(
    "tx",
    [
        fo.scale_by_adam(),
        fo.trace(0.9),
        fo.chain(fo.clip(1.0), fo.scale_by_rms(), fo.scale(0.1)),
        fo.chain(fo.scale_by_lion(), fo.scale(RATE)),
        fo.partition({"a": (fo.min_ndim(2), fo.scale_by_adam()), "b": (None, fo.sgd())}),
    ],
)
def test_stepping_with_a_chain_that_never_negates_is_refused_unless_it_is_meant(form, tx):
    with pytest.raises(ValueError, match="no stage negates it"):
        trained(form, tx, PARAMS)
    close(trained(form, fo.chain(tx, check=False), PARAMS), trained("pure", tx, PARAMS))


def test_two_stages_that_would_draw_the_same_noise_are_refused():
    noise = fo.add_noise(1.0, 0.0)
    for first in (fo.named("first", noise), fo.differentially_private_aggregate(1.0, 1.0, seed=0)):
        with pytest.raises(ValueError, match="draw the same noise"):
            fo.chain(first, noise)
        fo.chain(first, fo.add_noise(1.0, 0.0, seed=1))


def test_the_pure_update_and_a_waived_chain_do_not_warn():
    climbing = trained("pure", fo.scale_by_adam(), PARAMS)
    close(trained("adapter", fo.chain(fo.scale_by_adam(), check=False), PARAMS), climbing)


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize(
    "ending",
    [
        (fo.scale(RATE), fo.scale(-1.0)),
        (fo.scale(-1.0), fo.scale(RATE)),
        (fo.scale(lambda count: -RATE(count)),),
        (fo.scale(RATE), fo.scale(torch.tensor(-1.0))),
    ],
)
def test_optaxs_ways_to_negate_are_accepted_in_silence(form, ending):
    expected = trained("pure", fo.adam(RATE), PARAMS)
    close(trained(form, fo.chain(fo.scale_by_adam(), *ending), PARAMS), expected)
