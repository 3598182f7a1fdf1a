"""Shampoo and PSGD against their papers and another library, and the blocks that SOAP shares."""

import itertools

import numpy as np
import pytest
import pytorch_optimizer
import torch

import functorch_optim as fo
from functorch_optim._transforms.matrix import psgd

from ..support import Run, close, random_params, same, torch_trained, trained
from .test_matrix_formulas import every_form, noise


def along(axis, matrix, x):
    return np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)


def gram(x, axis):
    others = [i for i in range(x.ndim) if i != axis]
    return np.tensordot(x, x, (others, others))


def shampoo_by_paper(grads, betas, shampoo_beta, frequency, floor, eps=1e-8):
    """Algorithm 2 of Shi et al., with Adam for the grafting. It sums the directions."""
    (b1, b2), axes = betas, range(grads[0].ndim)
    m, v, total, grams, roots = 0, 0, 0, [0 for _ in axes], None
    for t, g in enumerate(grads, start=1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
        grams = [shampoo_beta * grams[i] + (1 - shampoo_beta) * gram(g, i) for i in axes]
        if t % frequency == 0:
            roots = []
            for values, vectors in (np.linalg.eigh(own / (1 - shampoo_beta**t)) for own in grams):
                powers = np.maximum(values, floor * values.max()) ** (-1 / (2 * g.ndim))
                roots.append(vectors * powers @ vectors.T)
        direction = m / (1 - b1**t)
        adam = direction / (np.sqrt(v / (1 - b2**t)) + eps)
        for axis, root in enumerate(roots or ()):
            direction = along(axis, root, direction)
        grafted = direction * np.linalg.norm(adam) / np.linalg.norm(direction)
        total += adam if roots is None else grafted
    return torch.tensor(total)


@every_form
def test_shampoo_matches_its_paper(form):
    params = random_params({"square": (4, 4), "wide": (2, 9), "cube": (3, 2, 4), "bias": (5,)})
    options = {"shampoo_beta": 0.7, "precondition_frequency": 3, "matrix_eps": 1e-4}
    tx = fo.shampoo(0.1, betas=(0.8, 0.9), merge_dims=False, **options)
    ours = trained(form, tx, params, 11, noise)
    for name, w in params.items():
        grads = [noise(params, t)[name].numpy() for t in range(11)]
        close(ours[name], w - 0.1 * shampoo_by_paper(grads, (0.8, 0.9), 0.7, 3, 1e-4))


def test_shampoo_has_the_directions_of_another_library():
    """That one applies its momentum after the roots, and grafts whole leaves."""
    params, tx = (
        random_params({"w": (4, 5), "cube": (3, 3, 2)}),
        fo.shampoo(
            1.0, betas=(0.0, 0.9), precondition_frequency=3, matrix_eps=1e-12, merge_dims=False
        ),
    )

    def theirs(named):
        return pytorch_optimizer.ScalableShampoo(
            named.values(),
            1.0,
            (0.0, 0.9),
            start_preconditioning_step=3,
            preconditioning_compute_steps=3,
            shape_interpretation=False,
            matrix_eps=0.0,
            use_svd=True,
        )

    def last_directions(train):
        steps = [train(steps) for steps in (7, 8)]
        changes = [steps[1][name] - steps[0][name] for name in params]
        return [change / change.norm() for change in changes]

    close(
        last_directions(lambda steps: trained("adapter", tx, params, steps, noise)),
        last_directions(lambda steps: torch_trained(theirs, params, steps, noise)),
    )


IN_BLOCKS = {
    "shampoo": lambda **options: fo.shampoo(0.1, precondition_frequency=2, **options),
    "soap": lambda **options: fo.soap(0.1, precondition_frequency=2, **options),
}


@every_form
@pytest.mark.parametrize(
    ("name", "shape"),
    [("shampoo", (7, 8)), ("shampoo", (7,)), ("shampoo", (4, 2, 5)), ("soap", (8, 6))],
    ids=str,
)
@pytest.mark.sampled(3)
def test_blocks_train_like_separate_leaves(form, name, shape):
    params = random_params({"w": shape})
    starts = itertools.product(*[range(0, length, 3) for length in shape])
    cuts = {str(own): tuple(slice(i, i + 3) for i in own) for own in starts}

    def apart(tree):
        return {key: tree["w"][cut].clone() for key, cut in cuts.items()}

    expected = trained(
        "pure",
        IN_BLOCKS[name](merge_dims=False),
        apart(params),
        5,
        lambda _, t: apart(noise(params, t)),
    )
    actual = trained(form, IN_BLOCKS[name](block_size=3, merge_dims=False), params, 5, noise)
    close(apart(actual), expected, 1e-7)


@pytest.mark.parametrize(
    ("tx", "merged"),
    [
        (IN_BLOCKS["shampoo"](block_size=12), (11, 12)),
        (IN_BLOCKS["shampoo"](block_size=11), (11, 3, 4)),
        (IN_BLOCKS["soap"](merge_dims=True), (11, 12)),
        (fo.psgd_kron(0.1), (11, 12)),
    ],
)
def test_a_kernels_small_axes_are_merged(tx, merged):
    kernel = random_params({"w": (11, 3, 2, 2)})

    def reshaped(tree):
        return {"w": tree["w"].view(merged)}

    expected = trained("pure", tx, reshaped(kernel), 5, lambda _, t: reshaped(noise(kernel, t)))
    close(reshaped(trained("pure", tx, kernel, 5, noise)), expected)


@pytest.fixture
def probes(monkeypatch):
    """Each probe that PSGD draws."""
    drawn, real = [], psgd._gaussian

    def recorded(uniform):
        probe = real(uniform)
        drawn.extend([probe] * (type(probe) is torch.Tensor and not probe.is_meta))
        return probe

    monkeypatch.setattr(psgd, "_gaussian", recorded)
    return drawn


def psgd_by_paper(grads, probes, triangular, every):
    """Section V of Li's paper, with explicit inverses, and the momentum in the Hessian's place."""
    factors, m, total, probes = [np.eye(n) for n in grads[0].shape], 0, 0, iter(probes)
    for t, g in enumerate(grads, start=1):
        m = 0.8 * m + 0.2 * g
        update = m / (1 - 0.8**t)
        if t % every == 0:
            b = next(probes).numpy()
            a = update + (1e-9 + np.sqrt(np.finfo("float32").eps.item()) * abs(update).mean()) * b
            for axis, q in enumerate(factors):
                a, b = along(axis, q, a), along(axis, np.linalg.inv(q).T, b)
            for axis, q in enumerate(factors):
                gradient, bound = gram(a, axis) - gram(b, axis), gram(a, axis) + gram(b, axis)
                if triangular[axis]:
                    x = bound @ bound[np.linalg.norm(bound, axis=1).argmax()]
                    step = np.triu(gradient) * np.linalg.norm(x) / np.linalg.norm(bound @ x)
                else:
                    step = np.diag(np.diag(gradient)) / np.diag(bound).max()
                factors[axis] = q - 0.3 * step @ q
        for axis, q in enumerate(factors):
            update = along(axis, q.T @ q, update)
        total += update * min(1, 1.1 / np.sqrt(np.mean(update**2)))
    return torch.tensor(total)


@every_form
@pytest.mark.parametrize(
    ("shape", "triangular"),
    [((4, 5), (1, 1)), ((9, 3), (0, 1)), ((5,), (0,)), ((3, 4, 2), (1, 1, 1))],
    ids=str,
)
@pytest.mark.parametrize("strip", [2, psgd._NARROWEST_STRIP])
def test_psgd_matches_its_paper(form, shape, triangular, strip, probes, monkeypatch):
    monkeypatch.setattr(psgd, "_NARROWEST_STRIP", strip)
    params, options = random_params({"w": shape}), {"max_size_triangular": 5, "merge_dims": False}
    tx = fo.psgd_kron(
        0.1, momentum=0.8, precond_lr=0.3, preconditioner_update_probability=0.5, **options
    )
    ours, grads = trained(form, tx, params, 9, noise), [noise(params, t)["w"] for t in range(9)]
    assert len(probes) == 4
    total = psgd_by_paper([g.numpy() for g in grads], probes, triangular, every=2)
    close(ours["w"], params["w"] - 0.1 * total)


@pytest.mark.parametrize("shape", [(6, 5), (30, 4), (7,), (4, 3, 2)], ids=str)
def test_psgd_matches_another_library(shape, probes, monkeypatch):
    monkeypatch.setattr(psgd, "_NOISE", 0.0)  # That one adds none.
    params = random_params({"w": shape}, torch.float32)
    tx = fo.psgd_kron(0.1, max_size_triangular=10, merge_dims=False)
    ours = trained("pure", tx, params, 12, noise)
    monkeypatch.setattr(torch, "randn_like", lambda *_, **__: probes.pop(0))

    def theirs(named):
        return pytorch_optimizer.Kron(named.values(), 0.1, max_size_triangular=10)

    close(ours, torch_trained(theirs, params, 12, noise), 1e-5)


def test_psgd_whitens_gradients_with_a_kronecker_covariance():
    left, right = (torch.randn(n, n).double() / 3 + torch.eye(n) for n in (4, 3))
    grads = 30 * left @ torch.randn(700, 4, 3).double() @ right
    tx = fo.psgd_kron(0.0, momentum=0.0, precond_lr=0.03, preconditioner_update_probability=1.0)
    run = Run("step", tx, random_params({"w": (4, 3)})).step(lambda _, t: {"w": grads[t]}, 700)
    first, second = (run.state[f"factor_{axis}"]["w"] for axis in range(2))
    whitened = (first.T @ first @ grads @ second.T @ second).flatten(1)
    before, after = (torch.linalg.eigvalsh(x.T.cov()) for x in (grads.flatten(1), whitened))
    assert before[-1] > 30 * before[0] and after[0] > 0.5 and after[-1] < 2


def test_probes_are_gaussian_and_new_for_each_seed_step_and_leaf(probes):
    params, before = random_params({"a": (20_000,), "b": (20_000,)}), torch.get_rng_state()
    for seed in (0, 1, 0):
        trained("pure", fo.psgd_kron(seed=seed), params, 2, noise)
    same(probes[:4], probes[8:])
    same(torch.get_rng_state(), before)
    rows = torch.stack(probes[:8])
    close(rows @ rows.T / 20_000, torch.eye(8).double(), 0.03)
    close(rows.pow(4).mean().item(), 3.0, 0.02)


def test_psgds_factors_learn_as_often_as_in_another_library():
    theirs = pytorch_optimizer.optimizer.psgd.precondition_update_prob_schedule()
    for step in (0, 500, 501, 1500, 4000, 9000):
        close(float(psgd.ANNEALED(step)), float(theirs(step)), 1e-6)


EXTREME = {
    "shampoo": fo.shampoo(0.01, precondition_frequency=2, block_size=6),
    "psgd": fo.psgd_kron(0.01),
    "soap": fo.soap(0.01, precondition_frequency=2, precondition_1d=True),
    "normuon": fo.normuon_with_adamw(0.01, embeddings=False, head=False),
}


@pytest.mark.parametrize("form", ["pure", "adapter"])
@pytest.mark.parametrize("name", EXTREME)
@pytest.mark.parametrize("size", [0.0, 1e-30, 1e20, 1e37])
@pytest.mark.parametrize("at", [0, 3])
@pytest.mark.sampled(3)
def test_one_extreme_gradient_leaves_all_finite_and_training_goes_on(form, name, size, at):
    def gradient(params, t):
        return {key: g * (size if t == at else 1) for key, g in noise(params, t).items()}

    params = random_params({"w": (8, 5), "moe.experts.w": (2, 3, 4), "bias": (4,)}, torch.float32)
    run = Run(form, EXTREME[name], params).step(gradient, 6)
    before, after = dict(run.params)["w"].clone(), run.step(gradient).params
    assert all((after[key] - params[key]).abs().max() < 0.5 for key in params)
    assert not after["w"].equal(before)


def test_psgds_factors_stay_finite_where_the_gradient_stays_zero():
    tx = fo.psgd_kron(0.1, precond_lr=0.5, preconditioner_update_probability=1.0)
    run = Run("step", tx, random_params({"w": (3, 2), "bias": (2,)}, torch.float32))
    run.step(lambda params, t: fo.tree.zeros_like(params), 400).step(noise, 3)
    assert all(w.abs().max() < 5 for w in run.params.values())
