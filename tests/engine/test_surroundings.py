"""The caller's autocast and default dtype change no result, in any way of running."""

import pytest
import torch

import functorch_optim as fo

from ..catalogue import covering, in_six_bytes, runnable
from ..support import EAGER_FORMS, FORMS, Run, close, random_params, same, trained

PARAMS = random_params({"0.weight": (6, 8), "0.bias": (70,), "1.weight": (3, 6)}, torch.float32)


@fo.traceable
class preconditioned(fo.Rule):
    """Each hook has a product that autocast would take in bf16."""

    sums = ("size",)

    def init_leaf(self, param):
        return {"gram": torch.outer(param.flatten(), param.flatten()) @ torch.eye(param.numel())}

    def measure(self, grad, state, param, s):
        return ((state["gram"] @ grad.flatten()).square().view_as(grad),)

    def scalars(self, s):
        return {"gain": (s.size.view(1, 1) @ s.size.view(1, 1)).sum().rsqrt()}

    def update_leaf(self, grad, state, param, s):
        return s.gain * (state["gram"] @ grad.flatten()).view_as(grad), {}

    def eval_leaf(self, state, param, s):
        return (state["gram"] @ param.flatten()).view_as(param)


WITH_PRODUCTS = {
    **{name: runnable(name) for name in ("muon", "soap", "galore")},
    "own": fo.chain(preconditioned(), fo.sgd(0.1)),
    "plain": fo.stateless_with_tree_map(lambda u, p: u * (u.flatten() @ u.flatten()) / 99),
}


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize("name", WITH_PRODUCTS)
def test_autocast_changes_no_step(name, form):
    with torch.autocast("cpu"):
        inside = trained(form, WITH_PRODUCTS[name], PARAMS, 3)
    same(inside, trained(form, WITH_PRODUCTS[name], PARAMS, 3))


def test_autocast_changes_no_evaluation():
    tx = WITH_PRODUCTS["own"]
    state = tx.init(PARAMS)
    with torch.autocast("cpu"):
        inside = fo.eval_params(tx, state, PARAMS)
    same(inside, fo.eval_params(tx, state, PARAMS))
    assert not torch.equal(inside["0.bias"], PARAMS["0.bias"])


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_sams_second_gradient_is_taken_under_the_callers_autocast(form):
    seen = []

    def gradient(params, t):
        seen.append(torch.is_autocast_enabled("cpu"))
        return {name: w.detach().clone() for name, w in params.items()}

    with torch.autocast("cpu"):
        trained(form, fo.chain(fo.sam(), fo.sgd(0.1)), PARAMS, 1, gradient)
    assert seen == [True, True]


def _under_float64(run):
    torch.set_default_dtype(torch.float64)
    try:
        return run()
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", [*covering(), "int8"])
@pytest.mark.sampled(4)
def test_the_default_dtype_changes_no_step(name):
    tx = in_six_bytes(fo.adam(0.1)) if name == "int8" else runnable(name)
    for form in ("pure", "adapter"):
        found = _under_float64(lambda form=form: trained(form, tx, PARAMS, 2))
        same(found, trained(form, tx, PARAMS, 2))


@pytest.mark.parametrize("form", FORMS[1:])
def test_a_hook_that_uses_the_default_dtype_follows_a_change_of_it(form):
    class by_a_third(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            return grad * torch.tensor(1 / 3), {}

    runs = [Run(own, by_a_third(), random_params()).step() for own in (form, "pure")]
    close(*[_under_float64(run.step).params for run in runs], 1e-14)
