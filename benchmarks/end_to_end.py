"""Whole training steps, with the model's own passes."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import functorch_optim as fo

from .contenders import DECAY, LR, MAX_NORM, Step, chain, compiles
from .timing import Ratio, compare

Task = tuple[nn.Module, Tensor, Tensor]  # A model, its inputs and their classes.


def transformer() -> Task:
    """4 transformer layers of width 256, 4.2M parameters, batches of 4 x 32 tokens"""
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(2000, 256), *layers, nn.Linear(256, 2000))
    return model, *torch.randint(2000, (2, 4, 32))


def small_network() -> Task:
    """a 64-128-128-10 network, batches of 32"""
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*layers), torch.randn(32, 64), torch.randint(10, (32,))


def training_step(task: Callable[[], Task], device: str, compiled: bool | None) -> Step:
    """With `compiled=None` it is torch's clip and fused AdamW."""
    torch.manual_seed(0)
    model, inputs, targets = (part.to(device) for part in task())
    params = list(model.parameters())
    groups = [
        {"params": [p for p in params if (p.ndim >= 2) == decayed], "weight_decay": DECAY * decayed}
        for decayed in (True, False)
    ]
    optimizer = (
        torch.optim.AdamW(groups, LR, fused=True)
        if compiled is None
        else fo.Optimizer(model, chain("adamw"), compile=compiled)
    )

    def step() -> None:
        optimizer.zero_grad()
        # The labels are smoothed, or a batch that is learned by heart would give subnormal numbers.
        logits = model(inputs).flatten(0, -2)
        nn.functional.cross_entropy(logits, targets.flatten(), label_smoothing=0.1).backward()
        if compiled is None:
            nn.utils.clip_grad_norm_(params, MAX_NORM)
        optimizer.step()

    return step


def against_fused_adamw(device: str, budget: float) -> Iterator[tuple[str, Ratio]]:
    for task in (transformer, small_network):
        ours = training_step(task, device, compiles(device))
        yield str(task.__doc__), compare(ours, training_step(task, device, None), device, budget)
