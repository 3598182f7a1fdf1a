"""Reconciling the `TrainingArguments` with a chain. What a user has set takes effect, or raises."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

from torch import Tensor

from .._adapter.groups.params import ParamGroup
from .._adapter.groups.values import Source, names_under, same_value
from .._adapter.optimizer import Optimizer
from .._plan.builder import stages_without_leaves
from .._plan.values import split_name
from .._rule.transformation import GradientTransformation
from .._transforms.stages.clipping import clip_by_global_norm
from .._wrappers.groups import times
from .._wrappers.spikes import check_spikes

# For each parameter, the values that the stock Trainer would give it.
StockSettings = Mapping[Tensor, Mapping[str, Any]]


def is_set(args: Any, name: str) -> bool:
    """Whether a field was passed. One that was left out holds the default object itself."""
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    return getattr(args, name) is not defaults[name]


def _conflict(name: str, given: Any, key: str, in_chain: Any) -> NoReturn:
    raise ValueError(
        f"TrainingArguments sets {name}={given}, and the chain sets {key}={in_chain}. "
        "Remove one of the two, or make them equal."
    )


def replaces_trainers_clip(tx: GradientTransformation, args: Any) -> bool:
    """Whether the chain clips, so that the Trainer's default clip must not come before it."""
    if not args.max_grad_norm > 0:
        return False
    rules = [stage.rule for stage in stages_without_leaves(tx)]
    bounds = [rule.max_norm for rule in rules if isinstance(rule, clip_by_global_norm)]
    if bounds and not is_set(args, "max_grad_norm"):
        return True
    if any(isinstance(rule, check_spikes) for rule in rules):
        raise ValueError(
            "The Trainer's clip would hide the spikes from skip_spikes. Set max_grad_norm=0, and "
            "put fo.clip_by_global_norm inside skip_spikes."
        )
    for bound in bounds:
        if not same_value(bound, args.max_grad_norm):
            _conflict("max_grad_norm", args.max_grad_norm, "max_norm", bound)
    return False


class Reconciler:
    """Writes the Trainer's values into the groups, wherever the chain has only a default."""

    def __init__(self, optimizer: Optimizer, args: Any, stock: StockSettings) -> None:
        self._optimizer = optimizer
        self._args = args
        self._stock = stock
        self._reader = optimizer._adapter.current(optimizer)
        self._leaves = self._reader.ungrouped.one_leaf_a_group()

    def apply(self) -> None:
        self._apply_rate()
        self._apply_decay()
        self._apply_to_adam("adam_beta1", "betas", 0)
        self._apply_to_adam("adam_beta2", "betas", 1)
        self._apply_to_adam("adam_epsilon", "eps", None)

    def _set_by_stage(self, index: int, key: str) -> bool:
        if index not in self._leaves:
            return False
        stage = self._reader.ungrouped.owners(self._leaves[index]).get(key)
        names = [] if stage is None else names_under(stage, key)
        return stage is not None and any(stage.was_given(split_name(name)[0]) for name in names)

    def _group_value(self, group: ParamGroup, key: str) -> Any:
        """What a `fo.Group` gives to this param group, if anything."""
        labels = group.get("name", "").split("/")
        for declared in self._reader.ungrouped.builder.declared:
            for label in declared.keys() & labels:
                if key in declared[label]:
                    return declared[label][key]
        return None

    def _stock_value(self, group: ParamGroup, key: str) -> Any:
        return self._stock[group["params"][0]].get(key) if group["params"] else None

    def _apply_rate(self) -> None:
        groups = self._optimizer.param_groups
        base = self._optimizer.defaults["lr"]
        given = self._args.learning_rate
        if any(source.key == "lr" for source in self._reader.schedules.rows):
            raise ValueError(
                "ChainTrainer takes the schedule from TrainingArguments(lr_scheduler_type=...). "
                "Give the chain a plain rate."
            )
        if not base:
            raise ValueError("ChainTrainer scales the chain's rate. Give it a rate above 0.")
        of_stages = [group["lr"] for i, group in enumerate(groups) if self._set_by_stage(i, "lr")]
        rate = base if base in of_stages else given
        if is_set(self._args, "learning_rate") and rate != given:
            _conflict("learning_rate", given, "lr", base)
        for index, group in enumerate(groups):
            stock = self._stock_value(group, "lr")
            follows_base = isinstance(self._group_value(group, "lr"), times | None)
            if stock not in (None, given):  # Another trainer has a rate for these parameters.
                group["lr"] = stock * (group["lr"] / base)
            elif follows_base and not self._set_by_stage(index, "lr"):
                group["lr"] = rate * (group["lr"] / base)
        self._optimizer.defaults["lr"] = rate  # Schedules with a floor divide that by this.

    def _apply_decay(self) -> None:
        key = "weight_decay"
        base = self._optimizer.defaults.get(key)
        if base is None and self._args.weight_decay:
            raise ValueError(
                "TrainingArguments sets weight_decay, but no stage reads it. Add "
                "fo.add_decayed_weights() to the chain."
            )
        for index, group in enumerate(self._optimizer.param_groups):
            stock = self._stock_value(group, key)
            if base is None or stock is None or self._group_value(group, key) is not None:
                continue
            if not self._set_by_stage(index, key):
                group[key] = stock
            elif (stock or is_set(self._args, key)) and not same_value(group[key], stock):
                _conflict(key, stock, key, group[key])

    def _apply_to_adam(self, name: str, key: str, place: int | None) -> None:
        """As in the stock Trainer, these reach any optimizer that has `betas`."""
        if not is_set(self._args, name):
            return
        given = getattr(self._args, name)
        groups = self._optimizer.param_groups
        readers = []
        for index, leaf in self._leaves.items():
            if {"betas", key} <= self._reader.ungrouped.owners(leaf).keys():
                readers.append(index)
        if not readers and given != getattr(type(self._args), name):
            raise ValueError(f"TrainingArguments sets {name}, but no stage reads it. Remove it.")
        for index in readers:
            source = Source(index, key, place)
            if self._group_value(groups[index], key) or self._stock_value(groups[index], key):
                continue
            if not self._set_by_stage(index, key):
                source.write(groups, given)
            elif not same_value(source.read(groups), given):
                _conflict(name, given, key, groups[index][key])
