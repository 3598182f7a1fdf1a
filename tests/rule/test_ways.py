"""A user's rule gives the pure result in place, and takes the fastest way that is safe."""

import dataclasses
import functools
import random

import pytest
import torch

import functorch_optim as fo
from functorch_optim.testing import check_transformation

from .. import own_rules as own
from ..support import (
    COMPILED_STEP,
    EAGER_FORMS,
    IN_PLACE_FORMS,
    LARGE,
    Run,
    close,
    random_params,
    same,
    trained,
)

PARAMS = random_params({"z.weight": (5, 3), "a.bias": (70,), "large": LARGE, "gain": ()})
# Each shape costs a whole-leaf rule one more compilation.
FEW = random_params({"z.weight": (5, 3), "a.bias": (70,)})


def between_sums(tx):
    return fo.chain(fo.clip_by_global_norm(9.0), tx, fo.clip_by_block_rms(0.4), fo.sgd(0.1))


def ways(tx, params=PARAMS):
    return [line.partition(": ")[2] for line in fo.describe(tx, params).ways]


@pytest.mark.parametrize("tx", own.DETERMINISTIC, ids=own.name_of)
@pytest.mark.sampled(4)
def test_it_keeps_the_contract(tx):
    check_transformation(between_sums(tx))


@pytest.mark.parametrize("tx", own.DETERMINISTIC, ids=own.name_of)
@pytest.mark.slow
@pytest.mark.sampled(3)
def test_it_keeps_the_contract_when_compiled(tx):
    params = PARAMS if tx in own.ELEMENTWISE else FEW
    check_transformation(fo.chain(tx, fo.sgd(0.1)), params, compile=True)


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        *[(rule, "fused (is elementwise)") for rule in own.ELEMENTWISE],
        (own.unit_norm(), "whole leaves (calls linalg_vector_norm, which is not elementwise)"),
        (own.halved_if_matrix(), "whole leaves (reads a tensor's ndim)"),
        (own.by_size(), "whole leaves (reads a tensor's numel)"),
        (own.neighbours(), "whole leaves (calls roll, which is not elementwise)"),
        (own.largest_in_a_sum(), "whole leaves (calls sum, which is not elementwise)"),
        (own.column_statistics(), "whole leaves (keeps 'gram' in another shape)"),
        (fo.centralize(), "whole leaves (sets elementwise = False)"),
        (own.branches_on_a_value(), "uncompiled (reads a tensor's values)"),
        (own.reads_settings(), "uncompiled (needs @fo.traceable on the class reads_settings)"),
        (own.langevin(), "uncompiled (draws random numbers (randn))"),
        (own.coin(), "uncompiled (needs @fo.traceable on the class coin)"),
        (own.heavy_ball, "whole trees, uncompiled (is a pair of plain functions)"),
    ],
)
def test_describe_shows_the_way_and_why(tx, expected):
    params = {"w": torch.ones(6, 3)}
    assert ways(tx, params) == [expected]
    assert expected in str(fo.describe(tx, params))


def _seeded(form, tx, params):
    torch.manual_seed(1)
    random.seed(1)
    return trained(form, tx, params), torch.rand(()), random.random()


@pytest.mark.parametrize("form", IN_PLACE_FORMS)
@pytest.mark.parametrize("rule", own.RANDOM, ids=own.name_of)
def test_a_random_rule_makes_the_pure_updates_draws(form, rule):
    tx = fo.chain(rule, fo.clip_by_global_norm(1.0), fo.sgd(0.1))
    close(_seeded(form, tx, FEW), _seeded("pure", tx, FEW))


@pytest.mark.parametrize("form", ["step", "adapter"])
def test_random_rules_keep_their_order_on_parts_and_under_sam(form):
    noisy = fo.chain(fo.masked(own.langevin(), fo.min_ndim(2)), own.unit_norm(), own.langevin())
    tx = fo.chain(own.langevin(), fo.sam(), noisy, fo.lamb(0.1))
    close(_seeded(form, tx, PARAMS), _seeded("pure", tx, PARAMS))


GAIN, GAINS, GAIN_TENSOR = 1.0, {"now": 1.0}, torch.ones(())


def _gain():
    return GAIN


