"""The five ways to run a chain behind one interface, and small models to run it on."""

import copy
import io
from unittest import mock

import optree
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import functorch_optim as fo
from functorch_optim._engine import executor, layout, sizing
from functorch_optim._native import platform

EAGER_FORMS = ["pure", "step", "adapter"]
# The C++ compiler takes seconds for each kernel.
COMPILED_STEP = pytest.param("compiled step", marks=pytest.mark.slow)
COMPILED_ADAPTER = pytest.param("compiled adapter", marks=pytest.mark.slow)
EAGER_AND_COMPILED = [
    pytest.param(False, id="eager"),
    pytest.param(True, id="compiled", marks=pytest.mark.slow),
]
FORMS = [*EAGER_FORMS, COMPILED_STEP, COMPILED_ADAPTER]
IN_PLACE_FORMS = FORMS[1:]
PACK_BELOW = 1 << 15  # for Inductor in these tests
LARGE = (PACK_BELOW // 128 + 1, 128)  # just too large to be packed


def layout_for_inductor(plan, formulas, shards, compiled, ranks):
    """With compile=True, the tests send a CPU through Inductor, as that is a GPU's way.

    A call takes few leaves, because the time to compile it grows with their number.
    """
    if not (compiled and plan.device.type == "cpu"):
        return layout.make_layout(plan, formulas, shards, compiled, ranks)
    with (
        mock.patch.object(platform, "target", lambda: None),
        mock.patch.object(sizing, "PACK_BELOW", min(sizing.PACK_BELOW, PACK_BELOW)),
        mock.patch.object(sizing, "LEAVES_A_LAUNCH", min(sizing.LEAVES_A_LAUNCH, 3)),
    ):
        return layout.make_layout(plan, formulas, shards, compiled, ranks)


def compile_with_inductor():
    return mock.patch.object(executor, "make_layout", layout_for_inductor)


def cloned(tree):
    return optree.tree_map(lambda x: x.detach().clone(), tree)


def close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def same_values(actual, expected):
    """For an old checkpoint, whose `step` is an integer."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def random_params(shapes=None, dtype=torch.float64, seed=0):
    shapes = shapes or {"a.weight": (5, 3), "a.bias": (5,), "head.weight": (2, 70), "gain": ()}
    generator = torch.Generator().manual_seed(seed)
    return {
        k: torch.randn(s, generator=generator, dtype=torch.float64).to(dtype)
        for k, s in shapes.items()
    }


def wavy(params, t):
    """A gradient that depends on the weights and the step, with no two leaves alike."""
    return {
        name: (torch.sin(2 * w.double() + t + len(name)) + 0.3 * w.double()).to(w.dtype)
        for name, w in params.items()
    }


def sometimes_absent(params, t):
    """`wavy`, with `None` for one leaf after another, and now and then for none."""
    absent = t % (len(params) + 1)
    return {k: None if i == absent else g for i, (k, g) in enumerate(wavy(params, t).items())}


class Operations(TorchDispatchMode):
    """Lists the operations that would each be a launch on a GPU, or a wait for one."""

    def __init__(self):
        super().__init__()
        self.names, self.views = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if func.namespace == "aten":
            (self.views if func.is_view or "empty" in name else self.names).append(name)
        return func(*args, **(kwargs or {}))


class Run:
    """A chain running on a flat dict of parameters, in one of the FORMS."""

    def __init__(self, form, tx, params):
        self.form, self.tx, self.t = form, tx, 0
        self.params, compiled = cloned(params), "compiled" in form
        if "adapter" in form:
            self.named = {name: nn.Parameter(w) for name, w in self.params.items()}
            self.optimizer = fo.Optimizer(self.named.items(), tx, compile=compiled)
        else:
            self.state, self.in_place = tx.init(self.params), fo.make_step(tx, compile=compiled)

    def step(self, gradient=wavy, times=1):
        for _ in range(times):
            self._step(lambda params: gradient(params, self.t))
            self.t += 1
        return self

    def _step(self, grad_fn):
        if "adapter" in self.form:

            def closure():
                for name, grad in grad_fn(self.params).items():
                    self.named[name].grad = grad

            self.optimizer.step(closure)
            return
        arguments = grad_fn(self.params), self.state, self.params
        if self.form == "pure":
            updates, self.state = self.tx.update(*arguments, grad_fn=grad_fn)
            self.params = fo.apply_updates(self.params, updates)
        else:
            self.params, self.state = self.in_place(*arguments, grad_fn=grad_fn)

    def checkpoint(self):
        if "adapter" in self.form:
            return through_a_file(self.optimizer.state_dict())
        return through_a_file(fo.state_dict(self.tx, self.state))

    def load(self, checkpoint, t):
        if "adapter" in self.form:
            self.optimizer.load_state_dict(checkpoint)
        else:
            self.state = fo.load_state_dict(self.tx, checkpoint, self.params)
        self.t = t
        return self

    def resumed(self):
        """Fresh objects, loaded from a file."""
        return Run(self.form, copy.deepcopy(self.tx), self.params).load(self.checkpoint(), self.t)

    def metrics(self):
        return self.optimizer.metrics() if "adapter" in self.form else fo.metrics(self.state)


def trained(form, tx, params, steps=6, gradient=wavy):
    return Run(form, tx, params).step(gradient, steps).params


def torch_trained(build, params, steps=6, gradient=wavy, before_step=None):
    """`build` maps named parameters to a torch optimizer, or to one and its scheduler."""
    named = {name: nn.Parameter(w) for name, w in cloned(params).items()}
    built = build(named)
    optimizer, *schedulers = built if isinstance(built, tuple) else (built,)
    for t in range(steps):
        for name, grad in gradient(cloned(named), t).items():
            named[name].grad = grad
        if before_step:
            before_step(named)
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    return cloned(named)


def headline(lr=1e-2, rho=0.05):
    return fo.chain(
        fo.clip_by_global_norm(0.5),
        fo.sam(rho),
        fo.scale_by_adam(),
        fo.add_decayed_weights(0.1, mask=~fo.glob("*bias")),
        fo.scale_by_learning_rate(lr),
    )


def torch_headline(named, lr=1e-2):
    named = dict(named)
    biases = [p for name, p in named.items() if name.endswith("bias")]
    weights = [p for name, p in named.items() if not name.endswith("bias")]
    groups = [{"params": weights, "weight_decay": 0.1}, {"params": biases, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=lr)


def plain_sam_step(optimizer, backward, rho=0.05, max_norm=None):
    """SAM as its paper writes it. `backward` fills the gradients."""
    params = [p for group in optimizer.param_groups for p in group["params"]]

    def gradients():
        optimizer.zero_grad()
        backward()
        if max_norm is not None:
            nn.utils.clip_grad_norm_(params, max_norm)
        return [p.grad for p in params]

    first, weights = gradients(), cloned(params)
    norm = torch.cat([g.flatten() for g in first]).norm()
    with torch.no_grad():
        for p, g in zip(params, first, strict=True):
            p += rho * g / (norm + 1e-9)
    gradients()
    with torch.no_grad():
        for p, w in zip(params, weights, strict=True):
            p.copy_(w)
    optimizer.step()


def network(*middle, dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    for layer in middle:
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
    return nn.Sequential(nn.Linear(4, 7), *middle, nn.Tanh(), nn.Linear(7, 3)).to(dtype)


def batch(seed=0, size=8, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(size, 7, generator=generator, dtype=torch.float64).to(dtype).split([4, 3], 1)
    return x, y


def loss_of(model, data):
    return nn.functional.mse_loss(model(data[0]), data[1])


def train(model, optimizer, steps=3, start=0, scheduler=None):
    dtype = next(model.parameters()).dtype
    for t in range(start, start + steps):

        def closure(t=t):
            optimizer.zero_grad()
            loss = loss_of(model, batch(t, dtype=dtype))
            loss.backward()
            return loss

        optimizer.step(closure)
        if scheduler is not None:
            scheduler.step()
    return weights(model)


def weights(model):
    return cloned(list(model.parameters()))


def snapshot(model, optimizer):
    """All that a refused or skipped step must leave alone."""
    return weights(model), copy.deepcopy(optimizer.state_dict()["state"])
