"""Clipping, projections and other tools, against Optax in float64 and their definitions."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import functorch_optim as fo
from functorch_optim import projections, tree

from ..support import (
    EAGER_FORMS,
    batch,
    cloned,
    close,
    loss_of,
    network,
    random_params,
    same,
    trained,
    wavy,
    weights,
)
from .test_against_optax import PARAMS, _optax_run, _to_jax, _to_torch

OTHER = random_params({key: w.shape for key, w in PARAMS.items()}, seed=1)
SCHEDULE = (0.125, 0.0625, 4)  # which float32 holds: Optax computes it in that


def _shrunk(u, w):
    return u + 0.1 * w


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize(
    "build",
    [
        lambda o: o.sign_sgd(0.1),
        lambda o: o.chain(o.scale_by_optimistic_gradient(0.5, 2.0), o.sgd(0.1)),
        lambda o: (
            fo.optimistic_adam(0.1, beta=0.5)
            if o is fo
            else o.optimistic_adam_v2(0.1, beta=0.5, nesterov=False)
        ),
        lambda o: o.chain(
            o.identity(), o.scale_by_schedule(o.linear_schedule(*SCHEDULE)), o.scale(-1.0)
        ),
        lambda o: o.chain(o.sgd(0.5), o.keep_params_nonnegative()),
        lambda o: o.chain(o.stateless(lambda u, w: o.tree.add_scale(u, 0.1, w)), o.sgd(0.1)),
        lambda o: o.chain(o.stateless_with_tree_map(_shrunk), o.sgd(0.1)),
        lambda o: o.chain(o.sgd(0.1), o.masked(o.set_to_zero(), {k: k == "conv" for k in PARAMS})),
    ],
)
def test_the_same_program_gives_the_same_weights(form, build):
    close(trained(form, build(fo), PARAMS, 8), _optax_run(build(optax), steps=8)[0])


def _with_values(form, tx, values):
    params, state, step = cloned(PARAMS), tx.init(PARAMS), fo.make_step(tx)
    named = {key: nn.Parameter(w) for key, w in params.items()}
    optimizer = fo.Optimizer(named.items(), tx)
    for t, value in enumerate(values):
        grads = wavy(params, t)
        if form == "pure":
            updates, state = tx.update(grads, state, params, value=value)
            params = fo.apply_updates(params, updates)
        elif form == "step":
            step(grads, state, params, value=value)
        else:
            for key, grad in grads.items():
                named[key].grad = grad
            optimizer.step(value=value) if t % 2 else optimizer.step(lambda value=value: value)
    return params


def _optax_with_values(tx, values):
    values, update = iter(values), jax.jit(tx.update)
    fed = optax.GradientTransformation(tx.init, lambda *x: update(*x, value=next(values)))
    return _optax_run(fed, steps=24)[0]


VALUES = [3.0, 2.0, 2.0, 2.1, 1.9999, 2.5, 1.0, 0.98, *[1.0] * 12, 0.05, 0.1, 0.2, 0.3]


@pytest.mark.parametrize(
    "options",
    [
        {"patience": 2},
        {"factor": 0.5, "patience": 1, "cooldown": 2, "min_scale": 0.1},
        {"factor": 0.5, "patience": 2, "accumulation_size": 3},
        {"factor": 0.5, "patience": 1, "rtol": 0.0, "atol": 0.05},
    ],
)
def test_reduce_on_plateau(options):
    theirs = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(**options))
    ours, expected = (
        fo.chain(fo.sgd(0.1), fo.reduce_on_plateau(**options)),
        _optax_with_values(theirs, VALUES),
    )
    close([_with_values(form, ours, VALUES) for form in EAGER_FORMS], [expected] * 3)


@pytest.mark.parametrize("values", [VALUES, [-1.0] * 6, [1.0, torch.nan, torch.nan, 0.5]])
def test_the_plateau_is_torchs_with_one_less_patience(values):
    tx, w = fo.reduce_on_plateau(0.5, patience=2, rtol=0.0, atol=1e-3), torch.ones(1)
    optimizer, state = torch.optim.SGD([w], 1.0), tx.init(w)
    options = {"factor": 0.5, "patience": 1, "threshold": 1e-3, "threshold_mode": "abs"}
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **options)
    for value in values:
        scheduler.step(value)
        _, state = tx.update(w, state, value=value)
        assert fo.metrics(state)["plateau_scale"] == optimizer.param_groups[0]["lr"]


def test_a_negative_loss_that_stands_still_is_a_plateau():
    tx, w = fo.reduce_on_plateau(patience=1), torch.ones(1).double()
    close(tx.update(w, tx.update(w, tx.init(w), value=-1.0)[1], value=-1.0)[0], w / 10)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_learning_rate": 0.02, "eps": 1.0},
        {"f_min": 0.5},
        {"f_min": 0.5, "variant": "sps+"},
    ],
)
def test_polyak_sgd(options):
    expected = _optax_with_values(optax.polyak_sgd(**options), VALUES)
    close(
        [_with_values(form, fo.polyak_sgd(**options), VALUES) for form in EAGER_FORMS],
        [expected] * 3,
    )


def test_polyaks_scaling_multiplies_the_step():
    tx, grad = fo.polyak_sgd(scaling=0.5), torch.tensor([3.0, 4.0])
    close(tx.update(grad, tx.init(grad), value=5.0)[0], -0.5 * 5 / 25 * grad, 1e-6)


def test_optimistic_adam_follows_algorithm_1_of_its_paper():
    w, m, v, last = PARAMS["vector"], 0, 0, None
    for t in range(1, 7):
        g = wavy({"vector": w}, t - 1)["vector"]
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        now = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-8)
        w, last = w - 2 * 0.1 * now + 0.1 * (now if last is None else last), now
    close(trained("pure", fo.optimistic_adam(0.1), PARAMS)["vector"], w)


def test_a_missing_loss_is_asked_for_and_the_updater_supplies_it():
    tx, model, twin = fo.polyak_sgd(), network(), network()
    optimizer, other = fo.Optimizer(model, tx), fo.Optimizer(twin, tx)
    for call in (optimizer.step, lambda: tx.update(PARAMS, tx.init(PARAMS))):
        loss_of(model, batch()).backward()
        with pytest.raises(ValueError, match="needs the loss"):
            call()
    with pytest.raises(ValueError, match="reads the loss"):
        fo.Optimizer(model, fo.reduce_on_plateau(), step_in_backward=True)
    (updater := fo.Updater(model, optimizer)).reset()
    for _ in range(2):
        total = sum(updater.apply(loss_of(model, batch(i)), accumulate=not i) for i in range(2))
        other.zero_grad()
        (loss_of(twin, batch(0)) + loss_of(twin, batch(1))).backward()
        other.step(value=total)
    close(weights(model), weights(twin))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("piecewise_interpolate_schedule", ("linear", 2.0, {10: 0.5, 3: 4.0, 25: 0.0})),
        ("piecewise_interpolate_schedule", ("cosine", 2.0, {0: 0.5, 7: 3.0})),
        ("piecewise_interpolate_schedule", ("cosine", 2.0)),
        ("warmup_constant_schedule", (0.1, 1.0, 8)),
        ("warmup_exponential_decay_schedule", (0.1, 1.0, 8, 4, 0.5)),
        ("warmup_exponential_decay_schedule", (0.0, 1.0, 8, 4, 0.5, 3, True, 0.1)),
    ],
)
def test_schedules(name, arguments):
    theirs = getattr(optax, name)(*arguments)
    expected = [float(theirs(jnp.float64(t))) for t in range(30)]
    close(getattr(fo, name)(*arguments)(torch.arange(30)).tolist(), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda o, x, y: o.tree.add(x, y, x),
        lambda o, x, y: o.tree.sub(x, y),
        lambda o, x, y: o.tree.scale(0.3, x),
        lambda o, x, y: o.tree.add_scale(x, 0.3, y),
        lambda o, x, y: {"": o.tree.vdot(x, y)},
        lambda o, x, y: {"": o.tree.vdot(o.tree.scale(1 + 2j, x), o.tree.scale(3j, y))},
        lambda o, x, y: {str(k): o.tree.norm(x, *k) for k in [(), (1,), ("inf", True), (2, True)]},
        lambda o, x, y: o.tree.zeros_like(x),
        lambda o, x, y: o.tree.ones_like(x),
        lambda o, x, y: o.tree.full_like(x, 0.5),
        lambda o, x, y: o.tree.full_like(x, o.tree.sum(y)),
        lambda o, x, y: o.tree.scale(o.tree.size(y), o.tree.mul(x, y)),
        lambda o, x, y: o.tree.div(x, y),
        lambda o, x, y: (tree if o is fo else jax.tree).map(_shrunk, x, y),
        lambda o, x, y: o.tree.where(False, x, y),
        lambda o, x, y: o.tree.cast(x, torch.float32 if o is fo else jnp.float32),
        lambda o, x, y: o.incremental_update(x, y, 0.1),
        lambda o, x, y: o.periodic_update(x, y, 6, 3),
        lambda o, x, y: o.periodic_update(x, y, 7, 3),
        lambda o, x, y: o.projections.projection_non_negative(x),
        lambda o, x, y: o.projections.projection_box(
            x, y, o.tree.add(y, o.projections.projection_non_negative(x))
        ),
        *[
            lambda o, x, y, name=name, scale=scale: getattr(o.projections, name)(x, scale)
            for name in (
                "projection_simplex",
                "projection_l1_ball",
                "projection_l2_ball",
                "projection_linf_ball",
            )
            for scale in (0.5, 1e3)
        ],
    ],
)
def test_functions_of_trees(call):
    reordered = dict(reversed(OTHER.items()))
    close(call(fo, PARAMS, reordered), _to_torch(call(optax, _to_jax(PARAMS), _to_jax(OTHER))))


@given(
    name=st.sampled_from([name for name in projections.__all__ if not name.endswith("box")]),
    points=st.lists(st.lists(st.floats(-1e3, 1e3), min_size=4, max_size=4), min_size=2, max_size=2),
)
def test_a_projection_is_the_nearest_point(name, points):
    project, (x, other) = getattr(projections, name), torch.tensor(points, dtype=torch.float64)
    close(project(project(x)), project(x))
    assert (x - project(x)) @ (project(other) - project(x)) <= 1e-8


@pytest.mark.parametrize("name", ["projection_simplex", "projection_l1_ball", "projection_l2_ball"])
def test_projections_have_derivatives_and_keep_dtypes(name):
    project, x = (
        getattr(projections, name),
        torch.tensor([0.9, -0.7, 0.5, 0.01], dtype=torch.float64),
    )
    assert torch.autograd.gradcheck(project, x.requires_grad_())
    assert torch.func.grad(lambda x: project(x).square().sum())(torch.zeros(3)).isfinite().all()
    mixed = [x.detach().bfloat16(), x.detach()]
    assert [leaf.dtype for leaf in project(mixed)] == [torch.bfloat16, torch.float64]
    close(torch.func.vmap(project)(torch.stack([x, -x]))[1], project(-x))


def test_large_values_do_not_swallow_the_simplex():
    same(projections.projection_simplex(torch.tensor([1e9, 1e9, 0.0])), torch.tensor([0.5, 0.5, 0]))


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_project_is_projected_descent(form):
    onto = functools.partial(projections.projection_l1_ball, scale=3.0)
    expected = cloned(PARAMS)
    for t in range(4):
        expected = tree.add_scale(expected, -0.1, wavy(expected, t))
        expected |= onto({key: expected[key] for key in ("conv", "vector")})
    close(
        trained(form, fo.chain(fo.sgd(0.1), fo.project(onto, ~fo.glob("matrix"))), PARAMS, 4),
        expected,
    )


def test_trees_keep_their_holes_and_bad_input_is_named():
    x = torch.ones(2)
    assert tree.add({"a": None, "b": x}, {"b": x, "a": x})["a"] is None
    same(fo.incremental_update([torch.tensor(7)], [torch.tensor(2)], 0.1), [torch.tensor(7)])
    draws = [tree.random_like(torch.Generator().manual_seed(0), [x, x]) for _ in range(2)]
    same(*draws)
    assert not draws[0][0].equal(draws[0][1])
    for call, message in [
        (lambda: tree.sub({"a": x}, {"b": x}), "lacks 'a'"),
        (lambda: tree.sub([x], [None]), "None at '0'"),
        (lambda: tree.norm(x, 3), "ord must be"),
        (lambda: projections.projection_box(x, 1, 0), "empty"),
        (lambda: projections.projection_simplex(x, -1), "scale must be"),
        (lambda: projections.projection_simplex({"z": x * 1j}), "'z' is torch.complex64"),
        (
            lambda: fo.chain(fo.project(projections.projection_simplex), fo.sgd()),
            "instead of steps",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
