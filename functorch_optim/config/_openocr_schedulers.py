"""OpenOCR's nine schedules, as torch schedulers. Each function's arguments are its config keys."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

from ._dialects import only
from ._reading import arguments, convert, fail, folded, parameters, placed, section, unknown

_WHERE = "lr_scheduler"


class _Run(NamedTuple):
    """The base rate and the lengths that every scheduler is built from."""

    lr: float
    epoch: int  # in steps
    total: int

    def progress(self, t: int, warmup: float) -> float:
        return (t - warmup) / max(1, self.total - warmup)


class _ByStep(LambdaLR):
    """The rate is a function of the step, so it resumes from any scheduler that saved its step.

    OpenOCR builds some of its schedules from other classes, such as `SequentialLR`.
    """

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "last_epoch" not in state_dict:
            raise ValueError("This is no scheduler's checkpoint: it lacks 'last_epoch'.")
        own = self.state_dict()
        known = {key: state_dict[key] for key in own.keys() & state_dict.keys() - {"lr_lambdas"}}
        super().load_state_dict(own | known)


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def _after_warmup(t: int, warmup: float, later: float) -> float:
    return t / warmup if t < warmup else later


# Each gives the rate at step t as a multiple of the base rate.
def _multi_step(
    run: _Run, t: int, /, milestones: list[float], gamma: float = 0.1, warmup_epoch: float = 0
) -> float:
    passed = sum(t >= milestone * run.epoch for milestone in milestones)
    return _after_warmup(t, warmup_epoch * run.epoch, gamma**passed)


def _step(
    run: _Run, t: int, /, step_size: float, gamma: float = 0.1, warmup_epoch: float = 0
) -> float:
    return _after_warmup(t, warmup_epoch * run.epoch, gamma ** (t // (step_size * run.epoch)))


def _cosine_annealing(run: _Run, t: int, /, warmup_epoch: float = 0) -> float:
    warmup = warmup_epoch * run.epoch
    return _after_warmup(t, warmup, _cosine(1, 0, run.progress(t, warmup)))


def _warmup_cosine(run: _Run, t: int, /, warmup_steps: float = 0, eta_min: float = 0) -> float:
    if t < warmup_steps:
        return 1e-7 + (1 - 1e-7) * t / warmup_steps
    return _cosine(1, eta_min / run.lr, run.progress(t, warmup_steps))


def _constant(run: _Run, t: int, /, warmup_epoch: float = 0) -> float:
    return _after_warmup(t, warmup_epoch * run.epoch, 1.0)


def _linear(run: _Run, t: int, /, warmup_epoch: float = 0) -> float:
    return _polynomial(run, t, 0.0, 1.0, warmup_epoch)


def _polynomial(
    run: _Run, t: int, /, lr_end: float = 1e-7, power: float = 1, warmup_epoch: float = 0
) -> float:
    warmup, end = warmup_epoch * run.epoch, lr_end / run.lr
    return _after_warmup(t, warmup, (1 - end) * max(0, 1 - run.progress(t, warmup)) ** power + end)


def _cdistnet(run: _Run, t: int, /, n_warmup_steps: float = 10000, step2_epoch: float = 7) -> float:
    if t >= step2_epoch * run.epoch:
        return 1e-5 / run.lr
    return min(t**-0.5, t * n_warmup_steps**-1.5) if t else 0.0


def _one_cycle(
    run: _Run,
    optimizer: torch.optim.Optimizer,
    /,
    warmup_epoch: float = 1.0,
    cycle_momentum: bool = True,
) -> LRScheduler:
    rising = warmup_epoch * run.epoch / run.total
    return OneCycleLR(optimizer, run.lr, run.total, pct_start=rising, cycle_momentum=cycle_momentum)


_BY_NAME: dict[str, Callable[..., Any]] = {
    "OneCycleLR": _one_cycle,
    "MultiStepLR": _multi_step,
    "StepLR": _step,
    "CosineAnnealingLR": _cosine_annealing,
    "WarmupCosineLR": _warmup_cosine,
    "ConstLR": _constant,
    "LinearLR": _linear,
    "PolynomialLR": _polynomial,
    "CdistNetLR": _cdistnet,
}


def build_scheduler(
    config: Mapping[str, Any], optimizer: torch.optim.Optimizer, epochs: int, step_each_epoch: int
) -> LRScheduler:
    given = section(config, _WHERE)
    name = given.pop("name", None)
    function = {folded(known): f for known, f in _BY_NAME.items()}.get(folded(name))
    if function is None:
        raise unknown(f"{_WHERE}.name", "schedule", name, _BY_NAME)
    known = parameters(function)
    values = arguments(function, only(given, known, "OpenOCR", _WHERE), _WHERE)
    for key, parameter in known.items():
        value = values.get(key, parameter.default)
        if value is parameter.empty:
            raise fail(f"{_WHERE}.{key}", "is required.")
        if not all(0 <= x < math.inf for x in (value if isinstance(value, list) else [value])):
            raise fail(f"{_WHERE}.{key}", f"must be finite and at least 0, but is {value}.")
    epoch = convert(int, step_each_epoch, "step_each_epoch")
    run = _Run(optimizer.defaults["lr"], epoch, convert(int, epochs, "epochs") * epoch)
    if min(*run, values.get("step_size", 1), values.get("n_warmup_steps", 1)) <= 0:
        raise fail(
            _WHERE, "lr, epochs, step_each_epoch, step_size and n_warmup_steps must be above 0."
        )
    with placed(_WHERE):
        if function is _one_cycle:
            return _one_cycle(run, optimizer, **values)
        return _ByStep(optimizer, functools.partial(function, run, **values))
