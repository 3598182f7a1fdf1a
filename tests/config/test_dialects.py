"""OpenOCR, GenForce and dlk, each against torch.optim with hand-made groups or the formula."""

import copy
import math
import types

import pytest
import torch
from torch import nn

from functorch_optim.config import dlk, genforce, openocr

from ..support import (
    batch,
    close,
    loss_of,
    network,
    same,
    through_a_file,
    torch_trained,
    train,
    weights,
)
from ..transforms.test_against_authors import PARAMS, STEPS, adan, by_formula

L, S, EPOCHS = 6.5e-4, 10, 20
T = S * EPOCHS


def _cos(a, b, x):
    return b + (a - b) * (1 + math.cos(math.pi * x)) / 2


def _warm(rate):
    """Two epochs of warm-up, then `rate(t, p)`."""
    return lambda t: L * t / 20 if t < 20 else rate(t, (t - 20) / (T - 20))


OPENOCR_SCHEDULES = {
    "OneCycleLR": (
        {"warmup_epoch": 1.5},
        lambda t: _cos(L / 25, L, t / 14) if t <= 14 else _cos(L, L / 25e4, (t - 14) / 185),
    ),
    "MultiStepLR": (
        {"milestones": [5, 12], "gamma": 0.5, "warmup_epoch": 2},
        _warm(lambda t, p: L * 0.5 ** ((t >= 50) + (t >= 120))),
    ),
    "StepLR": (
        {"step_size": 6, "warmup_epoch": 2},
        _warm(lambda t, p: L * 0.1 ** math.floor(t / 60)),
    ),
    "CosineAnnealingLR": ({"warmup_epoch": 2}, _warm(lambda t, p: _cos(L, 0, p))),
    "WarmupCosineLR": (
        {"warmup_steps": 30, "eta_min": "1e-5"},
        lambda t: L * (1e-7 + (1 - 1e-7) * t / 30) if t < 30 else _cos(L, 1e-5, (t - 30) / 170),
    ),
    "ConstLR": ({"warmup_epoch": 2}, _warm(lambda t, p: L)),
    "LinearLR": ({"warmup_epoch": 2}, _warm(lambda t, p: L * (1 - p))),
    "PolynomialLR": (
        {"power": 2, "warmup_epoch": 2},
        _warm(lambda t, p: (L - 1e-7) * (1 - p) ** 2 + 1e-7),
    ),
    "CdistNetLR": (
        {"n_warmup_steps": 25},
        lambda t: 1e-5 if t >= 70 else t and L * min(t**-0.5, t * 25**-1.5),
    ),
}


def _openocr(model, name, **optimizer):
    configs = (
        {"name": "AdamW", "lr": "6.5e-4", **optimizer},
        {"name": name, **OPENOCR_SCHEDULES[name][0]},
    )
    before = copy.deepcopy(configs)
    built = openocr.build_optimizer(*configs, EPOCHS, S, model)
    assert configs == before
    return built


def _rates(name, steps=T):
    optimizer, scheduler = _openocr(network(), name)
    rates = []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize("name", OPENOCR_SCHEDULES)
def test_openocr_schedules_match_their_formulas(name):
    assert _rates(name) == pytest.approx(
        [OPENOCR_SCHEDULES[name][1](t) for t in range(T)], rel=1e-9, abs=1e-18
    )


def test_openocr_schedules_match_known_values_and_stop_at_their_end():
    known = {
        "OneCycleLR": [2.6e-5, 3.38e-4, 6.5e-4, 6.483145e-4, 3.608019e-4, 2.6e-9],
        "CosineAnnealingLR": [0, 2.275e-4, 4.55e-4, 6.5e-4, 3.814357e-4, 4.949907e-8],
    }
    for name, values in known.items():
        rates = _rates(name)
        assert [rates[t] for t in (0, 7, 14, 20, 100, 199)] == pytest.approx(
            values, rel=1e-6, abs=0
        )
    assert [_rates(name, T + 9)[-1] for name in ("LinearLR", "PolynomialLR")] == pytest.approx(
        [0, 1e-7]
    )


@pytest.mark.parametrize("name", OPENOCR_SCHEDULES)
def test_openocr_resumes(name):
    model = network()
    optimizer, scheduler = _openocr(model, name, weight_decay=0.1, filter_bias_and_bn=True)
    train(model, optimizer, 5, scheduler=scheduler)
    twin = copy.deepcopy(model)
    fresh = _openocr(twin, name, weight_decay=0.1, filter_bias_and_bn=True)
    for target, source in zip(fresh, (optimizer, scheduler), strict=True):
        target.load_state_dict(through_a_file(source.state_dict()))
    same(train(twin, fresh[0], 5, 5, fresh[1]), train(model, optimizer, 5, 5, scheduler))


