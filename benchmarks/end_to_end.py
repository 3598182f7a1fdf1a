"""A whole training step of a small transformer."""

import torch
from torch import nn

import functorch_optim as fo

from .contenders import DECAY, LR, MAX_NORM, Step, chain
from .timing import Ratio, compare

DESCRIPTION = "4 transformer layers of width 256, 4.2M parameters, batches of 4 x 32 tokens"


def _training_step(device: str, ours: bool) -> Step:
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(2000, 256), *layers, nn.Linear(256, 2000)).to(device)
    tokens, targets = torch.randint(2000, (2, 4, 32), device=device)
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim >= 2) == decayed],
            "weight_decay": DECAY * decayed,
        }
        for decayed in (True, False)
    ]
    optimizer = (
        fo.Optimizer(model, chain("adamw"), compile=True)
        if ours
        else torch.optim.AdamW(groups, LR, fused=True)
    )

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten()).backward()
        if not ours:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()

    return step


def against_fused_adamw(device: str, budget: float) -> Ratio:
    return compare(_training_step(device, True), _training_step(device, False), device, budget)
