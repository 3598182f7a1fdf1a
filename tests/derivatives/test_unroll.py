"""`unroll` against a plain loop, a closed form and finite differences, in float64."""

import dataclasses
import functools
import itertools
import math
import random
import weakref

import optree
import pytest
import torch
import torch.autograd.forward_ad as forward
from torch import nn
from torch.func import grad, hessian, jacrev, jvp, vjp, vmap

import functorch_optim as fo
from functorch_optim._derivatives.loops import forward as forward_pass
from functorch_optim._derivatives.loops.checkpoints import backwards

from ..support import batch, close, loss_of, network, random_params, same

pytestmark = pytest.mark.usefixtures("float64")


def plain(step, carry, xs=None, args=(), *, length=None, **_):
    ys = []
    for t in range(length or len(optree.tree_leaves(xs)[0])):
        carry, y = step(carry, optree.tree_map(lambda x, t=t: x[t], xs), *args)
        ys.append(y)
    return carry, optree.tree_map(lambda *own: torch.stack(own), *ys)


def _inputs():
    return *random_params({"w": (3,), "targets": (5, 3)}).values(), torch.tensor(0.1)


def _training(loop, noise=0.0, **options):
    """A number that depends on the first weights, on each step's data and on the rate."""

    def chain(lr):
        return fo.chain(fo.clip_by_global_norm(2.0), fo.adam(lr, eps=0.1))

    def step(carry, x, lr):
        w, state = carry
        target = x["target"] + noise * torch.randn_like(w) if noise else x["target"]
        grads, value = torch.func.grad_and_value(lambda w: (w - target).cosh().sum())(w)
        updates, state = chain(lr).update(grads, state, w)
        return (w + updates, state), {"loss": value, "step": state["count"]}

    def final(w, targets, lr):
        carry = w, chain(lr).init(w)
        (w, _), ys = loop(step, carry, {"target": targets}, (lr,), **options)
        return w.sin().sum() + (ys["loss"] * ys["step"]).mean()

    return final


