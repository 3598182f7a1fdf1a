"""Loops that would train something else than they say."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import functorch_optim as fo
from functorch_optim import optim

from ..support import IN_PLACE_FORMS, Operations, Run, batch, close, loss_of, network, same

REPEATING = {
    "sam": fo.chain(fo.sam(0.5), fo.sgd(0.1)),
    "search": fo.lbfgs(),
    "sophia": fo.sophia(0.1),
}


def _by_closure(model, optimizer):
    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, batch())).backward()
        return loss

    optimizer.step(closure)


def _by_updater(model, optimizer):
    fo.Updater(model[0], optimizer).apply(loss_of, model, batch())


@pytest.mark.parametrize("name", REPEATING)
@pytest.mark.parametrize("step", [_by_closure, _by_updater])
def test_a_repeated_pass_leaves_the_gradients_of_other_parameters_alone(name, step):
    model, twin = network(), network()
    step(model, fo.Optimizer(model[0].parameters(), REPEATING[name]))
    loss_of(twin, batch()).backward()
    same(model[2].weight.grad, twin[2].weight.grad)


def test_a_second_pass_leaves_the_gradients_of_the_modules_other_parameters_alone():
    model = network()
    optimizer = fo.Optimizer(model[0].parameters(), REPEATING["sam"], module=model)
    loss_of(model, batch()).backward()
    first = model[2].weight.grad.clone()
    with optimizer.second_pass():
        loss_of(model, batch()).backward()
    same(model[2].weight.grad, first)


@pytest.mark.parametrize("name", REPEATING)
@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_closure_that_passes_through_a_scaler_is_refused(name, unscales_first):
    w, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu")
    optimizer = fo.Optimizer([w], REPEATING[name])

    def closure(scale=scaler.scale):
        optimizer.zero_grad()
        scale(loss := w.square().sum()).backward()
        return loss

    closure()
    if unscales_first:
        scaler.unscale_(optimizer)
    with pytest.raises(ValueError, match="would stay scaled"):
        scaler.step(optimizer, closure)
    assert w == 1
    optimizer.step(lambda: closure(lambda loss: loss))
    assert w < 1


def test_sophia_refuses_a_reentrant_checkpoint():
    w, v = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    optimizer = fo.Optimizer([w, v], fo.sophia(0.1))

    def closure():
        optimizer.zero_grad()
        inner = checkpoint(lambda x: x * w * w, v, use_reentrant=True)
        (loss := (inner + v * v).sum()).backward()
        return loss

    with pytest.raises(ValueError, match="use_reentrant=False"):
        optimizer.step(closure)
    same([w, v], [torch.ones(2)] * 2)


@pytest.mark.parametrize(
    "tx",
    [
        fo.schedule_free_sgd(0.1),
        fo.schedule_free_adamw(0.1),
        fo.chain(fo.sgd(0.1), fo.average_weights(0.9)),
        fo.chain(fo.lookahead(fo.sgd(0.1), 2), fo.average_weights(0.9)),
    ],
)
def test_weights_that_are_loaded_in_eval_mode_are_not_pulled_back(tx):
    model = nn.Linear(1, 1, bias=False)
    optimizer = fo.Optimizer(model, tx)
    model.weight.grad = torch.zeros(1, 1)
    for _ in range(3):
        optimizer.step()
    optimizer.eval()
    model.load_state_dict({"weight": torch.full((1, 1), 50.0)})
    optimizer.train()
    optimizer.load_state_dict(optimizer.state_dict())
    for _ in range(5):
        optimizer.step()
    assert model.weight.item() == pytest.approx(50)
    optimizer.eval()
    assert model.weight.item() == pytest.approx(50)


def _with_a_multiple(lr, factor):
    model = nn.Linear(1, 1)
    tx = fo.with_groups(fo.sgd(lr), {"bias": fo.Group(fo.glob("bias"), lr=fo.times(factor))})
    return fo.Optimizer(model, tx)


def _rates(optimizer):
    """What a step applies to the bias and to the weight."""
    params = [group["params"][0] for group in optimizer.param_groups]
    for w in params:
        w.detach().zero_()
        w.grad = -torch.ones_like(w)
    optimizer.step()
    return [w.item() for w in params]


def test_a_multiple_follows_its_tensors_also_in_a_copy():
    tensors = torch.tensor(1.0), torch.tensor(4.0)
    original = _with_a_multiple(*tensors)
    for optimizer, (lr, factor) in [copy.deepcopy((original, tensors)), (original, tensors)]:
        assert _rates(optimizer) == [4, 1]
        lr.fill_(0.5)
        assert _rates(optimizer) == [2, 0.5]
        factor.fill_(2.0)
        assert _rates(optimizer) == [1, 0.5]


@pytest.mark.parametrize("form", IN_PLACE_FORMS)
def test_factors_and_layer_decay_follow_their_tensors_under_a_schedule(form):
    factor, decay = torch.tensor(2.0), torch.tensor(0.5)
    tx = fo.sgd(fo.constant_schedule(1.0))
    tx = fo.with_groups(tx, {"h": fo.Group(fo.glob("h.*"), lr=fo.times(factor))})
    tx = fo.with_layer_decay(tx, decay, embeddings=fo.glob("embed"), blocks=r"h\.(\d)")
    params = {"embed": torch.zeros(1), "h.0": torch.zeros(1)}
    run = Run(form, tx, params).step(lambda w, t: fo.tree.full_like(w, -1))
    factor.fill_(8.0)
    decay.fill_(0.25)
    run.step(lambda w, t: fo.tree.full_like(w, -1))
    assert run.params == {"embed": 0.5**2 + 0.25**2, "h.0": 2 * 0.5 + 8 * 0.25}


def test_a_scheduler_takes_a_multiple_over():
    optimizer = _with_a_multiple(torch.tensor(1.0), 4)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda t: 0.25**t, lambda t: 0.5**t])
    assert _rates(optimizer) == [4, 1]
    scheduler.step()
    assert _rates(optimizer) == [1, 0.5]


@pytest.mark.parametrize(
    "build",
    [
        lambda x: optim.Adam(network().parameters(), betas=(x / 2, x)),
        lambda x: fo.Optimizer([{"params": network().parameters(), "eps": -x}], fo.adam()),
        lambda x: fo.sgd({"w": -x}),
        lambda x: fo.times(-x),
        lambda x: fo.linear_schedule(x * torch.nan, 0.0, 9),
        lambda x: fo.adagrad(initial_accumulator_value=-x.requires_grad_()),
    ],
)
def test_a_tensor_out_of_range_is_refused(build):
    with pytest.raises(ValueError, match="must be in"):
        build(torch.tensor(1.5))


def test_an_infinite_weight_stays_under_decay_as_in_torch():
    for form in ("pure", *IN_PLACE_FORMS):
        params = {"w": torch.tensor([-torch.inf, 1.0])}
        tx = fo.nadam(weight_decay=0.1, decoupled_weight_decay=True)
        run = Run(form, tx, params).step(lambda w, t: {"w": torch.zeros(2)}, 2)
        close(run.params["w"], torch.tensor([-torch.inf, (1 - 2e-4) ** 2]), 1e-6)


def _nan(params, t):
    return {"w": torch.full((2,), torch.nan)}


GATES = pytest.mark.parametrize("gate", [fo.skip_spikes, fo.apply_if_finite])


@GATES
@pytest.mark.parametrize("form", IN_PLACE_FORMS)
def test_a_run_whose_every_step_is_skipped_comes_to_an_end(gate, form):
    run = Run(form, gate(fo.adamw()), {"w": torch.ones(2)}).step(times=7).step(_nan, 100)
    with pytest.raises(FloatingPointError, match=r"has skipped the last 1\d\d steps"):
        run.step(_nan, 100)
    assert run.params["w"].isfinite().all()


@GATES
def test_a_run_that_skips_most_steps_goes_on_and_is_seldom_read(gate):
    run = Run("adapter", gate(fo.sgd()), {"w": torch.ones(2)})
    for _ in range(3):
        run.step(_nan, 95).step(lambda w, t: {"w": torch.ones(2)})
    assert run.metrics()["skipped_steps"] == 285
    with Operations() as seen:
        run.step(_nan, 50)
    assert seen.names.count("stack") % 50 == 1
