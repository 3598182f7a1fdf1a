"""What makes the engine fast, checked by counting and never by timing."""

import os
import subprocess
import sys

import pytest
import torch

import functorch_optim as fo
from benchmarks.contenders import Problem
from benchmarks.memory import extra_memory
from functorch_optim._engine import sizing

from ..catalogue import NAMES, rules_of, runnable, takes_whole_trees
from ..support import (
    PACK_BELOW,
    Operations,
    Run,
    cloned,
    close,
    headline,
    random_params,
    same,
    sometimes_absent,
    trained,
    wavy,
)

EDGE = PACK_BELOW
AROUND_THE_THRESHOLD = {
    "under.weight": (EDGE - 1,),
    "at.weight": (EDGE,),
    "over.weight": (EDGE + 1,),
    "a.bias": (3,),
    "big.weight": (300, 500),
}


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.slow
def test_compiled_equals_eager_on_both_sides_of_the_packing_threshold(monkeypatch):
    monkeypatch.setattr(sizing, "LEAVES_A_LAUNCH", 3)  # a full call, and one with spares
    monkeypatch.setattr(sizing, "COMPILED_SLICE", 1 << 17)
    params = random_params(AROUND_THE_THRESHOLD)
    params["big.weight"] = params["big.weight"].T
    tx = headline(fo.cosine_decay_schedule(0.01, 30))
    expected = trained("pure", tx, params, 30, sometimes_absent)
    for form in ("step", "compiled adapter"):
        close(trained(form, tx, params, 30, sometimes_absent), expected)


@pytest.mark.slow
def test_a_compiled_optimizer_follows_a_load_and_a_new_group():
    params, tx = random_params(), fo.adam(0.1)
    runs = [Run(form, tx, params).step(times=2) for form in ("adapter", "compiled adapter")]
    for run in runs:
        saved = run.checkpoint()
        run.step(times=2).optimizer.load_state_dict(saved)
        run.step(times=2)
        run.named["new"] = torch.nn.Parameter(torch.ones(3, dtype=torch.float64))
        run.params["new"] = run.named["new"].detach()
        run.optimizer.add_param_group({"params": [("new", run.named["new"])], "lr": 0.5})
        run.step(times=2)
    close(runs[1].params, runs[0].params)


@pytest.mark.slow
def test_a_changing_rate_or_beta_compiles_nothing_new(graphs):
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw())
    run = Run("compiled adapter", tx, random_params({"a": (3,), "b": (EDGE,)}))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(run.optimizer, 0.1, 101)
    run.step()
    first = len(graphs)
    for _ in range(100):
        scheduler.step()
        run.step(sometimes_absent)
    assert len(graphs) == first > 0


@pytest.mark.usefixtures("separate_kernels")
@pytest.mark.slow
def test_more_leaves_need_no_more_compiled_kernels(graphs):
    def shapes(count):
        return {
            f"{kind}{i}": (size + 4 * i,)
            for i in range(count)
            for kind, size in [("a", EDGE), ("b", 5000)]
        }

    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.adamw())
    trained("compiled step", tx, random_params(shapes(4)), 1)
    assert len(graphs) == 6  # to measure and to step: packs, leaves in rows, and flat leaves
    trained("compiled step", tx, random_params(shapes(40)), 1)
    assert len(graphs) == 6


@pytest.mark.usefixtures("separate_kernels")
@pytest.mark.slow
def test_ten_chains_hit_no_limit_and_change_no_setting(graphs):
    configs = torch._dynamo.config, torch._inductor.config
    before, params = [config.get_config_copy() for config in configs], random_params({"w": (3,)})
    for length in range(10):
        tx = fo.chain(*[fo.named(f"n{i}", fo.scale(0.9)) for i in range(length)], fo.sgd(0.1))
        close(trained("compiled step", tx, params, 2), trained("pure", tx, params, 2))
    assert len(graphs) == 10
    assert [config.get_config_copy() for config in configs] == before


WITHOUT_A_COMPILER = """
import torch, functorch_optim as fo
fo.make_step(fo.adam(), compile=True)(torch.ones(2), fo.adam().init(torch.ones(2)), torch.ones(2))
fo._native.platform.target = lambda: None
tx, w = fo.adam(), torch.ones(2)
state = tx.init(w)
try:
    fo.make_step(tx, compile=True)(torch.ones(2), state, w)
except RuntimeError as error:
    print(error)
assert (w == 1).all() and state["count"] == 0
fo.make_step(tx)(torch.ones(2), state, w)
assert (w < 1).all()
"""


@pytest.mark.slow
def test_without_a_compiler_the_error_names_the_way_out(tmp_path):
    env = {**os.environ, "CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    assert "compile=False" in subprocess.check_output(
        [sys.executable, "-c", WITHOUT_A_COMPILER], env=env, text=True
    )


