import collections
import copy
import dataclasses
import functools
import warnings

import numpy
import pytest
import torch
from torch import nn

import functorch_optim as fo

from ..support import (
    batch,
    close,
    headline,
    loss_of,
    network,
    plain_sam_step,
    same,
    snapshot,
    through_a_file,
    torch_headline,
    train,
    weights,
)


def _sam_updater(kind, model, scaler=None):
    if kind == "chain":
        return fo.Updater(
            model, fo.Optimizer(model.named_parameters(), headline()), grad_scaler=scaler
        )
    return fo.Updater(
        model,
        torch_headline(model.named_parameters()),
        "norm",
        0.5,
        grad_scaler=scaler,
        sam=fo.sam(),
    )


KINDS = pytest.mark.parametrize("kind", ["chain", "foreign"])


def _in_four_parts(updater, t, factor=lambda: 1):
    for i, part in enumerate(zip(*[tensor.chunk(4) for tensor in batch(t)], strict=True)):
        updater.apply(lambda x: loss_of(updater.model, x) / 4 * factor(), part, accumulate=i < 3)


@KINDS
@pytest.mark.parametrize("scaled", [False, True])
def test_four_micro_batches_equal_unscaled_full_batch_sam(kind, scaled):
    ours, theirs = network(), network()
    updater, reference = (
        _sam_updater(kind, ours, torch.amp.GradScaler("cpu", enabled=scaled)),
        torch_headline(theirs.named_parameters()),
    )
    for t in range(5):
        _in_four_parts(updater, t)
        plain_sam_step(reference, lambda t=t: loss_of(theirs, batch(t)).backward(), max_norm=0.5)
    close(weights(ours), weights(theirs))
    assert all(param.grad is None for param in ours.parameters())


@KINDS
@pytest.mark.parametrize("bad_call", [1, 6], ids=["first pass", "second pass"])
def test_an_overflow_skips_the_step_and_lowers_the_scale_once(kind, bad_call):
    model, twin, scaler = network(), network(), torch.amp.GradScaler("cpu", init_scale=1024.0)
    updater, unbroken, calls = (
        _sam_updater(kind, model, scaler),
        _sam_updater(kind, twin),
        iter(range(8)),
    )
    _in_four_parts(updater, 0)
    before = snapshot(model, updater.optimizer)
    _in_four_parts(updater, 9, lambda: torch.inf if next(calls) == bad_call else 1)
    same(snapshot(model, updater.optimizer), before)
    assert scaler.get_scale() == 512
    _in_four_parts(updater, 1)
    for t in range(2):
        _in_four_parts(unbroken, t)
    close(weights(model), weights(twin))


def test_sam_over_torchs_adamw_equals_the_chain_and_clips_both_gradients():
    ours, theirs = network(), network()
    optimizer = torch.optim.AdamW(ours[0].parameters(), 0.1)
    updater = fo.Updater(ours, optimizer, "value", 0.02, sam=fo.asam(0.5))
    optimizer.add_param_group({"params": ours[2].parameters()})
    losses = [updater.apply(functools.partial(loss_of, ours, batch(t))) for t in range(3)]
    same(losses[0], loss_of(theirs, batch(0)).detach())
    close(
        weights(ours),
        train(theirs, fo.Optimizer(theirs, fo.chain(fo.clip(0.02), fo.asam(0.5), fo.adamw(0.1)))),
    )


@KINDS
def test_each_micro_batch_is_replayed_with_its_own_draws_and_buffers_count_it_once(kind):
    model, masks = network(nn.BatchNorm1d(7), nn.Dropout()), []
    model[2].register_forward_hook(lambda _, __, output: masks.append(output == 0))
    _in_four_parts(_sam_updater(kind, model), 0)
    same(masks[4:], masks[:4])
    assert not torch.equal(masks[0], masks[1])
    assert model[1].num_batches_tracked == 4


@KINDS
def test_a_function_that_accumulates_under_sam_needs_its_batch_as_arguments(kind):
    updater = _sam_updater(kind, model := network())
    for loss in (lambda: loss_of(model, batch()), functools.partial(lambda: model[0].bias.sum())):
        with pytest.raises(ValueError, match="micro-batch as arguments"):
            updater.apply(loss, accumulate=True)
    assert all(param.grad is None for param in model.parameters())
    fo.Updater(model, torch.optim.SGD(model.parameters())).apply(loss, accumulate=True)
    assert model[0].bias.grad.eq(1).all()


