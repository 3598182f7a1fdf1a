"""Record what a release hands to `torch.distributed.checkpoint`, and its runs with experts.

Run `python -m tests.released.resumes COMMIT`, with that commit installed.
"""

import copy
import lzma
import pathlib
import pickle
import sys

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import functorch_optim as fo

DATA = pathlib.Path(__file__).parent.parent / "data"
STEPS = 5  # before the checkpoint, and as many again after it
RATE = fo.linear_schedule(0.1, 0.01, 12)
OPTIMIZERS = {
    "scheduled": lambda net: fo.Optimizer(
        net, fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(RATE))
    ),
    "momentum": lambda net: fo.Optimizer(net, fo.sgd(RATE, momentum=0.9, dampening=0.1)),
    "accumulated": lambda net: fo.Optimizer(net, fo.multi_steps(fo.adam(RATE), 3)),
    "prodigy": lambda net: fo.Optimizer(net, fo.prodigy()),
    "averaged": lambda net: fo.Optimizer(net, fo.chain(fo.adam(RATE), fo.average_weights(0.5))),
}
# The first release had none of these.
LATER_OPTIMIZERS = {
    "int8": lambda net: fo.Optimizer(net, fo.compress_state(fo.adamw(RATE), torch.int8)),
    "class": lambda net: fo.optim.AdamW(net.parameters(), 0.1),
    "class with momentum": lambda net: fo.optim.RMSprop(net.parameters(), momentum=0.5),
}
# These were first recorded for 6bd563d.
LATEST_OPTIMIZERS = {
    "spikes": lambda net: fo.Optimizer(net, fo.skip_spikes(fo.adamw(RATE))),
    "psgd_kron": lambda net: fo.Optimizer(net, fo.psgd_kron(RATE)),
    "class in 8 bits": lambda net: fo.optim.AdamW8bit(net.parameters(), 0.1, min_8bit_size=8),
    "class with dampening": lambda net: fo.optim.SGD(net.parameters(), 0.1, 0.9, 0.5),
    "class with a schedule": lambda net: fo.optim.AdamW(net.parameters(), RATE),
}
ALL_OPTIMIZERS = OPTIMIZERS | LATER_OPTIMIZERS | LATEST_OPTIMIZERS
WITH_EXPERTS = {
    "muon_with_adamw": lambda **options: fo.muon_with_adamw(0.01, head=False, **options),
    "soap": lambda **options: fo.soap(0.01, **options),
    "galore": lambda **options: fo.galore(0.01, rank=2, **options),
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)).double()


def mixture():
    torch.manual_seed(0)
    experts = nn.ParameterDict({"down_proj": torch.randn(2, 4, 4)})
    mlp = nn.ModuleDict({"gate": nn.Linear(4, 2, bias=False), "experts": experts})
    return nn.ModuleDict({"embed": nn.Embedding(5, 4), "q": nn.Linear(4, 4), "mlp": mlp}).double()


def gradient(weight, t):
    return (3 * weight.detach() + t).sin()


def steps(net, optimizer, start=0):
    for t in range(start, start + STEPS):
        for param in net.parameters():
            param.grad = gradient(param, t)
        optimizer.step()
    optimizer.zero_grad()
    return copy.deepcopy(net.state_dict())


def _distributed(build):
    optimizer = build(net := network())
    record = {"middle": steps(net, optimizer)}
    for flat in (False, True):
        options = StateDictOptions(flatten_optimizer_state_dict=flat)
        record[flat] = copy.deepcopy(get_optimizer_state_dict(net, optimizer, options=options))
    return {**record, "end": steps(net, optimizer, STEPS)}


def _with_experts(tx):
    optimizer = fo.Optimizer(net := mixture(), tx)
    params = steps(net, optimizer)
    state = tx.update({k: gradient(w, 0) for k, w in params.items()}, tx.init(params), params)[1]
    return {
        "middle": params,
        "adapter": copy.deepcopy(optimizer.state_dict()),
        "pure": fo.state_dict(tx, state),
        "pickle": pickle.dumps((net, optimizer)),
        "end": steps(net, optimizer, STEPS),
    }


def main(commit):
    record = {
        "distributed": {name: _distributed(build) for name, build in ALL_OPTIMIZERS.items()},
        "experts": {name: _with_experts(tx()) for name, tx in WITH_EXPERTS.items()},
    }
    with lzma.open(DATA / f"{commit}.resumes.pickle.xz", "xb") as file:
        pickle.dump(record, file)


if __name__ == "__main__":
    main(sys.argv[1])
