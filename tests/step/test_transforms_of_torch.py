"""The pure update under forward mode, `vmap`, `fullgraph=True` and `while_loop`."""

import collections
import dataclasses

import optree
import pytest
import torch
import torch.autograd.forward_ad as forward
from torch._dynamo.testing import CompileCounter
from torch._higher_order_ops.while_loop import while_loop

import functorch_optim as fo

from ..catalogue import OPTIMIZERS, covering, runnable
from ..support import EAGER_FORMS, close, random_params, trained

PARAMS = random_params({"w": (2, 3), "b": (2,)})


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_forward_mode_equals_reverse_mode_also_at_a_zero_gradient(name):
    tx = runnable(name)

    def moved(grad):
        return tx.update({"w": grad}, tx.init({"w": PARAMS["w"]}), {"w": PARAMS["w"]})[0]["w"]

    grad, tangent = PARAMS["w"].sin() * torch.tensor([0, 1, 1]), PARAMS["w"].cos()
    expected = (torch.func.jacrev(moved)(grad) * tangent).sum((-2, -1))
    with forward.dual_level():
        close(forward.unpack_dual(moved(forward.make_dual(grad, tangent))).tangent, expected)
    close(torch.func.jvp(moved, (grad,), (tangent,))[1], expected)


def _step(tx, params, state):
    updates, state = tx.update(optree.tree_map(torch.sin, params), state, params)
    return fo.apply_updates(params, updates), state


Pair = collections.namedtuple("Pair", "w b")
MASK, RATES = {"w": True, "b": False}, {"w": 0.1, "b": fo.linear_schedule(0.5, 0.1, 3)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "params"),
    [
        (fo.sgd(0.5, weight_decay=0.1, mask=MASK), PARAMS),
        (fo.adamw(mask=lambda params: optree.tree_map(lambda w: w.ndim > 1, params)), PARAMS),
        (fo.sgd(RATES), PARAMS),
        (fo.sgd({"w": torch.tensor(0.1), "b": 0.5}), PARAMS),
        (fo.partition({"a": (MASK, fo.adam()), "b": (None, fo.sgd())}), PARAMS),
        (fo.adamw(mask=fo.glob("*w")), [Pair(**PARAMS)]),
    ],
    ids=["mask tree", "mask function", "rate tree", "tensor in a tree", "parts", "namedtuple"],
)
def test_it_traces_into_one_graph(tx, params):
    torch.compiler.reset()
    traced = torch.compile(_step, fullgraph=True, backend="eager")
    close(traced(tx, params, tx.init(params)), _step(tx, params, tx.init(params)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [
        fo.adam(0.1),
        fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(RATES, mask=MASK)),
        fo.chain(fo.freeze(fo.glob("b")), fo.multi_steps(fo.lookahead(fo.sgd(0.1), 2), 2)),
        fo.soap(0.01),
    ],
    ids=["adam", "clipped", "gated", "soap"],
)
def test_it_runs_inside_while_loop(tx):
    torch.compiler.reset()
    _, params, _ = while_loop(
        lambda i, params, state: i < 4,
        lambda i, params, state: (i + 1, *_step(tx, params, state)),
        (torch.tensor(0), PARAMS, tx.init(PARAMS)),
    )
    close(params, trained("pure", tx, PARAMS, 4, lambda w, t: optree.tree_map(torch.sin, w)))


def _strides(tree):
    return optree.tree_map(lambda x: x.stride(), tree)


@pytest.mark.parametrize("name", covering())
def test_state_keeps_its_strides_whatever_those_of_the_gradients(name):
    tx, params = runnable(name), random_params({"0.weight": (3, 2), "1.weight": (2, 3)})
    params["1.weight"] = params["1.weight"].T
    state = first = tx.init(params)
    for _ in range(3):
        grads = {
            key: w.T.contiguous().T if w.is_contiguous() else w.contiguous()
            for key, w in params.items()
        }
        _, state = tx.update(grads, state, params, grad_fn=lambda w: w)
        assert _strides(state) == _strides(first)


@pytest.mark.parametrize("name", [*covering(), "lbfgs", "sophia"])
def test_each_member_of_an_ensemble_has_its_own_state(name):
    def update(w, state):
        return tx.update(w, state, w, value_fn=lambda w: fo.tree.norm(w, squared=True))[1]

    tx, params = runnable(name), random_params({"0.weight": (2, 3, 2)})
    first = torch.func.vmap(tx.init)(params)
    for state in (first, torch.func.vmap(update)(params, first)):
        assert all(x.stride(0) for x in optree.tree_leaves(state))


def test_each_member_keeps_the_seed_that_it_is_given():
    tx, w = fo.add_noise(1.0, 0.0), torch.zeros(3, 4)
    state = torch.func.vmap(tx.init)(w)
    for member in range(3):
        state["noise_seed"][member] = member
    alone = [fo.add_noise(1.0, 0.0, seed=seed) for seed in range(3)]
    expected = torch.stack([own.update(w[0], own.init(w[0]))[0] for own in alone])
    close(torch.func.vmap(tx.update)(w, state)[0], expected)