def test_accumulate_is_not_taken_for_a_batch():
    updater = _sam_updater("chain", model := network())
    for loss in (loss_of(model, batch()), lambda t=0: loss_of(model, batch(t))):
        with pytest.raises(TypeError, match="accumulate= as a keyword"):
            updater.apply(loss, True)


@dataclasses.dataclass
class _Batch:
    x: torch.Tensor


def _reused(kind):
    """An argument, a function that takes the inputs out of it, and one that puts others in."""
    x = batch()[0]
    array, by_key, holder = x.numpy().copy(), collections.UserDict(x=x), _Batch(x)
    with torch.inference_mode():
        frozen = x.clone()
    return {
        "tensor": (x, lambda x: x, x.copy_),
        "nested": ([{"x": x}], lambda nested: nested[0]["x"], x.copy_),
        "mapping": (by_key, lambda by_key: by_key["x"], lambda new: by_key.update(x=new)),
        "dataclass": (holder, lambda holder: holder.x, lambda new: setattr(holder, "x", new)),
        "array": (array, torch.tensor, lambda new: numpy.copyto(array, new.numpy())),
        "from_numpy": (torch.from_numpy(array), torch.clone, lambda new: array.fill(new[0, 0])),
        "inference": (frozen, torch.clone, torch.inference_mode()(frozen.copy_)),
    }[kind]


@pytest.mark.parametrize("as_partial", [False, True])
@pytest.mark.parametrize(
    "kind", ["tensor", "nested", "mapping", "dataclass", "array", "from_numpy", "inference"]
)
def test_a_batch_that_was_overwritten_is_refused_and_nothing_moves(kind, as_partial):
    argument, read, overwrite = _reused(kind)
    updater = _sam_updater("chain", model := network())

    def loss(given):
        return model(read(given)).square().mean()

    call = [functools.partial(loss, given=argument)] if as_partial else [loss, argument]
    updater.apply(*call, accumulate=True)
    updater.apply(*call)
    before = snapshot(model, updater.optimizer)
    updater.apply(*call, accumulate=True)
    overwrite(batch(1)[0])
    with pytest.raises(ValueError, match="was overwritten"):
        updater.apply(*call)
    same(snapshot(model, updater.optimizer), before)


@KINDS
def test_a_failed_step_leaves_no_trace_in_the_next(kind):
    model, twin, calls = network(), network(), iter([1] * 5)
    updater = _sam_updater(kind, model)
    with pytest.raises(StopIteration):
        _in_four_parts(updater, 9, lambda: next(calls))
    with pytest.raises(ValueError, match=r"updater\.apply\(loss_fn"):
        updater.apply(loss_of(model, batch()))
    _in_four_parts(updater, 0)
    _in_four_parts(_sam_updater(kind, twin), 0)
    same(weights(model), weights(twin))


def _clip_units(params, bound):
    for p in params:
        for w, g in zip(p.detach(), p.grad, strict=True) if p.ndim > 1 else [(p.detach(), p.grad)]:
            g *= min(1, bound * max(w.norm(), 1e-3) / g.norm())


@pytest.mark.parametrize(
    ("clip_fn", "expected"),
    [
        (None, lambda params: None),
        ("norm", lambda params: nn.utils.clip_grad_norm_(params, 0.02)),
        ("Value", lambda params: nn.utils.clip_grad_value_(params, 0.02)),
        ("agc", lambda params: _clip_units(params[:-2], 0.02)),
        (_clip_units, lambda params: _clip_units(params, 0.02)),
    ],
)
def test_tensor_losses_are_summed_unscaled_and_clipped(clip_fn, expected):
    ours, theirs = network(), network()
    scaler, bound = torch.amp.GradScaler("cpu"), clip_fn and 0.02
    updater = fo.Updater(
        ours, torch.optim.SGD(ours.parameters(), 1.0), clip_fn, bound, grad_scaler=scaler
    )
    for t in range(2):
        updater.apply(loss_of(ours, batch(t)), accumulate=t == 0)
        loss_of(theirs, batch(t)).backward()
    expected(list(theirs.parameters()))
    close(weights(ours), [p.detach() - p.grad for p in theirs.parameters()])


