"""Which optimizer trains a small language model best? Each gets the same rates and seeds."""

import pathlib
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import functorch_optim as fo

from .memory import state_bytes
from .text import in_rows, reference

WIDTH, LAYERS, HEADS, LENGTH, BATCH, HELD_OUT = 96, 2, 4, 64, 16, 128
STEPS, WARM_UP, EVERY, DECAY, BETAS = 300, 20, 30, 0.1, (0.9, 0.95)
RATES, SEEDS = (8e-4, 2e-3, 5e-3, 1.25e-2, 3e-2), range(3)
_DECAYED = {"weight_decay": DECAY, "mask": fo.min_ndim(2)}


def _schedule(peak: float) -> fo.Schedule:
    return fo.warmup_cosine_decay_schedule(0.0, peak, WARM_UP, STEPS)


OPTIMIZERS: dict[str, Callable[[float], fo.GradientTransformation]] = {
    "AdamW": lambda lr: fo.adamw(_schedule(lr), betas=BETAS, **_DECAYED),
    "Muon with AdamW": lambda lr: fo.muon_with_adamw(_schedule(lr), betas=BETAS, **_DECAYED),
    "NorMuon with AdamW": lambda lr: fo.normuon_with_adamw(_schedule(lr), betas=BETAS, **_DECAYED),
    "Shampoo": lambda lr: fo.shampoo(_schedule(lr), betas=BETAS, **_DECAYED),
    "PSGD": lambda lr: fo.psgd_kron(_schedule(lr), **_DECAYED),
    "SOAP": lambda lr: fo.soap(_schedule(lr), betas=BETAS, **_DECAYED),
    "cautious AdamW": lambda lr: fo.chain(
        fo.cautious(fo.scale_by_adam(BETAS)),
        fo.add_decayed_weights(**_DECAYED),
        fo.scale_by_learning_rate(_schedule(lr)),
    ),
    "schedule-free AdamW": lambda lr: fo.schedule_free_adamw(
        lr, betas=BETAS, warmup_steps=WARM_UP, **_DECAYED
    ),
}


class LanguageModel(nn.Module):
    """A causal transformer over bytes, which returns its loss."""

    def __init__(self) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, **options) for _ in range(LAYERS)
        )
        self.norm, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)
        for table in (self.wte, self.wpe):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, rows: Tensor) -> Tensor:
        x = self.wte(rows[:, :-1]) + self.wpe.weight
        future = nn.Transformer.generate_square_subsequent_mask(LENGTH, x.device)
        for layer in self.layers:
            x = layer(x, future, is_causal=True)
        return nn.functional.cross_entropy(self.lm_head(self.norm(x)).mT, rows[:, 1:])


class Curve(NamedTuple):
    """A run after each `EVERY` steps, or the mean of several runs."""

    losses: list[float]
    seconds: list[float]
    bytes_a_value: float


def _trained(tx: fo.GradientTransformation, seed: int, data: Sequence[Tensor]) -> Curve:
    torch.manual_seed(seed)
    (training, held_out), losses, seconds = data, [], [0.0]
    model = LanguageModel().to(training.device)
    optimizer = fo.Optimizer(model, fo.chain(fo.clip_by_global_norm(1.0), tx))
    order = torch.cat([torch.randperm(len(training)) for _ in range(2)])
    for stretch in order[: STEPS * BATCH].view(-1, EVERY, BATCH):
        start = time.perf_counter()
        for rows in stretch:
            optimizer.zero_grad()
            model(training[rows]).backward()
            optimizer.step()
        torch.get_device_module(training.device).synchronize()
        seconds.append(seconds[-1] + time.perf_counter() - start)
        optimizer.eval()
        with torch.no_grad():
            losses.append(float(model(held_out)))
        optimizer.train()
    values = sum(param.numel() for param in model.parameters())
    return Curve(losses, seconds[1:], state_bytes(optimizer) / values)


def sweep(device: str) -> dict[str, dict[float, list[Curve]]]:
    """The optimizers take turns, so that a drift of the machine's speed reaches them alike."""
    tokens = torch.tensor(list(reference().encode()), device=device)
    data = in_rows(tokens, LENGTH + 1, HELD_OUT)
    runs: dict[str, dict[float, list[Curve]]] = {name: {} for name in OPTIMIZERS}
    for rate in RATES:
        for seed in SEEDS:
            for name, build in OPTIMIZERS.items():
                runs[name].setdefault(rate, []).append(_trained(build(rate), seed, data))
    return runs


def summary(runs: Mapping[float, Sequence[Curve]]) -> tuple[float, Curve]:
    """The best rate, with the mean of its losses and the median time of all runs."""
    best = min(runs, key=lambda rate: final_loss(runs[rate]))
    losses = zip(*[run.losses for run in runs[best]], strict=True)
    seconds = zip(*[run.seconds for own in runs.values() for run in own], strict=True)
    means, medians = list(map(statistics.mean, losses)), list(map(statistics.median, seconds))
    return best, Curve(means, medians, runs[best][0].bytes_a_value)


def final_loss(runs: Sequence[Curve]) -> float:
    return statistics.mean(run.losses[-1] for run in runs)


def draw(curves: Mapping[str, Curve], path: pathlib.Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for name, curve in curves.items():
        by_step.plot(range(EVERY, STEPS + 1, EVERY), curve.losses, marker=".", label=name)
        by_time.plot(curve.seconds, curve.losses, marker=".")
    by_step.set(xlabel="steps", ylabel="held-out loss, nats a byte")
    by_time.set(xlabel="seconds")
    by_step.legend()
    for axes in (by_step, by_time):
        axes.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
