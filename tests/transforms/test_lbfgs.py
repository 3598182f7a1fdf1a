"""L-BFGS and the line searches, against torch's, Optax's and the textbook's."""

import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from torch import nn
from torch.func import functional_call, grad_and_value, vmap

import functorch_optim as fo
from functorch_optim import optim
from functorch_optim.testing import check_transformation

from ..adapter.test_classes import optim_db
from ..support import batch, cloned, close, loss_of, network, same, through_a_file, weights

jax.config.update("jax_enable_x64", True)

ZOOM, BACKTRACKING = fo.scale_by_zoom_linesearch, fo.scale_by_backtracking_linesearch
SEARCHES = [ZOOM(20), BACKTRACKING(20, store_grad=True)]


def rosenbrock(w):
    return (100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2).sum()


def start(size=6):
    return torch.tensor([-1.2, 1.0] * (size // 2), dtype=torch.float64)


def step(tx, loss, w, state):
    grads, value = grad_and_value(loss)(w)
    updates, state = tx.update(grads, state, w, value=value, value_fn=loss)
    return fo.apply_updates(w, updates), state


def path(tx, loss, w, steps):
    state, seen = tx.init(w), []
    for _ in range(steps):
        w, state = step(tx, loss, w, state)
        seen.append((w, fo.metrics(state)))
    return seen


def closure_of(optimizer, compute, calls=None):
    def closure():
        optimizer.zero_grad()
        loss = compute()
        loss.backward()
        if calls is not None:
            calls.append(loss.detach())
        return loss

    return closure


def test_the_direction_is_that_of_the_dense_bfgs_update():
    tx, size, points = fo.scale_by_lbfgs(3), 6, torch.randn(8, 6, dtype=torch.float64)
    curvature = torch.randn(size, size, dtype=torch.float64)
    grads, state = points @ (curvature @ curvature.T) + points**3, tx.init(points[0])
    for t in range(8):
        update, state = tx.update(grads[t], state, points[t])
        pairs = list(zip(points[: t + 1].diff(dim=0), grads[: t + 1].diff(dim=0), strict=True))[-3:]
        eye = torch.eye(size, dtype=torch.float64)
        inverse = eye * (pairs[-1][0] @ pairs[-1][1] / pairs[-1][1].square().sum() if t else 1)
        for s, y in pairs:
            away = eye - s.outer(y) / (s @ y)
            inverse = away @ inverse @ away.T + s.outer(s) / (s @ y)
        close(update, inverse @ grads[t] / (1 if t else grads[t].abs().sum()))


@pytest.mark.parametrize("lr", [1.0, 0.01, 30.0])
def test_it_makes_the_trials_of_torchs_strong_wolfe(lr):
    def calls_of(build, steps, **extras):
        w, calls = nn.Parameter(start()), []
        optimizer = build([w])
        for _ in range(steps):
            optimizer.step(closure_of(optimizer, lambda: rosenbrock(w), calls), **extras)
        return torch.stack(calls)

    options = {"max_eval": 999, "history_size": 5, "line_search_fn": "strong_wolfe"}
    theirs = calls_of(lambda w: torch.optim.LBFGS(w, lr, 25, **options), 1)
    assert len(theirs) > 27
    close(
        calls_of(lambda w: fo.Optimizer(w, fo.lbfgs(lr, memory_size=5)), 25, reuse=True),
        theirs,
        1e-7,
    )
    close(calls_of(lambda w: optim.LBFGS(w, lr, 25, **options), 1), theirs, 1e-7)


@pytest.mark.parametrize("first", [jnp.zeros(20), jnp.array([-1.2, 1.0] * 10)])
@pytest.mark.slow
def test_it_solves_rosenbrock_in_about_optaxs_iterations(first):
    tx, theirs = optax.lbfgs(), 0

    @jax.jit
    def their_step(w, state):
        value, grad = jax.value_and_grad(rosenbrock)(w)
        updates, state = tx.update(grad, state, w, value=value, grad=grad, value_fn=rosenbrock)
        return w + updates, state

    w, state = first, tx.init(first)
    while rosenbrock(w) > 1e-12 and theirs < 300:
        (w, state), theirs = their_step(w, state), theirs + 1
    assert theirs < 300
    ours = path(fo.lbfgs(), rosenbrock, torch.tensor(first.tolist()).double(), int(1.3 * theirs))
    assert rosenbrock(ours[-1][0]) <= 1e-12


def test_backtracking_matches_optax():
    options = {"decrease_factor": 0.5, "slope_rtol": 0.1, "max_learning_rate": 0.01}
    tx = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(20, **options))
    w, update = jnp.asarray(start().numpy()), jax.jit(tx.update, static_argnames="value_fn")
    state = tx.init(w)
    for ours, metrics in path(
        fo.chain(fo.sgd(1.0), BACKTRACKING(20, **options)), rosenbrock, start(), 12
    ):
        value, grad = jax.value_and_grad(rosenbrock)(w)
        updates, state = update(grad, state, w, value=value, grad=grad, value_fn=rosenbrock)
        w = w + updates
        close(ours.tolist(), w.tolist())
        assert metrics["linesearch/evaluations"] == int(state[1].info.num_linesearch_steps)
        close(float(metrics["linesearch/step_size"]), float(state[1].learning_rate))


def test_each_zoom_step_meets_the_strong_wolfe_conditions():
    tx, w = fo.chain(fo.sgd(1.0), ZOOM(30, curv_rtol=0.1, stepsize_precision=0)), start()
    for new, _ in path(tx, rosenbrock, w, 10):
        (before, f), (after, g) = (grad_and_value(rosenbrock)(x) for x in (w, new))
        assert g <= f + 1e-4 * before @ (new - w)
        assert abs(after @ (new - w)) <= -0.1 * before @ (new - w)
        w = new


def test_the_largest_step_size_holds():
    ((w, metrics),) = path(fo.chain(fo.sgd(1.0), ZOOM(9, 4.0)), torch.sum, torch.zeros(1), 1)
    assert (w, metrics["linesearch/step_size"], metrics["linesearch/evaluations"]) == (-4, 4, 2)


HARD = {
    "NaN beyond a wall": lambda w: ((w + 3).square() - 1e-3 * (w + 2).log()).sum(),
    "a NaN gradient beyond it": lambda w: (
        (w + 3).square() + torch.where(w > -2, (w + 2).sqrt() * 0, 0)
    ).sum(),
    "a kink": lambda w: w.abs().sum(),
    "converged": lambda w: (w - 1).square().sum(),
    "flat": lambda w: w.sum() * 0,
    "NaN everywhere else": lambda w: torch.where((w == start(2).to(w)).all(), w.sum(), torch.nan),
}


def test_the_hard_losses_are_as_they_are_named():
    beyond = torch.full((2,), -2.5)
    grad, value = grad_and_value(HARD["a NaN gradient beyond it"])(beyond)
    assert value.isfinite() and grad.isnan().all() and HARD["NaN beyond a wall"](beyond).isnan()


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", HARD)
@pytest.mark.sampled(3)
def test_the_loss_never_rises_and_nothing_becomes_nan(name, dtype, search):
    tx, loss, w = fo.lbfgs(50.0, linesearch=search), HARD[name], start(2).to(dtype)
    state, first = tx.init(w), loss(w)
    for _ in range(12):
        before, (w, state) = loss(w), step(tx, loss, w, state)
        assert loss(w) <= before and fo.tree.norm(state, "inf").isfinite()
    assert loss(w) < first or name in ("flat", "NaN everywhere else")


def test_without_a_search_steps_past_convergence_stay_finite():
    w = path(fo.lbfgs(linesearch=None), lambda w: (w**2 + w**4).sum(), start(2).float(), 80)[-1][0]
    assert w.abs().max() < 1e-6


@pytest.mark.parametrize("search", SEARCHES)
def test_a_climbing_direction_or_a_nan_gradient_takes_no_step(search):
    tx, w = fo.chain(fo.sgd(1.0), search), start()
    for grads in (-torch.func.grad(rosenbrock)(w), w * torch.nan):
        extras = {"value_fn": rosenbrock, "grad": torch.func.grad(rosenbrock)(w)}
        updates, state = tx.update(grads, tx.init(w), w, **extras)
        assert not updates.any() and fo.metrics(state)["linesearch/evaluations"] == 0


def test_a_failed_backtracking_is_taken_up_where_it_ended():
    seen = path(fo.chain(fo.sgd(1.0), BACKTRACKING(2, decrease_factor=0.5)), rosenbrock, start(), 6)
    assert seen[0][1]["linesearch/step_size"] == 0 and rosenbrock(seen[-1][0]) < rosenbrock(start())


@pytest.mark.parametrize("search", SEARCHES)
def test_under_vmap_each_problem_has_its_own_search_and_all_end_early(search):
    tx, firsts, calls = fo.lbfgs(linesearch=search), torch.randn(3, 2, 4).double(), []

    def counted(w):
        calls.append(None)
        return rosenbrock(w)

    def reusing(w, state):
        value, grads = fo.value_and_grad_from_state(counted)(w, state=state)
        updates, state = tx.update(grads, state, w, value=value, value_fn=counted)
        return w + updates, state

    w, state, needed = firsts, vmap(vmap(tx.init))(firsts), 1
    for _ in range(8):
        w, state = vmap(vmap(reusing))(w, state)
        needed += int(fo.metrics(state)["linesearch/evaluations"].max())
    assert len(calls) == needed
    close(list(w.flatten(0, 1)), [path(tx, rosenbrock, x, 8)[-1][0] for x in firsts.flatten(0, 1)])


def test_a_thousand_problems_are_fitted_at_once():
    tx, x = fo.lbfgs(), torch.linspace(0, 1, 8, dtype=torch.float64)
    truths = torch.rand(1000, 2, dtype=torch.float64) + 0.5

    def one(w, state, truth):
        return step(
            tx,
            lambda w: (w[0] * (-w[1] * x).exp() - truth[0] * (-truth[1] * x).exp()).square().sum(),
            w,
            state,
        )

    w = torch.ones_like(truths)
    state = vmap(tx.init)(w)
    for _ in range(25):
        w, state = vmap(one)(w, state, truths)
    close(w, truths, 1e-7)


def test_stored_gradients_serve_only_the_weights_that_they_belong_to():
    tx = fo.chain(fo.freeze(fo.glob("fixed")), fo.lbfgs())
    params = {"w": start(), "fixed": torch.tensor(2.0), "count": torch.tensor(3)}

    def loss(params, scale=1.0):
        return rosenbrock(params["w"]) * params["fixed"] * scale

    reusing, state = fo.value_and_grad_from_state(loss), tx.init(params)
    value, grads = reusing(params, state=state)
    updates, state = tx.update(grads, state, params, value=value, value_fn=loss)
    new = fo.apply_updates(params, updates)
    assert reusing(new, 0.0, state=state)[0] == loss(new) < value
    close(reusing(new, state=state)[1]["w"], 2 * torch.func.grad(rosenbrock)(new["w"]))
    same(reusing(params, scale=1.0, state=state), (value, grads))
    with pytest.raises(ValueError, match="store_grad=True"):
        reusing(params, state=fo.lbfgs(linesearch=BACKTRACKING(3)).init(params))


@pytest.mark.slow
def test_derivatives_pass_through_it_and_it_traces_into_one_graph():
    tx = fo.lbfgs(linesearch=ZOOM(2, initial_guess_strategy="one", partial_derivative=True))

    def loss(w):
        return (w.cosh() * torch.arange(1, 3)).sum()

    def end(w):
        return path(tx, loss, w, 3)[-1][0]

    w = start(2) / 2
    assert all(m["linesearch/step_size"] == 1 for _, m in path(tx, loss, w, 3))
    nudges = torch.eye(2).double() * 1e-6
    expected = torch.stack([(end(w + e) - end(w - e)) / 2e-6 for e in nudges], 1)
    close([torch.func.jacrev(end)(w), torch.func.jacfwd(end)(w)], [expected] * 2, 1e-7)
    traced = torch.compile(step, fullgraph=True, backend="eager")
    close(traced(tx, rosenbrock, w, tx.init(w)), step(tx, rosenbrock, w, tx.init(w)))


@pytest.mark.parametrize(
    "tx",
    [
        fo.apply_if_finite(fo.chain(fo.clip_by_global_norm(9.0), fo.named("a", fo.lbfgs()))),
        fo.compress_state(fo.chain(fo.adam(1.0), ZOOM(5)), torch.bfloat16),
        fo.chain(fo.freeze(fo.glob("*bias")), fo.lbfgs(), fo.average_weights(0.5)),
        fo.chain(fo.scale_by_lbfgs(), fo.scale(-1.0), BACKTRACKING(9), fo.clip(1.0)),
    ],
)
@pytest.mark.slow
def test_it_keeps_the_contract_among_other_stages(tx):
    check_transformation(tx)


@pytest.mark.usefixtures("separate_kernels")
@pytest.mark.slow
def test_it_keeps_the_contract_when_compiled():
    check_transformation(fo.lbfgs(), {"w": start(), "b": start(2)}, compile=True)


def test_every_trial_has_the_same_draws_and_leaves_no_trace():
    model, data, draws = network(nn.BatchNorm1d(7), nn.Dropout()), batch(), []
    twin, optimizer = copy.deepcopy(model), fo.Optimizer(model, fo.lbfgs(100.0))

    def compute():
        draws.append((float(torch.rand(())), torch.is_autocast_enabled("cpu")))
        return loss_of(model, data)

    torch.manual_seed(1)
    with torch.autocast("cpu"):
        loss = optimizer.step(closure_of(optimizer, compute))
    after = torch.rand(())
    torch.manual_seed(1)
    assert set(draws) == {(float(torch.rand(())), True)}
    assert len(draws) - 1 == optimizer.metrics()["linesearch/evaluations"] > 1
    (expected := loss_of(twin, data)).backward()
    same((loss, after, list(model.buffers())), (expected, torch.rand(()), list(twin.buffers())))
    same(*[[param.grad for param in net.parameters()] for net in (model, twin)])


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_in_a_trial_changes_nothing(error):
    model, twin, calls = network(), network(), []
    optimizer, other = (fo.Optimizer(net, fo.lbfgs()) for net in (model, twin))

    def compute():
        if len(calls) == 3:
            calls.append(None)
            model[0].weight.data = model[0].weight.data * 2
            raise error
        return loss_of(model, batch())

    closure = closure_of(optimizer, compute, calls)
    optimizer.step(closure)
    with pytest.raises(error):
        optimizer.step(closure)
    optimizer.step(closure)
    for _ in range(2):
        other.step(closure_of(other, lambda: loss_of(twin, batch())))
    same(weights(model), weights(twin))


def test_reuse_notices_that_the_weights_were_changed():
    w, calls = nn.Parameter(start()), []
    optimizer = fo.Optimizer([w], fo.lbfgs())
    optimizer.step(closure := closure_of(optimizer, lambda: rosenbrock(w), calls), reuse=True)
    w.data.copy_(start())
    assert optimizer.step(closure, reuse=True) == rosenbrock(start())


def test_the_updater_accumulates_for_it():
    model, twin = network(), network()
    updater, other = (
        fo.Updater(model, fo.Optimizer(model, fo.lbfgs())),
        fo.Optimizer(twin, fo.lbfgs()),
    )
    for _ in range(3):
        updater.apply(loss_of, model, batch(0), accumulate=True)
        updater.apply(lambda: loss_of(model, batch(1)))
        other.step(closure_of(other, lambda: loss_of(twin, batch(0)) + loss_of(twin, batch(1))))
    close(weights(model), weights(twin))


def test_sam_takes_its_gradient_from_the_same_value_fn():
    model, tx = network(), fo.chain(fo.sam(0.1), fo.sgd(0.1))
    params = fo.detach(dict(model.named_parameters()))

    def loss(params):
        return functional_call(model, params, batch()[0]).square().mean()

    arguments = torch.func.grad(loss)(params), tx.init(params), params
    expected = tx.update(*arguments, grad_fn=torch.func.grad(loss))[0]
    same(tx.update(*arguments, value_fn=loss)[0], expected)
    expected = fo.apply_updates(params, expected)
    close(fo.make_step(tx)(*arguments, value_fn=loss)[0], expected)


def test_what_cannot_work_is_refused():
    w, tx = start(), fo.lbfgs()
    for build, message in [
        (lambda: tx.update(w, tx.init(w), w, value=1.0), "value_fn="),
        (lambda: tx.update(w, tx.init(w), w, value=w, value_fn=rosenbrock), "one real number"),
        (lambda: fo.chain(fo.sam(), tx), "second gradient"),
        (lambda: fo.multi_steps(tx, 2), "one micro-batch"),
        (lambda: fo.chain(ZOOM(5), fo.sgd(1.0)), "gradients instead of steps"),
        (
            lambda: fo.partition({"a": (fo.glob("0"), tx), "b": (None, fo.sgd())}).init([w, w]),
            "all trained",
        ),
        (lambda: fo.Optimizer([nn.Parameter(w)], tx).step(), r"step\(closure\)"),
        (lambda: optim.LBFGS([nn.Parameter(w)], line_search_fn="armijo"), "strong_wolfe"),
    ]:
        with pytest.raises(ValueError, match=message):
            build()
    with pytest.raises(TypeError, match="treats all of its leaves alike"):

        @dataclasses.dataclass(frozen=True)
        class selective(fo.TreeRule):
            decayed: fo.Mask


def test_a_closure_that_cannot_be_repeated_is_refused():
    w = nn.Parameter(start())
    optimizer = fo.Optimizer([w], fo.lbfgs())

    def accumulating():
        (loss := rosenbrock(w)).backward()
        return loss

    with pytest.raises(ValueError, match="must be the loss"):
        optimizer.step(lambda: rosenbrock(w).backward())
    with pytest.raises(ValueError, match="added to gradients"):
        optimizer.step(accumulating)
    with pytest.raises(ValueError, match="computed no gradient"):
        optimizer.step(lambda: rosenbrock(w))
    same(w.detach(), start())


(INFO,) = [info for info in optim_db if info.optim_cls is torch.optim.LBFGS]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("options", [case.kwargs for case in INFO.optim_inputs_func(device="cpu")])
def test_the_class_matches_torchs_on_its_own_option_sets(options, dtype):
    def run(build):
        torch.manual_seed(0)
        params = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in [(4, 5), (5,)]]
        optimizer, scales, calls = build(params), torch.logspace(-2, 0, 5), []
        closure = closure_of(
            optimizer,
            lambda: sum(
                ((p - 1).abs().square() * scales + 1).log().sum() + 0.01 * p.abs().pow(4).sum()
                for p in params
            ),
            calls,
        )
        optimizer.param_groups[0]["max_iter"] = 5
        return [optimizer.step(closure) for _ in range(2)], cloned(params), calls

    if "maximize" in options:  # It is new in torch 2.14, and listed in docs/limits.md.
        with pytest.raises(TypeError, match="maximize"):
            run(lambda params: optim.LBFGS(params, **options))
        return
    expected = run(lambda params: torch.optim.LBFGS(params, **options))
    close(run(lambda params: optim.LBFGS(params, **options)), expected, 1e-8)
    close(run(lambda params: optim.LBFGS([{"params": params, **options}])), expected, 1e-8)


