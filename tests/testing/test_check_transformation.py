"""`check_transformation` names each way of breaking the contract."""

import subprocess
import sys

import optree
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import functorch_optim as fo
from functorch_optim._engine import jobs, recording
from functorch_optim.testing import check_transformation, strategies

from ..catalogue import EVERYTHING, runnable
from ..own_rules import langevin
from ..support import cloned, close, random_params, same, trained


def plain(update, init=lambda params: ()):
    return fo.GradientTransformation(init, update)


def scaled(updates, factor):
    return optree.tree_map(lambda u: u * factor, updates)


@fo.traceable
class writes_to_the_gradient(fo.Rule):
    def update_leaf(self, grad, state, param, s):
        return grad.mul_(2), {}


@fo.traceable
class writes_to_its_state(fo.Rule):
    def init_leaf(self, param):
        return {"total": torch.zeros_like(param)}

    def update_leaf(self, grad, state, param, s):
        return state["total"].add_(grad), {}


@fo.traceable
class writes_to_the_weights(fo.Rule):
    def update_leaf(self, grad, state, param, s):
        param.mul_(0.99)
        return grad, {}


@fo.traceable
class writes_in_init(fo.Rule):
    def init_leaf(self, param):
        return {"zeros": param.zero_()}


@fo.traceable
class divides_by_zero(fo.Rule):
    def update_leaf(self, grad, state, param, s):
        return grad / 0, {}


def counts_outside():
    calls = []
    return plain(lambda u, s: (calls.append(1) or scaled(u, len(calls)), s))


def reads_the_grad_mode():
    return plain(lambda u, s: (scaled(u, 1 + torch.is_grad_enabled()), s))


def keeps_an_attribute():
    def update(updates, state):
        new = state.clone()
        new.calls = getattr(state, "calls", 0) + 1
        return scaled(updates, new.calls), new

    return plain(update, lambda params: torch.zeros(()))


@pytest.mark.parametrize(
    ("tx", "cause"),
    [
        (writes_to_the_gradient(), "update writes to an input at step 0. At 'grads/"),
        (writes_to_its_state(), "update writes to an input at step 0. At 'state/total/"),
        (writes_to_the_weights(), "update writes to an input at step 0. At 'params/"),
        (writes_in_init(), "init writes to its input"),
        (counts_outside(), "update has hidden state"),
        (langevin(), "update has hidden state"),
        (plain(lambda u, s: (u, s), lambda params: torch.rand(())), "init has hidden state"),
        (plain(lambda u, s: (u, s.double()), lambda params: torch.ones(())), "keep its form"),
        (plain(lambda u, s: (u, s.repeat(2)), lambda params: torch.ones(1)), "keep its form"),
        (plain(lambda u, s: (u, [*s, 1]), lambda params: [0]), "changed the structure"),
        (divides_by_zero(), "infinite or NaN"),
        (reads_the_grad_mode(), "do not agree: fo.make_step and tx.update give other weights"),
        (keeps_an_attribute(), "A resume is not exact in tx.update"),
        (fo.masked(fo.clip(1.0), fo.glob("encoder.*")), "pass your own.*matches no parameter"),
    ],
)
def test_a_violation_is_named(tx, cause):
    with pytest.raises(AssertionError, match=cause):
        check_transformation(tx)


@fo.traceable
class _with_formula(fo.Rule):
    formula = None

    def update_leaf(self, grad, state, param, s):
        return type(self).formula(grad), {}


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        (lambda g: g / max(g.norm().item(), 1.0), "vmap of tx.update raised"),
        (lambda g: g / (g.square().sqrt() + 1e-8), "gradients that are zero, the derivative"),
        (lambda g: g / g.norm(), "all zero made 'w' infinite or NaN"),
        pytest.param(torch.compiler.disable(lambda g: g), "fullgraph=True", marks=pytest.mark.slow),
    ],
)
def test_a_strict_check_finds_the_usual_bugs_of_a_new_rule(formula, cause):
    tx = fo.chain(type("own", (_with_formula,), {"formula": formula})(), fo.sgd(0.1))
    check_transformation(tx, random_params({"w": (2, 3)}), steps=2)
    with pytest.raises(AssertionError, match=cause):
        check_transformation(tx, random_params({"w": (2, 3)}), steps=2, strict=True)


