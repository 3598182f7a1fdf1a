"""Saving and loading, and the promise that old checkpoints keep opening."""

import pytest
import torch
from torch import nn

import functorch_optim as fo

from ..released.record import DATA
from ..support import (
    LARGE,
    Run,
    close,
    headline,
    network,
    random_params,
    same,
    same_values,
    snapshot,
    through_a_file,
    train,
    trained,
    weights,
)

SCHEDULE = fo.warmup_cosine_decay_schedule(0.0, 0.05, 3, 12)


@pytest.mark.parametrize(
    ("form", "dtype"), [("compiled step", torch.float32), ("compiled adapter", torch.bfloat16)]
)
@pytest.mark.usefixtures("separate_kernels")
@pytest.mark.slow
def test_a_compiled_resume_is_bit_for_bit(form, dtype):
    params, tx = (
        random_params({"a.weight": (5, 3), "a.bias": (5,), "big.weight": LARGE}, dtype),
        headline(SCHEDULE),
    )
    same(
        Run(form, tx, params).step(times=5).resumed().step(times=5).params,
        trained(form, tx, params, 10),
    )


def test_loading_keeps_dtypes_and_shares_no_memory():
    model = network(dtype=torch.bfloat16)
    source, target = (fo.Optimizer(model, fo.adam()) for _ in range(2))
    train(model, source)
    for entry in source.state.values():
        entry["count"].fill_(1001)
    before = through_a_file(source.state_dict())
    target.load_state_dict(state_dict=source.state_dict())
    same(target.state_dict()["state"], before["state"])
    train(model, target)
    same(source.state_dict()["state"], before["state"])
    assert (before["format_version"], target.state[model[0].bias]["count"]) == (1, 1004)


def test_parameters_match_by_name_through_wrappers_and_reordering():
    model, twin = network(), network()
    source = fo.Optimizer(model, fo.adam(0.1))
    train(model, source)
    twin.load_state_dict(model.state_dict())
    renamed = [(f"module._orig_mod.{name}", p) for name, p in twin.named_parameters()]
    target = fo.Optimizer(reversed(renamed), fo.adam())
    target.load_state_dict(through_a_file(source.state_dict()))
    same(train(twin, target, 3, 3), train(model, source, 3, 3))


def _saved(build, model=None):
    model = model or network()
    optimizer = build(model)
    train(model, optimizer)
    return through_a_file(optimizer.state_dict())


def _ours(tx):
    return lambda model: fo.Optimizer(model, tx)


