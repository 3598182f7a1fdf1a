"""Resuming after the chain, the groups or the model have changed, and from damaged checkpoints."""

import json

import optree
import pytest
import safetensors.torch
import torch
from torch import nn

import functorch_optim as fo

from ..own_rules import heavy_ball
from ..support import (
    Run,
    close,
    network,
    random_params,
    same,
    snapshot,
    through_a_file,
    train,
    trained,
)

PARAMS, RAMP = random_params(), fo.linear_schedule(0.05, 0.0, 20)
CLIP = fo.clip_by_global_norm(1e9)  # it never acts
MATRICES = fo.min_ndim(2)
MUON = fo.partition({"muon": (MATRICES, fo.muon(RAMP)), "adamw": (None, fo.adamw())})
SPELLED_OUT = fo.chain(
    fo.scale_by_adam(), fo.add_decayed_weights(1e-2), fo.scale_by_learning_rate(RAMP)
)
each_form = pytest.mark.parametrize("form", ["pure", "adapter"])


def resumed(run, tx, params=None, strict=False):
    new = Run(run.form, tx, params or run.params)
    new.t = run.t
    if run.form == "pure":
        new.state = fo.load_state_dict(tx, run.checkpoint(), new.params, strict=strict)
    else:
        new.report = new.optimizer.load_state_dict(run.checkpoint(), strict=strict)
    return new


@each_form
@pytest.mark.parametrize("backwards", [False, True], ids=["added", "dropped"])
@pytest.mark.parametrize(
    ("short", "long"),
    [
        (MUON, fo.chain(CLIP, MUON)),
        (fo.sgd(RAMP, momentum=0.9), fo.chain(fo.sam(0.0), fo.sgd(RAMP, momentum=0.9))),
        (fo.lion(RAMP), fo.apply_if_finite(fo.lion(RAMP))),
        (fo.adamw(RAMP), fo.chain(fo.adamw(RAMP), fo.average_weights(0.9))),
        (fo.prodigy(), fo.chain(fo.track_norms("grad"), fo.prodigy())),
        (fo.chain(heavy_ball, fo.sgd(RAMP)), fo.chain(CLIP, heavy_ball, fo.sgd(RAMP))),
    ],
    ids=["clip", "sam", "gate", "average", "norms", "plain"],
)
def test_a_stage_may_come_or_go(form, short, long, backwards):
    old, new = (long, short) if backwards else (short, long)
    run = Run(form, old, PARAMS).step(times=4)
    with pytest.raises(ValueError, match=r"another chain.*strict=False"):
        resumed(run, new, strict=True)
    close(resumed(run, new).step(times=4).params, trained("pure", old, PARAMS, 8))


@each_form
def test_a_schedule_goes_on_from_the_full_steps_when_accumulation_is_dropped(form):
    run = Run(form, fo.chain(CLIP, fo.multi_steps(fo.sgd(RAMP), 3)), PARAMS).step(times=6)
    assert float(resumed(run, fo.chain(CLIP, fo.sgd(RAMP))).step().metrics()["lr"]) == float(
        RAMP(2)
    )


@each_form
def test_layers_may_come_go_or_be_resized_and_the_new_values_hold(form):
    run = Run(form, fo.adam(0.5), PARAMS).step(times=4)
    fresh = random_params({"head.weight": (3, 70), "new": (2,)})
    kept = {name: run.params[name] for name in ("a.weight", "a.bias")}
    new = resumed(run, fo.adam(0.01), kept | fresh).step(times=3)
    start = Run("pure", fo.adam(0.01), fresh)
    start.t, rest = 4, Run("pure", fo.adam(0.5), PARAMS).step(times=4)
    rest.tx = fo.adam(0.01)
    close(
        new.params,
        {k: rest.step(times=3 * (k == "a.weight")).params[k] for k in kept}
        | start.step(times=3).params,
    )
    if form == "adapter":
        keys = ("exp_avg", "exp_avg_sq", "step")
        assert set(new.report.missing_keys) == {f"{k}/{n}" for k in keys for n in fresh}
        dropped = {f"{k}/{n}" for k in keys for n in ("head.weight", "gain")}
        assert set(new.report.unexpected_keys) == dropped


