"""The rows of the speed table, and the check that comes before them."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from pytorch_optimizer import Lamb, Lion

from . import contenders as ways
from .contenders import Builder, Problem, Step, clipped
from .shapes import WORKLOADS
from .timing import Ratio, compare

EVERY, RESNET = tuple(WORKLOADS), ("resnet50",)
ADAMW, NADAM = torch.optim.AdamW, partial(torch.optim.NAdam, decoupled_weight_decay=True)


class Ours(NamedTuple):
    build: Builder
    reference: Builder  # It must give the same weights in float64.
    head_start: int = 0  # The steps that building it takes.


def _unclipped_adamw(problem: Problem) -> Step:
    return ADAMW(problem.groups(), ways.LR, foreach=False).step


def _pure(name: str) -> Builder:
    return partial(ways.pure, name=name)


def _adapter(name: str) -> Builder:
    return partial(ways.adapter, name=name)


_TORCHS = clipped(ADAMW, foreach=False)
OURS = {
    "AdamW": Ours(ways.adapter, _TORCHS),
    "AdamW, compile=True": Ours(partial(ways.adapter, compiled=True), _TORCHS),
    "AdamW, make_step": Ours(ways.in_place, _TORCHS),
    "AdamW, pure": Ours(ways.pure, _TORCHS),
    "AdamW, without the native step": Ours(ways.without_native, _TORCHS, head_start=1),
    "the same, compiled": Ours(partial(ways.without_native, compiled=True), _TORCHS, head_start=1),
    "AdamW, without a clip": Ours(ways.without_clip, _unclipped_adamw),
    "AdamW in skip_spikes": Ours(_adapter("spikes"), _TORCHS),
    "the same, with norms": Ours(_adapter("norms"), _TORCHS),
    "AdamW in monitor": Ours(_adapter("monitor"), _TORCHS),
    # SAM's stand-in for a second pass gives the first gradient again.
    "SAM + AdamW": Ours(_adapter("sam"), _TORCHS),
    "NAdam": Ours(_adapter("nadam"), clipped(NADAM, foreach=False)),
    "Lion": Ours(_adapter("lion"), _pure("lion")),
    "LAMB": Ours(_adapter("lamb"), _pure("lamb")),
}
ONLY_ON_A_CPU = "AdamW, without the native step", "the same, compiled", "AdamW, without a clip"


class Row(NamedTuple):
    ours: str
    peer: str
    settings: list[Builder]  # the peer is timed in each, and its best counts
    workloads: tuple[str, ...] = EVERY
    slow_to_compile: bool = False


def _either(build: type | partial) -> list[Builder]:
    return [clipped(build, foreach=False), clipped(build, foreach=True)]


FUSED = [clipped(ADAMW, fused=True)]
SAMS = [partial(ways.collection_sam, foreach=foreach) for foreach in (False, True)]
# Some peers compile the whole tree, which at 1,000 tensors takes too long to wait for.
FEW_LEAVES = ("resnet50", "gpt2", "mlp6")
ROWS = [
    Row("AdamW", "torch fused", FUSED),
    Row("AdamW", "torch default", [clipped(ADAMW)]),
    Row("AdamW", "torch foreach", [clipped(ADAMW, foreach=True)]),
    Row("AdamW", "the floor", [ways.floor]),
    Row("AdamW", "TorchOpt in place", [partial(ways.torchopt, inplace=True)]),
    Row("AdamW", "torch compiled", [ways.torch_compiled], FEW_LEAVES, slow_to_compile=True),
    Row("AdamW", "HeavyBall", [ways.heavyball], FEW_LEAVES, slow_to_compile=True),
    Row("AdamW", "Optax jitted", [ways.optax], FEW_LEAVES, slow_to_compile=True),
    Row("AdamW, without a clip", "DeepSpeedCPUAdam", [ways.deepspeed], ("gpt2",), True),
    Row("AdamW, compile=True", "our default", [partial(ways.adapter, compiled=False)]),
    Row("AdamW, make_step", "our adapter", [ways.adapter]),
    Row("AdamW, without the native step", "torch fused", FUSED),
    Row("the same, compiled", "torch fused", FUSED, ("resnet50", "mlp6"), slow_to_compile=True),
    Row("AdamW, pure", "TorchOpt pure", [partial(ways.torchopt, inplace=False)]),
    Row("AdamW in skip_spikes", "torch fused", FUSED),
    Row("the same, with norms", "torch fused", FUSED),
    Row("AdamW in monitor", "our bare chain", [ways.adapter]),
    Row("NAdam", "torch fused", FUSED),
    Row("NAdam", "torch NAdam", _either(NADAM), RESNET),
    Row("SAM + AdamW", "pytorch_optimizer SAM", SAMS, RESNET),
    Row("Lion", "pytorch_optimizer Lion", _either(Lion), RESNET),
    Row("LAMB", "pytorch_optimizer Lamb", _either(Lamb), RESNET),
]


def check(ours: Ours, workload: str, device: str) -> None:
    """Ours must equal torch.optim, or where torch lacks the rule, our pure update in float64."""
    shapes = WORKLOADS[workload]()
    problem = Problem(shapes, device)
    reference = Problem(shapes, device, torch.float64)
    step = ours.build(problem)
    expected = ours.reference(reference)
    for done in range(3):
        if done >= ours.head_start:
            step()
        expected()
    for key, weights in problem.weights.items():
        torch.testing.assert_close(
            weights, reference.weights[key].float(), rtol=0, atol=1e-3 * ways.LR
        )


def measure(
    rows: list[Row], workload: str, device: str, budget: float
) -> Iterator[tuple[Row, Ratio]]:
    rows = [row for row in rows if workload in row.workloads]
    if ways.compiles(device):
        rows = [row for row in rows if row.ours not in ONLY_ON_A_CPU]
    shapes = WORKLOADS[workload]()
    for ours in dict.fromkeys(row.ours for row in rows):
        check(OURS[ours], workload, device)
        step = OURS[ours].build(Problem(shapes, device))
        for row in [row for row in rows if row.ours == ours]:
            ratios = [
                compare(step, peer(Problem(shapes, device)), device, budget)
                for peer in row.settings
            ]
            yield row, min(ratios)
