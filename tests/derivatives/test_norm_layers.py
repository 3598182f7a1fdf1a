"""torch's second derivatives of normalisation are wrong beneath `vmap`. Our routes avoid that."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jvp, vmap

import functorch_optim as fo

from ..support import close
from .test_unroll import plain

pytestmark = pytest.mark.usefixtures("float64")
NORMS = {
    "layer": lambda: nn.LayerNorm(3, eps=0.1),
    "batch": lambda: nn.BatchNorm1d(2, eps=0.1, track_running_stats=False),
    "instance": lambda: nn.InstanceNorm1d(2, eps=0.1, affine=True),
    "group": lambda: nn.GroupNorm(1, 2, eps=0.1),
    "rms": lambda: nn.RMSNorm(3, eps=0.1),
}


class Tasks:
    """Two tasks. Each gives the loss after training, as a function of a shift of its inputs."""

    def __init__(self, norm):
        self.model = nn.Sequential(nn.Linear(3, 3), NORMS[norm]())
        self.first = fo.detach(dict(self.model.named_parameters()))
        self.inputs = torch.randn(2, 4, 2, 3)
        self.shift = torch.tensor(0.3)

    def loss(self, params, x):
        moved = fo.tree.sub(params, self.first)
        penalty = fo.tree.vdot(moved, moved)
        return (functional_call(self.model, params, x) - x.sin()).square().mean() + penalty

    def by(self, loop):
        def step(params, _, x):
            return fo.tree.add_scale(params, -0.3, grad(self.loss)(params, x)), None

        def final(shift, x):
            if loop is None:
                params = fo.minimize(self.loss, self.first, (x + shift,), tol=1e-13).params
            else:
                params = loop(step, self.first, None, (x + shift,), length=2)[0]
            return self.loss(params, x.cos())

        return final

    def total(self, final):
        return lambda shift: vmap(final, (None, 0))(shift, self.inputs).sum()

    def by_differences(self, function):
        return (function(self.shift + 1e-5) - function(self.shift - 1e-5)) / 2e-5


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="The manual speaks of torch 2.13.")
@pytest.mark.parametrize("norm", ["layer", "batch"])
def test_torch_is_wrong_over_vmap_of_a_plain_loop(norm):
    tasks = Tasks(norm)
    total = tasks.total(tasks.by(plain))
    expected = tasks.by_differences(total)
    for found in (grad(total)(tasks.shift), jvp(total, (tasks.shift,), (torch.ones(()),))[1]):
        assert abs(found / expected - 1) > 1e-4


@pytest.mark.parametrize("norm", NORMS)
def test_the_routes_that_the_manual_teaches_are_exact(norm):
    tasks = Tasks(norm)
    expected = tasks.by_differences(tasks.total(tasks.by(plain)))
    for_each_task = vmap(grad(tasks.by(plain)), (None, 0))(tasks.shift, tasks.inputs)
    close(for_each_task.sum(), expected, 1e-7)
    close(grad(tasks.total(tasks.by(fo.unroll)))(tasks.shift), expected, 1e-7)


@pytest.mark.parametrize("norm", NORMS)
def test_implicit_derivatives_are_exact_under_vmap(norm):
    tasks = Tasks(norm)
    total = tasks.total(tasks.by(None))
    close(grad(total)(tasks.shift), tasks.by_differences(total), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("norm", NORMS)
def test_second_implicit_derivatives_are_exact(norm):
    tasks = Tasks(norm)
    slope = grad(lambda shift: tasks.by(None)(shift, tasks.inputs[0]))
    close(grad(slope)(tasks.shift), tasks.by_differences(slope), 1e-6)
