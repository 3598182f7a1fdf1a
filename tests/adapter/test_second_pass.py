"""SAM in classic loops: closures, `second_pass()`, randomness, buffers and autocast."""

import contextlib
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import functorch_optim as fo

from ..support import (
    batch,
    cloned,
    close,
    headline,
    loss_of,
    network,
    plain_sam_step,
    same,
    snapshot,
    train,
    weights,
)

SAM_SGD = fo.chain(fo.sam(0.05), fo.sgd(0.1))


def _step(style, optimizer, backward):
    def closure():
        optimizer.zero_grad()
        return backward()

    if style == "closure":
        return optimizer.step(closure)
    with optimizer.first_pass():
        closure()
    with optimizer.second_pass():
        backward()
    return optimizer.step()


STYLES = pytest.mark.parametrize("style", ["closure", "second_pass"])


@STYLES
def test_it_equals_a_plain_loop_under_activation_checkpointing(style):
    ours, theirs = network(), network()
    optimizer, reference = fo.Optimizer(ours, SAM_SGD), torch.optim.SGD(theirs.parameters(), 0.1)
    for data in map(batch, range(3)):
        _step(
            style,
            optimizer,
            lambda data=data: loss_of(
                lambda x: checkpoint(ours, x, use_reentrant=False), data
            ).backward(),
        )
        plain_sam_step(reference, lambda data=data: loss_of(theirs, data).backward())
    close(weights(ours), weights(theirs))


@pytest.mark.parametrize("convert", [lambda loss: loss, torch.Tensor.item, lambda loss: None])
def test_step_returns_what_the_first_call_returned(convert):
    model = network()
    expected = convert(loss_of(model, batch()))

    def backward():
        loss = loss_of(model, batch())
        loss.backward()
        return convert(loss)

    with torch.no_grad():  # the closure still gets gradients
        assert _step("closure", fo.Optimizer(model, SAM_SGD), backward) == expected


@STYLES
def test_both_passes_draw_alike_and_later_draws_are_those_of_one_pass(style):
    model, drawn = network(), []

    def draw():
        return torch.rand(1).item(), random.random(), np.random.rand()

    def backward():
        drawn.append(draw())
        loss_of(model, batch()).backward()

    for run in (lambda: _step(style, fo.Optimizer(model, SAM_SGD), backward), backward):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        run()
        drawn.append(draw())
    first, second, after, alone, after_alone = drawn
    assert first == second == alone != after == after_alone


@STYLES
@pytest.mark.parametrize("momentum", [0.1, None])
def test_buffers_end_as_after_one_clean_forward_pass(style, momentum):
    ours, clean = (network(nn.BatchNorm1d(7, momentum=momentum)) for _ in range(2))
    _step(style, fo.Optimizer(ours, SAM_SGD), lambda: loss_of(ours, batch()).backward())
    loss_of(clean, batch())
    same(list(ours.buffers()), list(clean.buffers()))


@STYLES
def test_an_enclosing_autocast_block_does_not_hide_the_perturbation(style):
    def run(enclosing):
        model = network(dtype=torch.float32)
        optimizer = fo.Optimizer(model, fo.chain(fo.sam(0.5), fo.sgd(0.1)))

        def backward():
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(model, batch(dtype=torch.float32))
            loss.backward()

        with enclosing:
            for _ in range(2):
                _step(style, optimizer, backward)
                torch.clear_autocast_cache()  # any optimizer's step needs this in such a block
        return weights(model)

    same(run(torch.autocast("cpu", torch.bfloat16)), run(contextlib.nullcontext()))


def test_weights_are_restored_from_a_copy_also_after_an_exception():
    model = network(nn.BatchNorm1d(7), dtype=torch.float32)
    optimizer, data = fo.Optimizer(model, SAM_SGD), batch(dtype=torch.float32)
    loss_of(model, data).backward()
    before = cloned(model.state_dict())
    with pytest.raises(KeyboardInterrupt), optimizer.second_pass():
        assert not torch.equal(model[0].weight, before["0.weight"])
        loss_of(model, data).backward()
        raise KeyboardInterrupt
    same(model.state_dict(), before)
    with pytest.raises(ValueError, match="needs a second gradient"):
        optimizer.step()