def _operations(form, tx, params):
    run, grads = Run(form, tx, params), wavy(params, 0)
    run.step(lambda w, t: grads, 2)
    with Operations() as seen:
        run.step(lambda w, t: grads)
    return seen.names


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(4)
@pytest.mark.usefixtures("without_native")
def test_a_step_reads_no_value_and_its_calls_do_not_grow_with_small_leaves(name):
    tx = runnable(name)
    _, few, many = (  # the first run also lowers the kernels
        _operations(
            "step",
            tx,
            random_params(
                {
                    f"{i}.{key}": shape
                    for i in range(count)
                    for key, shape in [("weight", (3, 2)), ("bias", (3,))]
                }
            ),
        )
        for count in (40, 40, 70)
    )
    assert not {"_local_scalar_dense", "item", "nonzero", "equal", "is_nonzero"} & set(few)
    is_fused = all(rule.elementwise for rule in rules_of(tx)) and not takes_whole_trees(name)
    if is_fused and name != "with_layer_decay":
        assert len(many) == len(few)


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1), fo.linear_schedule(0.1, 0.0, 9)])
def test_the_adapter_steps_on_a_device_whose_values_cannot_be_read(lr):
    model = torch.nn.Sequential(torch.nn.Linear(4, 512), torch.nn.Linear(512, 512)).to("meta")
    optimizer = fo.Optimizer(model, fo.apply_if_finite(headline(lr)))
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.ones(4, device="meta")).sum().backward()
        with optimizer.second_pass():
            model(torch.ones(4, device="meta")).sum().backward()
        optimizer.step()
    assert all(tensor.is_meta for entry in optimizer.state.values() for tensor in entry.values())
    assert optimizer.metrics()["grad_norm"].is_meta


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("tx", "copies"),
    [(fo.chain(fo.clip(1.0), fo.ema(0.9), fo.trace(0.9), fo.adamw()), 0), (headline(), 1)],
)
@pytest.mark.usefixtures("separate_kernels")
@pytest.mark.slow
def test_extra_memory_stays_small(tx, copies, compiled):
    problem = Problem({"a.bias": (64,), **{f"{i}.weight": (2048, 2048) for i in range(6)}}, "cpu")
    assert copies < extra_memory(problem, tx, compiled) < copies + 0.2


def test_groups_share_their_temporaries():
    problem = Problem({f"{i}.weight": (2048, 1024) for i in range(6)}, "cpu")
    rates = {name: 0.1 / (1 + i) for i, name in enumerate(problem.named)}
    assert extra_memory(problem, fo.chain(fo.clip(1.0), fo.adamw(rates)), False) < 0.2


@pytest.mark.slow
def test_a_norm_over_many_values_is_accurate():
    tx, params = fo.chain(fo.clip_by_global_norm(1.0), fo.sgd()), torch.zeros(20_000_000)
    grads = torch.full_like(params, 0.1)
    for compiled in (False, True):
        state = fo.make_step(tx, compile=compiled)(grads, tx.init(params), params)[1]
        assert float(fo.metrics(state)["grad_norm"]) == pytest.approx(
            0.1 * len(params) ** 0.5, rel=1e-5
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_leaves_of_one_shape_take_the_fast_copies(dtype):
    params = random_params(
        {f"{i}.{key}": s for i in range(9) for key, s in [("weight", (2, 64)), ("bias", (64,))]},
        dtype,
    )

    def gradient(weights, t):
        grads = wavy(weights, t)
        return {**grads, "3.weight": grads["3.weight"].T.contiguous().T}

    tx = fo.sgd(0.5, momentum=0.5)  # exact in any order of operations
    same(trained("step", tx, params, 3, gradient), trained("pure", tx, params, 3, gradient))


@pytest.mark.parametrize(
    "bad, message",
    [
        (torch.ones(3, 2), "must be equal"),
        (torch.ones(3), "must be equal"),
        (torch.ones(2, 3, dtype=torch.complex64), "complex, or neither"),
        (1.0, "tree of tensors"),
    ],
)
def test_a_bad_gradient_is_refused_after_good_ones_too(bad, message):
    tx, params = fo.sgd(0.25), {"w": torch.ones(2, 3)}
    step, state = fo.make_step(tx), tx.init(params)
    for good in (torch.ones(2, 3), torch.ones(2, 3), torch.ones(3, 2).T):
        params, state = step({"w": good}, state, params)
    with pytest.raises(ValueError, match=message):
        step({"w": bad}, state, params)
    same(params["w"], torch.full((2, 3), 0.25))


def test_weights_that_cannot_be_stepped_in_place_are_refused():
    tx, w = fo.sgd(), torch.ones(3)
    for params, message in [
        ({"a": w, "b": w}, "share memory"),
        ({"a": w.expand(2, 3)}, "expanded"),
    ]:
        with pytest.raises(ValueError, match=message):
            fo.make_step(tx)(cloned(params), tx.init(params), params)
    same(w, torch.ones(3))


def test_one_step_serves_copied_states_and_other_models_in_turn():
    tx, step = fo.adam(0.1), fo.make_step(fo.adam(0.1))
    models = [random_params(), random_params(seed=1), random_params({"w": (2,)})]
    expected, states = (
        [trained("pure", tx, params, 3) for params in models],
        list(map(tx.init, models)),
    )
    for t in range(3):
        for i, params in enumerate(models):
            states[i] = step(wavy(params, t), cloned(states[i]) if t == 1 else states[i], params)[1]
    close(models, expected)
