"""Resuming through `torch.distributed.checkpoint`, and from checkpoints with odd contents."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import functorch_optim as fo
from functorch_optim import optim
from functorch_optim._compat import devices

from ..catalogue import NAMESAKES
from ..engine.ranks import check, launch, selected
from ..support import close, network, same, snapshot, through_a_file, train
from . import resume_worker

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
RAMP = fo.linear_schedule(0.01, 0.1, 10)
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)
# torch cannot make a first step without a closure, or with dense gradients, for these two.
CLASSES = sorted(set(NAMESAKES) - {"LBFGS", "SparseAdam"})


@pytest.fixture(scope="module")
def grid(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    launch(resume_worker, 2, folder, {case["name"] for case in selected(request)})
    return folder


@pytest.mark.slow
@pytest.mark.xdist_group("resumes")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.sampled(3)] * name.endswith("as on a GPU"))
        for name in resume_worker.SCENARIOS
    ],
)
def test_on_two_ranks(grid, name):
    check(grid, name, 2)


def hand_over(folder, source, target, options=None, **loading):
    """Both are a model and its optimizer."""
    for _, optimizer in (source, target):
        optimizer.zero_grad()
    dcp.save(get_optimizer_state_dict(*source, options=options), checkpoint_id=folder)
    state = get_optimizer_state_dict(*target, options=options)
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(**loading))
    set_optimizer_state_dict(*target, state, options=options)
    target[0].load_state_dict(source[0].state_dict())


@pytest.mark.parametrize("options", [None, FLAT], ids=["nested", "flattened"])
@pytest.mark.parametrize("modules", [(torch.optim, optim), (optim, torch.optim)])
@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.usefixtures("float64")
def test_a_running_job_changes_the_import_and_back(tmp_path, name, modules, options):
    def job(module, lr):
        model = torch.nn.Sequential(torch.nn.Linear(4, 3, bias=False))
        momentum = {"momentum": 0.5} if name in ("SGD", "RMSprop") else {}
        return model, getattr(module, name)(model.parameters(), lr, **momentum)

    source, target = job(modules[0], 0.01), job(modules[1], 0.5)
    train(*source)
    hand_over(tmp_path, source, target, options)
    close(train(*target, 3, 3), train(*source, 3, 3), 2e-3 if name == "Muon" else 1e-8)


@pytest.mark.parametrize("options", [None, FLAT], ids=["nested", "flattened"])
@pytest.mark.parametrize("tx", [fo.adamw(RAMP), fo.apply_if_finite(fo.adamw(RAMP))])
def test_a_partial_load_of_torchs_checkpoint_continues_the_schedule(tmp_path, tx, options):
    old, new = network(), network()
    source, target = (
        (old, torch.optim.AdamW(old.parameters())),
        (new, fo.Optimizer(new, tx)),
    )
    train(*source)
    hand_over(tmp_path, source, target, options, allow_partial_load=True)
    assert target[1].param_groups[0]["lr"] == float(RAMP(3))
    source[1].param_groups[0]["lr"] = float(RAMP(3))
    close(train(*target, 1, 3), train(*source, 1, 3))


def test_a_partial_load_without_a_count_is_refused_under_a_schedule(tmp_path):
    old, new = network(), network()
    source = old, torch.optim.SGD(old.parameters(), momentum=0.9)
    train(*source)
    with pytest.raises(ValueError, match="holds no step count"):
        target = new, fo.Optimizer(new, fo.sgd(RAMP, momentum=0.9))
        hand_over(tmp_path, source, target, allow_partial_load=True)


def test_entries_list_the_same_keys_for_every_caller():
    optimizer = fo.Optimizer(model := network(), fo.adamw(RAMP))
    get_optimizer_state_dict(model, optimizer)
    assert set(optimizer.state[model[0].bias]) == {"step", "exp_avg", "exp_avg_sq", "count"}
    train(model, optimizer)
    entry, seen = optimizer.state[model[0].bias], []
    optimizer.register_state_dict_pre_hook(lambda _: seen.append(set(entry)))
    get_optimizer_state_dict(model, optimizer)
    assert seen == [set(entry)] == [{"step", "exp_avg", "exp_avg_sq"}]
    assert entry["count"] == 3


@pytest.mark.parametrize("lost", ["a gate's count", "the schedule's count"])
def test_flattened_copies_that_cannot_be_completed_are_refused_with_the_remedy(lost):
    tx = fo.multi_steps(fo.adam(RAMP), 2) if lost == "a gate's count" else fo.adam(RAMP)
    optimizer = fo.Optimizer(model := network(), tx)
    train(model, optimizer)
    optimizer.state.clear()  # The parameters' steps now lag behind the count.
    train(model, optimizer)
    saved = through_a_file(get_optimizer_state_dict(model, optimizer, options=FLAT))
    expected = snapshot(model, optimizer)[1]
    train(model, optimizer)
    with pytest.raises(ValueError, match=r"optimizer\.state\.clear\(\)"):
        set_optimizer_state_dict(model, optimizer, saved, options=FLAT)
    optimizer.state.clear()
    optimizer.zero_grad()
    set_optimizer_state_dict(model, optimizer, saved, options=FLAT)
    same(snapshot(model, optimizer)[1], expected)


@pytest.mark.parametrize(("saves_on_gpu", "loads_on_gpu"), [(1, 0), (0, 1), (1, 1)])
def test_a_scheduled_rate_moves_between_devices(tmp_path, monkeypatch, saves_on_gpu, loads_on_gpu):
    monkeypatch.setattr(devices, "is_on_host", lambda device: not saves_on_gpu)
    optimizer = fo.Optimizer(model := network(), fo.adamw(RAMP))
    train(model, optimizer)
    assert isinstance(optimizer.param_groups[0]["lr"], torch.Tensor) == saves_on_gpu
    saved = get_optimizer_state_dict(model, optimizer)
    assert type(saved["param_groups"][0]["lr"]) is float
    monkeypatch.setattr(devices, "is_on_host", lambda device: not loads_on_gpu)
    if saves_on_gpu and loads_on_gpu:  # This is how the last release saved it.
        saved["param_groups"][0]["lr"] = RAMP(3)
    dcp.save(saved, checkpoint_id=tmp_path)
    fresh = fo.Optimizer(twin := network(), fo.adamw(RAMP))
    dcp.load(state := get_optimizer_state_dict(twin, fresh), checkpoint_id=tmp_path)
    set_optimizer_state_dict(twin, fresh, state)
    assert float(fresh.param_groups[0]["lr"]) == float(RAMP(3))


def test_a_checkpoint_from_eval_mode_says_how_to_load_it(tmp_path):
    source, target = [
        (model, fo.Optimizer(model, fo.schedule_free_adamw())) for model in (network(), network())
    ]
    train(*source)
    source[1].eval()
    with pytest.raises(ValueError, match=r"call eval\(\) on a new optimizer"):
        hand_over(tmp_path, source, target)


def test_no_part_of_a_tree_rules_state_may_be_missing():
    optimizer = fo.Optimizer(model := network(), fo.lbfgs())
    train(model, optimizer)
    saved, before = through_a_file(optimizer.state_dict()), snapshot(model, optimizer)
    keys = [key for key in saved["state"][1] if "/" in key]
    assert {"lbfgs/s", "lbfgs/pairs", "linesearch/grads"} <= set(keys)
    for key in keys:
        damaged = copy.deepcopy(saved)
        is_of_the_leaf = saved["state"][1][key].ndim
        for entry in [damaged["state"][1]] if is_of_the_leaf else damaged["state"].values():
            del entry[key]
        with pytest.raises(ValueError, match=f"lacks '{key}'"):
            optimizer.load_state_dict(damaged)
    same(snapshot(model, optimizer), before)


@fo.traceable
@dataclasses.dataclass(frozen=True)
class learned(fo.Rule):
    theta: object

    role = "rate"

    def update_leaf(self, grad, state, param, s):
        return -torch.stack([grad, param], -1) @ torch.utils._pytree.tree_leaves(self.theta)[0], {}


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: {"w": x}, lambda x: [{"w": (x,)}]])
def test_a_rule_that_holds_tensors_resumes_with_the_same_ones_only(hold):
    def optimizer_for(model, *theta):
        return fo.Optimizer(model, learned(hold(torch.tensor(theta).double())))

    optimizer = optimizer_for(model := network(), 0.1, 0.2)
    train(model, optimizer)
    saved, twin = through_a_file(optimizer.state_dict()), copy.deepcopy(model)
    (resumed := optimizer_for(twin, 0.1, 0.2)).load_state_dict(saved)
    same(train(twin, resumed), train(model, optimizer))
    with pytest.raises(ValueError, match="'theta' is fixed"):
        optimizer_for(twin, 0.1, 0.3).load_state_dict(saved)


@fo.traceable
@dataclasses.dataclass(frozen=True)
class through(fo.Rule):
    function: object

    role = "rate"

    def update_leaf(self, grad, state, param, s):
        return -self.function(grad), {}


@pytest.mark.parametrize("function", [torch.nn.Tanh(), lambda x: x.tanh()])
def test_a_rule_that_holds_a_module_or_a_function_resumes(function):
    model, twin = network(), network()
    optimizer, resumed = (fo.Optimizer(model, through(copy.deepcopy(function))) for _ in "12")
    train(model, optimizer)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    same(train(model, resumed, 3, 3), train(twin, fo.Optimizer(twin, through(function)), 6))
