"""A user's schedule gives the pure result in place, and costs what a built-in one costs."""

import math

import pytest
import torch

import functorch_optim as fo

from ..support import EAGER_FORMS, FORMS, Operations, Run, close, random_params, trained, wavy

ZERO = {"w": torch.zeros((), dtype=torch.float64)}
RATES = [0.1, 0.2, 0.3]


def _ones(params, t):
    return {name: torch.ones_like(w) for name, w in params.items()}


@fo.traceable
def _augmented(step):
    step += 1
    return 1.0 / step.double()


@fo.traceable
def _augmented_in_python(step):
    step += 1
    return 1.0 / int(step)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("schedule", [_augmented, _augmented_in_python])
def test_a_schedule_may_write_to_its_count(form, schedule):
    assert trained(form, fo.sgd(schedule), ZERO, 3, _ones)["w"] == pytest.approx(-11 / 6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("table", [RATES, torch.tensor(RATES, dtype=torch.float64)], ids=type)
@pytest.mark.parametrize("declare", [fo.traceable, lambda f: f], ids=["declared", "undeclared"])
def test_a_table_needs_no_rate_beyond_the_last_step(form, table, declare):
    run = Run(form, fo.sgd(declare(lambda step: table[step])), ZERO).step(_ones, 3)
    assert run.params["w"] == pytest.approx(-0.6)
    with pytest.raises(IndexError):
        run.step(_ones)
    assert run.params["w"] == pytest.approx(-0.6)


def _operations(schedule):
    """Those of a steady step. Meta tensors take a GPU's branches."""
    params = {f"w{i}": torch.empty(512, 512 + i, device="meta") for i in range(6)}
    grads = wavy(params, 0)
    run = Run("step", fo.adamw(schedule), params).step(lambda w, t: grads, 2)
    with Operations() as seen:
        run.step(lambda w, t: grads)
    return seen.names


def test_a_schedule_in_a_users_function_costs_the_same_operations():
    built_in = fo.cosine_decay_schedule(0.1, 100)
    assert _operations(fo.traceable(lambda step: built_in(step))) == _operations(built_in)


@pytest.mark.slow
def test_a_users_schedule_is_compiled_with_the_whole_step(graphs):
    tx, params = fo.adamw(fo.traceable(lambda step: 0.1 / (1 + step.double()))), random_params()
    close(trained("compiled step", tx, params), trained("pure", tx, params))
    assert len(graphs) == 1


@pytest.mark.parametrize("form", EAGER_FORMS[1:])
def test_a_schedule_in_python_gives_the_pure_result_and_describe_names_it(form):
    tx, params = fo.adamw(fo.traceable(lambda step: 0.1 * math.cos(step / 9))), random_params()
    close(trained(form, tx, params), trained("pure", tx, params))
    described = str(fo.describe(tx, params))
    assert "the schedule of lr runs as Python (reads a tensor's values)" in described
    assert "the native step" in described