@each_form
def test_half_a_stages_state_is_kept_only_where_the_stage_extends_the_old_one(form):
    def steps_after(old, new):
        state = resumed(Run(form, old, PARAMS).step(times=4), new).step().checkpoint()["state"]
        return int(state["step/gain"] if form == "pure" else state[3]["step"])

    assert steps_after(fo.adam(), fo.adam(amsgrad=True)) == 5
    assert steps_after(fo.adamax(), fo.adam()) == steps_after(fo.adagrad(), fo.adam()) == 1


@each_form
def test_a_ready_made_chain_and_its_spelled_out_form_share_checkpoints(form):
    for old, new in [(fo.adamw(RAMP), SPELLED_OUT), (SPELLED_OUT, fo.adamw(RAMP))]:
        run = resumed(Run(form, old, PARAMS).step(times=3), new, strict=True)
        close(run.step(times=3).params, trained("pure", old, PARAMS))


def _decay_groups(model, spared="bias"):
    named = list(model.named_parameters())
    groups = [
        {"params": [(name, p) for name, p in named if spared not in name]},
        {"params": [(name, p) for name, p in named if spared in name], "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, 0.01, weight_decay=0.5)


def test_torchs_decay_groups_load_into_the_mask_that_equals_them_and_no_other():
    model, twin = network(), network()
    theirs, ours = _decay_groups(model), fo.Optimizer(model, fo.adamw(mask=MATRICES))
    train(model, theirs)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    close(train(model, ours, 3, 3), train(twin, _decay_groups(twin), 6))
    with pytest.raises(ValueError, match="other values of 'weight_decay'"):
        ours.load_state_dict(_decay_groups(model, "0.").state_dict())


def test_one_saved_group_does_not_flatten_the_new_chains_groups():
    tx = fo.with_groups(fo.adam(), {"own": fo.Group(MATRICES, lr=0.5)})
    with pytest.raises(ValueError, match="differ in 'lr'"):
        resumed(Run("adapter", fo.adam(), PARAMS).step(), tx, strict=True)


def test_a_strict_load_warns_of_a_value_that_torch_would_not_have_saved():
    run = Run("adapter", fo.chain(fo.clip_by_global_norm(1.0), fo.sam(0.1), fo.sgd(1.0)), PARAMS)
    new = fo.chain(fo.clip_by_global_norm(0.1), fo.sam(0.2), fo.sgd(2.0))
    with pytest.warns(
        UserWarning, match=r"sets max_norm=1.0 in place of 0.1, rho=0.1 in place of 0.2\."
    ):
        group = resumed(run.step(), new, strict=True).optimizer.param_groups[0]
    assert (group["max_norm"], group["lr"]) == (1.0, 1.0)


def _each_entry(change):
    return lambda saved: [change(entry) for entry in saved["state"].values()]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved["state"][0].pop("count"), None),
        (lambda saved: saved.update(state={str(k): v for k, v in saved["state"].items()}), None),
        (
            lambda saved: saved.update(param_groups=json.loads(json.dumps(saved["param_groups"]))),
            None,
        ),
        (_each_entry(lambda entry: entry.update(step=float(entry["step"]))), None),
        (_each_entry(lambda entry: entry.pop("count")), "no entry has 'count'"),
        (_each_entry(lambda entry: entry.update(count=torch.tensor(-1))), "no count"),
        (_each_entry(lambda entry: entry.update(step=torch.tensor(torch.nan))), "no count"),
        (lambda saved: saved["state"][1].pop("step"), "lacks 'step'"),
        (lambda saved: saved["state"][1].update(exp_avg="lost"), "has 'lost'"),
        (lambda saved: saved["state"].update({9: saved["state"].pop(1)}), "no param group lists"),
        (lambda saved: saved["param_groups"][0].update(params=[0, 0, 1, 2]), "twice"),
        (lambda saved: saved["param_groups"][0].pop("betas"), "lacks 'betas'"),
        (lambda saved: saved["param_groups"][0].pop("params"), "no list of dicts"),
        (lambda saved: saved.update(state=[]), "no dict of dicts"),
    ],
)
def test_a_damaged_checkpoint_is_resumed_rightly_or_refused(damage, message):
    model, twin, tx = network(), network(), fo.adam(RAMP)
    source, target = fo.Optimizer(model, tx), fo.Optimizer(model, tx)
    train(model, source)
    saved, before = through_a_file(source.state_dict()), snapshot(model, target)
    damage(saved)
    if message is None:
        target.load_state_dict(saved)
        same(train(model, target, 3, 3), train(twin, fo.Optimizer(twin, tx), 6))
    else:
        with pytest.raises(ValueError, match=message):
            target.load_state_dict(saved)
        same(snapshot(model, target), before)


