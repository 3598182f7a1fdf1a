"""DP-SGD, against a loop over the examples and against Optax."""

import copy
import pickle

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
        (lambda: fo.chain(fo.multi_steps(fo.identity(), 2), tx), "Begin the chain"),
        (lambda: aggregate(1.0, 1.0), "needs batch_size="),
        (lambda: fo.chain(secure(), fo.multi_steps(fo.sgd(), 2)), "a whole batch's noise"),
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


def secure(noise_multiplier=1.0, batch_size=1):
    return aggregate(1.0, noise_multiplier, batch_size=batch_size)


def noise_of(tx, examples):
    w = examples.new_zeros(examples.shape[1:])
    return tx.update(examples, tx.init(w), w)[0]


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("parts", [(4,), (2, 2)])
def test_micro_batches_together_get_the_sum_and_the_noise_of_one_batch(seed, parts):
    tx = fo.dpsgd(1.0, l2_norm_clip=1.0, noise_multiplier=3.0, seed=seed, batch_size=20)
    for i, k in enumerate(parts):
        tx = fo.named(f"level{i}", fo.multi_steps(tx, k))
    state = tx.init(w := torch.zeros(200_000))
    for _ in range(4):
        update, state = tx.update(torch.ones(5, len(w)), state, w)
    assert float(update.std()) == pytest.approx(3.0 / 20, rel=0.02)
    assert float(update.mean()) == pytest.approx(-(len(w) ** -0.5), abs=6 * 0.15 * len(w) ** -0.5)
    silent = fo.multi_steps(fo.chain(secure(0.0, batch_size=4), fo.sgd(1.0)), 2)
    examples = torch.randn(4, 3)
    state = silent.update(examples[:1], silent.init(w := torch.zeros(3)), w)[1]
    close(silent.update(examples[1:], state, w)[0], -noise_of(secure(0.0, 4), examples), 1e-6)


def test_a_seeded_stage_before_the_accumulation_adds_its_noise_to_each_part():
    tx = fo.chain(aggregate(1.0, 3.0 / 4**0.5, seed=0), fo.multi_steps(fo.sgd(1.0), 4))
    state = tx.init(w := torch.zeros(20_000))
    for _ in range(4):
        update, state = tx.update(torch.zeros(5, len(w)), state, w)
    assert float(update.std()) == pytest.approx(3.0 / 20, rel=0.02)


def test_a_part_of_a_private_batch_is_never_saved():
    tx, w = fo.multi_steps(fo.chain(secure(), fo.sgd()), 2), torch.zeros(3)
    optimizer = fo.Optimizer([("w", w.clone().requires_grad_())], tx)
    optimizer.step(per_example_grads={"w": torch.ones(1, 3)})
    state = tx.update(torch.ones(1, 3), tx.init(w), w)[1]
    for save in (
        optimizer.state_dict,
        lambda: pickle.dumps(optimizer),
        lambda: fo.state_dict(tx, state),
    ):
        with pytest.raises(ValueError, match="only a part of the noise"):
            save()
    optimizer.step(per_example_grads={"w": torch.ones(1, 3)})
    assert not optimizer.state_dict()["state"][0]["accumulated"].any()


def test_secure_noise_is_stored_nowhere_and_is_never_repeated():
    tx, zeros = secure(), torch.zeros(1, 64)
    assert tx.init(zeros[0]) == {}
    compiled = torch.compile(lambda x: noise_of(tx, x), backend="aot_eager", fullgraph=True)
    draws = list(torch.func.vmap(lambda x: noise_of(tx, x))(torch.zeros(2, 1, 64)))
    draws += torch.func.vmap(lambda size: noise_of(secure(size), zeros))(torch.ones(2))
    for _ in range(2):
        torch.manual_seed(0)
        optimizer = fo.Optimizer([("w", w := torch.zeros(64))], fo.chain(tx, fo.sgd(1.0)))
        w.requires_grad_()  # A parameter may be unfrozen, although it never gets a `.grad`.
        optimizer.step(per_example_grads={"w": zeros})
        draws += [noise_of(tx, zeros), compiled(zeros), -w.detach()]
    assert len({tuple(draw.tolist()) for draw in draws}) == len(draws) == 10


def test_secure_noise_is_gaussian():
    """Each bound is passed by chance less than once in a billion runs."""
    draws = noise_of(secure(2.0), torch.zeros(1, 1_000_000, dtype=torch.float64)) / 2
    places = (torch.arange(len(draws)) + 0.5) / len(draws)
    assert (torch.special.ndtr(draws.sort().values) - places).abs().max() < 3.5e-3
    assert abs(draws.pow(4).mean() - 3) < 0.07 and draws.abs().max() > 4


def test_secure_noise_reaches_far_into_the_tails(monkeypatch):
    monkeypatch.setattr("secrets.token_bytes", bytes)
    assert noise_of(secure(), torch.zeros(1, 1)).abs() > 9


def test_the_last_digits_of_a_private_sum_do_not_depend_on_the_sum():
    examples = torch.linspace(-0.01, 0.01, 1000, dtype=torch.float64)[None]
    assert not (noise_of(secure(), examples) * 2**24).frac().any()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("seed", [None, 0])
def test_an_example_that_is_not_finite_counts_as_zero(bad, seed):
    tx, examples = aggregate(1.0, 0.0, seed, batch_size=3), torch.randn(3, 2, 4)
    examples[0, 0, 0] = bad
    params = {"a": torch.zeros(4), "b": torch.zeros(4)}
    updates = [
        tx.update(dict(zip(params, x.unbind(1), strict=True)), tx.init(params), params)[0]
        for x in (examples, examples[1:])
    ]
    close(*updates, 1e-6)


def test_secure_noise_does_not_show_the_number_of_examples():
    for count in (0, 3, 5):
        noise = noise_of(secure(batch_size=4), torch.zeros(count, 200_000))
        assert float(noise.std()) == pytest.approx(0.25, rel=0.02)
