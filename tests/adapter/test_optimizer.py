"""The contract of torch.optim.Optimizer."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

import functorch_optim as fo

from ..support import (
    EAGER_AND_COMPILED,
    batch,
    cloned,
    close,
    headline,
    loss_of,
    network,
    same,
    snapshot,
    torch_headline,
    train,
    weights,
)

SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda t: t / 5),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda t: 0.9),
    "StepLR": lambda o: schedulers.StepLR(o, 2),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [1, 4]),
    "ConstantLR": lambda o: schedulers.ConstantLR(o),
    "LinearLR": lambda o: schedulers.LinearLR(o, 1.0, 0.0),
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.8),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 5),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 3),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.1, 10),
    "SequentialLR": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.StepLR(o, 2)], [3]
    ),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler(
        [schedulers.LinearLR(o), schedulers.StepLR(o, 2)]
    ),
    "ReduceLROnPlateau": lambda o: _Plateau(o, patience=1),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.01, 4),
}


class _Plateau(schedulers.ReduceLROnPlateau):
    def step(self):
        super().step(1.0)


def both(scenario, ours=None, theirs=torch.optim.AdamW, **options):
    """Play one scenario with our optimizer and with torch's, and compare the weights."""
    tx = (ours or fo.adamw)(**options)
    close(
        scenario(network(), lambda params: fo.Optimizer(params, tx)),
        scenario(network(), lambda params: theirs(params, **options)),
    )


def test_every_scheduler_of_torch_is_listed():
    assert set(schedulers.__all__) - {"LRScheduler"} <= SCHEDULERS.keys()


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(
    ("ours", "theirs"), [(fo.adamw, torch.optim.AdamW), (fo.sgd, torch.optim.SGD)]
)
def test_schedulers_work(name, ours, theirs):
    def scenario(model, build):
        optimizer = build(
            [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.05}]
        )
        return train(model, optimizer, 9, scheduler=SCHEDULERS[name](optimizer))

    both(scenario, ours, theirs, lr=0.1)


def test_a_rate_may_be_a_shared_tensor_zero_or_a_float_in_turn():
    def scenario(model, build):
        optimizer = build([{"params": model[0].parameters()}, {"params": model[2].parameters()}])
        rate = torch.tensor(0.125, dtype=torch.float64)
        for t, value in enumerate([0, rate, rate, 0.05, rate]):
            for group in optimizer.param_groups:
                group["lr"] = value
            rate.mul_(0.5)
            train(model, optimizer, 1, t)
        return weights(model)

    both(scenario)


def test_groups_may_be_empty_added_later_and_hold_unknown_keys():
    def scenario(model, build):
        optimizer = build(
            [{"params": []}, {"params": model[0].parameters(), "lr_scale": 9, "name": "body"}]
        )
        train(model, optimizer)
        model.zero_grad()
        optimizer.add_param_group(
            {"params": model[2].parameters(), "betas": (0.5, 0.9), "amsgrad": True}
        )
        assert [group.get("lr_scale") for group in optimizer.param_groups] == [None, 9, None]
        with pytest.raises(ValueError, match="more than one"):
            optimizer.add_param_group({"params": model[0].parameters()})
        return train(model, optimizer, 3, 3)

    both(scenario, lr=0.1)


def test_freezing_and_unfreezing():
    def scenario(model, build):
        model[0].requires_grad_(False)
        optimizer = build(model.parameters())
        for phase, trains in enumerate([False, True, False, True]):
            model[0].requires_grad_(trains)
            train(model, optimizer, 2, 2 * phase)
            assert phase or model[0].weight not in optimizer.state
        return weights(model)

    both(scenario, lr=0.1)


