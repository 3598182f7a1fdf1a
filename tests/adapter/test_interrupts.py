"""Ctrl-C at each line of a step or a load."""

import contextlib
import itertools
import pathlib
import re
import sys

import pytest
import torch

import functorch_optim as fo
from functorch_optim._engine import sizing

from ..support import Run, close, random_params, wavy

PACKAGE = str(pathlib.Path(fo.__file__).parent)
PARAMS = random_params({"packed": (3,), "single": (8,)})
RAMP = fo.linear_schedule(1e-3, 1e-4, 9)
SEQUENCING = ("objective.py", "second_pass.py", "weights.py", "engine.py", "backup.py")
# These only build objects that nothing refers to yet, so a sample of their lines will do.
BUILDING = re.compile(
    r"_(plan|rule|trees|wrappers|transforms)\b|(tape|lowering|jobs|layout|draft).py"
)
RHO = 1000.0  # so that a perturbation that is left behind dwarfs a step
TX = fo.chain(fo.clip_by_global_norm(1.0), fo.gsam(RHO), fo.adamw(RAMP))


@contextlib.contextmanager
def _tracing(visit):
    """Calls `visit` before each line of the package."""

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            visit((frame.f_code.co_filename, frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def _interrupt_at(place):
    lines = itertools.count()

    def visit(line):
        if next(lines) == place:
            raise KeyboardInterrupt

    return _tracing(visit)


def _with_second_pass(run):
    def backward():
        for name, grad in wavy(run.params, run.t).items():
            run.named[name].grad = grad

    backward()
    with run.optimizer.second_pass():
        backward()
    run.optimizer.step()


def _rebinding_step(run):
    run.optimizer.param_groups[0]["weight_decay"] = 0.0
    run.step()


SAVED = Run("adapter", TX, PARAMS).step(times=4).checkpoint()
ACTIONS = {
    "closure": ("adapter", Run.step),
    "second_pass": ("adapter", _with_second_pass),
    "rebinding": ("adapter", _rebinding_step),
    "load": ("adapter", lambda run: run.load(SAVED, run.t)),
    "make_step": ("step", Run.step),
}


def _places(form, act, seen_before, sampled=False):
    """When each line first runs, and also when last if it may run with the weights perturbed."""
    run, lines = Run(form, TX, PARAMS).step(), []
    with _tracing(lines.append):
        act(run)
    first = {line: i for i, line in reversed(list(enumerate(lines))) if line not in seen_before}
    last = {
        line: i for i, line in enumerate(lines) if line in first and line[0].endswith(SEQUENCING)
    }
    places = sorted({*first.values(), *last.values()})
    building = [i for i in places if sampled and BUILDING.search(lines[i][0].removeprefix(PACKAGE))]
    return sorted({*places} - {*building} | {*building[::12]}), set(lines)


@pytest.mark.parametrize("name", ACTIONS)
@pytest.mark.parametrize("every", [60, pytest.param(3, marks=pytest.mark.slow)])
def test_an_interrupt_leaves_an_optimizer_that_agrees_with_its_checkpoint(
    name, every, monkeypatch, request
):
    monkeypatch.setattr(sizing, "PACK_BELOW", 8)
    form, act = ACTIONS[name]
    # The lines that a plain step has too are interrupted there.
    shared = set() if name == "closure" else _places(*ACTIONS["closure"], set())[1]
    if name in ("second_pass", "make_step"):  # other code cleans up after them
        shared = {line for line in shared if not line[0].endswith(SEQUENCING)}
    sampled = not request.config.getoption("--exhaustive")
    places = _places(form, act, shared, sampled)[0]
    assert len(places) > 100
    for place in places[:: every if sampled or every == 60 else 1]:
        run = Run(form, TX, PARAMS).step()
        with contextlib.suppress(KeyboardInterrupt), _interrupt_at(place):
            act(run)
        assert torch.is_grad_enabled(), place
        close(run.params, PARAMS, 0.01)
        twin = run.resumed()
        if form == "adapter":
            assert twin.optimizer.param_groups[0]["lr"] == run.optimizer.param_groups[0]["lr"]
        for each in (run, twin):
            each.step()
        close(run.params, twin.params, 0)
        close(run.checkpoint()["state"], twin.checkpoint()["state"], 0)