def _filtered_model():
    model = network(nn.LayerNorm(7), nn.Linear(7, 7), nn.Linear(7, 7))
    model[3].requires_grad_(False)
    model.no_weight_decay = lambda: {"2.wei", "absent"}
    return model


@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD", "RMSprop"])
def test_openocr_filters_decay_and_reads_its_users_checkpoints(name):
    ours, theirs = _filtered_model(), _filtered_model()
    spared = [theirs[0].bias, *theirs[1].parameters(), *theirs[2].parameters(), theirs[5].bias]
    groups = [
        {"params": spared, "weight_decay": 0.0},
        {"params": [theirs[0].weight, theirs[5].weight], "weight_decay": 0.5},
    ]
    reference = getattr(torch.optim, name)(groups, L, weight_decay=0.0)
    cycle = torch.optim.lr_scheduler.OneCycleLR(reference, L, T, pct_start=15 / T)
    config = {
        "name": name,
        "lr": L,
        "weight_decay": 0.5,
        "filter_bias_and_bn": True,
        "foreach": True,
    }
    optimizer, scheduler = openocr.build_optimizer(
        config, {"name": "OneCycleLR", "warmup_epoch": 1.5}, EPOCHS, S, ours
    )
    close(train(ours, optimizer, 20, 0, scheduler), train(theirs, reference, 20, 0, cycle))
    optimizer.load_state_dict(through_a_file(reference.state_dict()))
    close(train(ours, optimizer, 3, 20, scheduler), train(theirs, reference, 3, 20, cycle))


def test_openocr_without_decay_or_a_module_has_no_filter():
    model = _filtered_model()
    for params, decay in [
        (model, 0),
        (model.parameters(), 0.1),
        ([{"params": model.parameters()}], 0.1),
    ]:
        optimizer, _ = _openocr(params, "ConstLR", weight_decay=decay, filter_bias_and_bn=True)
        assert [(len(g["params"]), g["weight_decay"]) for g in optimizer.param_groups] == [
            (10, decay)
        ]


def test_openocr_refuses():
    def build(optimizer="SGD", **schedule):
        return openocr.build_optimizer({"name": optimizer, "lr": L}, schedule, EPOCHS, S, network())

    with pytest.raises(ValueError, match="OpenOCR ignores 'warmup_epochs'"):
        build(name="ConstLR", warmup_epochs=1)
    with pytest.raises(ValueError, match="LBFGS makes many iterations"):
        build("LBFGS", name="ConstLR")
    with pytest.raises(ValueError, match="Did you mean 'ConstLR'"):
        build(name="ConstantLR")
    with pytest.raises(ValueError, match=r"lr_scheduler\.milestones: is required"):
        build(name="MultiStepLR")
    with pytest.raises(ValueError, match=r"lr_scheduler\.milestones: must be finite"):
        build(name="MultiStepLR", milestones=[1, "nan"])


GENFORCE = {"base_lr": "1e-2", "base_wd": 0.1, "bias_lr_multiplier": 2, "bias_wd_multiplier": 0.5}


def _genforce_values(name):
    return (
        {"lr": 0.02, "weight_decay": 0.05} if "bias" in name else {"lr": 0.01, "weight_decay": 0.1}
    )


def test_genforce_sgd():
    ours, theirs, config = network(), network(), {"opt_type": "sgd", "nesterov": True, **GENFORCE}
    optimizer = genforce.build_optimizer(config, ours)
    groups = [{"params": [p], **_genforce_values(name)} for name, p in theirs.named_parameters()]
    close(
        train(ours, optimizer, 20),
        train(theirs, torch.optim.SGD(groups, momentum=0.9, nesterov=True), 20),
    )
    assert [list(map(id, group["params"])) for group in optimizer.param_groups] == [
        [id(p)] for p in ours.parameters()
    ]
    assert config == {"opt_type": "sgd", "nesterov": True, **GENFORCE}


@pytest.mark.parametrize(("b1", "amsgrad"), [(0, False), (0.9, True)])
def test_genforce_adam_is_tensorflows(b1, amsgrad):
    ours, theirs, b2, eps = network(), network(), 0.9, 1e-3
    moments = {name: [torch.zeros_like(p)] * 3 for name, p in theirs.named_parameters()}
    for k in range(1, 21):
        theirs.zero_grad()
        loss_of(theirs, batch(k - 1)).backward()
        for name, p in theirs.named_parameters():
            (m, v, top), values = moments[name], _genforce_values(name)
            g = p.grad + values["weight_decay"] * p.detach()
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
            moments[name] = m, v, top = m, v, top.maximum(v) if amsgrad else v
            p.detach().sub_(
                values["lr"] * math.sqrt(1 - b2**k) / (1 - b1**k) * m / (top.sqrt() + eps)
            )
    config = {"opt_type": "ADAM", "betas": (b1, b2), "eps": eps, "amsgrad": amsgrad, **GENFORCE}
    close(train(ours, genforce.build_optimizer(config, ours), 20), weights(theirs))


