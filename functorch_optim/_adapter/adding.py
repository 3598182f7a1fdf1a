"""Adding param groups to an optimizer."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from .._checkpoint.functional import FORMAT_VERSION
from .._plan.plan import Plan
from .._step.evaluation import has_eval_weights
from .groups.params import CHAIN, PER_PARAM_KEYS, VERSION, ParamGroup, params_of, with_lists
from .groups.reader import GroupReader
from .groups.splitting import split_groups
from .groups.ungrouped import UngroupedPlan
from .state.adapter import AdapterState
from .state.evaluation import TRAIN_MODE, in_eval_mode


def add_groups(
    optimizer: torch.optim.Optimizer, adapter: AdapterState, added: Sequence[ParamGroup]
) -> Plan:
    """Return a plan for at least the added parameters. If it raises, nothing is added."""
    if optimizer.param_groups:
        added = with_lists(added)
        # Selectors look at each leaf by itself, so the cost need not grow with the existing groups.
        # A mask that needs the whole tree raises here. So does bad input, but with a wrong index.
        with contextlib.suppress(ValueError):
            return _add_by_themselves(optimizer, adapter, added)
    return _add_among_all(optimizer, adapter, added)


def _add_among_all(
    optimizer: torch.optim.Optimizer, adapter: AdapterState, added: Sequence[ParamGroup]
) -> Plan:
    existing = optimizer.param_groups
    new = split_groups(adapter.tx, adapter.model_facts(), existing, added, partial=False)
    groups = _with_defaults(optimizer, adapter, new.groups)
    every = [*existing, *groups]
    ungrouped = UngroupedPlan(adapter.tx, every, adapter.model_facts())
    reader = GroupReader(ungrouped, every, optimizer.state, adapter.optional)
    if existing:
        adapter.current(optimizer).schedules.check(existing, adapter.tree_scalars(optimizer))
    else:
        optimizer.defaults.update(adapter.without_optional(new.defaults))
    adapter.multiples.add(ungrouped, every, first=len(existing))
    _append(optimizer, adapter, reader.plan, groups)
    adapter.adopt(optimizer, reader)
    reader.schedules.show(existing, adapter.tree_scalars(optimizer))
    return reader.plan


def _add_by_themselves(
    optimizer: torch.optim.Optimizer, adapter: AdapterState, added: Sequence[ParamGroup]
) -> Plan:
    existing = optimizer.param_groups
    # One old parameter comes along, for the values that all groups must share.
    sample = dict(existing[0])
    for key in sample.keys() & PER_PARAM_KEYS:
        sample[key] = sample[key][:1]
    model = adapter.model_facts(only=params_of([sample, *added]))
    new = split_groups(adapter.tx, model, existing, added, partial=True)
    groups = _with_defaults(optimizer, adapter, new.groups)
    seen = [sample, *groups]
    ungrouped = UngroupedPlan(adapter.tx, seen, model, partial=True)
    reader = GroupReader(ungrouped, seen, {}, adapter.optional)
    reader.schedules.show(seen, adapter.tree_scalars(optimizer))
    adapter.multiples.add(ungrouped, seen, first=1)
    _append(optimizer, adapter, reader.plan, groups)
    return reader.plan


def _with_defaults(
    optimizer: torch.optim.Optimizer, adapter: AdapterState, groups: Sequence[ParamGroup]
) -> list[ParamGroup]:
    """Check the new groups' parameters as torch does, and fill in the optimizer's defaults."""
    params = params_of(groups)
    ids = set(map(id, params))
    if len(ids) < len(params) or not ids.isdisjoint(map(id, params_of(optimizer.param_groups))):
        raise ValueError("Some parameters appear in more than one param group.")
    if not all(param.is_leaf or param.retains_grad for param in params):
        raise ValueError("A non-leaf tensor cannot be optimized: detach it first.")
    return [adapter.without_optional({**optimizer.defaults, **group}) for group in groups]


def _append(
    optimizer: torch.optim.Optimizer,
    adapter: AdapterState,
    plan: Plan,
    groups: Sequence[ParamGroup],
) -> None:
    stamp: dict[str, Any] = {VERSION: FORMAT_VERSION, CHAIN: adapter.signature}
    if has_eval_weights(plan):
        stamp[TRAIN_MODE] = not (optimizer.param_groups and in_eval_mode(optimizer))
    stamp = adapter.without_optional(stamp)
    optimizer.param_groups.extend([{**group, **stamp} for group in groups])
    adapter.originals.add(groups)