@pytest.mark.parametrize("name", EVERYTHING)
@pytest.mark.slow
def test_what_is_built_in_passes_a_strict_check(name, request):
    if not request.config.getoption("--exhaustive") and name not in ("sam", "sophia", "dpsgd"):
        pytest.skip("Other tests have each of these transforms.")
    params = {**random_params({"0.weight": (3, 2), "0.bias": (3,)}), "0.count": torch.tensor(2)}
    check_transformation(runnable(name), params, steps=4, strict=True)


def test_hyperparameters_come_from_all_over_their_range():
    drawn = []

    @settings(max_examples=60)
    @given(strategies.hyperparameters(fo.adam))
    def draw(options):
        drawn.append(options)
        fo.adam(**options)

    draw()
    assert drawn[0].keys() == {"lr", "betas", "eps", "weight_decay"}
    betas = [beta for options in drawn for beta in options["betas"]]
    assert min(betas) == 0 and 0.99 < max(betas) < 1


@pytest.mark.parametrize("name", ["adamw", "lamb", "sgd", "optimistic_adam"])
@given(data=st.data())
def test_hard_gradients_give_the_same_finite_weights_in_each_way(name, data):
    params = random_params({"row": (1, 4), "square": (3, 3), "stack": (2, 3, 2)})
    options = data.draw(strategies.hyperparameters(getattr(fo, name)))
    tx = getattr(fo, name)(
        **options | ({"eps": options["eps"] or 1e-8} if "eps" in options else {})
    )
    grads = data.draw(st.lists(strategies.gradients(params), min_size=2, max_size=2))
    pure, in_place = (
        trained(form, tx, params, 2, lambda _, t: grads[t]) for form in ("pure", "step")
    )
    assert all(w.isfinite().all() for w in pure.values())
    close(in_place, pure)


def test_it_notices_a_fault_of_the_engine(monkeypatch):
    monkeypatch.setattr(recording, "sums_of", lambda *args: jobs.sums_of(*args) * (1 + 1e-4))
    with pytest.raises(AssertionError, match="three ways do not agree"):
        check_transformation(fo.chain(fo.clip_by_global_norm(1.0), fo.sgd(1.0)))


def test_it_takes_own_params_and_extras_and_changes_neither():
    params = random_params({"encoder.weight": (3, 2), "head": (2,)}, torch.float32)
    before = cloned(params)
    by_loss = plain(lambda u, s, *, loss: (scaled(u, 1 / loss), s))
    tx = fo.chain(fo.masked(by_loss, fo.glob("encoder.*")), fo.sgd(0.1))
    check_transformation(tx, params, extras={"loss": 2.0})
    same(params, before)


def test_bad_arguments_are_no_assertion_errors():
    with pytest.raises(ValueError, match="Call it"):
        check_transformation(fo.scale_by_adam)
    with pytest.raises(ValueError, match="2 or more"):
        check_transformation(fo.sgd(), steps=1)


@pytest.mark.slow
def test_it_needs_neither_pytest_nor_hypothesis_nor_assert_statements():
    script = """if True:
        import sys
        sys.modules["pytest"] = sys.modules["hypothesis"] = None
        import torch, functorch_optim as fo
        from functorch_optim.testing import check_transformation
        check_transformation(fo.adam())
        drawing = fo.GradientTransformation(lambda w: torch.rand(()), lambda u, s: (u, s))
        try:
            check_transformation(drawing)
        except AssertionError as error:
            print(error)
    """
    assert b"hidden state" in subprocess.check_output([sys.executable, "-O", "-c", script])
