"""Gradients and state that share memory with what a step writes, or that have none."""

import pytest
import torch

import functorch_optim as fo

from ..own_rules import heavy_ball
from ..support import (
    COMPILED_STEP,
    EAGER_FORMS,
    IN_PLACE_FORMS,
    LARGE,
    Run,
    close,
    random_params,
    same,
    trained,
)

pytestmark = pytest.mark.usefixtures("separate_kernels")
MOMENTUM = fo.sgd(0.1, momentum=0.9)
each_size = pytest.mark.parametrize("shape", [(3, 2), LARGE], ids=["packed", "large"])


@each_size
@pytest.mark.parametrize("form", IN_PLACE_FORMS)
@pytest.mark.parametrize("first", [(), (fo.sam(0.5),)], ids=["alone", "sam"])
def test_a_gradient_may_be_a_parameter(form, shape, first):
    def of_a_product(params, t):
        return {"a": params["b"], "b": params["a"][:], "c": params["c"]}

    params, tx = random_params(dict.fromkeys("abc", shape)), fo.chain(*first, MOMENTUM)
    close(trained(form, tx, params, 3, of_a_product), trained("pure", tx, params, 3, of_a_product))


@each_size
def test_a_gradient_may_be_another_leafs_state(shape):
    def ends(form):
        run = Run(form, MOMENTUM, random_params(dict.fromkeys("ab", shape))).step()
        held = run.state["momentum_buffer"]
        return run.step(lambda params, t: {"a": held["b"], "b": held["a"]}).params

    close(ends("step"), ends("pure"))


@each_size
@pytest.mark.parametrize("form", ["step", COMPILED_STEP])
def test_a_gradient_may_be_a_negated_view(form, shape):
    def negated(params, t):
        grad = torch.complex(params["w"], params["w"].sin()).conj().imag
        assert grad.is_neg()
        return {"w": grad}

    params = random_params({"w": shape})
    expected = trained("pure", MOMENTUM, params, 3, lambda params, t: {"w": -params["w"].sin()})
    close(trained(form, MOMENTUM, params, 3, negated), expected)


@each_size
@pytest.mark.parametrize("form", ["step", COMPILED_STEP])
def test_a_gradient_may_be_an_efficient_zero(form, shape):
    flat = torch.func.grad(lambda params: params["w"].sgn().sum())
    params = random_params({"w": shape})
    run = Run(form, MOMENTUM, params).step(lambda w, t: {"w": torch.zeros_like(w["w"])})
    same(run.step(lambda w, t: flat(w)).params, params)


@each_size
@pytest.mark.parametrize("form", EAGER_FORMS)
def test_a_plain_stage_may_keep_the_weights(form, shape):
    params = {"w": torch.zeros(shape, dtype=torch.float64)}
    run = Run(form, fo.chain(heavy_ball, fo.sgd(1.0)), params)
    run.step(lambda w, t: {"w": torch.ones_like(w["w"])}, 3)
    same(run.params["w"], params["w"] - (1 + 1.5 + 1.75))


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_none_from_a_plain_stage_skips_the_leaf(form):
    drop = fo.GradientTransformation(lambda _: (), lambda u, s: ({**u, "a.bias": None}, s))
    params, adamw = random_params(), fo.adamw(0.1, weight_decay=0.5)
    expected = trained("pure", adamw, params) | {"a.bias": params["a.bias"]}
    close(trained(form, fo.chain(drop, adamw), params), expected)


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_a_plain_stage_may_have_no_leaf(form):
    tx = fo.chain(fo.masked(heavy_ball, fo.min_ndim(9)), MOMENTUM)
    close(trained(form, tx, random_params()), trained("pure", MOMENTUM, random_params()))
