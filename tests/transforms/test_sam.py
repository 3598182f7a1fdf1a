"""The SAM family against its papers' formulas, and what happens when a second pass fails."""

import pytest
import torch

import functorch_optim as fo

from ..support import (
    COMPILED_ADAPTER,
    COMPILED_STEP,
    EAGER_FORMS,
    LARGE,
    Run,
    cloned,
    close,
    headline,
    random_params,
    same,
    trained,
    wavy,
)

PARAMS = random_params(
    {"a.weight": (5, 3), "a.bias": (5,), "norm.weight": (5,), "big.weight": LARGE}
)


def _dot(a, b):
    return sum((a[key] * b[key]).sum() for key in a)


def _by_formula(stretch, rho=0.3, every=1, alpha=0.0):
    params = PARAMS
    for t in range(6):
        used = first = wavy(params, t)
        if t % every == 0:
            scaled = {k: stretch(k, w) * first[k] for k, w in params.items()}
            norm = _dot(scaled, scaled).sqrt() + 1e-9
            second = wavy(
                {k: w + rho * stretch(k, w) * scaled[k] / norm for k, w in params.items()}, t
            )
            along = _dot(first, second) / _dot(second, second)
            used = {k: g - alpha * (first[k] - along * g) for k, g in second.items()}
        params = {k: w - 0.1 * used[k] for k, w in params.items()}
    return params


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize(
    ("stage", "formula"),
    [
        (fo.sam(0.3), {"stretch": lambda k, w: 1}),
        (fo.sam(0.3, adaptive=True), {"stretch": lambda k, w: w.abs()}),
        (fo.sam(0.3, mask=fo.glob("norm.*")), {"stretch": lambda k, w: k.startswith("norm")}),
        (fo.sam(0.3, every=4), {"stretch": lambda k, w: 1, "every": 4}),
        (fo.asam(0.3, eta=0.2), {"stretch": lambda k, w: 1 if "bias" in k else w.abs() + 0.2}),
        (fo.gsam(0.3, alpha=0.4), {"stretch": lambda k, w: 1, "alpha": 0.4}),
    ],
    ids=["plain", "adaptive", "masked", "every", "asam", "gsam"],
)
def test_it_matches_the_papers_formula(form, stage, formula):
    close(trained(form, fo.chain(stage, fo.sgd(0.1)), PARAMS), _by_formula(**formula))


@pytest.mark.parametrize("form", EAGER_FORMS)
def test_stages_before_sam_shape_both_gradients_but_keep_state_from_the_second(form):
    params, buffer = PARAMS, dict.fromkeys(PARAMS, 0.0)
    for t in range(6):
        first = {k: 0.5 * buffer[k] + g.clamp(-0.2, 0.2) for k, g in wavy(params, t).items()}
        norm = _dot(first, first).sqrt() + 1e-9
        second = wavy({k: w + 30 * first[k] / norm for k, w in params.items()}, t)
        buffer = {k: 0.5 * buffer[k] + g.clamp(-0.2, 0.2) for k, g in second.items()}
        params = {k: w - 0.1 * buffer[k] for k, w in params.items()}
    tx = fo.chain(fo.clip(0.2), fo.trace(0.5), fo.sam(30.0), fo.scale_by_learning_rate(0.1))
    close(trained(form, tx, PARAMS), params)


@pytest.mark.parametrize("form", ["step", "adapter"])
def test_periodic_sam_makes_no_second_pass_in_between(form):
    calls = []
    tx = fo.chain(fo.sam(every=3), fo.sgd(0.1))
    trained(form, tx, PARAMS, 7, lambda params, t: calls.append(t) or wavy(params, t))
    assert calls == [0, 0, 1, 2, 3, 3, 4, 5, 6, 6]


def test_without_a_second_gradient_nothing_changes():
    tx, params = headline(), cloned(PARAMS)
    state = tx.init(params)
    for step in (tx.update, fo.make_step(tx)):
        with pytest.raises(ValueError, match="grad_fn="):
            step(wavy(params, 0), state, params)
        same((params, state), (PARAMS, tx.init(PARAMS)))


@pytest.mark.parametrize("form", ["step", "adapter", COMPILED_STEP, COMPILED_ADAPTER])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.usefixtures("separate_kernels")
def test_an_interrupted_second_pass_leaves_the_weights_bit_for_bit(form, error):
    params = {k: w.float() for k, w in PARAMS.items()}
    run = Run(form, headline(), params).step()
    before, seen = (cloned(run.params), run.checkpoint()["state"]), []

    def failing(weights, t):
        seen.append(cloned(weights))
        if len(seen) == 2:
            raise error
        return wavy(weights, t)

    with pytest.raises(error):
        run.step(failing)
    assert not any(torch.equal(seen[0][key], seen[1][key]) for key in params)
    same((run.params, run.checkpoint()["state"]), before)
    same(run.step().params, trained(form, headline(), params, 2))


@pytest.mark.parametrize("form", ["pure", "step"])
def test_a_gradient_may_be_the_parameter_itself(form):
    moved = trained(
        form, fo.chain(fo.sam(1.0), fo.sgd(0.1)), {"w": torch.tensor([3.0, 4.0])}, 1, lambda w, t: w
    )
    close(moved["w"], torch.tensor([2.64, 3.52]), 1e-6)


@pytest.mark.parametrize("form", EAGER_FORMS)
@pytest.mark.parametrize("ascent", [fo.sam, fo.asam, fo.gsam])
def test_late_sam_makes_no_second_pass_before_its_start(form, ascent):
    calls = []
    run = Run(form, fo.chain(ascent(0.3, start=2), fo.sgd(0.1)), PARAMS)
    run.step(lambda params, t: calls.append(t) or wavy(params, t), times=4)
    late = Run("pure", fo.chain(ascent(0.3), fo.sgd(0.1)), trained("pure", fo.sgd(0.1), PARAMS, 2))
    late.t = 2
    close(run.params, late.step(times=2).params)
    assert calls == [0, 1, 2, 2, 3, 3]


def test_before_its_start_sam_needs_no_closure_and_under_vmap_it_selects():
    tx = fo.chain(fo.sam(1.0, start=1, every=2), fo.sgd(1.0))
    w = torch.nn.Parameter(torch.ones(1))
    optimizer, w.grad = fo.Optimizer([w], tx), torch.ones(1)
    optimizer.step()
    with pytest.raises(ValueError, match="second gradient"):
        optimizer.step()

    def update(count):
        return tx.update(
            w.grad, {"count": count, "metrics/lr": count * 0.0}, w.grad, grad_fn=lambda w: w
        )[0]

    close(torch.func.vmap(update)(torch.arange(4))[:, 0], -torch.tensor([1.0, 2, 1, 2]), 1e-6)
