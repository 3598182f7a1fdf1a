"""State of any shape and dtype, with keys that depend on the leaf."""

import dataclasses

import pytest
import torch

import functorch_optim as fo
from functorch_optim.testing import check_transformation

from .. import own_rules as own
from ..support import EAGER_FORMS, FORMS, LARGE, Run, close, random_params, trained, wavy


def held(run, key, name):
    if "adapter" in run.form:
        return run.optimizer.state[run.named[name]].get(key)
    return run.state.get(key, {}).get(name)


@fo.traceable
@dataclasses.dataclass(frozen=True)
class momentum_in(fo.Rule):
    dtype: torch.dtype

    def init_leaf(self, param):
        return {"m": torch.zeros_like(param, dtype=self.dtype)}

    def update_leaf(self, grad, state, param, s):
        m = state["m"].to(grad.dtype) / 2 + grad
        return m, {"m": m}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8])
def test_state_keeps_the_dtype_that_init_leaf_gave_it(form, dtype):
    params = {"small": torch.zeros(3), "large": torch.zeros(LARGE)}
    run = Run(form, momentum_in(dtype), params)
    w, m = torch.zeros(()), torch.zeros((), dtype=dtype)
    for _ in range(3):
        run = run.step(lambda params, t: {k: torch.full_like(w, 7.3) for k, w in params.items()})
        run = run.resumed()
        w, m = w + m.float() / 2 + 7.3, (m.float() / 2 + 7.3).to(dtype)
    for name, param in run.params.items():
        close(param, w.expand_as(param), 1e-6)
        close(held(run, "m", name), m.expand_as(param), 1e-6)


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_square_statistics_follow_their_formula(form):
    params = random_params({"matrix": (5, 3), "vector": (3,)})
    run = Run(form, fo.chain(own.column_statistics(), fo.sgd(0.1)), params)
    gram = torch.eye(3, dtype=torch.float64)
    for t in range(4):
        run = run.step().resumed()
        g = wavy(params, t)
        gram = gram + g["matrix"].T @ g["matrix"]
        g["matrix"] = g["matrix"] @ gram / gram.norm()
        params = {name: w - 0.1 * g[name] for name, w in params.items()}
    close((run.params, held(run, "gram", "matrix")), (params, gram))
    assert held(run, "gram", "vector") is None


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_only_large_leaves_may_have_state(form):
    params, large = random_params({"small": (3,), "large": (32,)}), fo.glob("large")
    expected = trained("pure", fo.chain(fo.masked(fo.trace(0.5), large), fo.sgd(0.1)), params)
    close(trained(form, fo.chain(own.momentum_if_large(), fo.sgd(0.1)), params), expected)


@fo.traceable
class by_column(fo.Rule):
    def init_leaf(self, param):
        return {"columns": param.new_ones(param.shape[1]), "peak": param.new_zeros(())}

    def update_leaf(self, grad, state, param, s):
        columns, peak = state["columns"] + grad.square().mean(0), state["peak"].maximum(grad.max())
        return grad / columns / (1 + peak), {"columns": columns, "peak": peak}


def test_a_rule_for_matrices_is_asked_only_about_real_leaves():
    check_transformation(fo.chain(by_column(), fo.sgd(0.1)))
    with pytest.raises(ValueError, match="by_column cannot take 'bias'"):
        by_column().init({"bias": torch.ones(3)})


@pytest.mark.slow
def test_state_without_axes_is_written_when_compiled():
    check_transformation(by_column(), random_params({"w": (3, 2)}), compile=True)


def test_init_leaf_may_read_values():
    @fo.traceable
    class from_first_norm(fo.Rule):
        def init_leaf(self, param):
            return {"unit": torch.full_like(param, 1 + float(param.norm()))}

        def update_leaf(self, grad, state, param, s):
            return grad / state["unit"], {}

    check_transformation(from_first_norm())


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_init_leaf_may_draw_random_numbers(form):
    @fo.traceable
    class projected(fo.Rule):
        def init_leaf(self, param):
            return {"signs": torch.randn_like(param)}

        def update_leaf(self, grad, state, param, s):
            return grad * state["signs"], {}

    def seeded(form):
        torch.manual_seed(3)
        return trained(form, projected(), random_params({"z": (3,), "a": (4,)}), 2)

    close(seeded(form), seeded("pure"))


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize("key", ["m", "unknown"])
def test_state_that_changes_its_shape_or_keys_is_refused_and_no_weight_moves(form, key):
    class growing(momentum_in):
        def update_leaf(self, grad, state, param, s):
            return grad, {key: grad[None] if grad.ndim == 1 else grad} if key == "m" else {
                key: grad
            }

    params = random_params({"a": (2, 2), "b": (3,)})
    run = Run(form, growing(torch.float64), params)
    with pytest.raises(ValueError, match=f"returned state '{key}' that init_leaf did not create"):
        run.step()
    close(run.params, params, 0)