@pytest.mark.parametrize(
    ("key", "value"), [("momentum", 0.9), ("weight_decay", 0.1), ("maximize", True)]
)
def test_a_write_turns_a_stage_on_and_off(key, value):
    def scenario(model, build):
        optimizer = build(model.parameters())
        for phase in range(4):
            optimizer.param_groups[0][key] = value if phase % 2 else type(value)(0)
            train(model, optimizer, 2, 2 * phase)
        return weights(model)

    both(scenario, fo.sgd, torch.optim.SGD, lr=0.1, dampening=0.3)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("lr", -1.0, r"param_groups\[0\]\['lr'\] must be in"),
        ("lr", "1e-3", "must be a number"),
        ("betas", (0.9,), "2 values"),
        ("raw_eps", True, "cannot change it"),
    ],
)
def test_a_write_that_cannot_take_effect_raises(key, value, message):
    model = network()
    optimizer = fo.Optimizer(model, fo.adamw())
    train(model, optimizer)
    before = snapshot(model, optimizer)
    optimizer.param_groups[0][key] = value
    with pytest.raises(ValueError, match=message):
        train(model, optimizer)
    same(snapshot(model, optimizer), before)


def test_parameters_may_be_cast_replaced_or_swapped_after_construction():
    def scenario(model, build):
        optimizer = build(model.float().parameters())
        model.double()
        group = optimizer.param_groups[0]
        group["params"][0] = model[0].weight = nn.Parameter(model[0].weight.detach() * 2)
        train(model, optimizer)
        model[2].weight.data = model[2].weight.data * 2
        torch.utils.swap_tensors(model[2].bias, nn.Parameter(torch.ones(3, dtype=torch.float64)))
        for entry in optimizer.state.values():  # as Lightning moves state to a device
            entry.update({key: value.clone() for key, value in entry.items()})
        optimizer.state[model[0].bias]["exp_avg"].zero_()
        train(model, optimizer, 3, 3)
        optimizer.state.clear()
        return train(model, optimizer, 3, 6)

    both(scenario, lr=0.1)


def test_a_tied_weight_has_one_state_one_update_and_one_share_of_the_norm():
    def tied():
        model = network(nn.Linear(7, 7), nn.Linear(7, 7))
        model[2].weight = model[1].weight
        return model

    ours, theirs = tied(), tied()
    reference = torch.optim.AdamW(theirs.parameters(), 0.1)
    for t in range(3):
        reference.zero_grad()
        loss_of(theirs, batch(t)).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        reference.step()
    tx = fo.chain(fo.clip_by_global_norm(0.1), fo.adamw(0.1))
    close(
        train(ours, fo.Optimizer(ours.named_parameters(remove_duplicate=False), tx)),
        weights(theirs),
    )


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))]
)
def test_a_copy_trains_on_by_itself(duplicate):
    model = network()
    optimizer = fo.Optimizer(model, headline(fo.linear_schedule(0.1, 0.0, 9)))
    train(model, optimizer)
    twin, before = duplicate((model, optimizer)), snapshot(model, optimizer)
    copied = train(*twin, 3, 3)
    same(snapshot(model, optimizer), before)
    same(train(model, optimizer, 3, 3), copied)


def test_hooks_fire_once_a_step_under_sam_and_around_checkpoints():
    model, calls = network(), []
    optimizer = fo.Optimizer(model, headline())
    for kind in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            getattr(optimizer, f"register_{kind}_{when}_hook")(
                lambda *_, name=f"{when} {kind}": calls.append(name)
            )
    train(model, optimizer, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == [
        f"{when} {kind}"
        for kind in ("step", "state_dict", "load_state_dict")
        for when in ("pre", "post")
    ]


@pytest.mark.parametrize("compiled", EAGER_AND_COMPILED)
@pytest.mark.usefixtures("separate_kernels")
def test_parameters_keep_their_memory_and_gradients_their_values(compiled):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 1024, 3)).to(
        memory_format=torch.channels_last
    )
    optimizer, params = (
        fo.Optimizer(model, fo.sgd(0.1, momentum=0.9), compile=compiled),
        list(model.parameters()),
    )
    for _ in range(3):  # the later steps take the compiled shortcut
        model(torch.randn(1, 3, 5, 5)).sum().backward()
        before = [(p.data_ptr(), p.stride()) for p in params], cloned([p.grad for p in params])
        stale = [(p * p).sum() for p in params]
        optimizer.step()
        same(([(p.data_ptr(), p.stride()) for p in params], [p.grad for p in params]), before)
        buffers = [optimizer.state[p]["momentum_buffer"] for p in params]
        assert all(
            b.data_ptr() != p.grad.data_ptr() and b.stride() == p.stride()
            for b, p in zip(buffers, params, strict=True)
        )
        for graph in stale:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                graph.backward()