def test_state_goes_through_safetensors():
    model = nn.Sequential(network(), nn.Identity())
    source, target = (fo.Optimizer(model, fo.chain(CLIP, fo.adamw(RAMP))) for _ in range(2))
    train(model, source)
    saved, state = source.state_dict(), {}
    flat = {f"{i}:{key}": x for i, entry in saved["state"].items() for key, x in entry.items()}
    for name, tensor in safetensors.torch.load(safetensors.torch.save(flat)).items():
        state.setdefault(name.partition(":")[0], {})[name.partition(":")[2]] = tensor
    target.load_state_dict({"state": state, "param_groups": saved["param_groups"]})
    same(target.state_dict()["state"], saved["state"])


def test_a_new_optimizer_shows_a_distributed_checkpoint_the_keys_of_the_first_release():
    from torch.distributed.checkpoint import state_dict as distributed

    from ..released.test_promises import record

    old = record("ec0e725")["chains"]["adamw"]["adapter"]
    model, options = network(), distributed.StateDictOptions(flatten_optimizer_state_dict=True)
    optimizer = fo.Optimizer(model, fo.adamw(RAMP))
    shown = distributed.get_optimizer_state_dict(model, optimizer)
    with_leaves = {key for key, x in shown["param_groups"][0].items() if optree.tree_leaves([x])}
    assert with_leaves == {key for key, x in old["param_groups"][0].items() if x is not None}
    assert shown["state"]["0.bias"].keys() == old["state"][0].keys()
    train(model, optimizer)
    flat = through_a_file(distributed.get_optimizer_state_dict(model, optimizer, options=options))
    train(model, optimizer)
    distributed.set_optimizer_state_dict(model, optimizer, flat, options=options)
    assert optimizer.param_groups[0]["lr"] == float(RAMP(3))


@pytest.mark.parametrize(
    ("saving", "loading"),
    [
        (fo.shampoo(block_size=4), fo.shampoo()),
        (fo.shampoo(), fo.shampoo(block_size=4)),
        (fo.soap(stacks=False), fo.soap()),
        (fo.soap(), fo.soap(stacks=False)),
        [fo.muon_with_adamw(head=False, embeddings=False, others=x) for x in (False, None)],
    ],
)
def test_a_strict_load_raises_where_it_would_drop_state(saving, loading):
    shapes = {"mlp.experts.up_proj": (2, 8, 8), "mlp.router.weight": (2, 8)}
    params = {name: torch.ones(shape, requires_grad=True) for name, shape in shapes.items()}
    old, new = (fo.Optimizer(params.items(), tx) for tx in (saving, loading))
    sum(w.sum() for w in params.values()).backward()
    old.step()
    with pytest.raises(ValueError, match="strict=False"):
        new.load_state_dict(old.state_dict())
    assert not new.state
    with pytest.raises(ValueError, match="strict=False"):
        fo.load_state_dict(loading, fo.state_dict(saving, saving.init(params)), params)
    assert new.load_state_dict(old.state_dict(), strict=False).missing_keys