def _reading(kind, monkeypatch):
    """A rule that multiplies by a variable, and a function that sets that variable."""
    cell = 1.0

    def set_cell(value):
        nonlocal cell
        cell = value

    class from_global(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            return grad * GAIN, {}

    class from_helper(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            return grad * _gain(), {}

    class from_cell(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            return grad * cell, {}

    class from_class(fo.Rule):
        gain = 1.0

        def update_leaf(self, grad, state, param, s):
            return grad * self.gain, {}

    class from_dict(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            return grad * GAINS["now"], {}

    class from_tensor(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            return grad * GAIN_TENSOR, {}

    class in_scalars(fo.Rule):
        def scalars(self, s):
            return {"gain": torch.tensor(GAIN)}

        def update_leaf(self, grad, state, param, s):
            return grad * s.gain, {}

    set_global = functools.partial(monkeypatch.setitem, globals(), "GAIN")
    return {
        "global": (from_global(), set_global),
        "helper": (from_helper(), set_global),
        "scalars": (in_scalars(), set_global),
        "cell": (from_cell(), set_cell),
        "class": (from_class(), functools.partial(setattr, from_class, "gain")),
        "dict": (from_dict(), functools.partial(GAINS.__setitem__, "now")),
        "tensor": (from_tensor(), GAIN_TENSOR.fill_),
    }[kind]


@pytest.mark.parametrize("form", IN_PLACE_FORMS)
@pytest.mark.parametrize("kind", ["global", "helper", "scalars", "cell", "class", "dict", "tensor"])
def test_a_variable_is_read_anew_at_each_step(form, kind, monkeypatch):
    rule, set_gain = _reading(kind, monkeypatch)
    set_gain(1.0)
    run = Run(form, rule, {"w": torch.zeros(3)})
    for gain in (1.0, 1.0, 10.0, 100.0):
        set_gain(gain)
        run.step(lambda params, t: {"w": torch.ones(3)})
    same(run.params["w"], torch.full((3,), 112.0))


@pytest.mark.parametrize("form", ["step", "adapter"])
def test_a_global_that_switches_on_a_reduction_ends_the_packing(form, monkeypatch):
    class switching(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            return (grad if GAIN == 1 else grad / grad.norm()), {}

    runs = [Run(f, fo.chain(switching(), fo.adam()), PARAMS).step(times=2) for f in (form, "pure")]
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    close(*[run.step(times=2).params for run in runs])


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_a_rule_without_the_promise_is_called_once_for_each_leaf_and_step(form):
    calls = []

    class noting(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            calls.append(1)
            return grad * 2, {}

    tx = fo.chain(noting(), fo.clip_by_block_rms(1.0), fo.clip_by_global_norm(1.0), fo.sgd(0.1))
    trained(form, tx, random_params({f"w{i}": (3,) for i in range(20)}), steps=3)
    assert len(calls) == 60


@pytest.mark.slow
def test_a_users_elementwise_rule_is_compiled_into_the_one_kernel(graphs):
    tx, params = fo.chain(own.soft_momentum(), fo.adamw()), random_params()
    close(trained("compiled step", tx, params), trained("pure", tx, params))
    assert len(graphs) == 1


@pytest.mark.slow
def test_a_hook_that_disables_the_compiler_gives_the_pure_update_when_compiled():
    @fo.traceable
    class untraceable(fo.Rule):
        @torch.compiler.disable
        def update_leaf(self, grad, state, param, s):
            return grad * 2, {}

    close(trained("compiled step", untraceable(), FEW), trained("pure", untraceable(), FEW))


@pytest.mark.parametrize("form", IN_PLACE_FORMS)
def test_a_rounding_inside_a_rule_is_kept(form):
    @fo.traceable
    class through_bf16(fo.Rule):
        def update_leaf(self, grad, state, param, s):
            return grad.bfloat16().to(grad.dtype), {}

    tx = fo.chain(through_bf16(), fo.sgd(0.1))
    close(trained(form, tx, FEW), trained("pure", tx, FEW))


@pytest.mark.parametrize("form", ["pure", "step", COMPILED_STEP])
def test_rules_that_compare_equal_keep_their_own_values(form):
    @fo.traceable
    @dataclasses.dataclass(frozen=True, eq=False)
    class multiply(fo.Rule):
        factor: fo.Hyper
        offset: float

        def update_leaf(self, grad, state, param, s):
            return grad * s.factor + self.offset, {}

        def __eq__(self, other):
            return True

        def __hash__(self):
            return 0

    def moved(tx):
        return float(
            trained(form, tx, {"w": torch.zeros(1)}, 1, lambda w, t: {"w": w["w"] + 1})["w"]
        )

    assert [moved(multiply(*values)) for values in [(2, 0), (3, 0), (3, 1)]] == [2, 3, 4]
