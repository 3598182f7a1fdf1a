"""What the matrix optimizers use of `Rule`, in users' rules: comparisons, branches and stacks."""

import dataclasses

import pytest
import torch

import functorch_optim as fo
from functorch_optim.testing import check_transformation

from .. import own_rules as own
from ..support import EAGER_FORMS, close, random_params, sometimes_absent, trained

PARAMS = random_params({"a": (5, 3), "b": (5, 3), "bias": (5,), "sliced": (40, 30), "gain": ()})


@fo.traceable
class grafted(fo.Comparison):
    """The incoming update, at the length of the inner one."""

    def update_leaf(self, grad, state, param, s):
        return state["incoming"] * grad.norm() / (state["incoming"].norm() + 0.1), {}


PLAIN = fo.GradientTransformation(
    lambda params: (), lambda updates, state: (fo.apply_updates(updates, updates), state)
)
INSIDE = {
    "fused": fo.scale_by_adam(),
    "a sum": fo.chain(fo.trace(0.9), fo.clip_by_global_norm(1.0)),
    "whole leaves": fo.chain(fo.trace(0.9), own.unit_norm()),
    "uncompiled": fo.chain(own.branches_on_a_value(), own.delayed()),
    "stacked": fo.masked(fo.scale_by_muon(), fo.min_ndim(2)),
    "plain functions": fo.chain(fo.trace(0.9), PLAIN),
    "another": fo.chain(fo.cautious(fo.trace(0.9)), PLAIN, fo.named("b", fo.ema(0.9))),
}


@pytest.mark.parametrize("inside", INSIDE)
@pytest.mark.parametrize("wrap", [fo.cautious, lambda tx: fo.compared(tx, grafted())])
@pytest.mark.usefixtures("unpacked")
def test_a_comparison_finds_the_incoming_update_whatever_runs_in_between(inside, wrap):
    stages = [fo.clip(0.9), wrap(INSIDE[inside]), fo.sam(), fo.scale_by_learning_rate(0.1)]
    tx = fo.chain(*stages, check=False)
    expected = trained("pure", tx, PARAMS, 4, sometimes_absent)
    for form in EAGER_FORMS[1:]:
        close(trained(form, tx, PARAMS, 4, sometimes_absent), expected)


def test_a_comparison_sees_the_update_at_its_wrapper_and_no_other():
    tx = fo.chain(fo.scale(2.0), fo.compared(fo.named("a", fo.scale(5.0)), grafted()))
    grad = torch.tensor([3.0, 4.0])
    close(tx.update(grad, tx.init(grad))[0], 2 * grad * 50 / 10.1, 1e-6)


def test_cautious_is_fused_and_keeps_nothing():
    tx = fo.cautious(fo.scale_by_adam())
    assert all("fused" in line for line in fo.describe(tx, PARAMS).ways)
    assert tx.init(PARAMS).keys() == fo.scale_by_adam().init(PARAMS).keys()


def test_a_comparison_needs_its_wrapper_and_the_wrapper_a_comparison():
    with pytest.raises(ValueError, match=r"Write fo\.compared"):
        grafted().init(PARAMS)
    with pytest.raises(ValueError, match=r"takes a fo\.Comparison"):
        fo.compared(fo.trace(0.9), own.unit_norm())


@fo.traceable
@dataclasses.dataclass(frozen=True)
class renewed_norm(fo.Rule):
    """Divides by a norm that it renews at every third step."""

    takes_stacks: bool = False
    branch_scalars = ("renews",)
    leaf_scalars = {"calls": 0}

    def init_leaf(self, param):
        return {"norm": param.new_ones(())}

    def scalars(self, s):
        return {"calls": s.calls + 1, "renews": s.calls % 3 == 1}

    def update_leaf(self, grad, state, param, s):
        if s.renews:
            return grad / (grad.norm() + 1), {"norm": grad.norm() + 1}
        return grad / state["norm"], {}


@pytest.mark.parametrize("stacks", [False, True])
@pytest.mark.slow
def test_a_branch_gives_one_result_taken_or_selected(stacks):
    tx = fo.chain(renewed_norm(stacks), fo.sgd(0.1))
    assert "renewed_norm: whole leaves (branches on 'renews')" in fo.describe(tx, PARAMS).ways
    check_transformation(tx, PARAMS)
    state, selected = tx.init(PARAMS), torch.compile(tx.update, fullgraph=True, backend="eager")
    for _ in range(3):
        taken = tx.update(PARAMS, state, PARAMS)
        close(selected(PARAMS, state, PARAMS), taken)
        state = taken[1]


@pytest.mark.usefixtures("unpacked")
def test_a_rule_that_stacks_may_measure_draw_or_be_elementwise():
    class measures(own.largest_in_a_sum):
        takes_stacks = True

    class draws(own.langevin):
        takes_stacks = True

    class fused(own.vote):
        takes_stacks = True

    for rule in (measures(), draws(), fused()):
        tx, results = fo.chain(fo.trace(0.5), rule, fo.scale_by_learning_rate(0.1)), []
        for form in ("pure", "step"):
            torch.manual_seed(0)
            results.append(trained(form, tx, PARAMS))
        close(*results)
