"""Adding param groups to an optimizer."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._checkpoint.functional import FORMAT_VERSION
from .._plan.plan import Plan
from .._step.evaluation import has_eval_weights
from .evaluation import TRAIN_MODE, in_eval_mode
from .groups import resolve, with_names
from .reader import GroupReader
from .state import AdapterState
from .ungrouped import CHAIN, VERSION, ParamGroup, UngroupedPlan, params_of


def add_groups(
    optimizer: torch.optim.Optimizer, adapter: AdapterState, added: Sequence[ParamGroup]
) -> Plan:
    """Return a plan for at least the added parameters. If it raises, nothing is added."""
    existing = optimizer.param_groups
    if existing:
        added = [with_names(group, {}, ()) for group in added]  # an iterator serves only once
        # Selectors look at each leaf by itself, so the cost need not grow with the existing groups.
        # A mask that needs the whole tree raises, and so does bad input, but with no true place.
        with contextlib.suppress(ValueError):
            return _add_unseen(optimizer, adapter, added)
    groups, defaults = resolve(adapter.tx, adapter.aliases(), existing, added, False)
    groups = _checked(optimizer, adapter, groups)
    reader = adapter.read([*existing, *groups], optimizer.state)
    if existing:
        adapter.current(optimizer).check_schedules(
            existing, adapter.shared(optimizer), adapter.shown
        )
    else:
        optimizer.defaults.update(adapter.without_optional(defaults))
    existing += _stamped(optimizer, adapter, reader.plan, groups)
    adapter.adopt(reader)
    reader.show_schedules(existing, adapter.shared(optimizer), adapter.shown)
    return reader.plan


def _add_unseen(
    optimizer: torch.optim.Optimizer, adapter: AdapterState, added: Sequence[ParamGroup]
) -> Plan:
    existing = optimizer.param_groups
    # One old parameter comes along, for the values that all groups must share.
    first = {k: v[:1] if k in ("params", "param_names") else v for k, v in existing[0].items()}
    names = adapter.names.of(params_of([first, *added]))
    groups = _checked(optimizer, adapter, resolve(adapter.tx, names, existing, added, True)[0])
    seen = [first, *groups]
    reader = GroupReader(
        UngroupedPlan(adapter.tx, seen, names, partial=True),
        seen,
        lambda param: False,
        adapter.optional,
    )
    reader.show_schedules(seen, adapter.shared(optimizer), {})
    existing += _stamped(optimizer, adapter, reader.plan, groups)
    return reader.plan


def _checked(
    optimizer: torch.optim.Optimizer, adapter: AdapterState, groups: Sequence[ParamGroup]
) -> list[ParamGroup]:
    params: list[Tensor] = params_of(groups)
    ids = set(map(id, params))
    if len(ids) < len(params) or not ids.isdisjoint(map(id, params_of(optimizer.param_groups))):
        raise ValueError("Some parameters appear in more than one param group.")
    if not all(param.is_leaf or param.retains_grad for param in params):
        raise ValueError("A non-leaf tensor cannot be optimized: detach it first.")
    return [adapter.without_optional({**optimizer.defaults, **group}) for group in groups]


def _stamped(
    optimizer: torch.optim.Optimizer,
    adapter: AdapterState,
    plan: Plan,
    groups: Sequence[ParamGroup],
) -> list[ParamGroup]:
    stamp: dict[str, Any] = {VERSION: FORMAT_VERSION, CHAIN: adapter.signature}
    if has_eval_weights(plan):
        stamp[TRAIN_MODE] = not (optimizer.param_groups and in_eval_mode(optimizer))
    return [{**group, **adapter.without_optional(stamp)} for group in groups]
