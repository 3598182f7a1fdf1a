"""What holds for every transformation, on trees and chains that hypothesis generates."""

import copy
import inspect
import pickle

import optree
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import functorch_optim as fo
from functorch_optim.testing import check_transformation, strategies

from ..catalogue import EVERYTHING, NAMES, OPTIMIZERS, build, covering, rules_of, runnable
from ..support import (
    EAGER_FORMS,
    LARGE,
    Run,
    cloned,
    close,
    random_params,
    same,
    wavy,
)

_DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@st.composite
def problems(draw, dtypes=_DTYPES):
    """Params, and a function from params to grads that gives `None` for some leaves."""
    params = draw(strategies.trees(dtypes))
    leaves, spec = optree.tree_flatten(params)
    absent = draw(st.lists(st.sets(st.integers(0, len(leaves) - 2)), min_size=3, max_size=3))

    def gradient(params, t):
        grads = wavy({"x" * i: w for i, w in enumerate(optree.tree_leaves(params))}, t).values()
        return spec.unflatten([None if i in absent[t % 3] else g for i, g in enumerate(grads)])

    return params, gradient


def _pure_step(tx, params, state, gradient, t):
    updates, state = tx.update(gradient(params, t), state, params, grad_fn=lambda w: gradient(w, t))
    return fo.apply_updates(params, updates), state


def _pure_run(tx, params, gradient, steps=3):
    state = tx.init(params)
    for t in range(steps):
        params, state = _pure_step(tx, params, state, gradient, t)
    return params, state


def _form(tree):
    leaves, spec = optree.tree_flatten(tree, none_is_leaf=True)
    return spec, [(leaf.shape, leaf.dtype) for leaf in leaves]


def test_the_catalogue_is_found():
    assert len(OPTIMIZERS) == 35
    assert {"sam", "gsam", "lookahead", "multi_steps", "partition", "scale_by_adam"} < set(NAMES)


@pytest.mark.parametrize("name", EVERYTHING)
@pytest.mark.sampled(6)
def test_it_keeps_the_contract(name):
    check_transformation(runnable(name))


