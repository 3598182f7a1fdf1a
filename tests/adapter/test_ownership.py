"""The user owns the parameters and the state, and may do anything to them between two steps."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import functorch_optim as fo
from functorch_optim._adapter.state import unlisted

from ..catalogue import NAMES, runnable
from ..own_rules import heavy_ball
from ..support import (
    EAGER_AND_COMPILED,
    LARGE,
    Run,
    batch,
    close,
    headline,
    loss_of,
    network,
    random_params,
    same,
    train,
    trained,
    wavy,
    weights,
)

RAMP = fo.linear_schedule(1.0, 0.0, 10)


def _stepped(tx, shapes=((3, 2), LARGE), compiled=False):
    model = nn.ParameterList([torch.ones(shape) for shape in shapes])
    optimizer = fo.Optimizer(model, tx, compile=compiled)
    _step(model, optimizer)
    return model, optimizer


def _step(model, optimizer):
    optimizer.step(lambda: sum(p.sum() for p in model.parameters()).backward())
    optimizer.zero_grad()


def _offload(model, optimizer):
    for entry in optimizer.state.values():
        entry.update({key: value.to("meta") for key, value in entry.items()})


def _reassign(model, optimizer):
    for entry in optimizer.state.values():
        entry["exp_avg"].data = entry["exp_avg"].clone()


def _swap(model, optimizer):
    optimizer.state.clear()
    for i in range(len(model)):
        model[i] = optimizer.param_groups[0]["params"][i] = nn.Parameter(model[i].detach().clone())


@pytest.mark.parametrize("compiled", EAGER_AND_COMPILED)
@pytest.mark.parametrize(
    ("act", "of_weights"),
    [
        (lambda model, optimizer: optimizer.state.clear(), False),
        (lambda model, optimizer: optimizer.load_state_dict(optimizer.state_dict()), False),
        (_offload, False),
        (_reassign, False),
        (lambda model, optimizer: model.double(), True),
        (_swap, True),
    ],
    ids=["clear", "load", "offload", "data", "cast", "swap"],
)
@pytest.mark.usefixtures("separate_kernels")
def test_what_torch_would_free_is_freed_at_once(act, of_weights, compiled):
    model, optimizer = _stepped(fo.chain(fo.gsam(), fo.adamw()), compiled=compiled)
    memory = [
        weakref.ref((p if of_weights else optimizer.state[p]["exp_avg"]).untyped_storage())
        for p in model
    ]
    gc.disable()
    try:
        act(model, optimizer)
        assert [storage() for storage in memory] == [None, None]
    finally:
        gc.enable()
    if act is not _offload:
        _step(model, optimizer)


@pytest.mark.slow
def test_the_engines_own_copies_go_with_the_state():
    def large_tensors():
        gc.collect()
        tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor]
        return sum(x.numel() == LARGE[0] * LARGE[1] for x in tensors)

    before = large_tensors()
    model, optimizer = _stepped(fo.chain(fo.gsam(), heavy_ball, fo.adamw()))
    assert large_tensors() > before
    optimizer.state.clear()
    assert (large_tensors(), len(model)) == (before, 2)


def test_a_step_keeps_neither_the_params_nor_the_state_alive():
    run = Run("step", headline(), random_params({"a.bias": (3,), "large": LARGE})).step()
    memory = [weakref.ref(x["large"].untyped_storage()) for x in (run.params, run.state["exp_avg"])]
    run.params = run.state = None
    assert [storage() for storage in memory] == [None, None]


FACTORED_OR_IN_BLOCKS = {"adafactor", "scale_by_adafactor", "compress_state"}
FACTORED_OR_IN_BLOCKS |= {"galore", "scale_by_galore", "soap", "scale_by_soap", "scale_by_lbfgs"}
FACTORED_OR_IN_BLOCKS |= {"shampoo", "scale_by_shampoo", "psgd_kron", "scale_by_psgd_kron"}


@pytest.mark.parametrize("name", sorted(set(NAMES) - FACTORED_OR_IN_BLOCKS))
@pytest.mark.sampled(4)
def test_every_listed_key_but_torchs_scalars_is_like_the_parameter(name):
    tx = fo.chain(fo.named("first", fo.clip_by_global_norm(1.0)), runnable(name))
    params = random_params({"0.weight": (5, 3), "0.bias": (5,)})
    run = Run("adapter", tx, params).step(times=3).resumed()
    for key, param in run.named.items():  # as pruning does, but it keeps every row
        entry, rows = run.optimizer.state.pop(param), torch.arange(5)
        run.named[key] = new = nn.Parameter(param.detach()[rows])
        for group in run.optimizer.param_groups:
            group["params"] = [new if p is param else p for p in group["params"]]
        scalars = ("step", "mu_product", "eta", "mu")
        run.optimizer.state[new] = {k: v if k in scalars else v[rows] for k, v in entry.items()}
    run.params = fo.detach(run.named)
    close(run.step(times=3).params, trained("pure", tx, params))


@pytest.mark.parametrize("change", ["replace", "reorder"])
def test_rebuilt_entries_keep_their_scalars_even_if_an_id_is_reused(change, monkeypatch):
    def gradient(params, t):  # The two leaves' sums of weights come to differ.
        return wavy(params, t) | ({"a": None} if t == 1 else {})

    tx, params = fo.schedule_free_adamw(0.1), random_params({"a": (5,), "b": (5,)})
    run = Run("adapter", tx, params).step(gradient, 3)
    state, (group,) = run.optimizer.state, run.optimizer.param_groups
    former = dict(run.named)
    for key, param in former.items():
        run.named[key] = nn.Parameter(param.detach().clone()) if change == "replace" else param
        state[run.named[key]] = dict(state.pop(param))
    if change == "replace":
        group["params"] = list(run.named.values())
        # Python may give the new "b" the address of the old "a", which is freed by then.
        reused = {id(run.named["b"]): id(former["a"])}
        monkeypatch.setattr(unlisted, "id", lambda x: reused.get(id(x), id(x)), raising=False)
    else:
        group["params"].reverse()
        group["param_names"].reverse()
    run.params = fo.detach(run.named)
    close(run.step(gradient, 3).params, trained("pure", tx, params, gradient=gradient))


@pytest.mark.parametrize(
    "reset",
    [
        lambda state, first: state.clear(),
        lambda state, first: state.pop(first),
        lambda state, first: state[first].clear(),
        lambda state, first: [x.zero_() for entry in state.values() for x in entry.values()],
    ],
    ids=["all", "popped", "cleared", "zeroed"],
)
@pytest.mark.parametrize("then", ["step", "load", "copy"])
def test_resetting_moments_leaves_the_schedule_and_the_rate_shown_is_applied(reset, then):
    model, optimizer = _stepped(fo.adam(RAMP, eps=0.0))
    reset(optimizer.state, model[0])
    if then == "load":
        saved, optimizer = optimizer.state_dict(), fo.Optimizer(model, fo.adam(RAMP, eps=0.0))
        optimizer.load_state_dict(saved)
    elif then == "copy":
        model, optimizer = copy.deepcopy((model, optimizer))
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.9)
    _step(model, optimizer)
    close(weights(model), [torch.full_like(p, 1 - 1.0 - 0.9) for p in model], 1e-6)


def test_clearing_the_state_restarts_prodigys_estimate_too():
    run = Run("adapter", fo.prodigy(), random_params()).step(times=9)
    run.optimizer.state.clear()
    fresh = Run("adapter", fo.prodigy(), run.params)
    fresh.t = run.t
    same(run.step(times=3).params, fresh.step(times=3).params)


def test_a_count_that_is_written_into_an_entry_takes_effect():
    model, optimizer = _stepped(fo.sgd(RAMP))
    optimizer.state[model[1]]["count"] = torch.tensor(5)
    _step(model, optimizer)
    assert (float(optimizer.metrics()["lr"]), optimizer.state[model[0]]["count"]) == (0.5, 6)


def test_a_copy_of_the_whole_state_brings_back_its_count_and_a_copy_of_one_entry_does_not():
    model, optimizer = _stepped(fo.sgd(RAMP, momentum=0.5))
    copies = copy.deepcopy([optimizer.state[param] for param in model])
    for count, restored in [(3, 1), (2, 2)]:
        _step(model, optimizer)
        optimizer.state.update(zip(model, copy.deepcopy(copies[:restored]), strict=False))
        _step(model, optimizer)
        assert optimizer.state[model[0]]["count"] == count


def test_a_plain_stages_entry_may_be_deleted():
    model, optimizer = _stepped(fo.chain(heavy_ball, fo.sgd(1.0)))
    del optimizer.state[model[0]]
    _step(model, optimizer)
    assert [float(p.detach().mean()) for p in model] == [-1.0, -1.5]


def test_a_state_dict_that_is_kept_stays_of_one_moment():
    model, optimizer = _stepped(fo.adam(RAMP))
    kept = optimizer.state_dict()
    optimizer.param_groups[0]["weight_decay"] = 0.1  # which moves the small leaf's state
    for _ in range(3):
        _step(model, optimizer)
    other = fo.Optimizer(model, fo.adam(RAMP))
    other.load_state_dict(kept)
    same(other.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("first", [fo.sam(0.5), fo.gsam(0.5)], ids=["sam", "gsam"])
def test_a_forward_pass_may_reassign_a_weights_data(first):
    def reassign(layer, inputs):
        layer.weight.data = layer.weight.data.clone()

    ours, plain, tx = network(), network(), fo.chain(first, fo.adam(0.1))
    ours[0].register_forward_pre_hook(reassign)
    same(train(ours, fo.Optimizer(ours, tx)), train(plain, fo.Optimizer(plain, tx)))


def _lazy():
    torch.manual_seed(0)
    return nn.Sequential(nn.LazyLinear(7), nn.Tanh(), nn.LazyLinear(3)).double()


def test_lazy_modules_work_unless_groups_go_by_their_shapes():
    tx = fo.chain(fo.sam(), fo.adamw(0.1, weight_decay=0.5, mask=fo.min_ndim(2)))
    early = _lazy()
    trained_early = train(early, fo.Optimizer(early, tx))
    late = _lazy()
    late(batch()[0])
    same(trained_early, train(late, fo.Optimizer(late, tx)))
    with pytest.raises(ValueError, match="Run one forward pass"):
        fo.Optimizer(_lazy(), fo.with_groups(tx, {"own": fo.Group(fo.min_ndim(2), lr=0.5)}))


def test_a_step_in_inference_mode_does_not_break_later_ones():
    def scenario(model, optimizer):
        for t in range(4):
            loss_of(model, batch(t)).backward()
            model[0].weight.data = model[0].weight.data.clone()
            with torch.inference_mode(t % 2 == 0):
                optimizer.step()
        return weights(model)

    ours, theirs = network(), network()
    expected = scenario(theirs, torch.optim.SGD(theirs.parameters(), 0.1))
    close(scenario(ours, fo.Optimizer(ours, fo.chain(fo.sgd(0.1), fo.average_weights()))), expected)


def test_frozen_parameters_may_be_sparse_or_offloaded():
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 1))

    def step(net, params, *first):
        optimizer = fo.Optimizer(params, fo.chain(*first, fo.sam(), fo.sgd(0.1)))
        optimizer.step(lambda: net(torch.tensor([1, 2])).square().sum().backward())
        return weights(net[1])

    ours, plain = model(), model()
    ours.offloaded = nn.Parameter(torch.empty(3, device="meta"), requires_grad=False)
    same(step(ours, ours, fo.freeze(fo.glob("0.*"))), step(plain, plain[1]))


def test_a_write_that_no_stage_can_honour_raises():
    for tx, key, value, message in [
        (fo.sgd(0.1, weight_decay=0.1), "decoupled_weight_decay", True, "cannot be moved"),
        (fo.prodigy(weight_decay=0.1), "decoupled_weight_decay", False, "cannot be moved"),
        (fo.yogi(0.1), "weight_decay", 0.1, "no stage reads it"),
        (fo.adam(), "differentiable", True, "pure tx.update"),
    ]:
        model, optimizer = _stepped(tx)
        optimizer.param_groups[0][key] = value
        with pytest.raises(ValueError, match=message):
            _step(model, optimizer)


def test_groups_that_are_added_later_get_distinct_names_and_the_chains_treatment():
    def scenario(late):
        model, schedule = network(), fo.linear_schedule(0.1, 0.01, 5)
        tx = fo.adamw(schedule, mask=fo.glob("*weight"))
        tx = fo.with_groups(tx, {"biases": fo.Group(fo.glob("*bias"), lr=fo.times(2))})
        optimizer = fo.Optimizer((model[0] if late else model).parameters(), tx, module=model)
        if late:
            optimizer.add_param_group({"params": model[2].parameters()})
        return train(model, optimizer), [group["name"] for group in optimizer.param_groups]

    (at_once, _), (in_turn, names) = scenario(False), scenario(True)
    close(in_turn, at_once)
    assert names == ["biases", "default", "biases/2", "default/3"]


def test_weights_that_are_loaded_in_eval_mode_survive_train():
    model, optimizer = _stepped(fo.chain(fo.sgd(0.5), fo.average_weights(0.5)))
    optimizer.eval()
    model.load_state_dict({"0": torch.full((3, 2), 7.0)}, strict=False)
    optimizer.train()
    assert [float(p.detach().mean()) for p in model] == [7.0, 0.5]
