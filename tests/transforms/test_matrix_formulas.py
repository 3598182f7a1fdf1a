"""SOAP, GaLore, ADOPT, cautious and schedule-free SGD, against other code and their papers."""

import numpy as np
import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch import nn

import functorch_optim as fo

from ..support import (
    COMPILED_ADAPTER,
    EAGER_FORMS,
    Run,
    close,
    random_params,
    same,
    torch_trained,
    trained,
)

every_form = pytest.mark.parametrize("form", EAGER_FORMS)


def noise(params, t):
    shapes = {name: w.shape for name, w in params.items()}
    return random_params(shapes, next(iter(params.values())).dtype, seed=t + 1)


def soap_by_paper(grads, betas, shampoo_beta, frequency, eps=1e-8):
    """Algorithms 3 and 4 of the paper, whose momentum is not rotated. It sums the directions."""
    (b1, b2), first, total = betas, grads[0], 0
    grams = [(1 - shampoo_beta) * g @ g.T for g in (first, first.T)]
    bases = [np.linalg.eigh(gram)[1][:, ::-1] for gram in grams]
    m, v = np.zeros_like(first), np.zeros_like(first)
    for t, g in enumerate(grads[1:], start=1):
        left, right = bases
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * (left.T @ g @ right) ** 2
        ratio = left.T @ m @ right / (np.sqrt(v) + eps) * np.sqrt(1 - b2**t) / (1 - b1**t)
        total += left @ ratio @ right.T
        for axis, own in enumerate((g, g.T)):
            grams[axis] = shampoo_beta * grams[axis] + (1 - shampoo_beta) * own @ own.T
            if t % frequency == 0:
                order = np.argsort(-np.diag(bases[axis].T @ grams[axis] @ bases[axis]))
                v = v.take(order, axis)
                bases[axis] = np.linalg.qr(grams[axis] @ bases[axis][:, order])[0]
    return torch.from_numpy(total)


@every_form
def test_soap_matches_its_paper(form):
    # With sides that differ by at most 1, the first eigenbases are unique.
    params = random_params({"square": (6, 6), "tall": (5, 4), "wide": (3, 4)})
    tx = fo.soap(0.1, betas=(0.8, 0.9), shampoo_beta=0.7, precondition_frequency=3, weight_decay=0)
    ours = trained(form, tx, params, 14, noise)
    for name, w in params.items():
        grads = [noise(params, t)[name].numpy() for t in range(14)]
        close(ours[name], w - 0.1 * soap_by_paper(grads, (0.8, 0.9), 0.7, 3))


@pytest.mark.parametrize("precondition_1d", [False, True])
def test_soap_matches_another_library_on_a_whole_model(precondition_1d):
    shapes = {"conv": (4, 3, 2, 2), "embed": (30, 5), "square": (6, 6), "bias": (2,), "long": (20,)}
    params, options = random_params(shapes), {"betas": (0.9, 0.8), "weight_decay": 0.0}
    options |= {"precondition_frequency": 4, "precondition_1d": precondition_1d}

    def theirs(named):
        return pytorch_optimizer.SOAP(named.values(), max_precondition_dim=10, **options)

    ours = trained("adapter", fo.soap(max_precond_dim=10, **options), params, 14, noise)
    close(ours, torch_trained(theirs, params, 14, noise), 1e-7)  # its QR is in float32


@every_form
def test_galore_matches_its_paper(form):
    params = random_params({"wide": (4, 9), "tall": (9, 5), "thin": (7, 2), "bias": (5,)})
    ours = trained(form, fo.galore(0.1, rank=3, update_proj_gap=4, scale=0.5), params, 10, noise)
    for name, w in params.items():
        m = v = 0
        for t in range(1, 11):
            g = noise(params, t - 1)[name]
            if g.ndim == 1:
                left, right, g, scale = (
                    torch.eye(5).double(),
                    torch.ones(1, 1).double(),
                    g[:, None],
                    1,
                )
            elif t % 4 == 1:
                (u, _, vh), (rows, columns) = torch.linalg.svd(g, full_matrices=False), g.shape
                left = u[:, :3] if rows < columns else torch.eye(rows).double()
                right, scale = torch.eye(columns).double() if rows < columns else vh[:3].T, 0.5
            low = left.T @ g @ right
            m, v = 0.9 * m + 0.1 * low, 0.999 * v + 0.001 * low**2
            ratio = m / (v.sqrt() + 1e-6) * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t)
            w = w - 0.1 * scale * (left @ ratio @ right.T).view_as(w)
        close(ours[name], w)


def test_galore_matches_another_library():
    params = random_params({"wide": (4, 9), "tall": (9, 5), "square": (6, 6)}, torch.float32)
    options = {"rank": 3, "update_proj_gap": 200, "scale": 0.25}

    def theirs(named):
        group = {"params": list(named.values()), "projection_type": "std", **options}
        return pytorch_optimizer.GaLore([group], lr=0.1)

    ours = trained("adapter", fo.galore(0.1, **options), params, 8, noise)
    close(ours, torch_trained(theirs, params, 8, noise), 1e-5)


@every_form
@pytest.mark.parametrize("clip", [True, False])
def test_adopt_matches_its_paper(form, clip):
    params = random_params({"w": (70,)})
    ours = trained(form, fo.adopt(0.1, betas=(0.8, 0.9), eps=0.2, clip=clip), params, 12, noise)
    w, m, v = params["w"], 0, noise(params, 0)["w"] ** 2
    for t in range(1, 12):
        g, bound = noise(params, t)["w"], t**0.25 if clip else torch.inf
        m = 0.8 * m + 0.2 * (g / v.sqrt().clamp(min=0.2)).clamp(-bound, bound)
        w, v = w - 0.1 * m, 0.9 * v + 0.1 * g**2
    close(ours["w"], w)


