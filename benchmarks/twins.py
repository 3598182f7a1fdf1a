"""A user's rule and a user's schedule, each against the built-in one that it copies."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

import functorch_optim as fo

from .contenders import LR, Problem, chain, compiles
from .shapes import WORKLOADS
from .timing import Ratio, compare

DECAY_STEPS = 100_000


@fo.traceable
class sign(fo.Rule):
    def update_leaf(
        self, grad: Tensor, state: dict[str, Tensor], param: Tensor, s: fo.Scalars
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return grad.sign(), {}


@fo.traceable
def cosine(count: Tensor) -> Tensor:
    return LR * (1 + torch.cos(math.pi * (count.double() / DECAY_STEPS).clamp(max=1))) / 2


def _scheduled(schedule: fo.Schedule) -> fo.GradientTransformation:
    return fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(schedule, mask=fo.min_ndim(2)))


# Each pair is the user's chain and its built-in twin.
PAIRS = {
    "a rule before NAdam": [
        fo.chain(rule, chain("nadam")) for rule in (sign(), fo.scale_by_sign())
    ],
    "a schedule in AdamW": [*map(_scheduled, (cosine, fo.cosine_decay_schedule(LR, DECAY_STEPS)))],
}


def compared(workload: str, device: str, budget: float) -> Iterator[tuple[str, Ratio]]:
    """For each pair, the twin's time over that of the user's chain."""
    build = functools.partial(fo.Optimizer, compile=compiles(device))
    for name, chains in PAIRS.items():
        problems = [Problem(WORKLOADS[workload](), device) for _ in chains]
        for problem, tx in zip(problems, chains, strict=True):
            optimizer = build(problem.named.items(), tx)
            for _ in range(3):
                optimizer.step()
        torch.testing.assert_close(*[problem.weights for problem in problems])
        # Both step the same tensors, because where those lie in memory changes the time.
        steps = [build(problems[0].named.items(), tx).step for tx in chains]
        yield name, compare(*steps, device, budget)
