"""The native config: a mapping that describes a whole chain."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from .._plan.builder import stages_without_leaves
from .._rule.fields import HYPERPARAMETER, MASK, Field, Range, checked, field_of
from .._rule.transformation import GradientTransformation
from .._transforms.stages.clipping import adaptive_grad_clip, clip, clip_by_global_norm
from .._transforms.stages.rounding import compensate_rounding, stochastic_rounding
from .._transforms.stages.weights import average_weights
from .._trees.selectors import Selector, compiled_regex
from .._wrappers.chain import chain, named
from .._wrappers.compression import compress_state
from .._wrappers.grafting import graft
from .._wrappers.groups import DEFAULT
from .._wrappers.layer_decay import with_layer_decay
from .._wrappers.monitor import monitor, monitor_gradients
from .._wrappers.partition import freeze, partition
from .._wrappers.spikes import check_spikes, skip_spikes
from ._groups import grouped
from ._patterns import selector
from ._reading import (
    ConfigError,
    Section,
    arguments,
    call,
    convert,
    fail,
    folded,
    inside,
    named_sections,
    or_none,
    parameters,
    placed,
    read,
    section,
    unknown,
)
from ._registry import OPTIMIZERS, SAM_VARIANTS
from ._schedules import Run, follows, schedule

_DTYPES = {"int8": torch.int8, "bfloat16": torch.bfloat16, "bf16": torch.bfloat16}
_REMAINDER_DTYPES = {"int8": torch.int8, "float32": torch.float32, "fp32": torch.float32}


@dataclass(frozen=True)
class _Config:
    """The sections of a config, each still as it was typed."""

    optimizer: Any
    clip: Any = None
    sam: Any = None
    no_decay: Any = None
    schedule: Any = None
    groups: Any = None
    freeze: Any = None
    layer_decay: Any = None
    parts: Any = None
    compress_state: Any = None
    stochastic_rounding: Any = None
    compensate_rounding: Any = None
    average_weights: Any = None
    skip_spikes: Any = None
    monitor: Any = None


@dataclass(frozen=True)
class _Part:
    """One entry of the section `parts`."""

    match: Any
    optimizer: Any
    clip: Any = None


@dataclass(frozen=True)
class _Graft:
    """The section of an optimizer whose name is `graft`."""

    direction: Any
    magnitude: Any


@dataclass(frozen=True)
class _LayerDecay:
    """The section `layer_decay`."""

    decay: float
    embeddings: Any
    blocks: str


def from_config(
    mapping: Mapping[Any, Any],
    *,
    total_steps: int | None = None,
    epochs: float | None = None,
    steps_per_epoch: int | None = None,
) -> GradientTransformation:
    """Build a chain from a config. Nothing in it is imported or evaluated, and it is not changed.

    The chain is freeze, clip, SAM, the optimizer or the parts, the average and the rounding, all
    under `skip_spikes`, the monitor, the groups and the layer decay. The manual's page on
    configs lists the keys.

    Args:
        mapping: Any mapping, such as PyYAML or OmegaConf return. Only `optimizer` is required.
        total_steps: The run's length, for a schedule that does not state its own.
        epochs: The same in epochs.
        steps_per_epoch: For `epochs`, and for a schedule's keys that end in `_epochs`.

    Examples:
        >>> from functorch_optim.config import from_config
        >>> recipe = {
        ...     "optimizer": {"name": "AdamW", "lr": "3e-4", "weight_decay": 0.1},
        ...     "schedule": {"name": "warmup_cosine_decay", "warmup_epochs": 1},
        ...     "no_decay": ["*.bias", "*norm*"],
        ... }
        >>> tx = from_config(recipe, epochs=10, steps_per_epoch=100)
    """
    run, config = _run(total_steps, epochs, steps_per_epoch), read(_Config, mapping, "")
    step = _step(config, run)
    stages = _clip(config.clip, "clip")
    if config.freeze is not None:
        stages.insert(0, freeze(selector(config.freeze, "freeze")))
    if config.sam is not None and config.sam is not False:
        factory, given = SAM_VARIANTS.split({} if config.sam is True else config.sam, "sam", "sam")
        stages.append(_beside(call(factory, _arguments(factory, given, "sam"), "sam"), step))
    with placed("sam"):
        stages += [_compressed(step, config.compress_state), *_last_stages(config)]
        tx: GradientTransformation = chain(*stages) if stages[1:] else stages[0]
    tx = _wrapped(skip_spikes, check_spikes, tx, config.skip_spikes)
    tx = _wrapped(monitor, monitor_gradients, tx, config.monitor)
    if config.groups is not None:
        tx = grouped(tx, config.groups, lambda lr, where: _own_rate(config, run, lr, where))
    if config.layer_decay is not None:
        layers = read(_LayerDecay, config.layer_decay, "layer_decay")
        embeddings = selector(layers.embeddings, "layer_decay.embeddings")
        with placed("layer_decay.blocks"):
            compiled_regex(layers.blocks)
        with placed("layer_decay"):
            tx = with_layer_decay(tx, layers.decay, embeddings=embeddings, blocks=layers.blocks)
    return tx


def _run(total_steps: int | None, epochs: float | None, steps_per_epoch: int | None) -> Run:
    count = Field(int, Range(at_least=1), optional=True)
    total_steps = checked("total_steps", total_steps, count)
    steps_per_epoch = checked("steps_per_epoch", steps_per_epoch, count)
    if epochs is not None:
        if steps_per_epoch is None or total_steps is not None:
            raise ValueError(
                "from_config takes epochs= with steps_per_epoch=, or else total_steps=."
            )
        total_steps = round(
            checked("epochs", epochs, Field(float, Range(above=0))) * steps_per_epoch
        )
    return Run(total_steps, steps_per_epoch)


def _step(config: _Config, run: Run) -> GradientTransformation:
    """The optimizer, or the parts with the optimizer for the rest."""
    decayed = None if config.no_decay is None else ~selector(config.no_decay, "no_decay")
    parts: dict[str, tuple[Selector | None, GradientTransformation]] = {}
    for name, given, where in named_sections(config.parts or {}, "parts"):
        if name == DEFAULT:
            raise fail(where, "this name belongs to the top-level optimizer. Choose another.")
        part = read(_Part, given, where)
        tx = _optimizer(part.optimizer, inside(where, "optimizer"), config, run, decayed)
        clipping = _clip(part.clip, inside(where, "clip"))
        if clipping and config.clip is not None:
            clipping = [named("part", clipping[0])]
        parts[name] = selector(part.match, inside(where, "match")), chain(*clipping, tx)
    rest = _optimizer(config.optimizer, "optimizer", config, run, decayed)
    step = partition({**parts, DEFAULT: (None, rest)}) if parts else rest
    if decayed is not None and "weight_decay" not in _keys(step):
        raise fail("no_decay", "would have no effect, as the optimizer has no weight decay.")
    return step


def _optimizer(
    value: Any, where: str, config: _Config, run: Run, decayed: Selector | None
) -> GradientTransformation:
    factory, given = OPTIMIZERS.split(value, where)
    if factory is graft:
        both, unscheduled = read(_Graft, given, where), replace(config, schedule=None)
        direction = _optimizer(both.direction, f"{where}.direction", unscheduled, run, decayed)
        magnitude = _optimizer(both.magnitude, f"{where}.magnitude", config, run, decayed)
        return call(graft, {"direction": direction, "magnitude": magnitude}, where)
    values, known = _arguments(factory, given, where), parameters(factory)
    if decayed is not None and "mask" in known:
        values["mask"] = values["mask"] & decayed if "mask" in values else decayed
    elif decayed is not None and "weight_decay" in known:
        raise fail("no_decay", f"cannot reach {where}, whose function has no `mask` argument.")
    if config.schedule is not None:
        if "lr" not in known:
            raise fail("schedule", f"cannot reach {where}, whose function has no `lr` argument.")
        rate = _rate if where.replace(".magnitude", "") == "optimizer" else _own_rate
        if "lr" in values:
            values["lr"] = rate(config, run, values["lr"], inside(where, "lr"))
        else:
            default = known["lr"].default
            lr = None if default is known["lr"].empty else default
            values["lr"] = schedule(config.schedule, "schedule", run, lr)
    tx: GradientTransformation = call(factory, values, where)
    return tx


def _rate(config: _Config, run: Run, lr: float, where: str, base: float | None = None) -> Any:
    """A base rate, under the config's schedule if there is one."""
    if config.schedule is None:
        return lr
    with placed(where):
        checked("the rate", lr, Field(float, Range(at_least=0)))
    scheduled = schedule(config.schedule, "schedule", run, lr, base)
    if not follows(config.schedule, "schedule", lr):
        raise fail(
            where,
            "would have no effect, as the schedule states its own values. Drop one of the two.",
        )
    return scheduled