def test_a_groups_own_rho_and_adaptive_win():
    ours, theirs = network(), network()
    groups = [
        {"params": ours[0].parameters(), "rho": 0.3, "adaptive": True},
        {"params": ours[2].parameters(), "rho": 0.0},
    ]
    tx = fo.with_groups(
        fo.chain(fo.sam(0.3, adaptive=True), fo.sgd(0.1)),
        {"head": fo.Group(fo.glob("2.*"), rho=0.0, adaptive=False)},
    )
    expected = train(theirs, fo.Optimizer(theirs, tx))
    close(train(ours, fo.Optimizer(groups, SAM_SGD)), expected)
    plain = network()
    assert not torch.allclose(train(plain, fo.Optimizer(plain, SAM_SGD))[0], expected[0])


def _no_second_pass(model, optimizer):
    optimizer.step()


def _idle_closure(model, optimizer):
    optimizer.step(lambda: None)


def _idle_block(model, optimizer):
    with optimizer.second_pass():
        pass


def _closure_with_the_last_micro_batch_only(model, optimizer):
    optimizer.step(lambda: loss_of(model, batch(1)).backward())


def _step_inside_the_block(model, optimizer):
    with optimizer.second_pass():
        loss_of(model, batch()).backward()
        optimizer.step()


def _second_pass_of_an_earlier_batch(model, optimizer):
    with optimizer.second_pass():
        loss_of(model, batch()).backward()
    model.zero_grad()
    loss_of(model, batch(1)).backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (_no_second_pass, r"step\(closure\).*second_pass"),
        (_idle_closure, "computed no gradient"),
        (_idle_block, "computed no gradient"),
        (_closure_with_the_last_micro_batch_only, "fo.Updater"),
        (_step_inside_the_block, "not inside it"),
        (_second_pass_of_an_earlier_batch, "needs a second gradient"),
    ],
)
def test_a_loop_that_would_be_silently_wrong_is_refused(misuse, message):
    model = network()
    optimizer = fo.Optimizer(model, headline())
    train(model, optimizer)
    before = snapshot(model, optimizer)
    optimizer.zero_grad()
    loss_of(model, batch()).backward()
    with pytest.raises(ValueError, match=message):
        misuse(model, optimizer)
    same(snapshot(model, optimizer), before)


def test_second_pass_with_a_scaler_equals_unscaled_sam():
    ours, theirs, tx = network(), network(), fo.chain(fo.clip(0.05), fo.sam(0.5), fo.sgd(0.1))
    optimizer, scaler = fo.Optimizer(ours, tx), torch.amp.GradScaler("cpu")
    for t in range(3):
        optimizer.zero_grad()
        scaler.scale(loss_of(ours, batch(t))).backward()
        with optimizer.second_pass(scaler):
            scaler.scale(loss_of(ours, batch(t))).backward()
        scaler.step(optimizer)
        scaler.update()
    close(weights(ours), train(theirs, fo.Optimizer(theirs, tx)))


@pytest.mark.parametrize("tx", [fo.sgd(0.1), fo.chain(fo.sam(every=2), fo.sgd(0.1))])
@pytest.mark.parametrize("skips", [False, True])
def test_one_loop_serves_steps_that_need_no_second_gradient(tx, skips):
    ours, theirs = network(), network()
    optimizer = fo.Optimizer(ours, tx)
    for t in range(3):
        optimizer.zero_grad()
        loss_of(ours, batch(t)).backward()
        with optimizer.second_pass() as needed:
            if needed or not skips:
                loss_of(ours, batch(t)).backward()
        optimizer.step()
    close(weights(ours), train(theirs, fo.Optimizer(theirs, tx)))