def _backward(f, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    f(*inputs).sum().backward()
    return [x.grad for x in inputs]


def _dual(f, *inputs):
    with forward.dual_level():
        return forward.unpack_dual(f(*[forward.make_dual(x, x.cos()) for x in inputs])).tangent


def _twice_backward(f, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    first = torch.autograd.grad(f(*inputs), inputs, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in first), inputs)


def _rates(lr):
    return torch.stack([lr, 2 * lr])


ALL = 0, 1, 2
TRANSFORMS = {
    "value": lambda f, *x: f(*x),
    "backward": _backward,
    "grad": lambda f, *x: grad(f, ALL)(*x),
    "vjp": lambda f, *x: vjp(f, *x)[1](torch.tensor(2.0)),
    "jacrev": lambda f, *x: jacrev(f, ALL)(*x),
    "jvp": lambda f, *x: jvp(f, x, tuple(own.cos() for own in x)),
    "dual": _dual,
    "vmap of grad": lambda f, w, x, lr: vmap(grad(f, ALL), (None, None, 0))(w, x, _rates(lr)),
    "backward of vmap": lambda f, w, x, lr: _backward(vmap(f, (None, None, 0)), w, x, _rates(lr)),
    "grad of vmap": lambda f, w, *x: grad(lambda w: vmap(lambda w: f(w, *x))(w).prod())(_rates(w)),
}
SECOND = {
    "grad of grad": lambda f, *x: grad(lambda *x: grad(f, 2)(*x), ALL)(*x),
    "twice backward": _twice_backward,
    "hessian": lambda f, *x: hessian(f, 2)(*x),
    "grad of jvp": lambda f, *x: grad(lambda *x: jvp(f, x, x)[1], ALL)(*x),
    "jvp of jvp": lambda f, *x: jvp(lambda *x: jvp(f, x, x)[1], x, x),
    "jvp of a pullback": lambda f, *x: jvp(vjp(f, *x)[1], (x[2],), (x[2],)),
}


@pytest.mark.parametrize("name", {**TRANSFORMS, **SECOND})
@pytest.mark.parametrize("checkpoints", [1, 2, None])
def test_it_equals_a_plain_loop(name, checkpoints):
    transform = {**TRANSFORMS, **SECOND}[name]
    ours, expected = (_training(loop, checkpoints=checkpoints) for loop in (fo.unroll, plain))
    close(transform(ours, *_inputs()), transform(expected, *_inputs()), 1e-11)


def test_it_agrees_with_finite_differences():
    inputs = [x.requires_grad_() for x in _inputs()]
    assert torch.autograd.gradcheck(_training(fo.unroll), inputs, fast_mode=True)


@pytest.mark.parametrize("checkpoints", [0, 1, 3, None, 100])
def test_gradient_descent_on_a_parabola_has_its_closed_form(checkpoints):
    def final(w, lr):
        options = {"length": 30, "checkpoints": checkpoints}
        return fo.unroll(lambda w, _, lr: (w - lr * w, None), w, args=(lr,), **options)[0]

    found = grad(final, (0, 1))(torch.tensor(2.0), torch.tensor(0.1))
    close(found, (torch.tensor(0.9**30), torch.tensor(-2 * 30 * 0.9**29)), 1e-14)


@pytest.mark.parametrize("spare", range(5))
def test_it_repeats_the_fewest_steps_that_its_checkpoints_allow(spare):
    class State:
        def __init__(self, at):
            self.at = at
            alive.add(self)

    def advance(state, steps):
        assert state.at == steps.start
        repeated.extend(steps)
        return State(steps.stop)

    for length in range(1, 60):
        alive, repeated, visited = weakref.WeakSet(), [], []
        for t, state in backwards(State(0), length, spare, advance):
            visited.append((t, state.at))
            assert len(alive) <= spare + 2
        assert visited == [(t, t) for t in reversed(range(length))]
        s = spare + 1  # Proposition 1 of Griewank and Walther gives the least number.
        r = next(r for r in itertools.count() if math.comb(s + r, s) >= length)
        assert len(repeated) == r * length - math.comb(s + r, s + 1)


@pytest.mark.parametrize("name", ["backward", "grad"])
def test_no_pass_holds_more_than_a_few_carries(name):
    from benchmarks.memory import peak_of

    def final(w):
        return fo.unroll(lambda w, _: (w.sin(), w[0]), w, length=100, checkpoints=6)[1].sum()

    w = torch.ones(4096)
    run = (lambda: _backward(final, w)) if name == "backward" else (lambda: grad(final)(w))
    assert peak_of(run, w.device)[0] < 25 * w.nbytes


@pytest.mark.parametrize("name", ["backward", "grad", "vmap"])
def test_random_draws_are_replayed_and_then_go_on(name):
    def run(loop):
        torch.manual_seed(1)
        final, (w, targets, lr) = _training(loop, noise=1.0, checkpoints=1), _inputs()
        if name == "vmap":
            sweep = vmap(lambda w: final(w, targets, lr), randomness="different")
            return _backward(sweep, _rates(w)), torch.rand(1)
        return TRANSFORMS[name](final, w, targets, lr), torch.rand(1)

    close(run(fo.unroll), run(plain), 1e-11)


def test_pythons_draws_are_replayed_too():
    w = torch.tensor(1.0, requires_grad=True)
    final, _ = fo.unroll(lambda w, _: (w * random.random(), None), w, length=9)
    close(torch.autograd.grad(final, w)[0], final.detach(), 1e-14)


def test_the_backward_pass_has_the_forward_passes_autocast():
    def final(loop, w):
        with torch.autocast("cpu", torch.bfloat16):
            return loop(lambda w, _: ((w @ w).float().tanh(), w.sum()), w, length=4)[0]

    w = torch.randn(3, 3, dtype=torch.float32)
    found, expected = (_backward(lambda w, f=f: final(f, w), w) for f in (fo.unroll, plain))
    close(found, expected, 2**-7)


def test_a_network_with_dropout_and_batch_norm():
    model, (x, y) = network(nn.BatchNorm1d(7), nn.Dropout(0.3)), batch()

    def loss(params, buffers):
        buffers = fo.tree.map(torch.clone, fo.detach(buffers))
        call = lambda x: torch.func.functional_call(model, (params, buffers), x)  # noqa: E731
        return loss_of(call, (x, y)), buffers

    def step(carry, _, lr):
        grads, buffers = grad(loss, has_aux=True)(*carry)
        assert not any(x.requires_grad for x in carry[1].values())
        return (fo.tree.add_scale(carry[0], -lr, grads), buffers), None

    def final(loop, lr):
        torch.manual_seed(0)
        carry = fo.detach((dict(model.named_parameters()), dict(model.named_buffers())))
        return loss(*loop(step, carry, args=(lr,), length=4)[0])[0]

    close(*[grad(final, 1)(loop, torch.tensor(0.1)) for loop in (fo.unroll, plain)])


def test_what_the_loss_does_not_use_brings_no_nan():
    def step(carry, _):
        return {"w": carry["w"] * 2, "root": (carry["root"] * carry["w"]).sqrt()}, carry[
            "root"
        ].log()

    def final(w):
        return fo.unroll(step, {"w": w, "root": torch.zeros(())}, length=3)[0]["w"]

    assert grad(final)(torch.tensor(1.0)) == 8
    assert _backward(final, torch.tensor(1.0))[0] == 8


def test_carries_and_arguments_may_hold_anything():
    def step(carry, index, scale, name):
        carry["z"] = carry["z"] * scale * 1j + index  # The caller's dict stays as it is.
        return {**carry, "calls": carry["calls"] + 1, "name": name}, carry["calls"]

    def final(loop, scale):
        start = {"z": torch.tensor(1 + 2j), "calls": 0, "name": None}
        carry, ys = loop(step, dict(start), torch.arange(4), (scale, "x"))
        assert (carry["calls"], carry["name"], ys.tolist()) == (4, "x", [0, 1, 2, 3])
        return carry["z"].abs()

    def expected(scale):
        z = torch.tensor(1 + 2j)
        for index in range(4):
            z = z * scale * 1j + index
        return z.abs()

    close(grad(final, 1)(fo.unroll, torch.tensor(0.7)), grad(expected)(torch.tensor(0.7)))


def test_a_batched_tensor_may_be_closed_over():
    def final(w, a):
        return fo.unroll(lambda w, _: (w * a, None), w, length=3)[0]

    w, a = torch.tensor(2.0), torch.tensor([2.0, 3.0])
    same(vmap(grad(final), (None, 0))(w, a), a**3)
    same(grad(lambda w: vmap(final, (None, 0))(w, a).sum())(w), (a**3).sum())
    same(jvp(lambda a: final(w, a), (a,), (torch.ones(2),))[1], 6 * a**2)


@pytest.mark.parametrize("differentiated", [(1,), (0, 1)])
@pytest.mark.parametrize("used_from", [0, 2])
def test_a_closed_over_tensor_that_needs_a_gradient_is_refused(differentiated, used_from):
    def final(w, a):
        return fo.unroll(lambda w, t: (w * a if t >= used_from else w, None), w, torch.arange(4))[0]

    inputs = [torch.tensor(2.0, requires_grad=i in differentiated) for i in range(2)]
    with pytest.raises(ValueError, match="Pass it in args"):
        final(*inputs)
    with pytest.raises(ValueError, match="Pass it in args"):
        grad(final, differentiated)(*fo.detach(inputs))
    with torch.no_grad():
        assert final(*inputs) == 2 ** (5 - used_from)


def test_a_step_that_does_not_repeat_itself_is_refused():
    w, total, generator = torch.ones(3, requires_grad=True), 0, torch.Generator()
    for task in (1.0, 1.1):
        total += fo.unroll(lambda w, _: (w - 1e-3 * task * w, None), w, length=3)[0]  # noqa: B023
    noisy = fo.unroll(lambda w, _: (w * torch.rand(3, generator=generator), None), w, length=3)[0]
    for result in (total, noisy):
        with pytest.raises(RuntimeError, match="got another result"):
            result.sum().backward()
    assert w.grad is None


def test_writing_to_an_argument_is_refused():
    w = torch.ones(3, requires_grad=True)
    with pytest.raises(ValueError, match="writes to a tensor"):
        fo.unroll(lambda w, _: (w.mul_(2), None), w * 1, length=3)
    final = fo.unroll(lambda w, x: (w * x, None), w, xs := torch.ones(2))[0]
    xs.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        final.sum().backward()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "both are missing"),
        ({"xs": torch.ones(2), "length": 3}, r"they give \[2, 3\]"),
        ({"xs": [1, 2]}, "one row for each step"),
        ({"length": -1}, "length must be in"),
        ({"length": 2, "checkpoints": 0.5}, "whole number"),
        ({"length": 2, "args": torch.ones(1)}, r"args=\(x,\)"),
        ({"length": 2, "step": lambda w, _: w}, "the pair"),
        ({"xs": torch.arange(2), "step": lambda w, t: (w, w[:t])}, "step 1 returned"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        fo.unroll(**{"step": lambda w, _: (w, None), "carry": torch.ones(2), **arguments})


def test_progress_is_shown_only_if_asked(capsys):
    def run(**options):
        w = torch.ones((), requires_grad=True)
        fo.unroll(lambda w, _: (w * 2, None), w, length=5, **options)[0].backward()
        return capsys.readouterr().err

    assert run() == ""
    assert [line.rpartition("\r")[2] for line in run(progress=True).split("\n")[:2]] == [
        "unroll, forward: 5/5",
        "unroll, backward: 5/5",
    ]


def test_no_steps_leave_the_carry():
    assert fo.unroll(None, 3, length=0) == (3, None)


@pytest.mark.slow
def test_a_step_may_be_compiled():
    def step(w, _, lr):
        return w - lr * grad(lambda w: w.cosh().sum())(w), None

    def final(loop, own):
        return lambda w, lr: loop(own, w, args=(lr,), length=4)[0]

    w, _, lr = _inputs()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    close(_backward(final(fo.unroll, compiled), w, lr), _backward(final(plain, step), w, lr))


def test_a_leaf_that_depends_on_an_input_only_from_one_step_on_is_followed():
    def step(carry, t, a):
        early, late = carry
        return (early * a if t == 1 else early * 2, late + early if t == 3 else late * 3), None

    def final(loop, a):
        return loop(step, (torch.tensor(1.0), torch.tensor(0.0)), torch.arange(6), (a,))[0][1]

    assert [grad(final, 1)(loop, torch.tensor(5.0)) for loop in (fo.unroll, plain)] == [36, 36]


@pytest.mark.parametrize("used", [range(40), [0], [39], [3, 20]])
def test_long_runs_keep_each_row_of_ys_and_of_the_derivative_in_its_place(used):
    def step(w, x):
        t, value = x
        return (w * value if int(t) in used else w + 1), w.sin()

    def final(loop, values):
        w, ys = loop(step, torch.ones(()), (torch.arange(40), values))
        return w + ys @ torch.arange(40.0)

    values = torch.linspace(0.9, 1.1, 40)
    close(*[_backward(lambda x, own=own: final(own, x), values) for own in (fo.unroll, plain)])


def test_reverse_goes_from_the_last_row_and_keeps_each_y_in_its_row():
    def products(xs):
        return fo.unroll(lambda w, x: (w * x, w * x), torch.ones(()), xs, reverse=True)[1]

    xs = torch.tensor([2.0, 3.0, 5.0])
    same(products(xs), torch.tensor([30.0, 15.0, 5.0]))
    close(jacrev(products)(xs), jacrev(lambda xs: xs.flip(0).cumprod(0).flip(0))(xs))


@pytest.mark.parametrize(("carries", "repeats"), [(100, 1), (20, 2), (0, 3)])
def test_the_default_keeps_as_many_carries_as_fit_its_bytes(carries, repeats, monkeypatch):
    from benchmarks.memory import peak_of

    w = torch.ones(2**16)
    monkeypatch.setattr(forward_pass, "CHECKPOINT_BYTES", carries * w.nbytes)
    calls = []

    def step(w, _):
        calls.append(1)
        return w.sin(), None

    def final(w):
        return fo.unroll(step, w, length=60)[0].sum()

    assert peak_of(lambda: _backward(final, w), w.device)[0] < (max(carries, 5) + 12) * w.nbytes
    assert repeats * 60 < len(calls) <= (repeats + 1) * 60 + 1


@pytest.mark.parametrize("checkpoints", [0, 4, None])
@pytest.mark.parametrize("where", ["a small leaf", "a late step", "y", "an integer"])
def test_a_change_is_noticed_wherever_it_shows(where, checkpoints):
    changed = set()

    def step(carry, t):
        large, small, count = carry
        large = large * (1.01 if "a late step" in changed and t == 6 else 1.1)
        small = small * (0.5 if "a small leaf" in changed else 0.9)
        count = count + ("an integer" in changed)
        return (large, small, count), large * (2 if "y" in changed else 1)

    w = torch.ones((), requires_grad=True)
    carry = w, 1e-9 * w, torch.tensor(0)
    ys = fo.unroll(step, carry, torch.arange(9), checkpoints=checkpoints)[1]
    changed.add(where)
    with pytest.raises(RuntimeError, match="got another result"):
        ys.sum().backward()


def test_a_run_that_overflows_is_no_changed_one():
    w = torch.tensor([1e100, 1.0], requires_grad=True)
    final, _ = fo.unroll(lambda w, _: (w * w - w * w + w, None), w, length=4)
    final, _ = fo.unroll(lambda w, _: (w**3 - w**2 + w, None), final, length=4)
    assert final[0].isnan() and torch.autograd.grad(final[1], w)[0][1] == 16


@pytest.mark.parametrize("slots", [False, True])
def test_a_carry_that_hides_its_tensors_is_refused(slots):
    @dataclasses.dataclass(slots=slots)
    class Carry:
        weights: list

    def step(carry, _, a):
        return Carry([a if carry is None else carry.weights[0] * a]), None

    a = torch.tensor(2.0, requires_grad=True)
    with pytest.raises(ValueError, match="has a Carry that holds tensors"):
        fo.unroll(step, None, args=(a,), length=3)
    assert fo.unroll(step, None, args=(a.detach(),), length=3)[0].weights == [8]


def test_a_later_step_that_writes_to_its_carry_is_refused():
    def step(m, x):
        return (x.clone() if m is None else m.mul_(0.9).add_(x)), None

    with pytest.raises(ValueError, match="writes to a tensor of its arguments"):
        fo.unroll(step, None, torch.ones(3, requires_grad=True))


@pytest.mark.parametrize("kind", ["module", "functional", "average"])
def test_a_write_to_any_other_tensor_is_not_repeated(kind):
    norm = nn.BatchNorm1d(3, affine=False)

    def step(w, x):
        if kind == "average":
            norm.running_mean[1:].lerp_(x.detach()[0, 1:], 0.1)
        elif kind == "module":
            x = norm(x)
        else:
            x = nn.functional.batch_norm(x, norm.running_mean, norm.running_var, training=True)
        return w + torch.tensor(1.0).mul_(2) * x.pow(3).sum(), None

    final, _ = fo.unroll(step, torch.zeros(()), torch.randn(5, 4, 3, requires_grad=True))
    after_forward = fo.tree.map(torch.clone, dict(norm.named_buffers()))
    with pytest.raises(RuntimeError, match="writes to a tensor that it has not made"):
        final.backward()
    same(dict(norm.named_buffers()), after_forward)


@pytest.mark.slow
def test_a_compiled_loop_equals_a_plain_one_under_each_transform():
    compiled = _training(fo.unroll, compile=True)
    names = ("backward", "grad", "vjp", "jacrev", "jvp", "vmap of grad", "grad of grad")
    for name in names:
        transform = {**TRANSFORMS, **SECOND}[name]
        close(transform(compiled, *_inputs()), transform(_training(plain), *_inputs()), 1e-10)


@pytest.mark.slow
def test_compiled_steps_run_under_grad_and_see_what_they_close_over():
    def final(w, shift):
        def step(w, _):
            noise = nn.functional.dropout(torch.ones_like(w), 0.5)
            return (w + shift).sin() * (1 + noise), (noise, torch.compiler.is_compiling())

        w, ys = fo.unroll(step, w, length=4, compile=True)
        return w.sum(), ys

    def expected(w, shift, noises):
        for noise in noises:
            w = (w + shift).sin() * (1 + noise)
        return w.sum()

    w = torch.randn(8)
    for shift in torch.randn(2, 8):
        found, (noises, was_compiled) = grad(functools.partial(final, shift=shift), has_aux=True)(w)
        assert was_compiled.all()
        close(found, grad(expected)(w, shift, noises))
    with pytest.warns(UserWarning, match="Pass that tensor in args"):
        found, (noises, _) = grad(final, has_aux=True)(w, shift)
    close(found, grad(expected)(w, shift, noises))