def _without(key):
    checkpoint = _saved(_ours(fo.adamw()))
    del checkpoint["state"][3][key]
    return checkpoint


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: _saved(_ours(fo.adamw()), network(nn.LayerNorm(7))),
            "another model: it lacks '2.bias'",
        ),
        (
            lambda: _saved(
                _ours(fo.adamw()), nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 3))
            ),
            r"'0.weight' has shape \(9, 4\)",
        ),
        (lambda: _saved(_ours(fo.radam())), "another chain.*scale_by_radam"),
        (lambda: _saved(_ours(fo.adam())), "another chain"),
        (lambda: {**_saved(_ours(fo.adamw())), "format_version": 2}, "format version 2"),
        (lambda: _without("exp_avg_sq"), "'2.bias' lacks 'exp_avg_sq'"),
        (
            lambda: _saved(lambda m: torch.optim.SGD(m.parameters(), momentum=0.9)),
            "another algorithm",
        ),
        (lambda: _saved(lambda m: torch.optim.NAdam(m.parameters())), "'mu_product'"),
        (
            lambda: _saved(lambda m: torch.optim.Adam(m.parameters(), weight_decay=0.1)),
            "decay is coupled",
        ),
        (lambda: _saved(lambda m: torch.optim.AdamW(m[0].parameters())), r"sizes \[2\]"),
        (lambda: network().state_dict(), "'state' and 'param_groups'"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(make, message):
    checkpoint, model, twin = make(), network(), network()
    optimizer = fo.Optimizer(model, fo.adamw(0.1))
    train(model, optimizer)
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    same(snapshot(model, optimizer), before)
    same(train(model, optimizer, 3, 3), train(twin, fo.Optimizer(twin, fo.adamw(0.1)), 6))


def test_a_checkpoint_of_torchs_continues_in_a_longer_scheduled_chain():
    model, twin = network(), network()
    theirs = torch.optim.AdamW(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(theirs, lambda t: float(SCHEDULE(t)))
    train(model, theirs, 5, scheduler=scheduler)
    twin.load_state_dict(model.state_dict())
    ours = fo.Optimizer(twin, fo.chain(fo.clip_by_global_norm(1e9), fo.adamw(SCHEDULE)))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    close(train(twin, ours, 5, 5), train(model, theirs, 5, 5, scheduler))


def test_without_its_chain_key_a_checkpoint_loads_into_a_longer_chain():
    checkpoint, model, twin = _saved(_ours(fo.adamw(SCHEDULE))), network(), network()
    for group in checkpoint["param_groups"]:
        del group["chain"]
    unbroken = fo.Optimizer(model, fo.adamw(SCHEDULE))
    train(model, unbroken)
    twin.load_state_dict(model.state_dict())
    longer = fo.Optimizer(twin, fo.chain(fo.clip_by_global_norm(1e9), fo.adamw(SCHEDULE)))
    longer.load_state_dict(checkpoint)
    close(train(twin, longer, 3, 3), train(model, unbroken, 3, 3))


def test_a_checkpoint_from_before_the_first_step_loads():
    model, twin = network(), network()
    optimizer = fo.Optimizer(model, headline(SCHEDULE))
    optimizer.load_state_dict(optimizer.state_dict())  # as accelerate does
    train(twin, fo.Optimizer(twin, headline(SCHEDULE)))
    same(train(model, optimizer), weights(twin))


def test_functional_checkpoints_that_do_not_fit_are_refused():
    tx, params = fo.adam(), random_params()
    saved = fo.state_dict(tx, tx.init(params))
    for message, arguments in {
        "another chain": (fo.radam(), saved, params),
        "lacks 'exp_avg/new'": (tx, saved, {**params, "new": torch.ones(1)}),
        "has shape": (tx, saved, {**params, "gain": torch.ones(1)}),
        "format version 7": (tx, {**saved, "format_version": 7}, params),
    }.items():
        with pytest.raises(ValueError, match=message):
            fo.load_state_dict(*arguments)


# tests/data/format_1.pt holds, for each chain below, what the first release saved after five
# steps, and its weights five steps later. Never write it again: add a file for a new format.
OPTIMIZERS = (
    "sgd adam adamw adamax nadam radam rmsprop adagrad adadelta rprop asgd adafactor muon "
    "lion lamb lars adabelief adan ademamix yogi novograd prodigy schedule_free_adamw"
)
RELEASED_CHAINS = {
    **{name: getattr(fo, name)(SCHEDULE) for name in OPTIMIZERS.split()},
    "headline": headline(SCHEDULE),
    "grouped": fo.with_groups(
        fo.sgd(0.1, momentum=0.9), {"bias": fo.Group(fo.glob("*bias"), lr=0.2)}
    ),
    "parts": fo.partition(
        {
            "bias": (fo.glob("*bias"), fo.adam(amsgrad=True)),
            "rest": (None, fo.rmsprop(centered=True)),
        }
    ),
    "gates": fo.apply_if_finite(fo.chain(fo.gsam(), fo.multi_steps(fo.adam(SCHEDULE), 2))),
    "stages": fo.chain(
        fo.zero_nans(),
        fo.centralize(),
        fo.clip(1.0),
        fo.clip_by_block_rms(1.0),
        fo.adaptive_grad_clip(1.0),
        fo.asam(every=2),
        fo.named("langevin", fo.add_noise(0.01, 0.55)),
        fo.named("slow", fo.ema(0.5)),
        fo.scale(2.0),
        fo.lookahead(fo.sgd(0.1), 3),
        fo.average_weights(0.9),
        fo.compensate_rounding(),
    ),
}


@pytest.fixture(scope="module")
def format_1():
    return torch.load(DATA / "format_1.pt", weights_only=True)


@pytest.mark.parametrize("form", ["pure", "adapter"])
@pytest.mark.parametrize("name", RELEASED_CHAINS)
@pytest.mark.filterwarnings("ignore:The checkpoint sets eps_root")  # Adan's old default
def test_a_checkpoint_of_format_1_still_continues(format_1, name, form):
    saved, tx = format_1[name], RELEASED_CHAINS[name]
    run = Run(form, tx, saved["params"])
    if form == "pure":
        run.state = fo.load_state_dict(tx, saved[form], run.params)
    else:
        run.optimizer.load_state_dict(saved[form])
    run.t = 5
    if name == "adan":  # its formula has been corrected since
        same_values(run.checkpoint()["state"], saved[form]["state"])
    else:
        close(run.step(times=5).params, saved["later"])


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float64, torch.bfloat16])
def test_empty_parameters_among_packed_ones_are_saved(dtype):
    kinds = [(1, torch.float32), (0, dtype)] * 5
    params = [torch.nn.Parameter(torch.ones(size, dtype=own)) for size, own in kinds]
    optimizer = fo.Optimizer(params, fo.adam())
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    same(through_a_file(optimizer.state_dict())["state"], optimizer.state_dict()["state"])
