"""NorMuon, and the coefficients of the iteration that it shares with Muon."""

import inspect

import numpy as np
import pytest
import pytorch_optimizer
import torch

import functorch_optim as fo
from functorch_optim._transforms.matrix import newton_schulz

from ..support import close, random_params, same, torch_trained, trained
from .test_matrix_formulas import every_form, noise

SHAPES = {"tall": (7, 3), "wide": (4, 6), "kernel": (5, 2, 2, 2)}


def orthogonalized(x, triples):
    """The iteration is a polynomial of the singular values."""
    u, values, vh = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    for a, b, c in triples:
        values = a * values + b * values**3 + c * values**5
    return u * values @ vh


@every_form
def test_normuon_matches_its_paper(form):
    """Algorithm 1, but at the length that the authors' code gives the step."""
    params, triples = random_params(SHAPES), [(4.0, -6.0, 2.9), (3.0, -3.5, 1.4), (1.5, -0.5, 0.0)]
    options = {"momentum": 0.8, "beta2": 0.7, "nesterov": False, "weight_decay": 0.2}
    tx = fo.normuon(0.1, ns_coefficients=triples, ns_steps=3, **options)
    ours = trained(form, tx, params, 6, noise)
    for name, first in params.items():
        w, m, v = first.flatten(1).numpy(), 0, 0
        for t in range(6):
            m = 0.8 * m + 0.2 * noise(params, t)[name].flatten(1).numpy()
            o = orthogonalized(m, triples) * max(1, len(w) / len(w.T)) ** 0.5
            v = 0.7 * v + 0.3 * (o * o).mean(1, keepdims=True)
            even = o / (np.sqrt(v) + 1e-10)
            w = w - 0.1 * (0.2 * w + even * np.linalg.norm(o) / np.linalg.norm(even))
        close(ours[name].flatten(1), torch.tensor(w))


def test_normuon_matches_another_library(monkeypatch):
    module = inspect.getmodule(pytorch_optimizer.NorMuon)
    real = module.zero_power_via_newton_schulz_5

    def in_float64(*args, **options):
        return real(*args, **options, dtype=torch.float64)

    def theirs(named):
        group = {"params": list(named.values()), "use_muon": True}
        return module.NorMuon([group], 0.1, weight_decay=0.1, foreach=False)

    monkeypatch.setattr(module, "zero_power_via_newton_schulz_5", in_float64)
    params = random_params(SHAPES)
    ours = trained("adapter", fo.normuon(0.1), params, 6, noise)
    close(ours, torch_trained(theirs, params, 6, noise), 1e-7)


def test_normuon_beside_adamw_takes_the_leaves_that_muon_would():
    params = random_params({"wte.weight": (9, 4), "h.0.fc.weight": (6, 4), "h.0.fc.bias": (6,)})
    ours = trained("adapter", fo.normuon_with_adamw(0.1, head=False), params)
    expected = trained("pure", fo.adamw(0.1, betas=(0.9, 0.95), weight_decay=0.1), params)
    hidden = {"h.0.fc.weight": params["h.0.fc.weight"]}
    close(ours, expected | trained("pure", fo.normuon(0.1, adjust_lr_fn="match_rms_adamw"), hidden))


def test_each_block_of_a_fused_matrix_is_a_matrix_of_its_own():
    def apart(tree):
        return dict(zip("qkv", [x.clone() for x in tree["w"].chunk(3)], strict=True))

    params = random_params({"w": (9, 4)})
    expected = trained(
        "pure", fo.normuon(0.1), apart(params), 3, lambda _, t: apart(noise(params, t))
    )
    close(apart(trained("step", fo.normuon(0.1, blocks=(3, 1)), params, 3, noise)), expected)


def best_quintic(low, high):
    """The odd polynomial of degree 5 that is nearest to 1 on the interval, by Remez's method."""
    inner = (3 * low + high) / 4, (low + 3 * high) / 4
    for _ in range(30):
        x = np.array([low, *inner, high])
        a, b, c, _ = np.linalg.solve(np.stack([x, x**3, x**5, [1, -1, 1, -1]], 1), np.ones(4))
        inner = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a])))
    return np.array([a, b, c])


def test_polar_express_has_the_polynomials_that_its_paper_derives():
    low, high, cushion = 1e-3, 1.0, 0.02407327424182761
    for triple in newton_schulz._POLAR_EXPRESS[:7]:
        best = best_quintic(max(low, cushion * high), high)
        at_low, at_high = (best @ [x, x**3, x**5] for x in (low, high))
        best *= 2 / (at_low + at_high)
        np.testing.assert_allclose(triple, best, rtol=1e-6)
        low = best @ [low, low**3, low**5]
        high = 2 - low


@pytest.mark.parametrize(("steps", "error"), [(5, 0.16), (8, 1e-6), (12, 1e-12)])
def test_polar_express_converges_to_the_polar_factor(steps, error):
    u, _, vh = torch.linalg.svd(random_params({"w": (6, 9)})["w"], full_matrices=False)
    g, tx = (
        u * torch.logspace(-2, 0, 6) @ vh,
        fo.scale_by_muon(ns_coefficients="polar_express", ns_steps=steps),
    )
    assert torch.linalg.matrix_norm(tx.update(g, tx.init(g))[0] - u @ vh, 2) < error


def test_one_triple_is_the_same_for_each_iteration():
    params, triple = random_params(SHAPES), [1.5, -0.5, 0.0]
    same(*[trained("step", fo.muon(ns_coefficients=x), params) for x in (triple, [triple] * 5)])


@pytest.mark.parametrize(
    ("coefficients", "message"),
    [
        ([(1.5, -0.5, 0.0)] * 3, "Pass ns_steps=3"),
        ([(1.5, -0.5)] * 5, r"ns_coefficients\[0\]"),
        ("polar", "polar_express"),
        ([], "ns_coefficients"),
    ],
)
@pytest.mark.parametrize("build", [fo.muon, fo.normuon, fo.normuon_with_adamw])
def test_bad_coefficients_are_named(build, coefficients, message):
    with pytest.raises(ValueError, match=message):
        build(ns_coefficients=coefficients)
