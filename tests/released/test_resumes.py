"""Distributed checkpoints of each release, and runs from before experts were told apart."""

import functools
import lzma
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import functorch_optim as fo

from ..support import close, same, through_a_file
from .resumes import (
    ALL_OPTIMIZERS,
    DATA,
    LATER_OPTIMIZERS,
    OPTIMIZERS,
    STEPS,
    WITH_EXPERTS,
    mixture,
    network,
    steps,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
RUNS = [("ec0e725", name) for name in OPTIMIZERS]
RUNS += [("4b2f92f", name) for name in OPTIMIZERS | LATER_OPTIMIZERS]
RUNS += [("6bd563d", name) for name in ALL_OPTIMIZERS]
RESTARTED = {"muon_with_adamw": "mlp.gate.weight", "soap": "mlp.experts.down_proj"}
RESTARTED["galore"] = RESTARTED["soap"]


@functools.cache
def record(release):
    with lzma.open(DATA / f"{release}.resumes.pickle.xz") as file:
        return pickle.load(file)


@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(("release", "name"), RUNS)
@pytest.mark.sampled(3)
def test_a_distributed_checkpoint_resumes(tmp_path, release, name, flat, has_stepped):
    run, options = record(release)["distributed"][name], StateDictOptions()
    options.flatten_optimizer_state_dict = flat
    dcp.save(run[flat], checkpoint_id=tmp_path)
    optimizer = ALL_OPTIMIZERS[name](net := network())
    if has_stepped:
        steps(net, optimizer, 2)
        optimizer.state.clear()  # This is the step that docs/upgrading.md gives.
        optimizer.zero_grad()
    net.load_state_dict(run["middle"])
    state = get_optimizer_state_dict(net, optimizer, options=options)
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(net, optimizer, state, options=options)
    close(steps(net, optimizer, STEPS), run["end"])


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_flattened_state_dict_from_a_file_resumes_a_new_optimizer(release, name):
    run, options = record(release)["distributed"][name], StateDictOptions()
    options.flatten_optimizer_state_dict = True
    optimizer = ALL_OPTIMIZERS[name](net := network())
    net.load_state_dict(run["middle"])
    set_optimizer_state_dict(net, optimizer, through_a_file(run[True]), options=options)
    close(steps(net, optimizer, STEPS), run["end"])


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_a_strict_load_of_a_run_with_experts_names_the_arguments_that_resume_it(name):
    run, tx, net = record("4b2f92f")["experts"][name], WITH_EXPERTS[name](), mixture()
    optimizer = fo.Optimizer(net, tx)
    for load in (
        lambda: optimizer.load_state_dict(run["adapter"]),
        lambda: fo.load_state_dict(tx, run["pure"], run["middle"]),
    ):
        with pytest.raises(ValueError, match=r"strict=False.*stacks=False.*others=False"):
            load()
    assert not optimizer.state


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_a_loose_load_of_a_run_with_experts_names_what_begins_anew(name):
    run, tx, net = record("4b2f92f")["experts"][name], WITH_EXPERTS[name](), mixture()
    net.load_state_dict(run["middle"])
    optimizer, restarted = fo.Optimizer(net, tx), RESTARTED[name]
    report = optimizer.load_state_dict(run["adapter"], strict=False)
    assert {key.partition("/")[2] for key in report.missing_keys} == {restarted}
    end = steps(net, optimizer, STEPS)
    for key in ("embed.weight", "q.weight", "q.bias"):
        close(end[key], run["end"][key])
    assert optimizer.state[net.get_parameter(restarted)]["step"] == STEPS - (name == "soap")

    state = fo.load_state_dict(tx, run["pure"], run["middle"], strict=False)
    assert state["step"][restarted] == 0
    assert state["step"]["q.bias"] == run["pure"]["state"]["step/q.bias"]


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_a_run_with_experts_can_go_on_as_before(name):
    run, net = record("4b2f92f")["experts"][name], mixture()
    options = {"others": False} if name == "muon_with_adamw" else {}
    optimizer = fo.Optimizer(net, WITH_EXPERTS[name](stacks=False, **options))
    net.load_state_dict(run["middle"])
    optimizer.load_state_dict(run["adapter"])
    close(steps(net, optimizer, STEPS), run["end"])


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_a_pickled_run_with_experts_keeps_all_of_its_state(name):
    run = record("4b2f92f")["experts"][name]
    net, optimizer = pickle.loads(run["pickle"])
    same(optimizer.state_dict()["state"], run["adapter"]["state"])
    end, corrected = steps(net, optimizer, STEPS), name == "muon_with_adamw"
    differing = [key for key in end if not torch.allclose(end[key], run["end"][key], 0, 1e-9)]
    assert differing == ["mlp.experts.down_proj"] * corrected


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_a_run_that_tells_its_experts_apart_loads_and_unpickles(name):
    run, net, tx = record("6bd563d")["experts"][name], mixture(), WITH_EXPERTS[name]()
    net.load_state_dict(run["middle"])
    optimizer = fo.Optimizer(net, tx)
    optimizer.load_state_dict(run["adapter"])
    for resumed in [(net, optimizer), pickle.loads(run["pickle"])]:
        close(steps(*resumed, STEPS), run["end"])
    state = fo.load_state_dict(tx, run["pure"], run["middle"])
    same(fo.state_dict(tx, state)["state"], run["pure"]["state"])
