"""Each stage takes its own path, `describe` names it, and a slow stage slows no other."""

import pytest
import torch

import functorch_optim as fo
from functorch_optim._engine import executor

from .. import own_rules as own
from ..support import (
    EAGER_FORMS,
    IN_PLACE_FORMS,
    LARGE,
    Operations,
    Run,
    close,
    random_params,
    trained,
    wavy,
)

PARAMS = random_params({"large": LARGE, "small": (5, 3), "bias": (5,)})


def _paths(tx, params=PARAMS, **options):
    """For each stage, by its title, the lines under it."""
    described = fo.describe(tx, params, **options)
    pairs = zip(described.ways, described.paths, strict=True)
    return {way.partition(": ")[0]: list(lines) for way, lines in pairs}


def _steady_operations(tx, params):
    grads = wavy(params, 0)
    run = Run("step", tx, params).step(lambda w, t: grads, 2)
    with Operations() as seen:
        run.step(lambda w, t: grads)
    return seen.names


def test_describe_names_each_path_with_its_leaves():
    paths = _paths(fo.chain(own.unit_norm(), own.soft_momentum(), fo.nadam()))
    assert paths["soft_momentum"] == ["the native step: bias, large, small"]
    assert paths["unit_norm"] == ["its Python: bias, large, small"]


@pytest.mark.usefixtures("without_native")
def test_describe_says_what_a_platform_lacks():
    (line,) = _paths(fo.nadam())["scale_by_nadam"]
    assert line.startswith("its graph, on packs (the native step needs llvmlite")
    assert _paths(fo.adamw())["scale_by_adam"] == ["torch's fused kernel: bias, large, small"]


def test_describe_names_the_paths_of_a_gpu_and_of_a_compiled_step():
    on_meta = {"large": torch.empty(1024, 1024, device="meta")}
    assert _paths(own.soft_momentum(), on_meta) == {
        "soft_momentum": ["its graph, as foreach operations: large"]
    }
    compiled = _paths(own.soft_momentum(), {"large": PARAMS["large"]}, compile=True)
    assert compiled == {"soft_momentum": ["compiled: large"]}


@pytest.mark.parametrize("tx", [fo.adamw(), fo.nadam(), fo.sgd(0.1), fo.lamb(1), fo.lion(1)])
@pytest.mark.usefixtures("without_native")
def test_torchs_fused_kernel_runs_exactly_where_describe_says(tx):
    called = any(name.startswith("_fused") for name in _steady_operations(tx, PARAMS))
    assert called == ("torch's fused kernel" in str(fo.describe(tx, PARAMS)))


def test_describe_quotes_the_error_that_ended_a_trace():
    @fo.traceable
    class picky(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            if grad.device.type == "meta" or grad.shape == (2, 4):
                raise RuntimeError("no kernel for this")
            return grad * 2, {}

    assert "RuntimeError: no kernel for this" in str(fo.describe(picky(), PARAMS))
    close(trained("step", picky(), PARAMS), trained("pure", picky(), PARAMS))


@pytest.mark.usefixtures("without_native")
def test_a_whole_leaf_stage_leaves_the_other_stages_on_packs():
    def beside_the_stages_own(count):
        params = random_params({f"w{i}": (3,) for i in range(count)})
        operations = _steady_operations(fo.chain(own.unit_norm(), fo.nadam()), params)
        return operations.count("sqrt") + operations.count("sqrt_")

    assert 0 < beside_the_stages_own(40) == beside_the_stages_own(4)


@fo.traceable
class in_python(fo.Rule):
    def init_tree_scalars(self):
        return {"seen": 0}

    def scalars(self, s):
        return {"seen": s.seen + 1, "gain": torch.tensor(1.0 if int(s.seen) % 2 else 0.5)}

    def update_leaf(self, grad, state, param, s):
        return grad * s.gain, {}


@pytest.mark.parametrize("form", IN_PLACE_FORMS)
def test_a_scalar_hook_in_python_costs_no_new_recording(form, monkeypatch):
    recordings, record = [], executor.Recording
    monkeypatch.setattr(executor, "Recording", lambda *args: recordings.append(1) or record(*args))
    tx = fo.chain(in_python(), fo.sgd(0.1))
    run = Run(form, tx, PARAMS).step()
    recordings.clear()
    close(run.step(times=5).params, trained("pure", tx, PARAMS))
    assert not recordings
    assert "its scalar hooks run as Python (reads a tensor's values)" in _paths(tx)["in_python"]


@pytest.mark.parametrize("form", IN_PLACE_FORMS)
def test_a_hook_may_write_to_its_own_temporaries(form):
    @fo.traceable
    class in_place(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            doubled = grad * 2
            shifted = doubled + 1
            doubled.add_(param).clamp_(-1, 1)
            return doubled * shifted, {}

    assert "fused" in fo.describe(in_place(), PARAMS).ways[0]
    close(trained(form, in_place(), PARAMS, 2), trained("pure", in_place(), PARAMS, 2))


GAIN = 1.0


class gained(fo.Rule):
    def update_leaf(self, grad, state, param, s):
        return grad * GAIN, {}


def _raise_gain(result=None):
    global GAIN
    GAIN += 1
    return result


class raising_in_scalars(fo.Rule):
    def scalars(self, s):
        return _raise_gain({})

    def update_leaf(self, grad, state, param, s):
        return grad, {}


WRITERS = {
    "scalars": raising_in_scalars(),
    "plain function": fo.stateless(lambda updates, params: _raise_gain(updates)),
    "second gradient": fo.sam(),
}


@pytest.mark.parametrize("form", EAGER_FORMS[1:])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_variable_that_changes_within_a_step_is_read_anew(form, writer, monkeypatch):
    def gradient(params, t):
        return (
            _raise_gain(wavy(params, t)) if writer == "second gradient" and t else wavy(params, t)
        )

    def result(form):
        monkeypatch.setitem(globals(), "GAIN", 1.0)
        tx = fo.chain(WRITERS[writer], gained(), fo.sgd(0.1))
        return trained(form, tx, PARAMS, 3, gradient), GAIN

    found, expected = result(form), result("pure")
    assert expected[1] > 1
    close(found, expected)
