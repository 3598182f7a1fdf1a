"""What `Optimizer.metrics` reports."""

from typing import Any

import torch
from torch import Tensor

from ..._plan.plan import showing_the_rate
from ..._plan.stage import METRICS
from ..._step.program import of_leaf
from ..._step.state import metrics
from .adapter import AdapterState, LastStep


def metrics_of(optimizer: torch.optim.Optimizer, adapter: AdapterState) -> dict[str, Tensor]:
    groups = optimizer.param_groups
    held: dict[str, Any] = {}
    for key, value in adapter.tree_scalars(optimizer).items():
        if METRICS in key:
            held[key] = value
    if _reports_by_leaf(optimizer, adapter):
        names = adapter.current(optimizer).plan.leaves.names
        records = adapter.unlisted.records(groups, optimizer.state)
        for name, record in zip(names, records, strict=False):
            for key, (tensor, _) in record.items():
                if METRICS in key:
                    held.setdefault(key, {})[name] = tensor
    found = metrics(held)
    rates = {} if adapter.last_step is None else _applied_rates(adapter.last_step)
    for index, rate in rates.items():
        if index < len(groups):
            key = "lr" if len(groups) == 1 else f"lr/{groups[index].get('name', index)}"
            found[key] = rate.clone()
    return found


def _reports_by_leaf(optimizer: torch.optim.Optimizer, adapter: AdapterState) -> bool:
    for stage in adapter.plan(optimizer).stages:
        if any(METRICS in key for key in stage.rule.leaf_scalars):
            return True
    return False


def _applied_rates(step: LastStep) -> dict[int, Tensor]:
    """Each group's rate at the last step. Under layer decay it is the top layer's."""
    reader, hypers, worked_out = step
    plan = reader.plan
    rates = {}
    rows = plan.table.rows
    for i in sorted(range(len(rows)), key=lambda i: rows[i].value.rank):
        value = rows[i].value
        if value.source and value.source.key == "lr" and not value.ahead:
            rates[value.source.group] = hypers[i]
    for position, by_leaf in worked_out.items():
        stage = plan.stages[position]
        if stage.group_key("lr") == "lr":
            for index, leaf in showing_the_rate(stage, reader.ungrouped.group_of).items():
                rates[index] = of_leaf(by_leaf, leaf)
    return rates
