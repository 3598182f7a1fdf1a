"""DP-SGD, against a loop over the examples and against Optax."""

import copy

import optax
import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap

import functorch_optim as fo

from ..support import batch, close, loss_of, network, same, weights
from .test_against_optax import PARAMS, _to_jax, _to_torch

aggregate = fo.differentially_private_aggregate


def test_without_noise_it_is_optaxs():
    sizes = torch.tensor([1e-3, 0.0, 1.0, 50.0], dtype=torch.float64)
    examples = {
        k: torch.stack([(w + i).sin() * s for i, s in enumerate(sizes)]) for k, w in PARAMS.items()
    }
    ours, theirs = (
        aggregate(0.7, 0.0, 0),
        optax.contrib.differentially_private_aggregate(0.7, 0.0, 0),
    )
    expected = theirs.update(_to_jax(examples), theirs.init(None))[0]
    close(ours.update(examples, ours.init(PARAMS), PARAMS)[0], _to_torch(expected))


def test_a_model_trains_as_by_a_loop_over_its_examples():
    model = network()
    model[0].bias.requires_grad_(False)
    twin, options = copy.deepcopy(model), {"l2_norm_clip": 1.5, "batch_size": 10, "momentum": 0.9}
    optimizer = fo.Optimizer(model, fo.dpsgd(0.1, noise_multiplier=0, seed=0, **options))
    trained = [param for param in twin.parameters() if param.requires_grad]
    reference = torch.optim.SGD(trained, 0.1, momentum=0.9)

    def loss(params, x, y):
        return nn.functional.mse_loss(functional_call(model, params, x), y)

    for t in range(3):
        params = fo.detach(dict(model.named_parameters()))
        optimizer.step(per_example_grads=vmap(grad(loss), (None, 0, 0))(params, *batch(t)))
        reference.zero_grad()
        for example in zip(*batch(t), strict=True):
            grads = torch.autograd.grad(loss_of(twin, example), trained)
            factor = min(1, 1.5 / float(torch.cat([g.flatten() for g in grads]).norm())) / 10
            for param, own in zip(trained, grads, strict=True):
                param.grad = own * factor + (0 if param.grad is None else param.grad)
        reference.step()
    close(weights(model), weights(twin))


@pytest.mark.parametrize("count", [0, 4])
def test_the_noise_is_gaussian_and_new_for_each_leaf_step_and_seed(count):
    params = dict.fromkeys("ab", torch.zeros(50_000, dtype=torch.float64))
    examples, draws = {key: w.expand(count, -1) for key, w in params.items()}, []
    for seed in range(2):
        tx = aggregate(3.0, 2.0, seed, batch_size=None if count else 4)
        state = tx.init(params)
        for _ in range(2):
            updates, state = tx.update(examples, state, params)
            draws += [noise / (3.0 * 2.0 / 4) for noise in updates.values()]
    draws = torch.stack(draws)
    close(draws @ draws.T / 50_000, torch.eye(8, dtype=torch.float64), 0.02)
    uniform = torch.special.ndtr(draws.flatten().sort().values)
    assert (uniform - torch.linspace(0, 1, len(uniform))).abs().max() < 0.004


def test_what_would_not_be_private_is_refused():
    model, tx = network(), aggregate(1.0, 1.0, 0)
    optimizer, before = fo.Optimizer(model, fo.chain(tx, fo.sgd())), weights(model)
    loss_of(model, batch()).backward()
    summed = {name: param.grad for name, param in model.named_parameters()}
    for call, message in [
        (optimizer.step, "per_example_grads="),
        (lambda: optimizer.step(per_example_grads=summed), "first axis"),
        (lambda: optimizer.step(per_example_grads={}), "lacks '0.weight'"),
        (lambda: tx.update(PARAMS, tx.init(PARAMS), PARAMS), "first axis"),
        (lambda: tx.update(PARAMS, tx.init(PARAMS)), "needs the params"),
        (lambda: fo.chain(fo.clip(1.0), tx), "Begin the chain"),
        (lambda: fo.multi_steps(tx, 2), "Begin the chain"),
        (lambda: fo.chain(tx, fo.sam()), "second gradient"),
        (lambda: fo.masked(tx, fo.glob("conv")).init(PARAMS), "all trained"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    same(weights(model), before)


def test_a_leaf_without_gradients_gets_the_noise_of_one_with_zeros():
    tx = fo.dpsgd(1.0, l2_norm_clip=1.0, noise_multiplier=1.0, seed=0)
    params = {"used": torch.zeros(3), "unused": torch.zeros(5)}
    grads = {"used": torch.ones(2, 3), "unused": None}
    expected = tx.update({**grads, "unused": torch.zeros(2, 5)}, tx.init(params), params)[0]
    assert expected["unused"].all()
    same(tx.update(grads, tx.init(params), params)[0], expected)
    named = {name: nn.Parameter(w) for name, w in params.items()}
    fo.Optimizer(named.items(), tx).step(per_example_grads=grads)
    same(params, expected)


def test_the_advice_for_accumulating_gives_the_noise_of_one_batch():
    with pytest.raises(ValueError, match=r"divide noise_multiplier by sqrt\(k\)"):
        fo.multi_steps(fo.dpsgd(1.0, l2_norm_clip=1.0, noise_multiplier=3.0, seed=0), 4)
    tx = fo.chain(aggregate(1.0, 3.0 / 4**0.5, seed=0), fo.multi_steps(fo.sgd(1.0), 4))
    state = tx.init(w := torch.zeros(20_000))
    for _ in range(4):
        update, state = tx.update(torch.zeros(5, len(w)), state, w)
    assert float(update.std()) == pytest.approx(3.0 / 20, rel=0.02)
