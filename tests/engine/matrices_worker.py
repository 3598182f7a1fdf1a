"""Rules that need whole leaves, on shards. Each process gets the gradients of a single one."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import functorch_optim as fo
from functorch_optim._engine.backends import gathered
from functorch_optim._trees.shards import distributed_like

from .. import own_rules as own
from ..catalogue import in_six_bytes
from ..rule.test_matrix_hooks import PLAIN, renewed_norm
from ..support import batch, close, loss_of, random_params
from .ranks import serve, whole_of

# They shard unevenly, and some leave a rank nothing.
SHAPES = {"embed": (9, 4), "conv": (5, 2, 2, 3), "head": (1, 6), "bias": (3,), "wide": (6, 64)}
SHAPES |= {f"hidden{i}": (6, 6) if i % 2 else (7, 3) for i in range(5)}
RATE = fo.scale_by_learning_rate(0.1)


def model(shapes=SHAPES):
    return nn.ParameterDict(random_params(shapes))


def fsdp(net):
    holder = nn.Module()
    for name, param in net.items():
        holder.register_parameter(name, param)
    return fully_shard(holder, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def placed(net, shape, placements):
    mesh = init_device_mesh("cpu", shape)
    for name, param in net.items():
        own = placements if param.ndim > 1 else [Replicate()] * len(shape)
        net[name] = distribute_tensor(param.detach(), mesh, own)
    return net


def trained(net, optimizer, steps):
    named = dict(net.named_parameters())
    for t in steps:

        def closure(t=t):
            grads = random_params({name: named[name].shape for name in sorted(named)}, seed=t + 1)
            for name, param in named.items():
                absent = name == f"hidden{t}"
                param.grad = None if absent else distributed_like(grads[name], param)

        optimizer.step(closure)
    return {name: whole_of(param) for name, param in named.items()}


def alone(tx, steps=6):
    torch.manual_seed(0)
    return trained(net := model(), fo.Optimizer(net, tx), range(steps))


def equals_one_process(tx, folder, wrap=fsdp, **options):
    net = wrap(model())
    torch.manual_seed(0)
    close(trained(net, fo.Optimizer(net, tx, **options), range(6)), alone(tx))


def resumes_what_two_ranks_saved(tx, folder):
    if dist.get_world_size() == 2:
        optimizer = fo.Optimizer(net := fsdp(model()), tx)
        trained(net, optimizer, range(3))
        dcp.save(dict(zip("mo", get_state_dict(net, optimizer), strict=True)), checkpoint_id=folder)
    for net in (fsdp(model()), model()):
        optimizer = fo.Optimizer(net, tx)
        saved = dict(zip("mo", get_state_dict(net, optimizer), strict=True))
        dcp.load(saved, checkpoint_id=folder)
        set_state_dict(net, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"])
        close(trained(net, optimizer, range(3, 6)), alone(tx))


def _a_full_checkpoint_resumes(folder):
    tx, options = CHAINS["soap"], StateDictOptions(full_state_dict=True)
    first, second = ((net, fo.Optimizer(net, tx)) for net in (fsdp(model()), fsdp(model())))
    trained(*first, range(3))
    weights, state = get_state_dict(*first, options=options)
    set_state_dict(*second, model_state_dict=weights, optim_state_dict=state, options=options)
    close(trained(*second, range(3, 6)), alone(tx))


def _collectives_are_batched_and_work_and_state_are_shared_out(folder):
    ranks, seen = dist.get_world_size(), []
    net = fsdp(model({f"w{i}": (8, 12) for i in range(32)}))

    @fo.traceable  # Any other rule would run on all ranks.
    class counted(fo.scale_by_soap):
        def update_leaf(self, grad, state, param, s):
            seen.append(1)
            return fo.scale_by_soap.update_leaf(self, grad, state, param, s)

    optimizer = fo.Optimizer(net, fo.chain(fo.clip_by_global_norm(1.0), counted(), fo.sgd(0.01)))
    trained(net, optimizer, range(2))
    seen.clear()
    with torch.profiler.profile() as profile:
        optimizer.step()
    names = [event.name for event in profile.events() if event.name.startswith("gloo:")]
    batches = 32 // (ranks * gathered.LEAVES_A_RANK)
    assert names == ["gloo:all_reduce", *["gloo:all_to_all"] * 2 * batches] and batches <= 4
    assert len(seen) == 32 // ranks
    held = [x for entry in optimizer.state.values() for x in entry.values() if x.ndim]
    here = sum(x.to_local().untyped_storage().nbytes() for x in held)
    assert here <= 1.05 * sum(x.numel() * 8 for x in held) / ranks


def _only_the_rule_that_needs_it_is_gathered(folder):
    net = fsdp(model({"w": (8, 64)}))
    optimizer, sent = fo.Optimizer(net, fo.chain(fo.centralize(), fo.adamw())), []
    real = dist.all_to_all_single
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", lambda *x: sent.append(len(x[1])) or real(*x))
        trained(net, optimizer, range(1))
    assert sent[0] == net.w.to_local().nbytes


def _a_real_model_trains_as_in_one_process(folder):
    def final(sharded):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 3)).double()
        ranks, rank = (dist.get_world_size(), dist.get_rank()) if sharded else (1, 0)
        net = fully_shard(net, mesh=init_device_mesh("cpu", (ranks,))) if sharded else net
        optimizer = fo.Optimizer(net, fo.muon_with_adamw(0.01, head=fo.glob("3.*")))
        for t in range(4):
            optimizer.zero_grad()
            loss_of(net, [part.chunk(ranks)[rank] for part in batch(t)]).backward()
            optimizer.step()
        assert isinstance(net[0].weight, DTensor) == sharded
        return list(map(whole_of, net.parameters()))

    close(final(True), final(False))


def _in_other_placements(folder):
    ranks = dist.get_world_size()
    for shape, placements in (
        ((ranks,), [Shard(1)]),
        ((ranks // 2, 2), [Replicate(), Shard(0)]),
        ((2, ranks // 2), [Shard(0), Shard(1)]),
    ):
        wrap = functools.partial(placed, shape=shape, placements=placements)
        for name in ("soap", "adafactor"):
            equals_one_process(CHAINS[name], folder, wrap)


CHAINS = {
    "muon": fo.chain(fo.clip_by_global_norm(1.0), fo.muon_with_adamw(0.1)),
    "adafactor": fo.adafactor(0.1),
    "soap": fo.soap(0.1, precondition_frequency=2),
    "galore": fo.galore(0.1, rank=2, update_proj_gap=2),
    "shampoo": fo.shampoo(0.1, precondition_frequency=2, block_size=5, matrix_eps=1e-3),
    "psgd": fo.psgd_kron(0.1, max_size_triangular=8),
    "normuon": fo.normuon_with_adamw(0.1),
    "0-d state": fo.chain(renewed_norm(), RATE),
    "a user's": fo.chain(own.column_statistics(), own.momentum_if_large(), RATE),
}
MORE = {
    "around Adam": fo.chain(
        fo.adaptive_grad_clip(0.1),
        fo.add_noise(0.1, 0.5),
        fo.scale_by_adam(),
        fo.centralize(),
        RATE,
    ),
    "before SAM": fo.chain(fo.centralize(), fo.gsam(), fo.adamw(0.1)),
    "a whole sum": fo.chain(own.largest_in_a_sum(), own.halved_if_matrix(), RATE),
    "random": fo.chain(own.langevin(), RATE),
    "cautious": fo.chain(fo.cautious(fo.chain(fo.trace(0.9), own.unit_norm(), PLAIN)), RATE),
    "gated": fo.multi_steps(CHAINS["galore"], 2),
    "grafted": fo.skip_spikes(fo.graft(CHAINS["soap"], fo.adam(0.1)), 1.01),
    "compressed": in_six_bytes(CHAINS["soap"], torch.bfloat16),
    "int8": fo.compress_state(CHAINS["muon"], torch.int8, fo.glob("wide")),
}
SCENARIOS = {
    **{name: functools.partial(equals_one_process, tx) for name, tx in (CHAINS | MORE).items()},
    **{
        f"resumed {name}": functools.partial(resumes_what_two_ranks_saved, tx)
        for name, tx in CHAINS.items()
    },
    **{
        scenario.__name__.strip("_"): scenario
        for scenario in (
            _a_full_checkpoint_resumes,
            _collectives_are_batched_and_work_and_state_are_shared_out,
            _only_the_rule_that_needs_it_is_gathered,
            _a_real_model_trains_as_in_one_process,
            _in_other_placements,
        )
    },
}

if __name__ == "__main__":
    serve(SCENARIOS)