def test_groups_and_state_look_like_torchs():
    model = network()
    optimizer = fo.Optimizer(model, headline())
    assert optimizer.state_dict()["state"] == {} == optimizer.state
    shown = {
        "lr": 1e-2,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 0.1,
        "rho": 0.05,
        "max_norm": 0.5,
    }
    assert shown.items() <= optimizer.param_groups[0].items()
    assert shown.items() <= optimizer.defaults.items()
    train(model, optimizer)
    for entry in optimizer.state.values():
        assert set(entry) == {"step", "exp_avg", "exp_avg_sq"}
        assert entry["metrics/grad_norm"] is entry.get("metrics/grad_norm")
        assert entry["step"] == entry["count"] == 3


def test_a_false_mask_beats_a_groups_decay():
    ours, theirs = network(), network()
    tx = fo.adamw(0.01, weight_decay=0.5, mask=~fo.glob("*bias"))
    optimizer = fo.Optimizer([{"params": ours.parameters(), "weight_decay": 0.1}], tx, module=ours)
    close(train(ours, optimizer), train(theirs, torch_headline(theirs.named_parameters())))
    with pytest.raises(ValueError, match="module=model"):
        fo.Optimizer(ours.parameters(), tx)


def test_a_decay_that_is_set_and_could_not_act_is_refused():
    def groups(decay):
        return [{"params": network().parameters(), "weight_decay": decay}]

    for tx in (fo.adamw(weight_decay=0.01), fo.chain(fo.add_decayed_weights(0.1), fo.sgd())):
        with pytest.raises(ValueError, match="would override the decay"):
            fo.Optimizer(groups(0.0), tx)
    with pytest.raises(ValueError, match="no stage reads it"):
        fo.Optimizer(groups(0.1), fo.yogi(0.1))
    optimizer = fo.Optimizer(groups(0.0), fo.yogi(0.1))
    with pytest.raises(ValueError, match="no stage reads it"):
        optimizer.add_param_group(groups(0.1)[0])
    assert len(optimizer.param_groups) == 1


def test_groups_may_override_a_default_decay_and_that_of_a_class():
    for build in (
        lambda groups: fo.Optimizer(groups, fo.adamw(0.1)),
        lambda groups: fo.optim.AdamW(groups, weight_decay=0.1),
        lambda groups: fo.optim.AdamW8bit(groups, weight_decay=0.1),
    ):
        optimizer = build([{"params": network().parameters(), "weight_decay": 0.0}])
        assert optimizer.param_groups[0]["weight_decay"] == 0


def test_a_rate_has_one_owner():
    model, tx = network(), fo.sgd(fo.linear_schedule(1.0, 0.0, 10))
    optimizer = fo.Optimizer(model, tx)
    train(model, optimizer)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.7)
    before = snapshot(model, optimizer)
    schedulers.LinearLR(optimizer)
    with pytest.raises(ValueError, match="two schedules"):
        train(model, optimizer)
    same(snapshot(model, optimizer), before)
    with pytest.raises(ValueError, match="two schedules"):
        fo.Optimizer([{"params": model.parameters(), "lr": 0.1}], tx)


def test_a_chain_without_a_rate_gets_a_multiplier():
    ours, theirs = network(), network()
    optimizer = fo.Optimizer(ours, fo.scale(-0.2))
    assert optimizer.param_groups[0]["lr"] == 1.0
    optimizer.param_groups[0]["lr"] = 0.5
    close(train(ours, optimizer), train(theirs, torch.optim.SGD(theirs.parameters(), 0.1)))


def test_a_grad_scaler_unscales_and_skips():
    def scenario(model, build):
        optimizer, scaler = build(model.parameters()), torch.amp.GradScaler("cpu")
        for t in range(4):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, batch(t)) * (torch.inf if t == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return weights(model), scaler.get_scale()

    both(scenario, fo.sgd, torch.optim.SGD, lr=0.1, momentum=0.9)


def test_a_first_step_with_a_rate_of_zero_is_still_a_step():
    model = network()
    optimizer = fo.Optimizer(model, fo.adam(0.0))
    loss_of(model, batch()).backward()
    optimizer.step()
    assert optimizer.state[model[0].weight]["step"] == 1
