"""Compressed state with bf16 weights: its bytes, a real step's peak, and its speed."""

from collections.abc import Iterator

import torch
from torch import nn

import functorch_optim as fo

from .contenders import DECAY, LR, Problem, compiles
from .memory import peak_of, state_bytes
from .shapes import resnet50
from .timing import Ratio, compare


def compressed(tx: fo.GradientTransformation, dtype: torch.dtype) -> fo.GradientTransformation:
    return fo.chain(fo.compress_state(tx, dtype), fo.stochastic_rounding())


ADAMW = fo.adamw(LR, weight_decay=DECAY, mask=fo.min_ndim(2))
# Each chain, and whether it steps in the backward pass.
CHAINS = {
    "AdamW, exact": (ADAMW, False),
    "AdamW, bf16": (compressed(ADAMW, torch.bfloat16), False),
    "AdamW, int8": (compressed(ADAMW, torch.int8), False),
    "AdamW, int8, in backward": (compressed(ADAMW, torch.int8), True),
    "Lion, int8": (compressed(fo.lion(LR), torch.int8), False),
    "AdEMAMix, int8": (compressed(fo.ademamix(LR), torch.int8), False),
}
MODEL = "a bf16 transformer of 24 layers and 76M parameters, on 16 tokens"


def bytes_a_value(name: str, device: str) -> tuple[float, float]:
    """Of the state, and of all that is held at the peak: from the weights through two steps."""
    tx, in_backward = CHAINS[name]

    def run() -> fo.Optimizer:
        layer = {"batch_first": True, "device": device, "dtype": torch.bfloat16}
        model = nn.Sequential(*[nn.TransformerEncoderLayer(512, 8, **layer) for _ in range(24)])
        optimizer = fo.Optimizer(model, tx, compile=compiles(device), step_in_backward=in_backward)
        for _ in range(2):
            x = torch.randn(1, 16, 512, device=device, dtype=torch.bfloat16)
            (model(x) * x).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return optimizer

    run()  # the compiler's own memory is not the step's
    peak, optimizer = peak_of(run, torch.device(device))
    values = sum(param.numel() for group in optimizer.param_groups for param in group["params"])
    return state_bytes(optimizer) / values, peak / values


def eager_peak(device: str) -> float:
    """The bytes a value that uncompiled int8 AdamW holds at most, its state included."""
    problem = Problem(resnet50(), device, torch.bfloat16)

    def run() -> None:
        optimizer = fo.Optimizer(problem.named.items(), CHAINS["AdamW, int8"][0])
        for _ in range(2):
            optimizer.step()

    return peak_of(run, problem.device)[0] / sum(param.numel() for param in problem.params)


def speed(device: str, budget: float) -> Iterator[tuple[str, str, Ratio]]:
    """On ResNet-50's shapes, without a clip, which torchao lacks."""
    from torchao.optim import AdamW8bit

    def problem(dtype: torch.dtype = torch.bfloat16) -> Problem:
        return Problem(resnet50(), device, dtype)

    peers = {
        "torchao AdamW8bit": AdamW8bit(problem().groups(), LR, bf16_stochastic_round=True),
        "torch fused, bf16": torch.optim.AdamW(problem().groups(), LR, fused=True),
        "torch fused, float32": torch.optim.AdamW(problem(torch.float32).groups(), LR, fused=True),
    }
    for name in ("AdamW, int8", "AdamW, bf16"):
        ours = fo.Optimizer(problem().named.items(), CHAINS[name][0], compile=compiles(device))
        for peer, optimizer in peers.items():
            if "int8" in name or "float32" in peer:
                yield name, peer, compare(ours.step, optimizer.step, device, budget)
