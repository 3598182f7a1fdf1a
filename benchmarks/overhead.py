"""What the host adds to a step: without the kernels, and with one optimizer for each parameter."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch._inductor.codecache import PyCodeCache

from functorch_optim import optim

from .contenders import LR, Problem, Step, clipped, without_native
from .shapes import resnet50, small_tensors
from .timing import Ratio, compare


@contextlib.contextmanager
def _without_kernels() -> Iterator[None]:
    """Make Inductor's C++ functions return at once. All Python around them still runs."""
    kernels = [(m, n) for m in PyCodeCache.modules for n in vars(m) if n.startswith("cpp_fused")]
    if not kernels:
        raise RuntimeError("This torch names its compiled kernels differently.")
    with contextlib.ExitStack() as stack:
        for module, name in kernels:
            stack.enter_context(mock.patch.object(module, name, lambda *operands: None))
        yield


def host_time(budget: float) -> Ratio:
    """A GPU's compiled step on ResNet-50's leaves, against torch on as many single values."""
    ours = without_native(Problem(resnet50(), "cpu"), compiled=True)
    tiny = Problem({name: (1,) * len(shape) for name, shape in resnet50().items()}, "cpu")
    with _without_kernels():
        return compare(ours, clipped(torch.optim.AdamW, fused=True)(tiny), "cpu", budget)


def _per_parameter(build: Callable[..., Any], device: str, count: int) -> tuple[Step, Step]:
    """Functions that build all optimizers and take their first steps, and that take later ones."""
    params, optimizers = Problem(small_tensors(math.ceil(count / 2)), device).params, []

    def step() -> None:
        for optimizer in optimizers:
            optimizer.step()

    def start() -> None:
        optimizers[:] = [build([param], LR) for param in params]
        step()

    return start, step


def one_for_each_parameter(device: str, budget: float) -> Iterator[tuple[str, Ratio]]:
    """As in torch's recipe for steps in the backward pass. The times are those of one optimizer."""
    count, builds = 100, (optim.AdamW, partial(torch.optim.AdamW, fused=True))
    ours, theirs = (_per_parameter(build, device, count) for build in builds)
    for name, *steps in zip(("construction and first step", "step"), ours, theirs, strict=True):
        ratio = compare(*steps, device, budget)
        yield name, ratio._replace(ours_ms=ratio.ours_ms / count, peer_ms=ratio.peer_ms / count)