def _own_rate(config: _Config, run: Run, lr: float, where: str) -> Any:
    """The rate of a group or a part. The schedule's stated values were meant for the base rate."""
    if lr == 0:
        return lr
    factory, given = OPTIMIZERS.split(config.optimizer, "optimizer")
    while factory is graft:
        factory, given = OPTIMIZERS.split(read(_Graft, given, "optimizer").magnitude, "optimizer")
    default = getattr(parameters(factory).get("lr"), "default", None)
    base = _arguments(factory, given, "optimizer").get("lr", default)
    return _rate(config, run, lr, where, base if isinstance(base, int | float) else math.inf)


_BY_NAME = ("embeddings", "head", "others", "stacks")


def _arguments(factory: Callable[..., Any], given: Section, where: str) -> Section:
    known = parameters(factory)
    masks = [key for key in given if key in known and _is_mask(key, known[key].annotation)]
    if getattr(factory, "__module__", None) == "functorch_optim":  # whatever their names
        # These say "by the usual names" with `None`, which YAML reads as text.
        given = {k: x for k, x in given.items() if k not in _BY_NAME or or_none(x) is not None}
        given |= {k: False for k in given.keys() & _BY_NAME if folded(given[k]) == "false"}
        own = [key for key in given if key in known and given[key] is not False]
        masks += [key for key in own if field_of(known[key].annotation).kind is MASK]
    others = {key: value for key, value in given.items() if key not in masks}
    return {
        **arguments(factory, others, where),
        **{k: selector(given[k], inside(where, k)) for k in masks},
    }


