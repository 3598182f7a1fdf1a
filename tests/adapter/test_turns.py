"""What frameworks do to an optimizer: they hide parameters, swap them, and take idle steps."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from functorch_optim import optim

from ..support import LARGE, close, through_a_file

CLASSES = {
    "AdamW": {},
    "NAdam": {},
    "Rprop": {},
    "SGD": {"momentum": 0.9, "dampening": 0.5},
}


def one_group_a_step(optimizer, pieces):
    """ZeRO 1 and 2 hide all groups but one."""
    every = optimizer.param_groups
    try:
        for group in every:
            optimizer.param_groups = [group]
            optimizer.step()
    finally:
        optimizer.param_groups = every


def one_piece_a_step(optimizer, pieces):
    """ZeRO 3 keeps its groups empty, and lends one of them a piece for each step."""
    groups = optimizer.param_groups
    for group in groups:
        group["params"] = []
    for i, piece in enumerate(pieces):
        groups[i]["params"] = [piece]
        optimizer.step()
        groups[i]["params"] = []
    for group, piece in zip(groups, pieces, strict=True):
        group["params"] = [piece]


def all_at_once(optimizer, pieces):
    optimizer.step()


each_kind_of_turn = pytest.mark.parametrize("turns", [one_group_a_step, one_piece_a_step])


def new_pieces():
    return [nn.Parameter(torch.ones(size).double()) for size in (LARGE[0] * LARGE[1], 3)]


def grouped(pieces):
    return [{"params": [piece]} for piece in pieces]


def train(optimizer, pieces, turns, steps):
    for t in steps:
        for piece in pieces:
            piece.grad = (piece.detach() * 3 + t).sin()
        turns(optimizer, pieces)
    return pieces


@each_kind_of_turn
@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.usefixtures("float64")
def test_groups_that_take_turns_train_and_resume_as_in_torch(name, turns):
    def trained(module):
        pieces, saved = new_pieces(), None
        for steps in (range(3), range(3, 6)):
            optimizer = getattr(module, name)(grouped(pieces), lr=0.1, **CLASSES[name])
            if saved is not None:
                optimizer.load_state_dict(saved)
            optimizer.param_groups[1]["lr"] /= 2
            train(optimizer, pieces, turns, steps)
            saved = through_a_file(optimizer.state_dict())
        return pieces

    close(trained(optim), trained(torch.optim))


def test_a_checkpoint_has_the_shown_parameters_and_the_optimizer_keeps_the_others():
    optimizer = optim.AdamW(grouped(pieces := new_pieces()))
    train(optimizer, pieces, all_at_once, range(2))
    hidden = optimizer.param_groups.pop()
    train(optimizer, pieces, all_at_once, range(2))
    assert list(optimizer.state_dict()["state"]) == [0]
    optimizer.param_groups.append(hidden)
    train(optimizer, pieces, all_at_once, range(1))
    assert [optimizer.state[piece]["step"] for piece in pieces] == [5, 3]


def idle_step(optimizer):
    """torchtitan, torchtune and torch.distributed.checkpoint make the state in this way."""
    (group,) = optimizer.param_groups
    rate, group["lr"] = group["lr"], 0.0
    for param in group["params"]:
        param.grad = torch.zeros_like(param)
    optimizer.step()
    optimizer.zero_grad()
    group["lr"] = rate


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.usefixtures("float64")
def test_a_class_counts_an_idle_step_and_shows_its_state_as_torch_does(name):
    def outcome(module):
        optimizer = getattr(module, name)(pieces := new_pieces(), lr=0.1, **CLASSES[name])
        idle_step(optimizer)
        shown = through_a_file(optimizer.state_dict())["state"]
        return shown, train(optimizer, pieces, all_at_once, range(2))

    close(outcome(optim), outcome(torch.optim))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("name", "options"), [*CLASSES.items(), ("Muon", {})])
def test_a_distributed_checkpoint_fills_the_state_of_an_idle_step(tmp_path, name, options):
    weights = [nn.Parameter(torch.ones(4, 4))]
    unbroken = getattr(optim, name)(weights, lr=0.1, **options)
    train(unbroken, weights, all_at_once, range(3))
    dcp.save(unbroken.state_dict()["state"], checkpoint_id=tmp_path)

    twins = [nn.Parameter(weights[0].detach().clone())]
    resumed = getattr(optim, name)(twins, lr=0.1, **options)
    idle_step(resumed)
    template = resumed.state_dict()
    dcp.load(template["state"], checkpoint_id=tmp_path)
    resumed.load_state_dict(template)
    close(
        train(resumed, twins, all_at_once, range(3, 6)),
        train(unbroken, weights, all_at_once, range(3, 6)),
    )


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.usefixtures("float64")
def test_torch_goes_on_from_a_checkpoint_with_a_parameter_that_has_had_no_gradient(name):
    def trained(module):
        optimizer = getattr(module, name)(pieces := new_pieces(), lr=0.1, **CLASSES[name])
        train(optimizer, pieces[:1], all_at_once, range(2))
        resumed = getattr(torch.optim, name)(pieces)
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
        return train(resumed, pieces, all_at_once, range(2))

    close(trained(optim), trained(torch.optim))
