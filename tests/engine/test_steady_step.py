"""A steady step makes prepared calls. It must stay short, and notice when those no longer hold."""

import pathlib
import sys

import pytest
import torch

import functorch_optim as fo
from benchmarks import contenders
from benchmarks.shapes import mlp, small_tensors

from ..support import Operations, Run, close, headline, random_params, wavy

PACKAGE = str(pathlib.Path(fo.__file__).parent)
COMPILED = {"marks": pytest.mark.slow}


def python_calls(step):
    """The calls of the package's own functions in a fourth step."""
    calls = []

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            calls.append(frame.f_code.co_name)

    for _ in range(3):
        step()
    sys.setprofile(count)
    try:
        step()
    finally:
        sys.setprofile(None)
    return len(calls)


def functional(problem, compiled):
    tx = contenders.chain("adamw")
    step, state = fo.make_step(tx, compile=compiled), tx.init(problem.weights)
    return lambda: step(problem.grads, state, problem.weights)


WAYS = {
    "adapter": lambda problem, compiled: contenders.adapter(problem, "adamw", compiled),
    "make_step": functional,
    "sam": lambda problem, compiled: contenders.adapter(problem, "sam", compiled),
    "one parameter": lambda problem, compiled: fo.optim.AdamW(problem.params[:1]).step,
}


@pytest.mark.parametrize(
    ("way", "compiled", "most"),
    [
        ("adapter", False, 135),
        ("make_step", False, 125),
        ("sam", False, 380),
        ("one parameter", False, 85),
        pytest.param("adapter", True, 135, **COMPILED),
        pytest.param("make_step", True, 125, **COMPILED),
    ],
)
def test_a_step_on_six_tensors_makes_few_python_calls(way, compiled, most):
    assert python_calls(WAYS[way](contenders.Problem(mlp(), "cpu"), compiled)) <= most


@pytest.mark.parametrize("way", ["adapter", "make_step", "sam"])
def test_small_leaves_add_no_python_calls(way):
    few, many = (WAYS[way](contenders.Problem(small_tensors(n), "cpu"), False) for n in (20, 200))
    assert python_calls(few) == python_calls(many)


def _transposed(grad):
    return grad.T.contiguous().T


def _with_gaps(grad):
    return torch.stack([grad, grad], -1)[..., 0]


def _negated_view(grad):
    return torch.complex(grad, -grad).conj().imag


def _expanded(grad):
    return grad[:1].expand_as(grad)


@pytest.mark.parametrize("form", ["step", "adapter", pytest.param("compiled step", **COMPILED)])
@pytest.mark.parametrize("tx", [headline(), fo.nadam(0.01)], ids=["headline", "nadam"])
@pytest.mark.usefixtures("unpacked", "separate_kernels")
def test_a_gradient_may_change_its_form_in_the_middle_of_a_run(form, tx):
    forms = [torch.clone, _transposed, _with_gaps, _negated_view, _expanded, torch.clone]

    def gradient(params, t):
        return {name: forms[t // 2](grad) for name, grad in wavy(params, t).items()}

    params = random_params({"0.weight": (50, 45), "1.weight": (6, 6), "2.bias": (2, 2)})
    expected, run = (Run(own, tx, params).step(gradient, 12) for own in ("pure", form))
    close(run.params, expected.params)


@pytest.mark.usefixtures("without_native")
def test_each_device_gets_torchs_fused_kernel():
    params = [torch.ones(4, device=device, requires_grad=True) for device in ("cpu", "meta")]
    for param in params:
        param.grad = torch.ones_like(param)
    with Operations() as seen:
        fo.Optimizer(params, fo.adamw(0.1, weight_decay=0.5)).step()
    assert seen.names.count("_fused_adamw_") == 2
    close(params[0].detach(), torch.full((4,), 0.85), 1e-6)