@every_form
@pytest.mark.parametrize("warmup_steps", [0, 4])
def test_schedule_free_sgd_matches_its_authors(form, warmup_steps):
    options = {"momentum": 0.8, "weight_decay": 0.1, "warmup_steps": warmup_steps}
    params, tx = random_params(), fo.schedule_free_sgd(0.3, **options)
    named = {name: nn.Parameter(w.clone()) for name, w in params.items()}
    theirs = schedulefree.SGDScheduleFree(named.values(), 0.3, **options)
    theirs.train()
    for t in range(9):
        for name, grad in noise(params, t).items():
            named[name].grad = grad
        theirs.step()
    run = Run(form, tx, params).step(noise, 9)
    close(run.params, fo.detach(named))
    theirs.eval()
    if form == "adapter":
        run.optimizer.eval()
    close(run.params if form == "adapter" else fo.eval_params(tx, run.state, run.params), named)


@every_form
@pytest.mark.usefixtures("unpacked")
def test_cautious_adamw_matches_its_paper(form):
    params = random_params({"small": (5,), "sliced": (50, 41), "gain": ()})
    rest = fo.add_decayed_weights(0.1), fo.scale_by_learning_rate(0.05)
    ours = trained(form, fo.chain(fo.cautious(fo.scale_by_adam()), *rest), params, 8, noise)
    for name, w in params.items():
        m = v = 0
        for t in range(1, 9):
            g = noise(params, t - 1)[name]
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            u = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-8)
            agrees = (u * g > 0).double()
            w = w - 0.05 * (u * agrees / agrees.mean().clamp(min=1e-3) + 0.1 * w)
        close(ours[name], w)


def test_cautious_divides_by_at_least_a_thousandth():
    tx, first = fo.cautious(fo.trace(0.9)), torch.full((4000,), -10.0)
    first[0] = 0
    state = tx.update(first, tx.init(first))[1]
    updates = tx.update(torch.ones(4000), state)[0]
    assert float(updates[0]) == pytest.approx(1000) and not updates[1:].any()


@pytest.mark.parametrize("inner", [fo.adamw(), fo.scale(-1.0), fo.sgd(maximize=True)])
def test_cautious_refuses_what_negates(inner):
    with pytest.raises(ValueError, match="only the elements that climb"):
        fo.cautious(inner)


DECOMPOSING = {
    "soap": fo.soap(precondition_frequency=4, precondition_1d=True),
    "galore": fo.galore(rank=2, update_proj_gap=4),
    "shampoo": fo.shampoo(precondition_frequency=4),
    "psgd": fo.psgd_kron(preconditioner_update_probability=0.25),
}


@every_form
@pytest.mark.parametrize("name", DECOMPOSING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.sampled(3)
def test_zero_and_rank_one_gradients_give_no_nan(form, name, dtype):
    def gradient(params, t):
        return {key: torch.full_like(w, float(t > 5 or key == "a")) for key, w in params.items()}

    params = random_params({"a": (8, 5), "b": (5, 8), "c": (4,), "empty": (0, 3)}, dtype)
    run = Run(form, DECOMPOSING[name], params).step(gradient, 14)
    assert all(w.isfinite().all() for w in run.params.values())


@every_form
@pytest.mark.parametrize("name", DECOMPOSING)
def test_a_resume_between_two_decompositions_is_exact(form, name):
    params = random_params({"a": (8, 5), "b": (5, 8), "c": (4,)}, torch.float32)
    run = Run(form, DECOMPOSING[name], params).step(times=6)
    same(run.resumed().step(times=7).params, run.step(times=7).params)


@pytest.mark.parametrize("name", ["soap", "galore", "shampoo"])  # PSGD's probes go by the calls.
def test_a_nan_reaches_the_weights_or_is_skipped_but_raises_nowhere(name):
    def gradient(params, t):
        return {key: g * (torch.nan if t == 0 else 1) for key, g in noise(params, t).items()}

    params, tx = random_params({"a": (4, 4)}), DECOMPOSING[name]
    assert trained("step", tx, params, 2, gradient)["a"].isnan().all()
    expected = trained("pure", tx, params, 5, lambda params, t: noise(params, t + 1))
    same(trained("step", fo.apply_if_finite(tx), params, 6, gradient), expected)


@pytest.mark.parametrize("form", [*EAGER_FORMS, COMPILED_ADAPTER])
@pytest.mark.parametrize(
    ("name", "function", "steps"),
    [
        ("soap", "eigh", [0, 0]),
        ("soap", "qr", [4, 4, 8, 8]),
        ("galore", "svd", [0, 4, 8]),
        ("shampoo", "eigh", [3, 3, 7, 7]),
    ],
)
@pytest.mark.parametrize("every_k", [1, 2])
def test_it_decomposes_only_on_the_steps_that_need_it(
    monkeypatch, form, name, function, steps, every_k
):
    run = Run(form, fo.multi_steps(DECOMPOSING[name], every_k), random_params({"a": (4, 4)}))
    real, calls = getattr(torch.linalg, function), []

    def counted(x, **options):
        calls.extend([] if x.is_meta else [run.t // every_k])
        return real(x, **options)

    monkeypatch.setattr(torch.linalg, function, counted)
    run.step(times=10 * every_k)
    assert calls == steps
