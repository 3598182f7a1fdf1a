"""Remembering plans between pure updates. On a small tree, planning costs as much as the step."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch

from .plan import Plan
from .trees import Leaves

_MOST = 16
_plans: dict[Hashable, Plan] = {}


def remembered(tx: object, leaves: Leaves, make: Callable[[Leaves], Plan]) -> Plan:
    if torch.compiler.is_compiling():
        return make(leaves)
    key = tx, leaves.names, tuple([(t.shape, t.dtype, t.device) for t in leaves.tensors])
    try:
        plan = _plans.get(key)
    except TypeError:  # it holds a tree, which may change
        return make(leaves)
    if plan is not None:
        return plan.over(leaves)
    plan = make(leaves)
    if _is_constant(tx):
        if len(_plans) >= _MOST:
            _plans.clear()
        _plans[key] = plan.over(leaves._replace(tensors=[]))
    return plan


def _is_constant(value: Any) -> bool:
    """A tensor would keep its graph alive here, and a function may answer differently next time."""
    if dataclasses.is_dataclass(value):
        return all(_is_constant(getattr(value, field.name)) for field in dataclasses.fields(value))
    if isinstance(value, tuple | dict):
        return all(map(_is_constant, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str)