def test_a_schedule_may_branch_on_a_count_that_the_members_share():
    tx, members = fo.sgd(lambda t: 0.5 if t < 1 else 0.25), torch.ones(2, 3)

    def run(w):
        return _step(tx, *_step(tx, w, tx.init(w)))

    weights, state = torch.func.vmap(run)(members)
    close(weights[1], run(members[1])[0])
    state["count"][0] = 0
    with pytest.raises(RuntimeError, match="data-dependent control flow"):
        torch.func.vmap(tx.update)(members, state)


@pytest.mark.slow
def test_an_ensembles_step_compiles_once():
    torch.compiler.reset()
    tx, w, counter = fo.sgd(0.1, momentum=0.9), torch.ones(2, 3), CompileCounter()
    state = torch.func.vmap(tx.init)(w)
    step = torch.compile(
        lambda w, s: torch.func.vmap(tx.update)(w, s, w), fullgraph=True, backend=counter
    )
    for _ in range(3):
        _, state = step(w, state)
    assert counter.frame_count == 1


def _in_a_tuple(inner):
    def update(updates, state, params):
        updates, new = inner.update(updates, state[0], params)
        return updates, (new,)

    return fo.GradientTransformation(lambda params: (inner.init(params),), update)


@pytest.mark.slow
def test_plain_functions_with_a_tuple_for_state_compile():
    torch.compiler.reset()
    tx = _in_a_tuple(fo.sgd(0.1, momentum=0.9))
    traced = torch.compile(_step, fullgraph=True, backend="eager")
    close(traced(tx, PARAMS, tx.init(PARAMS)), _step(tx, PARAMS, tx.init(PARAMS)))


def _numbers_of(schedule):
    numbers = {k: x for k, x in vars(schedule).items() if type(x) in (int, float)}
    return {key: torch.tensor(x, dtype=torch.float64) for key, x in numbers.items()}


@pytest.mark.parametrize(
    "schedule",
    [
        fo.polynomial_schedule(1.0, 0.1, 0.5, 6, 2),
        fo.linear_schedule(1.0, 0.1, 0),
        fo.cosine_decay_schedule(1.0, 7, 0.1, 0.5),
        fo.exponential_decay(1.0, 2, 0.5, 1, end_value=0.2),
        fo.exponential_decay(1.0, 2, 1.5, 1, end_value=2.1),
        fo.cosine_onecycle_schedule(9, 1.0),
        fo.linear_onecycle_schedule(9, 1.0),
        fo.warmup_cosine_decay_schedule(0.0, 1.0, 2, 7, 0.1, 0.5),
        fo.warmup_constant_schedule(0.0, 1.0, 0),
        fo.warmup_exponential_decay_schedule(0.0, 1.0, 2, 3, 0.5),
        fo.warmup_stable_decay_schedule(0.0, 1.0, 2, 9, 3),
        fo.inverse_sqrt_schedule(0.0, 1.0, 3),
    ],
    ids=lambda schedule: type(schedule).__name__,
)
def test_each_number_of_a_schedule_may_be_a_tensor(schedule):
    def curve(numbers):
        return dataclasses.replace(schedule, **numbers)(torch.arange(11))

    numbers = _numbers_of(schedule)
    close(torch.func.vmap(curve)(fo.tree.map(lambda x: x[None], numbers))[0], curve({}))
    # Between whole steps the curve has no kink, so that finite differences hold.
    shifted = {key: x * 1.013 for key, x in numbers.items() if x}
    inputs = [x.requires_grad_() for x in shifted.values()]
    assert torch.autograd.gradcheck(
        lambda *own: curve(dict(zip(shifted, own, strict=True))), inputs
    )


def test_factors_and_boundaries_may_be_tensors():
    def value(factor, boundary):
        steps = fo.piecewise_constant_schedule(1.0, {1: factor, 2: factor})
        return fo.join_schedules([fo.constant_schedule(7.0), steps], [boundary])(torch.tensor(5))

    slopes = torch.func.vmap(torch.func.grad(value), (None, 0))
    assert slopes(torch.tensor(3.0), torch.tensor([3, 4, 6])).tolist() == [6, 1, 0]


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_layer_decay_may_be_a_tensor(form):
    def final(decay, form="pure"):
        tx = fo.adam(fo.linear_schedule(0.1, 0.0, 9))
        tx = fo.with_layer_decay(tx, decay, embeddings=fo.glob("a"), blocks=r"(\d)")
        tx = fo.with_groups(tx, {"own": fo.Group(fo.glob("b1"), lr=fo.constant_schedule(0.2))})
        return tuple(trained(form, tx, params).values())

    params = random_params(dict.fromkeys(("a", "b1", "c"), (2,)))
    decay = torch.tensor(0.7, dtype=torch.float64)
    close(final(decay, form), final(0.7))
    close(tuple(x[0] for x in torch.func.vmap(final)(decay[None])), final(0.7))
    assert torch.autograd.gradcheck(final, decay.requires_grad_(), fast_mode=True)
