"""What we took from Optax, against its authors' own packages or its formula, in float64."""

import contextlib
import io

import pytest
import torch
from adabelief_pytorch import AdaBelief
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree

import functorch_optim as fo

from ..support import EAGER_FORMS, Run, close, random_params, torch_trained, trained, wavy

pytestmark = pytest.mark.usefixtures("float64")
PARAMS, STEPS = random_params({"matrix": (2, 70), "vector": (5,)}), 20


def _check(tx, expected, gradient=wavy, tolerance=1e-9):
    for form in EAGER_FORMS:
        close(trained(form, tx, PARAMS, STEPS, gradient), expected, tolerance)


def test_adabelief_is_its_authors_without_rectification():
    def theirs(named):
        with contextlib.redirect_stdout(io.StringIO()):
            return AdaBelief(named.values(), 0.01, eps=1e-4, weight_decay=0.1, rectify=False)

    tx = fo.adabelief(0.01, eps=1e-4, eps_root=1e-4, weight_decay=0.1)
    _check(tx, torch_trained(theirs, PARAMS, STEPS))


@pytest.mark.parametrize("safeguard", [False, True])
def test_prodigy_is_its_authors_with_bias_correction(safeguard):
    shared = {"weight_decay": 0.1, "safeguard_warmup": safeguard}

    def theirs(named):
        return Prodigy(named.values(), d0=0.01, use_bias_correction=True, **shared)

    _check(fo.prodigy(estim_lr0=0.01, **shared), torch_trained(theirs, PARAMS, STEPS))


def test_schedule_free_is_its_authors_at_a_constant_rate():
    def theirs(named):
        optimizer = AdamWScheduleFree(named.values(), 0.01, weight_decay=0.1)
        optimizer.train()
        return optimizer

    _check(fo.schedule_free_adamw(0.01, weight_decay=0.1), torch_trained(theirs, PARAMS, STEPS))


# Each of these is sent a weight, its gradient and the step from 1, and yields the next weight.
def adan(lr, decay, b1=0.98, b2=0.92, b3=0.99):
    w, g, t = yield
    m, v, n, last = 0, 0, 0, g
    while True:
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * (g - last)
        n, last = b3 * n + (1 - b3) * (g + b2 * (g - last)) ** 2, g
        u = (m / (1 - b1**t) + b2 * v / (1 - b2**t)) / ((n / (1 - b3**t)).sqrt() + 1e-8)
        w, g, t = yield (w - lr * u) / (1 + lr * decay)


def lion(lr, decay, b1=0.9, b2=0.99):
    w, g, _ = yield
    m = 0
    while True:
        u, m = (b1 * m + (1 - b1) * g).sign(), b2 * m + (1 - b2) * g
        w, g, _ = yield w - lr * (u + decay * w)


def ademamix(lr, decay, b1=0.9, b2=0.999, b3=0.9999, alpha=5):
    w, g, t = yield
    m, v, n = 0, 0, 0
    while True:
        m, v, n = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2, b3 * n + (1 - b3) * g
        u = (m / (1 - b1**t) + alpha * n) / ((v / (1 - b2**t)).sqrt() + 1e-8)
        w, g, t = yield w - lr * (u + decay * w)


def lamb(lr, decay, b1=0.9, b2=0.999):
    w, g, t = yield
    m, v = 0, 0
    while True:
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        u = m / (1 - b1**t) / ((v / (1 - b2**t)).sqrt() + 1e-6) + decay * w
        w, g, t = yield w - lr * w.norm() / u.norm() * u


def lars(lr, decay, trust=1e-3, momentum=0.9):
    """Only without decay: with it, the authors leave it out of the gradient's norm."""
    w, g, _ = yield
    m = 0
    while True:
        m = momentum * m + lr * trust * w.norm() / g.norm() * g
        w, g, _ = yield w - m


def novograd(lr, decay, b1=0.9, b2=0.25):
    w, g, _ = yield
    m, v = 0, g.square().sum()
    while True:
        v = b2 * v + (1 - b2) * g.square().sum()
        m = b1 * m + g / (v.sqrt() + 1e-6) + decay * w
        w, g, _ = yield w - lr * m


def yogi(lr, decay, b1=0.9, b2=0.999):
    w, g, t = yield
    m, v = 0, 1e-6
    while True:
        m, v = b1 * m + (1 - b1) * g, v - (1 - b2) * (v - g**2).sign() * g**2
        w, g, t = yield w - lr * m / (1 - b1**t) / ((v / (1 - b2**t)).sqrt() + 1e-3)


def by_formula(formula, lr, decays, gradient=wavy):
    params, leaves = PARAMS, {name: formula(lr, decays.get(name, 0)) for name in PARAMS}
    for leaf in leaves.values():
        next(leaf)
    for t in range(STEPS):
        params = {k: leaves[k].send((params[k], g, t + 1)) for k, g in gradient(params, t).items()}
    return params


@pytest.mark.parametrize("formula", [adan, lion, ademamix, lamb, novograd])
def test_the_formula_with_decay_on_matrices(formula):
    tx = getattr(fo, formula.__name__)(0.01, weight_decay=0.3, mask=fo.min_ndim(2))
    _check(tx, by_formula(formula, 0.01, {"matrix": 0.3}))


@pytest.mark.parametrize("formula", [lars, yogi])
def test_the_formula_without_decay(formula):
    _check(getattr(fo, formula.__name__)(0.1), by_formula(formula, 0.1, {}))


def test_adan_moves_by_its_rate_under_small_gradients():
    def small(params, t):
        return {name: torch.full_like(w, 1e-5) for name, w in params.items()}

    _check(fo.adan(0.01), by_formula(adan, 0.01, {}, small), small)
    moved = Run("pure", fo.adan(1.0), PARAMS).step(small).params["vector"] - PARAMS["vector"]
    close(moved, torch.full_like(moved, -1.0), 1e-3)
