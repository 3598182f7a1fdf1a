"""What a field means follows from its annotation, never from the end of its name."""

import dataclasses
from typing import Annotated

import pytest
import torch

import functorch_optim as fo

from ..support import EAGER_FORMS, Run, close, random_params, trained

PARAMS, MATRICES = random_params(), fo.min_ndim(2)


@fo.traceable
@dataclasses.dataclass(frozen=True)
class decayed_sgd(fo.Rule):
    lr: fo.Hyper = 0.1
    weight_decay: Annotated[fo.Hyper, fo.Traits(zeroed_by_mask=True)] = 0.5
    mask: fo.Mask | None = None

    role = "rate"

    def update_leaf(self, grad, state, param, s):
        return -s.lr * (grad + s.weight_decay * param), {}


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_a_mask_zeroes_the_field_that_asks_for_it(form):
    expected = trained("pure", fo.sgd(0.1, weight_decay=0.5, mask=MATRICES), PARAMS)
    close(trained(form, decayed_sgd(mask=MATRICES), PARAMS), expected)


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_a_mask_may_not_take_leaves_out_of_their_only_rate(form):
    @dataclasses.dataclass(frozen=True)
    class unannotated(decayed_sgd):
        weight_decay: fo.Hyper = 0.5

    with pytest.raises(ValueError, match=r"raw gradient.*zeroed_by_mask"):
        trained(form, unannotated(mask=MATRICES), PARAMS)


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_options_may_have_the_names_of_a_rate_and_a_mask(form):
    @fo.traceable
    @dataclasses.dataclass(frozen=True)
    class descent(fo.Rule):
        lr: float = 0.25
        use_mask: bool = True

        def update_leaf(self, grad, state, param, s):
            return -self.lr * grad * self.use_mask, {}

    close(trained(form, descent(), PARAMS), trained("pure", fo.sgd(0.25), PARAMS))


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_a_second_mask_reaches_the_hooks_as_a_scalar(form):
    @fo.traceable
    @dataclasses.dataclass(frozen=True)
    class doubled(fo.Rule):
        chosen: fo.Mask

        def update_leaf(self, grad, state, param, s):
            return grad * (1 + s.chosen), {}

    expected = trained("pure", fo.chain(fo.masked(fo.scale(2.0), MATRICES), fo.sgd(0.1)), PARAMS)
    close(trained(form, fo.chain(doubled(MATRICES), fo.sgd(0.1)), PARAMS), expected)


@fo.traceable
@dataclasses.dataclass(frozen=True)
class annotated(fo.Rule):
    share: Annotated[fo.Hyper, fo.Traits(off_at_zero=True, group_key="own_share")] = 0.5
    gain: Annotated[fo.Hyper, fo.Traits(with_next=True, listed=False)] = 1.0
    common: Annotated[fo.Hyper, fo.Traits(same_for_all=True)] = 1.0

    def init_leaf(self, param):
        return {"held": torch.zeros_like(param)}

    def update_leaf(self, grad, state, param, s):
        return grad * s.next_gain, {}


def test_traits_decide_what_groups_show_and_may_set():
    group = Run("adapter", annotated(), PARAMS).optimizer.param_groups[0]
    assert {"own_share", "share", "gain", "common"} & group.keys() == {"own_share", "common"}
    grouped = fo.with_groups(annotated(), {"off": fo.Group(~MATRICES, own_share=0.0)})
    assert set(grouped.init(PARAMS)["held"]) == {"a.weight", "head.weight"}
    with pytest.raises(ValueError, match="every group must have the same value"):
        fo.with_groups(annotated(), {"own": fo.Group(MATRICES, common=2.0)}).init(PARAMS)


def test_a_hook_can_read_the_next_steps_value():
    tx, w = annotated(gain=lambda count: 10.0 * count), torch.ones(())
    assert float(tx.update(w, tx.init(w))[0]) == 10


def test_traits_that_cannot_hold_are_refused_with_the_class():
    with pytest.raises(TypeError, match="for hyperparameters"):

        @fo.traceable
        class on_an_option(fo.Rule):
            decay: Annotated[float, fo.Traits(zeroed_by_mask=True)]

    with pytest.raises(TypeError, match="two fields that are off_at_zero"):

        class two_switches(annotated):
            other: Annotated[fo.Hyper, fo.Traits(off_at_zero=True)]
