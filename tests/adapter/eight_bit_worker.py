"""Resumes from what bitsandbytes and torchao write. Only this process can import the two."""

import functools
import pathlib
import sys

import pytest
import torch
from torch import nn

from functorch_optim import optim

from ..support import cloned, close, random_params, wavy

# torchao quantizes only the first, and bitsandbytes also the second, whose last block is short.
SHAPES = {"even": (64, 128), "ragged": (67, 70), "small": (9,)}
OPTIONS = {"lr": 0.01, "betas": (0.8, 0.95), "weight_decay": 0.3}


def train(optimizer, named, steps):
    for t in steps:
        for name, grad in wavy(cloned(named), t).items():
            named[name].grad = grad
        optimizer.step()


def saved_by(build, path):
    named = {name: nn.Parameter(w) for name, w in random_params(SHAPES, torch.float32).items()}
    theirs = build(list(named.values()))
    train(theirs, named, range(5))
    torch.save(theirs.state_dict(), path)
    return theirs, named, torch.load(path, weights_only=True)


def check_resume(build, ours, first_moment, path):
    theirs, named, checkpoint = saved_by(functools.partial(build, **OPTIONS), path)
    start = cloned(named)
    twins = {name: nn.Parameter(w) for name, w in cloned(named).items()}
    exact = optim.AdamW(twins.values())
    exact.load_state_dict(checkpoint)
    for name, param in named.items():
        close(exact.state[twins[name]]["exp_avg"], first_moment(theirs.state[param]), 1e-7)

    optimizer = ours(twins.values())
    optimizer.load_state_dict(checkpoint)
    assert optimizer.state[twins["even"]]["exp_avg_codes"].dtype == torch.int8
    train(optimizer, twins, range(5, 10))
    train(theirs, named, range(5, 10))
    close(twins["small"], named["small"], 1e-5)
    for name, param in named.items():
        assert (twins[name] - param).norm() < 0.06 * (start[name] - param).norm()


def main(folder):
    import bitsandbytes as bnb
    import torchao.optim as ao

    def of_bitsandbytes(state):
        if state["state1"].is_floating_point():
            return state["state1"]
        arguments = {"absmax": state["absmax1"], "code": state["qmap1"], "blocksize": 256}
        return bnb.functional.dequantize_blockwise(state["state1"], **arguments)

    def of_torchao(state):
        return state["exp_avg"].dequantize()

    decoupled = functools.partial(optim.Adam8bit, decoupled_weight_decay=True)
    coupled = functools.partial(optim.Adam8bit, decoupled_weight_decay=False)
    check_resume(bnb.optim.AdamW8bit, optim.AdamW8bit, of_bitsandbytes, folder / "0.pt")
    check_resume(bnb.optim.Adam8bit, decoupled, of_bitsandbytes, folder / "1.pt")
    # As in torch, the checkpoint's kind of decay replaces that of the script.
    check_resume(bnb.optim.Adam8bit, coupled, of_bitsandbytes, folder / "1.pt")
    with torch.compiler.set_stance("force_eager"):
        check_resume(ao.AdamW8bit, optim.AdamW8bit, of_torchao, folder / "2.pt")
        check_resume(ao.Adam8bit, coupled, of_torchao, folder / "3.pt")

    refused = {
        "4.pt": (functools.partial(bnb.optim.Adam8bit, weight_decay=0.1), optim.Adam8bit),
        "5.pt": (bnb.optim.Lion8bit, optim.AdamW8bit),
        "6.pt": (bnb.optim.AdEMAMix8bit, optim.AdamW8bit),
    }
    for file, (build, ours) in refused.items():
        _, named, checkpoint = saved_by(build, folder / file)
        with pytest.raises(ValueError):
            ours(named.values()).load_state_dict(checkpoint)


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
