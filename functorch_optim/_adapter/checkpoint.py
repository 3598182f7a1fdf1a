"""Checking a checkpoint, ours or torch's, and turning it into groups and state.

Nothing here changes the optimizer, so a refused checkpoint leaves it as it was.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._checkpoint.functional import FORMAT_VERSION, check_origin
from .._checkpoint.regrouped import outdated_keys, regrouped_leaves, warn_of_restarts
from .._plan.plan import Plan
from .._plan.stage import COUNT
from .._trees.leaves import Members
from .._trees.messages import listing
from .decay_placement import DECOUPLED
from .evaluation import TRAIN_MODE, TRAIN_PARAMS
from .like_torch import with_own_keys
from .lost_scalars import (
    are_unlisted,
    check_count,
    check_recoverable,
    were_never_loaded,
    with_live_scalars,
    without_scalars,
)
from .pairing import pair_params, saved_values, warn_of_overrides
from .saved_state import Entry, SavedState, damaged
from .state import AdapterState
from .torch_checkpoint import check_torch_groups, complete_torch_state, has_been_through_torch
from .ungrouped import CHAIN, VERSION, ParamGroup, UngroupedPlan, params_of
from .unlisted import listed

_USUAL_STATE = (COUNT, "step", "momentum_buffer")


class LoadReport(NamedTuple):
    """What `Optimizer.load_state_dict` left out. A key is `exp_avg/head.weight`, or the tree's.

    Args:
        missing_keys: State that begins anew, because the checkpoint has none that fits.
        unexpected_keys: Saved state that was not loaded.
    """

    missing_keys: list[str]
    unexpected_keys: list[str]


class Loaded(NamedTuple):
    """A checkpoint that has been seen to fit, as copies that the optimizer can take over."""

    groups: list[ParamGroup]
    state: SavedState
    report: LoadReport
    foreign: dict[Any, Any]  # What other tools keep under keys that are no parameter.


def read_checkpoint(
    checkpoint: Mapping[str, Any],
    optimizer: torch.optim.Optimizer,
    adapter: AdapterState,
    strict: bool,
) -> Loaded:
    groups, params = optimizer.param_groups, params_of(optimizer.param_groups)
    saved_groups, by_id, foreign = _contents(checkpoint)
    with_own_keys(checkpoint, by_id, saved_groups)
    ours = _check_origins(checkpoint, saved_groups, adapter, strict)
    partners, others = pair_params(groups, saved_groups, strict)
    entries = [{} if p is None else listed(by_id.get(str(p.id))) for p in partners]
    if ours:
        entries = with_live_scalars(entries, groups, optimizer.state, adapter.unlisted)
    ungrouped = UngroupedPlan(adapter.tx, groups, adapter.aliases())
    never_loaded = were_never_loaded(entries, ungrouped.stages)
    from_torch = not ours or never_loaded or has_been_through_torch(entries, saved_groups)
    regrouped = regrouped_leaves(ungrouped.builder.leaves) if strict else frozenset()
    values: list[dict[str, Any]] = [{}] * len(groups)
    if strict:
        values = saved_values(ungrouped, groups, saved_groups, partners, regrouped)
        (check_torch_groups if from_torch else _check_values)(ungrouped, groups, values)
    merged = _merged(groups, values, adapter, _is_in_eval_mode(saved_groups, entries))
    reader = adapter.read(merged, dict(zip(params, entries, strict=True)))
    plan = reader.plan_over(params)
    entries = [plan.in_own_formats(leaf, entry) for leaf, entry in enumerate(entries)]
    restarted = _restart(plan, entries, regrouped)
    has_stepped = bool(optimizer.state) and not adapter.is_blank
    lacks_scalars = strict and has_stepped and not from_torch and are_unlisted(plan, entries)
    if lacks_scalars:
        check_recoverable(plan, entries)
    if from_torch or lacks_scalars:
        entries = without_scalars(plan, entries) if never_loaded else entries
        complete_torch_state(reader, params, entries, strict and from_torch)
    rest = {other.name: listed(by_id.get(str(other.id))) for other in others}
    state = SavedState(plan, entries, rest, strict, exact=not (from_torch or lacks_scalars))
    if lacks_scalars:
        check_count(reader, state.tree, values)
    if strict:
        warn_of_overrides(ungrouped, groups, values)
        warn_of_restarts(restarted)
    return Loaded(merged, state, LoadReport(state.missing, state.unexpected), foreign)


def _contents(checkpoint: Any) -> tuple[list[Any], dict[str, Any], dict[Any, Any]]:
    """The groups, the entries by id, and any other state. JSON turns an id into text."""
    if not {"state", "param_groups"} <= checkpoint.keys():
        raise ValueError(
            "An optimizer's checkpoint has the keys 'state' and 'param_groups', but this has "
            f"{listing(list(checkpoint))}."
        )
    groups, state = checkpoint["param_groups"], checkpoint["state"]
    if not isinstance(groups, Sequence) or not all(
        isinstance(group, Mapping) and isinstance(group.get("params"), Sequence) for group in groups
    ):
        raise damaged("'param_groups' is no list of dicts with 'params'")
    ids = [str(saved_id) for group in groups for saved_id in group["params"]]
    if len(known := set(ids)) < len(ids):
        raise damaged("its param groups list a parameter twice")
    if not isinstance(state, Mapping):
        raise damaged("'state' is no dict of dicts")
    foreign = {k: x for k, x in state.items() if not (str(k) in known or str(k).isdigit())}
    by_id = {str(saved_id): entry for saved_id, entry in state.items() if saved_id not in foreign}
    if not all(isinstance(entry, Mapping) for entry in by_id.values()):
        raise damaged("'state' is no dict of dicts")
    strays = sorted({saved_id for saved_id, entry in by_id.items() if entry} - known)
    # State under names, while the groups list numbers, must not pass for another tool's.
    strays += [] if by_id else [str(k) for k, x in foreign.items() if _is_an_entry(x)]
    if strays:
        raise damaged(f"it has state for {listing(strays)}, which no param group lists")
    return list(groups), by_id, foreign


def _is_an_entry(value: Any) -> bool:
    return isinstance(value, Mapping) and not value.keys().isdisjoint(_USUAL_STATE)


def _check_origins(
    checkpoint: Mapping[str, Any], groups: Sequence[ParamGroup], adapter: AdapterState, strict: bool
) -> bool:
    """Check the format and the chain, and return whether the checkpoint is one of ours."""
    check_origin(checkpoint.get(VERSION, FORMAT_VERSION), None, None)
    ours = any(CHAIN in group for group in groups)
    for saved in {(str(g.get(VERSION)), str(g.get(CHAIN))): g for g in groups if ours}.values():
        may_differ = strict and saved.get(CHAIN) != adapter.signature
        check_origin(saved.get(VERSION), saved.get(CHAIN), adapter.tx if may_differ else None)
    return ours


def _is_in_eval_mode(groups: Sequence[ParamGroup], entries: Sequence[Entry]) -> bool:
    in_eval_mode = not all(group.get(TRAIN_MODE, True) for group in groups)
    if in_eval_mode and any(entries) and not any(TRAIN_PARAMS in entry for entry in entries):
        raise ValueError(
            "The checkpoint was saved in eval mode, but lacks the training weights. With "
            "torch.distributed.checkpoint, call eval() on a new optimizer before get_state_dict, "
            "so that it asks for them. The trainers in functorch_optim.integrations see to that."
        )
    return in_eval_mode


def _merged(
    groups: Sequence[ParamGroup],
    values: Sequence[Mapping[str, Any]],
    adapter: AdapterState,
    in_eval_mode: bool,
) -> list[ParamGroup]:
    stamp: dict[str, Any] = {VERSION: FORMAT_VERSION, CHAIN: adapter.signature}
    stamp |= {TRAIN_MODE: not in_eval_mode} if TRAIN_MODE in groups[0] else {}
    news = [_news(*each, adapter.decoupled) for each in zip(groups, values, strict=True)]
    pairs = zip(groups, copy.deepcopy(news), strict=True)
    return [adapter.without_optional({**group, **own, **stamp}) for group, own in pairs]


def _restart(plan: Plan, entries: list[Entry], regrouped: Members) -> list[str]:
    """Drop the state that an earlier release kept for these leaves, and name those that had any."""
    names = []
    for leaf in [leaf for leaf in sorted(regrouped) if leaf < len(entries)]:
        of_stages = {
            key: value
            for key, value in entries[leaf].items()
            if key != TRAIN_PARAMS and key not in plan.tree_scalars
        }
        if outdated := outdated_keys(plan, leaf, of_stages):
            entries[leaf] = {k: x for k, x in entries[leaf].items() if k not in outdated}
            names.append(plan.leaves.names[leaf])
    return names


def _check_values(
    ungrouped: UngroupedPlan, groups: Sequence[ParamGroup], values: Sequence[Mapping[str, Any]]
) -> None:
    """Between two spellings of a chain, only a stage that is disabled may come or go."""
    for g, leaf in ungrouped.one_leaf_a_group().items():
        for key, stage in ungrouped.owners(leaf).items():
            if key not in values[g] and not stage.disabled:
                raise damaged(f"a param group lacks {key!r}")
        for key in ("weight_decay", "momentum", "maximize"):
            if values[g].get(key) and key not in groups[g]:
                raise ValueError(
                    f"The checkpoint is of another chain: it sets {key}={values[g][key]}, which "
                    "no stage reads. To keep what matches, pass strict=False."
                )


def _news(group: ParamGroup, values: Mapping[str, Any], decoupled: bool) -> dict[str, Any]:
    """The saved values, without one that only repeats for torch what the chain's order says."""
    news = {key: tuple(v) if isinstance(group.get(key), tuple) else v for key, v in values.items()}
    if DECOUPLED in news and DECOUPLED not in group:
        if news[DECOUPLED] == decoupled or not news.get("weight_decay"):
            del news[DECOUPLED]
    elif DECOUPLED in group and DECOUPLED not in news and values:
        news[DECOUPLED] = decoupled
    return news