def test_genforce_fills_a_runner_and_refuses():
    runner = types.SimpleNamespace(
        models={"g": nn.Linear(2, 2, bias=False), "d": network()}, optimizers={}
    )
    config = {"opt_type": "Adam", "base_lr": 1}
    genforce.build_optimizers({"g": config, "d": {}, "x": None}, runner)
    for name in ("g", "x"):
        with pytest.raises(AttributeError, match=repr(name)):
            genforce.build_optimizers({"d": config, name: config}, runner)
    assert list(runner.optimizers) == ["g"]
    with pytest.raises(ValueError, match="GenForce ignores 'momentum'"):
        genforce.build_optimizer({**config, "momentum": 0.5}, network())
    with pytest.raises(ValueError, match="opt_type"):
        genforce.build_optimizer({**config, "opt_type": "AdamW"}, network())


DLK = {
    "name": "base",
    "lr": "1e-2",
    "weight_decay": 0.1,
    "optimizer_special_groups": {
        "order": ["decoder", "empty", "bias"],
        "bias": {"pattern": ["bias", "LayerNorm"], "config": {"weight_decay": 0}},
        "decoder": {"pattern": r"^2\.", "config": {"lr": "5e-2"}},
        "empty": {"pattern": ["absent"], "config": {"lr": 1}},
    },
}


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [("adamw", "AdamW", {}), ("sgd", "SGD", {"momentum": 0.9}), ("Adagrad", "Adagrad", {})],
)
def test_dlk(kind, name, options):
    ours, theirs, config = network(), network(), copy.deepcopy(DLK)
    groups = [
        {"params": theirs[2].parameters(), "lr": 0.05, "name": "decoder"},
        {"params": [], "lr": 1, "name": "empty"},
        {"params": [theirs[0].bias], "weight_decay": 0, "name": "bias"},
        {"params": [theirs[0].weight], "name": "base"},
    ]
    optimizer, reference = (
        dlk.build_optimizer(kind, config, ours),
        getattr(torch.optim, name)(groups, 0.01, weight_decay=0.1, **options),
    )
    layouts = [
        [(g["name"], g["lr"], g["weight_decay"], len(g["params"])) for g in o.param_groups]
        for o in (optimizer, reference)
    ]
    assert layouts[0] == layouts[1]
    close(train(ours, optimizer, 20), train(theirs, reference, 20))
    optimizer.load_state_dict(through_a_file(reference.state_dict()))
    close(train(ours, optimizer, 3, 20), train(theirs, reference, 3, 20))
    assert config == DLK


def test_dlk_refuses_groups_outside_the_order_and_ignores_a_tied_weights_other_names():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    special = {
        "order": ["alias"],
        "alias": {"pattern": ["1"], "config": {}},
        "all": {"pattern": ["."], "config": {}},
    }
    with pytest.raises(ValueError, match="dlk ignores 'all'"):
        dlk.build_optimizer("sgd", {"optimizer_special_groups": special}, model)
    del special["all"]
    optimizer = dlk.build_optimizer("sgd", {"optimizer_special_groups": special}, model)
    assert [(g["name"], len(g["params"])) for g in optimizer.param_groups] == [
        ("alias", 0),
        ("default", 1),
    ]


@pytest.mark.parametrize(
    ("order", "message"), [(3, r"groups\.order: input should be"), (["x"], "not defined")]
)
def test_dlk_names_a_bad_order(order, message):
    with pytest.raises(ValueError, match=message):
        dlk.build_optimizer("sgd", {"optimizer_special_groups": {"order": order}}, network())


def test_dlks_adan_has_its_authors_formula_and_dlks_defaults():
    def theirs(named):
        return dlk.build_optimizer("adan", {}, torch.nn.ParameterDict(named))

    expected = by_formula(adan, 1e-3, dict.fromkeys(PARAMS, 0.02))
    close(torch_trained(theirs, PARAMS, STEPS), expected)


def test_a_scheduler_resumes_from_the_sequential_one_that_openocr_builds():
    schedulers, theirs = torch.optim.lr_scheduler, torch.optim.AdamW(network().parameters(), 0.01)
    phases = [
        schedulers.LinearLR(theirs, 1e-7, total_iters=3),
        schedulers.CosineAnnealingLR(theirs, 17),
    ]
    saved = schedulers.SequentialLR(theirs, phases, [3])
    sections = {"name": "AdamW", "lr": 0.01}, {"name": "WarmupCosineLR", "warmup_steps": 3}
    ours, scheduler = openocr.build_optimizer(*sections, 2, 10, network())
    train(network(), theirs, 5, scheduler=saved)
    scheduler.load_state_dict(saved.state_dict())
    for pair in [(theirs, saved), (ours, scheduler)]:
        train(network(), pair[0], 2, scheduler=pair[1])
    assert ours.param_groups[0]["lr"] == pytest.approx(theirs.param_groups[0]["lr"])
