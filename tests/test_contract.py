"""What holds for every transformation, on trees and chains that hypothesis generates."""

import copy
import pickle

import optree
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import functorch_optim as fo

from .catalogue import NAMES, OPTIMIZERS, build, covering, formulas, runnable
from .support import EAGER_FORMS, LARGE, Run, cloned, close, random_params, same, trained, wavy

_LEAVES = {
    "scalar": lambda: torch.randn(()),
    "empty": lambda: torch.randn(0, 3),
    "vector": lambda: torch.randn(70),
    "matrix": lambda: torch.randn(3, 5),
    "transposed": lambda: torch.randn(3, 5).T,
    "strided": lambda: torch.randn(4, 6)[:, ::2],
    "channels_last": lambda: torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
    "large": lambda: torch.randn(LARGE).T,
}
_DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@st.composite
def problems(draw, dtypes=_DTYPES):
    """Params, and a function from params to grads that gives `None` for some leaves."""
    leaf = st.builds(
        lambda k, d: _LEAVES[k]().to(d), st.sampled_from(list(_LEAVES)), st.sampled_from(dtypes)
    )

    def containers(inner):
        items = st.lists(inner, min_size=1, max_size=3)
        return items | items.map(tuple) | st.dictionaries(st.sampled_from("zay"), inner, min_size=1)

    torch.manual_seed(draw(st.integers(0, 99)))
    params = {"blocks": [draw(st.recursive(leaf, containers, max_leaves=5))], "last": draw(leaf)}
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
    assert len(OPTIMIZERS) == 23
    assert {"sam", "gsam", "lookahead", "multi_steps", "partition", "scale_by_adam"} < set(NAMES)


# Half as many examples each, since there are so many transformations.
for_each_name = settings(max_examples=settings().max_examples // 2)


@pytest.mark.parametrize("name", NAMES)
@for_each_name
@given(problem=problems())
def test_update_is_pure_and_state_keeps_its_form(name, problem):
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


@pytest.mark.parametrize("name", NAMES)
@for_each_name
@given(problem=problems([torch.float64]))
def test_in_place_equals_pure(name, problem):
    (params, gradient), tx = problem, runnable(name)
    expected = _pure_run(tx, params, gradient, steps=4)
    state, step = tx.init(params), fo.make_step(tx)
    layout = [(w.data_ptr(), w.stride()) for w in optree.tree_leaves(params)]
    for t in range(4):
        grads = gradient(params, t)
        before = cloned(grads)
        params, state = step(grads, state, params, grad_fn=lambda w, t=t: gradient(w, t))
        same(grads, before)
    close((params, state), expected)
    assert layout == [(w.data_ptr(), w.stride()) for w in optree.tree_leaves(params)]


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
    for t in range(3):
        step(gradient(params, t), state, params, grad_fn=lambda w, t=t: gradient(w, t))
    close((params, state), expected)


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


@pytest.mark.parametrize("name", NAMES)
def test_it_is_an_immutable_value(name):
    tx = build(name)
    for twin in (build(name), copy.deepcopy(tx), pickle.loads(pickle.dumps(tx))):
        assert (twin, hash(twin), repr(twin)) == (tx, hash(tx), repr(tx))
    with pytest.raises(AttributeError):
        tx.lr = 1.0


def _params(dtype, large_dtype=None):
    small = random_params({"0.weight": (5, 3), "0.bias": (5,), "1.weight": (4, 70)}, dtype)
    return small | random_params({"2.weight": LARGE}, large_dtype or dtype)


def _sometimes_absent(params, t):
    return {k: None if t % 4 == i else g for i, (k, g) in enumerate(wavy(params, t).items())}


@pytest.mark.parametrize("name", NAMES)
def test_the_adapter_equals_pure(name):
    arguments = runnable(name), _params(torch.float64), 8, _sometimes_absent
    close(trained("adapter", *arguments), trained("pure", *arguments))


def _check_resume(form, tx, params):
    unbroken = Run(form, tx, params).step(times=10)
    resumed = Run(form, tx, params).step(times=5).resumed().step(times=5)
    same(resumed.params, unbroken.params)
    same(resumed.checkpoint()["state"], unbroken.checkpoint()["state"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NAMES)
def test_a_resume_is_bit_for_bit(name, dtype):
    for form in EAGER_FORMS:
        _check_resume(form, runnable(name), _params(dtype))


@pytest.mark.parametrize("name", covering())
@pytest.mark.usefixtures("separate_kernels")
def test_compiled_equals_pure_and_resumes(name):
    tx = runnable(name)
    whole = not all(formula.elementwise for formula in formulas(tx))
    # Every shape costs a whole-leaf rule one more kernel.
    params = (
        random_params({"0.weight": (5, 3), "0.bias": (5,)}) if whole else _params(torch.float64)
    )
    expected = trained("pure", tx, params, 12, _sometimes_absent)
    for form in ("compiled step", "compiled adapter"):
        close(trained(form, tx, params, 12, _sometimes_absent), expected)
        _check_resume(form, tx, params)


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
def test_the_pure_update_traces_into_one_graph(name):
    tx, params = runnable(name), random_params({"0.weight": (3, 2), "0.bias": (3,)})
    torch.compiler.reset()
    traced = torch.compile(_pure_step, fullgraph=True, backend="eager")
    close(traced(tx, params, tx.init(params), wavy, 0), _pure_run(tx, params, wavy, steps=1))
