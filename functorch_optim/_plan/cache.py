"""Remembering plans between pure updates. On a small tree, planning costs as much as the step."""

import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from .._rule.fields import attributes_of
from .._rule.transformation import GradientTransformation
from .._trees.leaves import Leaves
from .plan import Plan, make_plan

_MOST = 16
# By the transformation's identity: what `==` says of a user's rule is up to the user.
_plans: dict[Hashable, tuple[weakref.ref[GradientTransformation], Plan]] = {}


def cached_plan(tx: GradientTransformation, leaves: Leaves) -> Plan:
    if torch.compiler.is_compiling():
        return make_plan(tx, leaves)
    forms = tuple([(t.shape, t.dtype, t.device) for t in leaves.tensors])
    key = id(tx), leaves.names, leaves.numbered, forms
    if key in _plans:
        return _plans[key][1].over(leaves)
    plan = make_plan(tx, leaves)
    if _is_constant(tx) and not _holds_a_tree(plan, tx):
        if len(_plans) >= _MOST:
            _plans.clear()
        kept = plan.without_tensors()
        # A schedule may hold a graph, which must not outlive its chain.
        _plans[key] = weakref.ref(tx, lambda _, drop=_plans.pop: drop(key, None)), kept  # type: ignore[misc]
    return plan


def _is_constant(value: Any) -> bool:
    """A tensor may be overwritten, and a function may answer differently next time.

    That does no harm in a schedule, which each update calls anew.
    """
    if dataclasses.is_dataclass(value):
        own = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        fields = getattr(value, "_fields", {})
        schedules = {n for n in fields if fields[n].is_hyperparameter and callable(own.get(n))}
        return all(_is_constant(own[name]) for name in own.keys() - schedules)
    if isinstance(value, tuple | dict):
        return all(map(_is_constant, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str | torch.dtype)


def _holds_a_tree(plan: Plan, tx: GradientTransformation) -> bool:
    """Whether a mask or a hyperparameter is a dict or a list of the user's, which may change."""
    try:
        hash(
            (tx, *[value for stage in plan.stages for value in attributes_of(stage.rule).values()])
        )
    except TypeError:
        return True
    return False
