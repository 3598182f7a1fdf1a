"""One of the two ranks of the grid in `test_resumes.py`: each chain, from each set-up to each."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import functorch_optim as fo
from functorch_optim._compat import devices
from functorch_optim._engine import blocks
from functorch_optim._precision.formats import expanded

from ..engine.ranks import serve, whole_of
from ..support import batch, close, loss_of, same, through_a_file

RATE = fo.warmup_cosine_decay_schedule(0.01, 0.05, 2, 10)
CHAINS = {
    "plain": fo.adamw(0.05),
    "scheduled": fo.chain(fo.clip_by_global_norm(0.5), fo.sgd(RATE, momentum=0.9, dampening=0.1)),
    "evaluation weights": fo.chain(fo.adam(RATE), fo.average_weights(0.5)),
    "int8": fo.compress_state(fo.adamw(0.05), torch.int8),
    "matrices": fo.muon_with_adamw(RATE, embeddings=False, head=fo.glob("3.*")),
}
mesh = functools.cache(lambda: init_device_mesh("cpu", (2,)))
SET_UPS = {
    "one process": lambda net: net,
    "DDP": nn.parallel.DistributedDataParallel,
    "FSDP2": lambda net: fully_shard(net, mesh=mesh()),
}
FORMS = {
    "torch.save": {"full_state_dict": True},
    "distributed": {},
    "flattened": {"flatten_optimizer_state_dict": True},
}


def built(set_up, tx):
    """Only the second layer's rows fill int8 blocks."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    net = SET_UPS[set_up](net)
    return net, fo.Optimizer(net, tx)


def train(set_up, net, optimizer, start):
    """It ends in eval mode, in which trainers save."""
    optimizer.train()
    for t in range(start, start + 3):
        data = [x if set_up == "one process" else x.chunk(2)[dist.get_rank()] for x in batch(t)]
        loss_of(net, data).backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.eval()
    return list(map(whole_of, net.parameters()))


def moments(net, optimizer):
    def moment(entry):
        if "exp_avg_sq" in entry:
            return whole_of(entry["exp_avg_sq"]).float()
        return expanded(*[whole_of(entry[f"exp_avg_sq_{key}"]) for key in ("codes", "scales")])

    return [moment(optimizer.state[param]) for param in net.parameters()]


def load(net, optimizer, saved, folder, options):
    optimizer.eval()
    if options.full_state_dict:
        saved = through_a_file(saved)
    else:
        saved = dict(zip("mo", get_state_dict(net, optimizer, options=options), strict=True))
        dcp.load(saved, checkpoint_id=folder)
    states = {"model_state_dict": saved["m"], "optim_state_dict": saved["o"]}
    set_state_dict(net, optimizer, **states, options=options)


def from_each_to_each(name, form, folder):
    options = StateDictOptions(**FORMS[form])
    for saver in SET_UPS:
        first = built(saver, CHAINS[name])
        train(saver, *first, 0)
        saved = dict(zip("mo", get_state_dict(*first, options=options), strict=True))
        if options.full_state_dict:
            saved = through_a_file(saved)
        else:
            dcp.save(saved, checkpoint_id=folder / saver)
        before = moments(*first) if name == "int8" else None
        expected = train(saver, *first, 3)
        for loader in SET_UPS:
            second = built(loader, CHAINS[name])
            load(*second, saved, folder / saver, options)
            if loader != saver and name == "int8":  # The two round other values from here on.
                torch.testing.assert_close(moments(*second), before, rtol=2**-4, atol=0)
            else:
                (same if loader == saver else close)(train(loader, *second, 3), expected)


def as_on_a_gpu(scenario, folder):
    with (
        mock.patch.object(devices, "is_on_host", lambda device: False),
        mock.patch.object(blocks, "is_cpu", lambda device: False),
    ):
        scenario(folder)


def private_steps_are_refused(folder):
    net = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="replicas would part"):
        fo.Optimizer(net.parameters(), fo.dpsgd(0.1, l2_norm_clip=1, noise_multiplier=1, seed=0))


GRID = {
    f"{name}, {form}": functools.partial(from_each_to_each, name, form)
    for name, form in itertools.product(CHAINS, FORMS)
}
SCENARIOS = {
    **GRID,
    **{f"{name}, as on a GPU": functools.partial(as_on_a_gpu, run) for name, run in GRID.items()},
    "DP-SGD": private_steps_are_refused,
}

if __name__ == "__main__":
    serve(SCENARIOS)
