"""Finding each param group's values in a checkpoint, whose groups may be split differently."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ..._compat.torch_keys import TORCH_GROUP_KEYS
from ..._rule.roles import Ascent
from ..._trees.messages import listing
from ..groups.decay_placement import DECOUPLED
from ..groups.params import PER_PARAM_KEYS, ParamGroup
from ..groups.ungrouped import UngroupedPlan
from ..groups.values import is_masked, is_scheduled, same_value
from .match_params import SavedParam
from .report import LOOSELY, damaged

Values: TypeAlias = dict[str, Any]
# For the index of each saved group that one of our groups takes from, the leaves that it takes.
_Origins: TypeAlias = dict[int, list[int]]


def saved_values(
    ungrouped: UngroupedPlan,
    groups: Sequence[ParamGroup],
    saved: Sequence[ParamGroup],
    partners: Sequence[SavedParam | None],
) -> list[Values]:
    """For each group, the values that the checkpoint has for its parameters."""
    origins: list[_Origins] = [{} for _ in groups]
    # For each saved group, these are our groups that take from it, each with one such leaf.
    takers: dict[int, dict[int, int]] = {}
    for leaf, (index, partner) in enumerate(zip(ungrouped.group_of, partners, strict=True)):
        assert partner is not None
        origins[index].setdefault(partner.group, []).append(leaf)
        takers.setdefault(partner.group, {}).setdefault(index, leaf)
    for taking in takers.values():
        if len(taking) > 1:
            _check_split(ungrouped, groups, taking)
    empty_groups = (group for group in saved if not group["params"])
    found = []
    for origin in origins:
        first = next(iter(origin), None)
        if first is None:
            found.append(_values_of(next(empty_groups, {})))
        elif len(origin) == 1 and len(takers[first]) == 1:
            found.append(_values_of(saved[first]))
        else:
            found.append(_joined(ungrouped, saved, origin))
    return found


def _values_of(group: ParamGroup) -> Values:
    return {key: value for key, value in group.items() if key not in PER_PARAM_KEYS}


def _check_split(
    ungrouped: UngroupedPlan, groups: Sequence[ParamGroup], takers: Mapping[int, int]
) -> None:
    """One saved value must not flatten groups that the new chain tells apart."""
    seen: Values = {}
    for index, leaf in takers.items():
        for key in ungrouped.owners(leaf):
            value = groups[index][key]
            if not same_value(seen.setdefault(key, value), value):
                raise ValueError(
                    f"The checkpoint has one param group where this optimizer has several, which "
                    f"differ in {key!r}. {LOOSELY}"
                )


def _joined(ungrouped: UngroupedPlan, saved: Sequence[ParamGroup], origin: _Origins) -> Values:
    """The values on which several saved groups agree."""
    by_key: dict[str, dict[int, Any]] = {}
    for index in origin:
        for key, value in _values_of(saved[index]).items():
            by_key.setdefault(key, {})[index] = value
    by_key.pop("name", None)
    joined = {}
    for key, by_group in by_key.items():
        values = list(by_group.values())
        if not _are_same(values):
            values = _acting_values(ungrouped, key, by_group, origin)
        if values:
            joined[key] = values[0]
    return joined


def _acting_values(
    ungrouped: UngroupedPlan, key: str, by_group: Mapping[int, Any], origin: _Origins
) -> list[Any]:
    """The values that a stage would apply, which must agree. A mask stands for a value of 0."""
    acting = []
    masked = [0]
    for index, value in by_group.items():
        for leaf in origin[index]:
            owner = ungrouped.owners(leaf).get(key)
            if owner is not None and is_masked(owner, key, leaf):
                masked.append(value)
            elif owner is not None:
                acting.append(value)
    if _are_same(acting) and _are_same(masked):
        return acting
    names = [ungrouped.builder.leaves.names[origin[index][0]] for index in by_group]
    raise ValueError(
        f"The checkpoint has other values of {key!r} for {listing(names)}, which this optimizer "
        f"treats alike. Build it with the groups or the mask that saved it. {LOOSELY}"
    )


def _are_same(values: Sequence[Any]) -> bool:
    return all(same_value(values[0], value) for value in values)


def check_values(
    ungrouped: UngroupedPlan, groups: Sequence[ParamGroup], values: Sequence[Values]
) -> None:
    """Between two spellings of a chain, only a stage that is disabled may come or go."""
    for index, leaf in ungrouped.one_leaf_a_group().items():
        saved = values[index]
        for key, stage in ungrouped.owners(leaf).items():
            if key not in saved and not stage.disabled:
                raise damaged(f"a param group lacks {key!r}")
        for key in ("weight_decay", "momentum", "maximize"):
            if saved.get(key) and key not in groups[index]:
                raise ValueError(
                    f"The checkpoint is of another chain: it sets {key}={saved[key]}, which "
                    f"no stage reads. {LOOSELY}"
                )


def with_saved_values(group: ParamGroup, saved: Values, is_decoupled: bool) -> ParamGroup:
    """A copy of the group. `is_decoupled` is what the order of the chain's stages says."""
    values = copy.deepcopy(saved)
    for key, value in values.items():
        if isinstance(group.get(key), tuple):
            values[key] = tuple(value)
    if values.get(DECOUPLED):
        values[DECOUPLED] = True
    if DECOUPLED in values and DECOUPLED not in group:
        # The key is needless where it only repeats for torch what the chain says.
        if values[DECOUPLED] == is_decoupled or not values.get("weight_decay"):
            del values[DECOUPLED]
    elif values and DECOUPLED in group:
        values.setdefault(DECOUPLED, is_decoupled)
    return {**group, **values}


def warn_of_overrides(
    ungrouped: UngroupedPlan, groups: Sequence[ParamGroup], values: Sequence[Values]
) -> None:
    """In torch, a clip's bound is an argument in the script, and a checkpoint cannot change it."""
    changes = []
    for index, leaf in ungrouped.one_leaf_a_group().items():
        for key, stage in ungrouped.owners(leaf).items():
            is_torchs = key in TORCH_GROUP_KEYS and not isinstance(stage.rule, Ascent)
            ours = groups[index].get(key, values[index].get(key))
            saved = values[index].get(key, ours)
            if not (is_torchs or is_scheduled(stage, key, leaf) or same_value(ours, saved)):
                changes.append(f"{key}={saved!r} in place of {ours!r}")
    if changes:
        warnings.warn(
            f"The checkpoint sets {', '.join(dict.fromkeys(changes))}. To keep the new chain's "
            "values, pass strict=False, or write them to the param groups after loading.",
            stacklevel=2,
        )
