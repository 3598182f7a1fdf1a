"""What frameworks do to an optimizer: they hide parameters, swap them, and take idle steps."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import functorch_optim as fo
from functorch_optim import optim
from functorch_optim._adapter.state import adapter

from ..support import LARGE, close, network, same, through_a_file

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


@each_kind_of_turn
def test_turns_plan_and_bind_nothing_anew(monkeypatch, turns):
    optimizer = optim.AdamW(grouped(pieces := new_pieces()))
    train(optimizer, pieces, turns, range(2))
    for name in ("GroupReader", "Engine", "Binding"):
        monkeypatch.delattr(adapter, name)
    train(optimizer, pieces, turns, range(3))
    assert [optimizer.state[piece]["step"] for piece in pieces] == [5, 5]


@each_kind_of_turn
def test_turns_share_one_count_so_that_random_bits_resume_exactly(turns):
    def trained(stops):
        pieces, saved = new_pieces(), None
        for steps in stops:
            optimizer = fo.Optimizer(grouped(pieces), fo.compress_state(fo.adam(), torch.bfloat16))
            if saved is not None:
                optimizer.load_state_dict(saved)
            train(optimizer, pieces, turns, steps)
            saved = through_a_file(optimizer.state_dict())
        return pieces, saved["state"][0]["count"]

    unbroken = trained([range(6)])
    same(trained([range(3), range(3, 6)]), unbroken)
    assert unbroken[1] == 12


@each_kind_of_turn
def test_a_count_stays_with_its_parameter_when_entries_are_rebuilt_between_turns(turns):
    optimizer = fo.Optimizer(grouped(pieces := new_pieces()), fo.sgd(0.1, momentum=0.9))
    train(optimizer, pieces[:1], turns=all_at_once, steps=range(2))
    train(optimizer, pieces, turns, range(1))
    for piece in pieces:
        optimizer.state[piece] = dict(optimizer.state[piece])
    train(optimizer, pieces, turns, range(1))
    state = optimizer.state_dict()["state"]
    assert [entry["momentum_step"] for entry in state.values()] == [4, 2]


@each_kind_of_turn
@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (fo.sgd(fo.linear_schedule(0.1, 0.0, 10)), "schedule of lr .* run fast"),
        (fo.sgd(lambda count: 0.1), "schedule of lr .* run fast"),
        (fo.chain(fo.clip_by_global_norm(1.0), fo.sgd()), "clip_by_global_norm works on the whole"),
        (fo.multi_steps(fo.sgd(), 2), "works on the whole tree"),
    ],
)
def test_a_chain_that_needs_one_call_a_step_is_refused_when_groups_take_turns(turns, tx, message):
    optimizer = fo.Optimizer(grouped(pieces := new_pieces()), tx)
    with pytest.raises(ValueError, match=f"in turns.*{message}"):
        train(optimizer, pieces, turns, range(1))
    same(pieces[1], new_pieces()[1])


def flattened(optimizer):
    """Every stage of ZeRO puts one flat piece in the place of each group's parameters."""
    for group in optimizer.param_groups:
        group["params"] = [nn.Parameter(nn.utils.parameters_to_vector(group["params"]))]
    return [group["params"][0] for group in optimizer.param_groups]


class undeclared(fo.Rule):
    def update_leaf(self, grad, state, param, s):
        return grad, {}


@fo.traceable
class keeps_state_for_matrices(fo.Rule):
    def init_leaf(self, param):
        return {"m": torch.zeros_like(param)} if param.ndim == 2 else {}

    def update_leaf(self, grad, state, param, s):
        return grad + state.get("m", 0), {key: grad for key in state}


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (fo.adamw(mask=fo.min_ndim(2)), "names or shapes"),
        (fo.chain(fo.freeze(fo.glob("0.*")), fo.sgd()), "names or shapes"),
        (fo.chain(fo.masked(fo.clip(1.0), fo.glob("0.*")), fo.sgd()), "names or shapes"),
        (fo.with_groups(fo.sgd(), {"b": fo.Group(fo.glob("*bias"), lr=0.5)}), "names or shapes"),
        (fo.with_layer_decay(fo.sgd(), 0.5, embeddings=fo.glob("0.*"), blocks=r"(2)"), "names"),
        (fo.muon_with_adamw(head=False, embeddings=False), "names or shapes"),
        (fo.chain(fo.clip_by_global_norm(1.0), fo.sgd()), "clip_by_global_norm sums"),
        (fo.lamb(0.1), "sums over parameters"),
        (fo.soap(), "flat pieces"),
        (fo.chain(fo.centralize(), fo.sgd()), "centralize may go by their shapes"),
        (fo.chain(keeps_state_for_matrices(), fo.sgd()), "may go by their shapes"),
        (fo.chain(undeclared(), fo.sgd()), "needs @fo.traceable on the class undeclared"),
    ],
)
def test_a_chain_that_goes_by_names_shapes_or_sums_is_refused_on_flat_pieces(tx, message):
    pieces = flattened(optimizer := fo.Optimizer(network(), tx))
    before = [piece.detach().clone() for piece in pieces]
    with pytest.raises(ValueError, match=message):
        train(optimizer, pieces, all_at_once, range(1))
    same(pieces, before)


@pytest.mark.parametrize(
    "build",
    [
        *[getattr(optim, name) for name in ("ASGD", "Adadelta", "Adagrad", "Adamax", "RAdam")],
        *[getattr(optim, name) for name in ("NAdam", "RMSprop", "Rprop", "SGD", "AdamW")],
        lambda params: fo.Optimizer(params, fo.lion(fo.linear_schedule(0.1, 0.0, 9))),
        lambda params: fo.Optimizer(params, fo.multi_steps(fo.ademamix(0.1), 2)),
    ],
)
def test_an_elementwise_chain_gives_the_same_on_one_flat_piece(build):
    params = list(network().parameters())
    train(build(params), params, all_at_once, range(4))
    pieces = flattened(optimizer := build(network().parameters()))
    close(train(optimizer, pieces, all_at_once, range(4))[0], nn.utils.parameters_to_vector(params))


def test_new_vectors_in_the_places_of_old_ones_are_neither_pieces_nor_turns():
    tx = fo.chain(fo.clip_by_global_norm(1.0), fo.sgd(fo.linear_schedule(0.1, 0.0, 9)))
    optimizer = fo.Optimizer(new_pieces(), tx)
    for _ in range(3):
        optimizer.param_groups[0]["params"] = pieces = new_pieces()
        train(optimizer, pieces, all_at_once, range(1))
    assert optimizer.state[pieces[0]]["count"] == 3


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