@pytest.mark.parametrize(
    "limit", [{"max_eval": 4}, {"tolerance_grad": 30}, {"tolerance_change": 0.2}]
)
def test_the_class_stops_where_torchs_does(limit):
    def run(cls):
        w = nn.Parameter(start(2))
        optimizer = cls([w], 0.5, **limit)
        optimizer.step(closure_of(optimizer, lambda: rosenbrock(w) / 4 + 20 * w[0]))
        return w

    close(run(optim.LBFGS), run(torch.optim.LBFGS))


def test_the_class_resumes_and_is_pickled():
    def run(w, optimizer):
        optimizer.step(closure_of(optimizer, lambda: rosenbrock(w)))
        return w

    def built(w, cls=optim.LBFGS):
        return (w := nn.Parameter(w.detach().clone())), cls(
            [w], max_iter=4, line_search_fn="strong_wolfe"
        )

    run(*(first := built(start())))
    loaded, copied = built(first[0]), pickle.loads(pickle.dumps(first))
    loaded[1].load_state_dict(through_a_file(first[1].state_dict()))
    same([run(*loaded), run(*copied)], [run(*first)] * 2)

    run(*(theirs := built(start(), torch.optim.LBFGS)))
    with pytest.raises(ValueError, match="strict=False"):
        loaded[1].load_state_dict(theirs[1].state_dict())
    assert loaded[1].load_state_dict(theirs[1].state_dict(), strict=False).unexpected_keys
    run(*loaded)
    loaded[1].param_groups[0]["history_size"] = 3
    with pytest.raises(ValueError, match="history_size=100"):
        run(*loaded)


@pytest.mark.parametrize(
    "bound", [fo.project(fo.projections.projection_non_negative), fo.keep_params_nonnegative()]
)
@pytest.mark.parametrize(
    "search", [fo.scale_by_zoom_linesearch(9), fo.scale_by_backtracking_linesearch(9)]
)
def test_a_constraint_and_a_search_are_refused_in_both_orders(bound, search):
    with pytest.raises(ValueError, match="the loss may rise"):
        fo.chain(fo.sgd(0.5), search, bound)
    with pytest.raises(ValueError, match="beyond the constraint"):
        fo.chain(fo.sgd(0.5), fo.masked(bound, fo.min_ndim(1)), search)
    fo.chain(fo.sgd(0.5), bound, search, check=False).init(torch.zeros(2))