def test_the_parameters_to_clip_can_be_chosen():
    model, seen = network(), []
    model.get_clip_parameters = lambda: [model[0].bias]
    for chooser in (None, lambda: iter([model[2].bias])):
        optimizer = torch.optim.SGD(model.parameters())
        updater = fo.Updater(
            nn.DataParallel(model),
            optimizer,
            lambda params, _: seen.extend(params),
            clip_params_fn=chooser,
        )
        updater.apply(loss_of(model, batch()))
    assert list(map(id, seen)) == [id(model[0].bias), id(model[2].bias)]


def test_it_drives_an_optimizer_that_searches():
    ours, theirs = network(), network()
    fo.Updater(ours, torch.optim.LBFGS(ours.parameters(), max_iter=5)).apply(
        lambda: loss_of(ours, batch())
    )
    close(weights(ours), train(theirs, torch.optim.LBFGS(theirs.parameters(), max_iter=5), 1))


def test_create_graph_follows_the_optimizer():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    assert not fo.Updater(model, optimizer).create_graph
    optimizer.second_order = True
    assert not fo.Updater(model, optimizer, create_graph=False).create_graph
    with warnings.catch_warnings(action="ignore"):  # torch warns, once, of a reference cycle
        fo.Updater(model, optimizer).apply(loss_of(model, batch()), accumulate=True)
    assert model[0].weight.grad.requires_grad


def test_small_methods():
    model = network()
    groups = [
        {"params": [p], "lr": lr}
        for p, lr in zip(model.parameters(), [0.1, 0.0, torch.tensor(0.5), 0.3], strict=True)
    ]
    updater = fo.Updater(model, torch.optim.SGD(groups))
    assert updater.get_average_lr() == pytest.approx(0.3)
    assert fo.Updater(model, torch.optim.SGD(model.parameters(), 0.0)).get_average_lr() == 0
    assert updater.after_step(divmod, 7, 2) == (3, 1)
    updater.apply(loss_of(model, batch()), accumulate=True)
    updater.reset()
    assert model[0].weight.grad is None


@KINDS
def test_it_resumes_with_its_scaler(kind):
    model = network()
    updater = _sam_updater(kind, model, torch.amp.GradScaler("cpu", growth_interval=1))
    _in_four_parts(updater, 0)
    saved, twin = through_a_file(updater.state_dict()), copy.deepcopy(model)
    resumed = _sam_updater(kind, twin, torch.amp.GradScaler("cpu"))
    resumed.load_state_dict(saved)
    for each in (updater, resumed):
        _in_four_parts(each, 1)
    same(weights(twin), weights(model))
    assert (set(saved), resumed.grad_scaler.get_scale()) == ({"optimizer", "grad_scaler"}, 2.0**18)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"clip_fn": "norm"}, "needs a clip_value"),
        ({"clip_value": 1.0}, "clip_fn is not"),
        ({"clip_fn": "nrom", "clip_value": 1.0}, "must be one of"),
        ({"clip_fn": "norm", "clip_value": -1.0}, "clip_value must be in"),
        ({"sam": fo.sam(every=2)}, "chain of a fo.Optimizer"),
        ({"sam": fo.sam(fo.constant_schedule(0.1))}, "chain of a fo.Optimizer"),
        ({"sam": fo.gsam()}, "chain of a fo.Optimizer"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    model = network()
    with pytest.raises(ValueError, match=message):
        fo.Updater(model, torch.optim.SGD(model.parameters()), **arguments)


@pytest.mark.parametrize("scaled", [False, True])
def test_it_takes_what_accelerate_has_prepared(scaled):
    from accelerate import Accelerator

    accelerator, plain = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
    accelerator.scaler = torch.amp.GradScaler("cpu") if scaled else None
    model = network()
    model, optimizer = accelerator.prepare(model, fo.Optimizer(model, headline()))
    ours, expected = fo.Updater(model, optimizer), _sam_updater("chain", plain)
    for t in range(4):
        with accelerator.accumulate(model):
            ours.apply(functools.partial(loss_of, model, batch(t)))
        expected.apply(functools.partial(loss_of, plain, batch(t)), accumulate=t % 2 == 0)
    close(weights(model), weights(plain))
    assert ours.grad_scaler is accelerator.scaler
