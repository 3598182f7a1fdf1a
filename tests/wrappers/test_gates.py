"""Gates that users write, and what a gate does to the leaves outside it."""

import dataclasses

import pytest
import torch

import functorch_optim as fo
from functorch_optim.testing import check_transformation

from ..support import EAGER_FORMS, FORMS, close, random_params, torch_trained, trained, wavy

PARAMS, RATE = random_params(), fo.linear_schedule(0.1, 0.01, 4)


@dataclasses.dataclass(frozen=True)
class norm_below(fo.Rule):
    limit: fo.Hyper = 100.0

    role, sums = "gate", ("squares",)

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
    class silent(fo.Rule):
        role = "gate"

    with pytest.raises(ValueError, match='role = "gate"'):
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
