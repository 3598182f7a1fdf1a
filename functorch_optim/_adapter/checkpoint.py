"""Checking a checkpoint, ours or torch's, and turning it into groups and state.

Nothing here changes the optimizer, so a refused checkpoint leaves it as it was.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._step.checkpoint import FORMAT_VERSION, check_origin
from .._trees.messages import listing
from .._trees.names import aliases_in
from .decay_placement import DECOUPLED
from .evaluation import TRAIN_MODE, TRAIN_PARAMS
from .pairing import pair_params, saved_values, warn_of_overrides
from .saved_state import SavedState, damaged
from .state import AdapterState
from .torch_checkpoint import check_torch_groups, complete_torch_state, has_been_through_torch
from .ungrouped import ParamGroup, UngroupedPlan, params_of
from .unlisted import listed

# These two are in each group, because torch.distributed.checkpoint drops other top-level keys.
VERSION, CHAIN = "format_version", "chain"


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


def read_checkpoint(
    checkpoint: Mapping[str, Any], groups: Sequence[ParamGroup], adapter: AdapterState, strict: bool
) -> Loaded:
    saved_groups, by_id = _contents(checkpoint)
    check_origin(checkpoint.get(VERSION, FORMAT_VERSION), None, None)
    ours = any(CHAIN in group for group in saved_groups)
    origins = {(str(g.get(VERSION)), str(g.get(CHAIN))): g for g in saved_groups if ours}
    for saved in origins.values():
        may_differ = strict and saved.get(CHAIN) != adapter.signature
        check_origin(saved.get(VERSION), saved.get(CHAIN), adapter.tx if may_differ else None)
    partners, others = pair_params(groups, saved_groups, strict)
    entries = [{} if p is None else listed(by_id.get(str(p.id))) for p in partners]
    from_torch = not ours or has_been_through_torch(entries, saved_groups)
    ungrouped = UngroupedPlan(adapter.tx, groups, aliases_in(adapter.module))
    values = (
        saved_values(ungrouped, groups, saved_groups, partners) if strict else [{}] * len(groups)
    )
    if strict and from_torch:
        check_torch_groups(ungrouped, groups, values)
    elif strict:
        _check_values(ungrouped, groups, values)
    stamp = {VERSION: FORMAT_VERSION, CHAIN: adapter.signature}
    in_eval_mode = not all(group.get(TRAIN_MODE, True) for group in saved_groups)
    if TRAIN_MODE in groups[0]:
        stamp[TRAIN_MODE] = not in_eval_mode
    merged = [
        {**group, **copy.deepcopy(_news(group, own, adapter.decoupled)), **stamp}
        for group, own in zip(groups, values, strict=True)
    ]
    if in_eval_mode and any(entries) and not any(TRAIN_PARAMS in entry for entry in entries):
        raise ValueError(
            "The checkpoint was saved in eval mode, but lacks the training weights. With "
            "torch.distributed.checkpoint, call optimizer.train() before saving."
        )
    params = params_of(groups)
    reader = adapter.read(merged, dict(zip(params, entries, strict=True)))
    entries = [reader.plan.in_own_formats(leaf, entry) for leaf, entry in enumerate(entries)]
    if from_torch:
        complete_torch_state(reader, params, entries, strict)
    rest = {other.name: listed(by_id.get(str(other.id))) for other in others}
    state = SavedState(reader.plan_over(params), entries, rest, strict, exact=not from_torch)
    if strict:
        warn_of_overrides(ungrouped, groups, values)
    return Loaded(merged, state, LoadReport(state.missing, state.unexpected))


def _contents(checkpoint: Any) -> tuple[list[Mapping[str, Any]], dict[str, Mapping[str, Any]]]:
    """The groups, and the entries by id. JSON and safetensors turn an id into text."""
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
    if not (isinstance(state, Mapping) and all(isinstance(e, Mapping) for e in state.values())):
        raise damaged("'state' is no dict of dicts")
    ids = [str(saved_id) for group in groups for saved_id in group["params"]]
    if len(set(ids)) < len(ids):
        raise damaged("its param groups list a parameter twice")
    by_id = {str(saved_id): entry for saved_id, entry in state.items()}
    strays = sorted({saved_id for saved_id, entry in by_id.items() if entry} - set(ids))
    if strays:
        raise damaged(f"it has state for {listing(strays)}, which no param group lists")
    return list(groups), by_id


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