@pytest.mark.parametrize("name", covering())
@pytest.mark.slow
@settings(max_examples=settings().max_examples // 3)
@given(params=strategies.trees())
@pytest.mark.sampled(3)
def test_it_keeps_the_contract_on_any_tree(name, params):
    # The name of a drawn leaf says nothing about its three axes.
    has_stacks = "stacks" in inspect.signature(getattr(fo, name)).parameters
    check_transformation(runnable(name, **({"stacks": False} if has_stacks else {})), params)


@pytest.mark.parametrize("name", covering())
@pytest.mark.slow
@settings(max_examples=settings().max_examples // 3)
@given(problem=problems())
def test_updates_are_wide_and_state_keeps_its_form_in_any_dtype(name, problem):
    (params, gradient), tx = problem, runnable(name)
    state = first = tx.init(params)
    for t in range(3):
        arguments = gradient(params, t), state, params
        before = cloned(arguments)
        updates, state = tx.update(*arguments, grad_fn=lambda w, t=t: gradient(w, t))
        same(arguments, before)
        assert _form(state) == _form(first)
        assert all(
            u.dtype.itemsize >= 4 and u.isfinite().all() for u in optree.tree_leaves(updates)
        )
        params = fo.apply_updates(params, updates)
        assert _form(params) == _form(before[2])


@given(problem=problems())
def test_in_place_equals_pure_in_mixed_dtypes(problem):
    (params, gradient), tx = problem, fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(0.01))
    expected, expected_state = _pure_run(tx, params, gradient, steps=1)
    params, state = fo.make_step(tx)(gradient(params, 0), tx.init(params), params)
    torch.testing.assert_close(params, expected, rtol=2**-7, atol=1e-6)  # one bf16 rounding
    close(state, expected_state, 1e-5)


_STAGES = st.lists(
    st.sampled_from(
        [
            "clip",
            "clip_by_global_norm",
            "sam",
            "trace",
            "ema",
            "scale_by_adam",
            "centralize",
            "add_decayed_weights",
            "scale_by_trust_ratio",
        ]
    ),
    unique=True,
    min_size=2,
)


@given(problem=problems([torch.float64]), names=_STAGES, data=st.data())
def test_nesting_changes_nothing_and_any_chain_runs_in_place(problem, names, data):
    (params, gradient), stages = problem, [*map(build, names), fo.scale_by_learning_rate(0.1)]
    cut = data.draw(st.integers(0, len(stages)))
    nested = fo.chain(fo.chain(*stages[:cut]), fo.chain(fo.chain(), fo.chain(*stages[cut:])))
    expected = _pure_run(fo.chain(*stages), params, gradient)
    same(_pure_run(nested, params, gradient), expected)
    state, step = nested.init(params), fo.make_step(nested)
    layout = [(w.data_ptr(), w.stride()) for w in optree.tree_leaves(params)]
    for t in range(3):
        step(gradient(params, t), state, params, grad_fn=lambda w, t=t: gradient(w, t))
    close((params, state), expected)
    assert layout == [(w.data_ptr(), w.stride()) for w in optree.tree_leaves(params)]


@given(problem=problems(), bound=st.floats(1e-3, 100))
def test_a_clip_bounds_the_norm(problem, bound):
    (params, gradient), tx = problem, fo.clip_by_global_norm(bound)
    grads = gradient(params, 0)
    updates, state = tx.update(grads, tx.init(params), params)
    norm = float(torch.cat([g.double().flatten() for g in optree.tree_leaves(grads)]).norm())
    assert float(fo.metrics(state)["grad_norm"]) == pytest.approx(norm, rel=1e-5)
    assert float(fo.global_norm(updates)) == pytest.approx(
        norm * min(1, bound / (norm + 1e-6)), rel=1e-5
    )


@given(problem=problems(), name=st.sampled_from(["adamw", "sgd", "lamb"]), adaptive=st.booleans())
def test_sam_without_a_radius_is_the_rest_of_the_chain(problem, name, adaptive):
    (params, gradient), clip = problem, fo.clip_by_global_norm(1.0)
    with_sam = fo.chain(clip, fo.sam(0.0, adaptive=adaptive), build(name))
    same(
        _pure_run(with_sam, params, gradient),
        _pure_run(fo.chain(clip, build(name)), params, gradient),
    )


@pytest.mark.parametrize("name", EVERYTHING)
def test_it_is_an_immutable_value(name):
    tx = build(name)
    for twin in (build(name), copy.deepcopy(tx), pickle.loads(pickle.dumps(tx))):
        assert (twin, hash(twin), repr(twin)) == (tx, hash(tx), repr(tx))
    with pytest.raises(AttributeError):
        tx.lr = 1.0


def _params(dtype, large_dtype=None):
    small = random_params({"0.weight": (5, 3), "0.bias": (5,), "1.weight": (4, 70)}, dtype)
    return small | random_params({"2.weight": LARGE}, large_dtype or dtype)


def _check_resume(form, tx, params):
    unbroken = Run(form, tx, params).step(times=10)
    resumed = Run(form, tx, params).step(times=5).resumed().step(times=5)
    same(resumed.params, unbroken.params)
    same(resumed.checkpoint()["state"], unbroken.checkpoint()["state"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
@pytest.mark.sampled(2)
def test_a_resume_is_bit_for_bit_in_narrower_dtypes(name, dtype):
    for form in EAGER_FORMS:
        _check_resume(form, runnable(name), _params(dtype))


@pytest.mark.parametrize("name", covering())
@pytest.mark.usefixtures("separate_kernels")
@pytest.mark.slow
@pytest.mark.sampled(2)
def test_it_keeps_the_contract_when_compiled(name, request):
    tx = runnable(name)
    whole = not all(rule.elementwise for rule in rules_of(tx))
    # Every shape costs a whole-leaf rule one more kernel.
    params = (
        random_params({"0.weight": (5, 3), "0.bias": (5,)}) if whole else _params(torch.float64)
    )
    if not (whole or request.config.getoption("--exhaustive")):  # packs and large leaves take turns
        packed = covering().index(name) % 2
        params = random_params(
            {"0.weight": (5, 3), "1.weight": (2, 70)} if packed else {"0.weight": LARGE}
        )
    check_transformation(tx, params, steps=12, compile=True)


@pytest.mark.parametrize("name", NAMES)
def test_vmap_runs_an_ensemble(name):
    tx, shapes = runnable(name), {"0.weight": (3, 2), "0.bias": (3,)}
    members = [random_params(shapes, seed=seed) for seed in range(2)]
    stacked = optree.tree_map(lambda *leaves: torch.stack(leaves), *members)
    state = torch.func.vmap(tx.init)(stacked)
    for t in range(3):
        stacked, state = torch.func.vmap(lambda w, s, t=t: _pure_step(tx, w, s, wavy, t))(
            stacked, state
        )
    for i, member in enumerate(members):
        close(optree.tree_map(lambda x, i=i: x[i], (stacked, state)), _pure_run(tx, member, wavy))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
@pytest.mark.sampled(6)
def test_the_pure_update_traces_into_one_graph(name):
    tx, params = runnable(name), random_params({"0.weight": (3, 2), "0.bias": (3,)})
    torch.compiler.reset()
    traced = torch.compile(_pure_step, fullgraph=True, backend="eager")
    close(traced(tx, params, tx.init(params), wavy, 0), _pure_run(tx, params, wavy, steps=1))
