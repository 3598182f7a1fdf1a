"""Fine-tuning distilgpt2 on Python's language reference, in float32 and in fewer bytes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import functorch_optim as fo

from .text import in_rows, reference

MODEL = "distilbert/distilgpt2"
LR, DECAY, STEPS, BATCH, LENGTH, HELD_OUT, SEEDS = 5e-5, 0.01, 50, 4, 64, 64, range(3)
Builder = Callable[[nn.Module, int], torch.optim.Optimizer]


def _torch(model: nn.Module, seed: int) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), LR, weight_decay=DECAY, fused=True)


def _six_bytes(model: nn.Module, seed: int) -> torch.optim.Optimizer:
    tx = fo.compress_state(fo.adamw(LR, weight_decay=DECAY), torch.int8)
    return fo.Optimizer(model, fo.chain(tx, fo.stochastic_rounding(seed)))


def _torchao(model: nn.Module, seed: int) -> torch.optim.Optimizer:
    from torchao.optim import AdamW8bit

    return AdamW8bit(model.parameters(), LR, weight_decay=DECAY, bf16_stochastic_round=True)


RUNS: dict[str, tuple[torch.dtype, Builder]] = {
    "float32 AdamW": (torch.float32, _torch),
    "ours in 6 bytes": (torch.bfloat16, _six_bytes),
    "plain bf16 AdamW": (torch.bfloat16, _torch),
    "torchao AdamW8bit, stochastic rounding": (torch.bfloat16, _torchao),
}


def sequences() -> tuple[Tensor, Tensor]:
    """For training and held out."""
    from transformers import AutoTokenizer

    tokenize = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenize(reference(), return_tensors="pt", verbose=False).input_ids[0]
    return in_rows(tokens, LENGTH, HELD_OUT)


def held_out_loss(
    name: str, seed: int, data: tuple[Tensor, Tensor], device: str, steps: int = STEPS
) -> float:
    """The seed chooses the batches, which all runs share. Dropout is off, for the same reason."""
    from transformers import AutoModelForCausalLM

    (dtype, build), (training, held_out) = RUNS[name], [rows.to(device) for rows in data]
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device, dtype).eval()
    torch.manual_seed(seed)
    optimizer, order = build(model, seed), torch.randperm(len(training))
    for rows in order.split(BATCH)[:steps]:
        model(training[rows], labels=training[rows]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        losses = [model.float()(rows, labels=rows).loss for rows in held_out.split(8)]
    return float(torch.stack(losses).mean())
