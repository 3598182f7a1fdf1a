"""The `schedule` section."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._rule.fields import Schedule
from ._reading import Section, arguments, call, convert, fail, inside, parameters, unknown
from ._registry import SCHEDULES

_SCALES = ("peak_value", "init_value", "value")  # the first that a schedule has gets the rate
_LEVELS = (*_SCALES, "end_value")
_LENGTHS = ("total_steps", "decay_steps", "transition_steps")
_ZERO_BY_DEFAULT = ("init_value", "end_value")


@dataclass(frozen=True)
class Run:
    """What the caller knows about the run's length."""

    total_steps: int | None
    steps_per_epoch: int | None


def follows(value: Any, where: str, lr: float) -> bool:
    """Whether the schedule's height is `lr`: because it takes it, or states the same itself."""
    factory, given = SCHEDULES.split(value, where)
    scale = _scale_of(factory)
    if scale is not None:
        return bool(convert(float, given.get(scale, lr), inside(where, scale)) == lr)
    parts = [part for name in _nested(factory) for part in given.get(name, ())]
    return any(follows(part, where, lr) for part in parts)


def _nested(factory: Callable[..., Any]) -> list[str]:
    return [name for name, p in parameters(factory).items() if p.annotation == Sequence[Schedule]]


def _scale_of(factory: Callable[..., Any]) -> str | None:
    return next((name for name in _SCALES if name in parameters(factory)), None)


def schedule(
    value: Any, where: str, run: Run, lr: float | None, base: float | None = None
) -> Schedule:
    """The schedule for the rate `lr`. For a group or a part, `base` is the optimizer's rate."""
    factory, given = SCHEDULES.split(value, where)
    known, scale = parameters(factory), _scale_of(factory)
    given = _in_steps(given, list(known), where, run)
    for name in [name for name in _nested(factory) if name in given]:
        parts = enumerate(convert(list[Any], given[name], inside(where, name)))
        given[name] = [schedule(part, f"{where}.{name}[{i}]", run, lr, base) for i, part in parts]
    values = arguments(factory, given, where)
    if base is not None and lr is not None:
        # A floor must not lift a slower group above its own peak. A value above the base rate is
        # no floor, unless the schedule has a peak.
        for name in [name for name in _LEVELS if isinstance(values.get(name), int | float)]:
            if values[name] <= base or (scale == "peak_value" and name != scale):
                values[name] = min(values[name], lr)
    if scale is not None and lr is not None:
        values.setdefault(scale, lr)
    for name in [n for n, p in known.items() if p.default is p.empty and n not in values]:
        if name in _ZERO_BY_DEFAULT and name != scale:
            values[name] = 0.0
        elif name in _LENGTHS:
            if run.total_steps is None:
                raise fail(
                    inside(where, name),
                    "is required, unless from_config gets total_steps=, or epochs= and "
                    "steps_per_epoch=.",
                )
            values[name] = run.total_steps
    built: Schedule = call(factory, values, where)
    return built


def _in_steps(given: Section, known: Sequence[str], where: str, run: Run) -> Section:
    """Turn `warmup_epochs` into `warmup_steps`, and `boundaries_epochs` into `boundaries`."""
    counted = [n for n in known if n.endswith(("_steps", "_begin")) or n.startswith("boundaries")]
    twins = {name.removesuffix("_steps") + "_epochs": name for name in counted}
    converted = {}
    for key, value in given.items():
        place = inside(where, key)
        if key not in known and key.endswith("epochs"):
            if key not in twins:
                raise unknown(place, "key", key, [*known, *twins])
            if twins[key] in given:
                raise fail(place, f"says the same as {twins[key]}. Keep one.")
            if run.steps_per_epoch is None:
                raise fail(place, "counts epochs, so from_config needs steps_per_epoch=.")
            key, value = twins[key], _steps(value, run.steps_per_epoch, place)
        converted[key] = value
    return converted


def _steps(epochs: Any, steps_per_epoch: int, where: str) -> Any:
    if isinstance(epochs, list):
        return [_steps(item, steps_per_epoch, where) for item in epochs]
    if isinstance(epochs, dict):
        return {_steps(key, steps_per_epoch, where): value for key, value in epochs.items()}
    steps = convert(float, epochs, where) * steps_per_epoch
    if not 0 <= steps < float("inf"):
        raise fail(where, f"must be a finite number from 0 on, but is {epochs!r}.")
    return round(steps)
