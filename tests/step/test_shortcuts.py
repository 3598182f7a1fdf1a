"""The pure update's stacks and its recorded graph give the bits of its first, plain call."""

import copy
import gc
import weakref

import optree
import pytest
import torch
import torch.autograd.forward_ad as forward

import functorch_optim as fo
from functorch_optim._plan.cache import cached_plan
from functorch_optim._step import shortcuts
from functorch_optim._trees.leaves import leaves_of

from ..catalogue import covering, in_six_bytes, runnable
from ..support import Operations, close, random_params, same, sometimes_absent, wavy

STACKED = {f"{i}.weight": (2, 16) for i in range(4)} | {"4.bias": (3,)}
FEW = {"0.weight": (3, 2), "0.bias": (3,)}


@pytest.fixture(autouse=True)
def _traced_at_once(monkeypatch):
    monkeypatch.setattr(shortcuts, "_TRACED_AT", {1})


def _plain(tx, *arguments):
    return copy.copy(tx).update(*arguments, grad_fn=lambda w: wavy(w, 9))


def _check(tx, params, gradient=wavy, steps=4):
    state = tx.init(params)
    for t in range(steps):
        arguments = gradient(params, t), state, params
        updates, state = tx.update(*arguments, grad_fn=lambda w: wavy(w, 9))
        expected = _plain(tx, *arguments)
        same((updates, state), expected)
        same(*[optree.tree_map(lambda x: x.stride(), own) for own in (state, expected[1])])
        params = fo.apply_updates(params, updates)
    return params, state


def _is_recorded(tx, params, state):
    plan = cached_plan(tx, leaves_of(params))
    return shortcuts.shortcuts_of(plan).replayed(plan, wavy(params, 0), state) is not None


@pytest.mark.parametrize("name", covering())
def test_a_recorded_update_has_the_same_bits(name):
    _check(runnable(name), random_params(FEW, torch.float32))


@pytest.mark.parametrize("name", covering())
def test_stacks_have_the_same_bits(name, monkeypatch):
    monkeypatch.setattr(shortcuts, "_TRACED_AT", ())
    _check(runnable(name), random_params(STACKED, torch.float32), sometimes_absent, steps=7)


class own_rule(fo.Rule):
    def init_leaf(self, param):
        return {"last": torch.zeros_like(param)}

    def update_leaf(self, grad, state, param, s):
        return (grad + state["last"].detach()).mul_(GAIN), {"last": grad}


GAIN = 0.5
CHAINS = {
    "adamw": fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(mask=fo.min_ndim(2))),
    "a user's": fo.chain(own_rule(), fo.sgd(lambda t: 0.1 / (t + 1))),
    "gated": fo.apply_if_finite(fo.lamb(0.1)),
    "int8": in_six_bytes(fo.adam()),
}


@pytest.mark.parametrize("tx", CHAINS.values(), ids=CHAINS)
def test_it_is_recorded_and_shares_no_memory_with_the_caller(tx):
    params, state = _check(tx, random_params(FEW, torch.float32))
    assert _is_recorded(tx, params, state)
    grads = wavy(params, 0)
    expected, first = _plain(tx, grads, state, params), tx.update(grads, state, params)
    for tensor in optree.tree_leaves(tx.update(grads, state, params)):
        tensor.zero_()
    same(tx.update(grads, state, params), expected)
    for tensor in optree.tree_leaves((grads, params)):
        tensor.zero_()
    same(first, expected)


@pytest.mark.parametrize("name", ["adamw", "a user's", "gated"])
def test_stacks_make_few_operations(name, monkeypatch):
    monkeypatch.setattr(shortcuts, "is_traced", lambda: False)  # Counting is no tracing.
    tx, params = CHAINS[name], random_params({str(i): (2, 16) for i in range(200)})
    arguments = params, _check(tx, params, steps=2)[1], params
    with Operations() as operations:
        tx.update(*arguments)
    assert len(operations.names) < 200


@pytest.mark.parametrize("shapes", [FEW, STACKED], ids=["recorded", "stacked"])
@pytest.mark.parametrize("name", ["adamw", "a user's"])
def test_derivatives_are_those_of_the_hooks(name, shapes):
    tx = CHAINS[name]
    params, _ = _check(tx, random_params(shapes))
    key = next(iter(shapes))

    def moved(update, grad):
        grads, own = {**params, key: grad}, tx.init(params)
        for _ in range(2):
            updates, own = update(grads, own, params)
        return updates[key]

    zero = params[key] * torch.tensor([[0.0], [1.0], [1.0]])[: len(params[key])]
    expected = torch.func.jacrev(moved, 1)(lambda *given: _plain(tx, *given), zero)
    close(torch.autograd.functional.jacobian(lambda g: moved(tx.update, g), zero), expected, 1e-12)
    with forward.dual_level():
        found = forward.unpack_dual(moved(tx.update, forward.make_dual(zero, zero + 1))).tangent
    close(found, (expected * (zero + 1)).sum((-2, -1)), 1e-12)


@pytest.mark.parametrize("shapes", [FEW, STACKED], ids=["recorded", "stacked"])
def test_whatever_changes_later_is_noticed(shapes, monkeypatch):
    tx = fo.chain(own_rule(), fo.adam())
    params, state = _check(tx, random_params(shapes))
    grads = wavy(params, 0)
    for arguments in (
        (fo.tree.cast(grads, torch.float32), state, params),
        (fo.tree.map(lambda g: g.t().contiguous().t(), grads), state, params),
        (grads, {**state, "last": fo.tree.cast(state["last"], torch.float32)}, params),
        (grads, state, dict(reversed(params.items()))),
    ):
        found, expected = tx.update(*arguments), _plain(tx, *arguments)
        same(found, expected)
        assert list(found[0]) == list(arguments[2])
    with pytest.raises(ValueError, match="another chain's state"):
        tx.update(grads, {**state, "other": state["count"]}, params)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    same(tx.update(grads, state, params), _plain(tx, grads, state, params))


def test_a_recorded_product_of_matrices_ignores_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        tx = fo.muon(0.1)
        assert _is_recorded(tx, *_check(tx, random_params({"w": (3, 4)}, torch.float32)))


def test_a_schedule_that_needs_its_python_is_called_and_dies_with_its_chain():
    rates = torch.tensor([0.1, 0.2, 0.3, 0.4])
    tx, alive = fo.sgd(lambda t, rates=rates: rates[int(t)]), weakref.ref(rates)
    _check(tx, random_params(FEW))
    del tx, rates
    gc.collect()
    assert alive() is None