def _is_mask(name: str, annotation: Any) -> bool:
    """An argument whose name ends in `mask` takes a pattern, unless it is annotated otherwise."""
    kind = field_of(annotation).kind if name.endswith("mask") else None
    return name == "mask" or kind not in (None, bool, int, float, str, HYPERPARAMETER)


def _clip(value: Any, where: str) -> list[GradientTransformation]:
    def stage(
        value: float, mode: Literal["norm", "value", "agc"] = "norm"
    ) -> GradientTransformation:
        return {"norm": clip_by_global_norm, "value": clip, "agc": adaptive_grad_clip}[mode](value)

    return [] if value is None else [read(stage, value, where)]


def _compressed(tx: GradientTransformation, value: Any) -> GradientTransformation:
    def wrapped(dtype: str, mask: Any = None) -> GradientTransformation:
        return compress_state(tx, _dtype(dtype, _DTYPES, where), mask)

    where = "compress_state"
    if value is None or value is False or folded(value) in ("none", "false"):
        return tx
    given = section({"dtype": value} if isinstance(value, str) else value, where)
    return call(wrapped, _arguments(wrapped, given, where), where)


def _dtype(text: str, known: Mapping[str, torch.dtype], where: str) -> torch.dtype:
    name = folded(text).removeprefix("torch.")
    if name not in known:
        raise unknown(inside(where, "dtype"), "dtype", text, known)
    return known[name]


def _optional(value: Any, where: str) -> Section | None:
    """A section that may also be `true`, for its defaults, or `false`, to leave it out."""
    if isinstance(value, Mapping):
        return section(value, where)
    try:
        return {} if convert(bool | None, value, where) else None
    except ConfigError:
        problem = f"must be true, false, or a mapping of its arguments, but is {value!r}."
        raise fail(where, problem) from None


def _last_stages(config: _Config) -> list[GradientTransformation]:
    """The average of the weights, and then their rounding."""

    def compensated(dtype: str = "float32", mask: Any = None) -> GradientTransformation:
        return compensate_rounding(mask, _dtype(dtype, _REMAINDER_DTYPES, "compensate_rounding"))

    factories: dict[str, Callable[..., GradientTransformation]] = {
        "average_weights": average_weights,
        "compensate_rounding": compensated,
        "stochastic_rounding": stochastic_rounding,
    }
    stages = {}
    for where, factory in factories.items():
        given = _optional(getattr(config, where), where)
        if given is not None:
            stages[where] = call(factory, _arguments(factory, given, where), where)
    roundings = [stage for where, stage in stages.items() if where.endswith("rounding")]
    if len(roundings) > 1 and any(getattr(stage, "mask", None) is None for stage in roundings):
        raise fail(
            "compensate_rounding",
            "does the job of stochastic_rounding. Choose one of the two, or give each a mask.",
        )
    return list(stages.values())


def _wrapped(
    wrapper: Callable[..., GradientTransformation],
    rule: Callable[..., Any],
    tx: GradientTransformation,
    value: Any,
) -> GradientTransformation:
    """The section has the wrapper's name, and the fields of its rule as keys."""
    where = wrapper.__name__
    given = _optional(value, where)
    if given is None:
        return tx
    return call(wrapper, {"tx": tx, **arguments(rule, given, where)}, where)


def _beside(sam: GradientTransformation, step: GradientTransformation) -> GradientTransformation:
    """SAM, with its keys prefixed if the optimizer has one of them too, as Adadelta has `rho`."""
    return named("sam", sam) if _keys(sam) & _keys(step) else sam


def _keys(tx: GradientTransformation) -> set[str]:
    return {key for stage in stages_without_leaves(tx) for key in stage.group_keys()}
