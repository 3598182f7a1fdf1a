"""The checks that need the interpreter's process. Each prints its findings as JSON."""

from . import interpreter  # isort: skip

import json
import sys

import torch

import functorch_optim as fo
from benchmarks.contenders import chain
from benchmarks.shapes import gpt2
from functorch_optim._engine import sizing
from functorch_optim._engine.backends import compiled

from ..catalogue import in_six_bytes, runnable
from ..support import Operations, close, headline, random_params, sometimes_absent, trained

# Two leaves in rows of 128, one in other rows, one whose size fits no rows, and a pack.
SHAPES = {
    "0.weight": (3, 128),
    "1.weight": (128, 5),
    "2.weight": (7, 43),
    "3.weight": (9, 61),
    "0.bias": (70,),
    "1.bias": (3,),
}
RATE = fo.cosine_decay_schedule(0.01, 9)
SAMPLES = {
    "headline": headline(RATE),
    "sample": fo.chain(fo.clip_by_block_rms(0.5), fo.adamw(RATE)),
    "int8": in_six_bytes(fo.adamw(RATE)),
    "bfloat16": in_six_bytes(fo.adamw(RATE), torch.bfloat16),
}


def described(kernel):
    meta = kernel.triton_meta
    return {
        "file": kernel.filename,
        "name": kernel.inductor_meta["kernel_name"],
        "tuned_among": len(kernel.configs),
        "signature": meta["signature"],
        "constants": {**meta["constants"], **kernel.configs[0].kwargs},
        "multiples_of_16": [place for (place,) in meta["configs"][0]],
    }


def against_the_pure_update(name):
    """It returns the kernels that ran."""
    sizing.PACK_BELOW, sizing.LEAVES_A_LAUNCH = 256, 2
    sizing.OTHER_ROWS_FROM, compiled._TYPICAL_SIZE, compiled._PADDING_SIZE = 512, 1024, 256
    tx = SAMPLES[name] if name in SAMPLES else runnable(name)
    rounds = name in ("int8", "bfloat16")
    # The interpreter has no arithmetic in bf16, and computes in float32 as a GPU does with fp16.
    params = random_params(SHAPES, torch.float16 if rounds else torch.float32)

    def gradient(weights, t):  # a step with all gradients, and then some with one missing
        return sometimes_absent(weights, t + len(weights))

    with interpreter.launches() as kernels:
        stepped = trained("compiled step", tx, params, 3, gradient)
    expected = trained("pure", tx, params, 3, gradient)
    if rounds:  # a last digit of float32 now and then decides a rounding the other way
        assert sum(int((stepped[key] != expected[key]).sum()) for key in params) < 5
    close(stepped, expected, 2**-9 if rounds else 1e-5)
    return list({kernel.filename: described(kernel) for kernel in kernels}.values())


def launches_on_gpt2():
    """The generated kernels are counted and not run, so the values do not matter."""
    named = {name: torch.nn.Parameter(torch.empty(shape)) for name, shape in gpt2().items()}
    for param in named.values():
        param.grad = torch.empty_like(param)
    optimizer = fo.Optimizer(named.items(), chain("adamw"), compile=True)
    with interpreter.launches(run=False):
        optimizer.step()
    with interpreter.launches(run=False) as kernels, Operations() as others:
        optimizer.step()
    return {"generated": list(map(described, kernels)), "others": others.names}


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
