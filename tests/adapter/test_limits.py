"""The work grows in step with the groups, parts and added groups. It is counted, never timed."""

import sys

import pytest
import torch
from torch import nn

import functorch_optim as fo
from benchmarks.scaling import MANY


def _lines_run(function):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace if "functorch_optim" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("name", MANY)
@pytest.mark.slow
def test_ten_times_as_many_run_at_most_twelve_times_the_lines(name):
    few, many = (_lines_run(MANY[name](count)) for count in (15, 150))
    assert many < 12 * few


def test_many_parts_give_the_result_of_one():
    params = {f"w{i}": torch.randn(3, dtype=torch.float64) for i in range(60)}
    inner = fo.apply_if_finite(fo.lamb(0.1))
    parts = fo.partition({name: (fo.glob(name), inner) for name in params})
    moved = []
    for tx in (inner, parts):
        model = nn.ParameterDict({name: w.clone() for name, w in params.items()})
        sum(w.sin().sum() for w in model.values()).backward()
        grads = {name: w.grad for name, w in model.items()}
        updates, state = tx.update(grads, tx.init(params), params)
        fo.Optimizer(model, tx).step()
        moved += [(fo.apply_updates(params, updates), state["step"])]
        torch.testing.assert_close(fo.detach(dict(model)), moved[0][0])
    torch.testing.assert_close(*moved)
