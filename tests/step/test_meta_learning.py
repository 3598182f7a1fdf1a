"""Gradients through `update`, sweeps under `vmap`, and memory in functional loops."""

import gc

import optree
import pytest
import torch

import functorch_optim as fo

from ..catalogue import NAMES, OPTIMIZERS, decomposes, runnable
from ..support import batch, close, loss_of, network, random_params, wavy


def _unrolled(tx, params, steps=3, gradient=wavy):
    state = tx.init(params)
    for t in range(steps):
        updates, state = tx.update(
            gradient(params, t), state, params, grad_fn=lambda w, t=t: gradient(w, t)
        )
        params = fo.apply_updates(params, updates)
    return params


def _check_against_finite_differences(function, *inputs):
    inputs = [torch.as_tensor(x, dtype=torch.float64).requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(function, inputs, atol=1e-7, rtol=1e-5, fast_mode=True)


def test_gradients_reach_every_hyperparameter_of_the_headline_chain():
    def final(w, lr, beta1, beta2, decay, bound, rho, factor):
        tx = fo.chain(
            fo.clip_by_global_norm(bound),
            fo.sam(rho),
            fo.adamw(lr, betas=(beta1, beta2), eps=0.1, weight_decay=decay),
        )
        tx = fo.with_groups(tx, {"b": fo.Group(fo.glob("b"), lr=fo.times(factor))})
        return torch.cat(list(_unrolled(tx, {"a": w[:2], "b": w[2:]}).values()))

    inputs = [
        torch.tensor(x, dtype=torch.float64, requires_grad=True)
        for x in ([0.3, -1.0, 2.0], 0.1, 0.8, 0.9, 0.1, 0.5, 0.2, 2.0)
    ]
    assert torch.autograd.gradcheck(final, inputs, atol=1e-7, rtol=1e-5)
    assert all(
        grad.abs().min() > 1e-6 for grad in torch.autograd.grad(final(*inputs).sum(), inputs)
    )


@pytest.mark.parametrize("build", [fo.soap, fo.galore])
def test_gradients_are_exact_where_a_decomposition_does_not_depend_on_them(build):
    def final(w, lr, beta1):
        tx = build(lr, betas=(beta1, 0.9), weight_decay=0.1)
        return _unrolled(tx, {"w": w}, 4, lambda _, t: random_params({"w": (3, 3)}, seed=t))["w"]

    _check_against_finite_differences(final, torch.randn(3, 3), 0.05, 0.8)


@pytest.mark.parametrize("name", [name for name in NAMES if not decomposes(name)])
@pytest.mark.sampled(4)
def test_gradients_to_the_first_weights_and_the_rate(name):
    def final(weight, bias, lr):
        tx = runnable(name, **({"lr": lr} if name in OPTIMIZERS else {}))
        return tuple(
            _unrolled(
                tx, {"0.weight": weight, "0.bias": bias}, 7 if "radam" in name else 3
            ).values()
        )

    _check_against_finite_differences(
        final, *random_params({"w": (3, 2), "b": (3,)}).values(), 0.05
    )


def test_gradients_reach_a_schedules_values():
    def final(peak):
        return _unrolled(
            fo.adam(fo.warmup_cosine_decay_schedule(0.0, peak, 2, 6)), random_params(), 5
        )["gain"]

    _check_against_finite_differences(final, 0.1)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("zeroed", [[0.0, 1.0], [0.0, 0.0]], ids=["some", "all"])
@pytest.mark.sampled(3)
def test_meta_gradients_are_finite_where_a_gradient_is_exactly_zero(name, zeroed):
    def loss(params, lr):
        tx = runnable(name, **({"lr": lr} if name in OPTIMIZERS else {}))
        final = _unrolled(
            tx, params, gradient=lambda w, t: {k: x * torch.tensor(zeroed) for k, x in w.items()}
        )
        return sum(w.square().sum() for w in final.values())

    params = random_params({"0.weight": (3, 2), "0.bias": (2,)}, torch.float32)
    grads = torch.func.grad(loss, (0, 1))(params, torch.tensor(0.1))
    assert all(grad.isfinite().all() for grad in optree.tree_leaves(grads))


def test_a_skipped_step_keeps_meta_gradients_finite():
    def loss(lr):
        return _unrolled(
            fo.apply_if_finite(fo.adam(lr)),
            random_params(),
            gradient=lambda w, t: {
                k: g + (torch.inf if t == 1 else 0) for k, g in wavy(w, t).items()
            },
        )["gain"]

    _check_against_finite_differences(loss, 0.1)


def test_a_vmapped_sweep_equals_separate_runs():
    params = random_params()

    def run(lr):
        return _unrolled(fo.chain(fo.clip_by_global_norm(0.5), fo.adamw(lr)), params, 10)

    rates = [0.001, 0.03, 0.5]
    swept = torch.func.vmap(run)(torch.tensor(rates, dtype=torch.float64))
    close(swept, optree.tree_map(lambda *leaves: torch.stack(leaves), *map(run, rates)))


def test_detach_truncates_an_unrolled_loop():
    lr, params = torch.tensor(0.1, requires_grad=True), random_params()
    updates, state = fo.lars(lr).update(params, fo.lars(lr).init(params), params)
    attached = fo.apply_updates(params, updates), state
    assert attached[1]["momentum_buffer"]["gain"].requires_grad
    assert not any(leaf.requires_grad for leaf in optree.tree_leaves(fo.detach(attached)))


@pytest.mark.slow
def test_a_functional_loop_holds_flat_memory():
    model, tx = network(), fo.chain(fo.clip_by_global_norm(1.0), fo.sam(), fo.adamw())
    grad_fn = torch.func.grad(
        lambda w: loss_of(lambda x: torch.func.functional_call(model, w, x), batch())
    )
    params = fo.detach(dict(model.named_parameters()))
    state, alive = tx.init(params), []
    for t in range(200):
        updates, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        params = fo.apply_updates(params, updates)
        if t in (20, 199):
            gc.collect()
            alive.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
    assert alive[1] <= alive[0]
    # A graph would hold memory that Python's collector cannot see.
    assert all(leaf.grad_fn is None for leaf in optree.tree_leaves((params, state)))
