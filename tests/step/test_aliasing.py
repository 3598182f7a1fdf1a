"""The pure update is plain Python at every call, and its results share no memory."""

import gc
import weakref

import optree
import pytest
import torch

import functorch_optim as fo

from .. import own_rules as own
from ..support import cloned, random_params, same, wavy

CHAINS = {
    "the new state is the update": fo.trace(0.9),
    "the old state is the update": own.delayed(),
    "the gradient is the state": fo.scale_by_optimistic_gradient(),
    "the weights are the state": own.heavy_ball,
    "a plain function's update is its state": fo.GradientTransformation(
        lambda params: params, lambda updates, state: (new := fo.tree.add(updates, state), new)
    ),
    "in a chain": fo.chain(fo.ema(0.5, debias=False), fo.identity()),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("name", CHAINS)
def test_a_caller_may_overwrite_the_updates_the_gradients_and_the_weights(name, dtype):
    tx = CHAINS[name]
    params = random_params(dtype=dtype)
    state = tx.init(params)
    for _ in range(15):
        grads = optree.tree_map(torch.sin, params)
        updates, new = tx.update(grads, state, params)
        expected = cloned([state, new])
        optree.tree_map_(lambda x: x.mul_(0.5), [updates, grads, params])
        same([state, new], expected)
        state = new


def test_under_a_transform_too_the_update_is_apart_from_the_state():
    def state_after_scaling_the_update(grad):
        tx = fo.trace(0.9)
        update, state = tx.update(grad * 1, tx.init(grad))
        update.mul_(0)
        return state["momentum_buffer"][""]

    same(torch.vmap(state_after_scaling_the_update)(torch.ones(2, 3)), torch.ones(2, 3))


def test_the_updates_of_small_leaves_keep_graphs_of_their_own():
    tx = fo.adam(0.1)
    params = {name: torch.zeros(32) for name in "abcd"}
    state = tx.init(params)
    for _ in range(3):
        grads = {name: torch.ones(32, requires_grad=True) for name in params}
        tx.update(grads, state, params)[0]["a"].sum().backward()
        assert [grad.grad is None for grad in grads.values()] == [False, True, True, True]


def test_a_schedule_dies_with_its_chain():
    rates = torch.tensor([0.1, 0.2])
    alive = weakref.ref(rates)
    tx = fo.sgd(lambda count, rates=rates: rates[int(count)])
    params = random_params()
    tx.update(wavy(params, 0), tx.init(params), params)
    del tx, rates
    gc.collect()
    assert alive() is None


def test_a_hook_that_raises_under_a_transform_is_not_called_again():
    calls = []

    class failing(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            calls.append(1)
            raise RuntimeError("a fault of the rule's")

    with pytest.raises(RuntimeError, match="a fault of the rule's"):
        torch.vmap(lambda w: failing().update(w, {}, w)[0])(torch.ones(2, 3))
    assert calls == [1]
