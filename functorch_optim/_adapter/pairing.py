"""Finding each parameter, and each param group's values, in a checkpoint."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._compat.torch_keys import TORCH_GROUP_KEYS
from .._rule.roles import Ascent
from .._trees.messages import difference, listing
from .._trees.names import unwrapped
from .._trees.structure import are_equal
from .groups import is_masked, is_scheduled
from .ungrouped import UNNAMED, ParamGroup, UngroupedPlan

LOOSELY = "To keep what matches, pass strict=False."
_NOT_VALUES = ("params", "param_names")


class Partner(NamedTuple):
    """A parameter of the checkpoint."""

    group: int
    id: Any
    name: str


def _names(groups: Sequence[Mapping[str, Any]]) -> list[str] | None:
    """The parameters' names, if they tell all apart."""
    flat = unwrapped([name for group in groups for name in group.get("param_names", ())])
    complete = len(set(flat)) == len(flat) == sum(len(group["params"]) for group in groups)
    return flat if complete and not any(name.startswith(UNNAMED) for name in flat) else None


def pair_params(
    groups: Sequence[ParamGroup], saved: Sequence[Mapping[str, Any]], strict: bool
) -> tuple[list[Partner | None], list[Partner]]:
    """Each parameter's partner, and the saved parameters that are nobody's."""
    names, saved_names = _names(groups), _names(saved)
    places = [(g, saved_id) for g, group in enumerate(saved) for saved_id in group["params"]]
    labels = saved_names or list(map(str, range(len(places))))
    partners = {name: Partner(*place, name) for name, place in zip(labels, places, strict=True)}
    if names is None or saved_names is None:
        sizes, saved_sizes = ([len(group["params"]) for group in side] for side in (groups, saved))
        if sizes != saved_sizes:
            raise ValueError(
                f"The checkpoint has param groups of sizes {saved_sizes}, and this optimizer of "
                f"{sizes}. Without names on both sides, parameters match by position: build the "
                "optimizer with the model and the groups that saved it."
            )
        return list(partners.values()), []
    missing, extra = sorted(set(names) - partners.keys()), sorted(partners.keys() - set(names))
    if strict and (missing or extra):
        problem = difference(missing, extra, "it")
        raise ValueError(f"The checkpoint is of another model: {problem}. {LOOSELY}")
    return [partners.get(name) for name in names], [partners[name] for name in extra]


def same_value(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same_value, first, second))
    if _is_one_number(first) and _is_one_number(second):
        return first is second or float(first) == float(second)
    return are_equal(first, second)


def _is_one_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def saved_values(
    ungrouped: UngroupedPlan,
    groups: Sequence[ParamGroup],
    saved: Sequence[Mapping[str, Any]],
    partners: Sequence[Any],
    regrouped: Collection[int],
) -> list[dict[str, Any]]:
    """For each group, the values that the checkpoint has for its parameters.

    A `regrouped` parameter has no say if it was saved in a part of another name.
    """
    # These are the leaves that each of our groups takes from each saved group.
    sources: list[dict[int, list[int]]] = [{} for _ in groups]
    # For each saved group, these are our groups that take from it, each with one such leaf.
    takers: dict[int, dict[int, int]] = {}
    places = list(enumerate(zip(ungrouped.group_of, partners, strict=True)))
    with_others = {g for leaf, (g, _) in places if leaf not in regrouped}
    for leaf, (g, partner) in places:
        names = {saved[partner.group].get("name"), groups[g].get("name")} - {None}
        if leaf in regrouped and g in with_others and len(names) > 1:
            continue
        sources[g].setdefault(partner.group, []).append(leaf)
        takers.setdefault(partner.group, {}).setdefault(g, leaf)
    for taking in takers.values():
        _check_split(ungrouped, groups, taking)
    empty = iter([group for group in saved if not group["params"]])
    found = []
    for own in sources:
        twin = len(own) == 1 and len(takers[next(iter(own))]) == 1
        if twin or not own:
            values = saved[next(iter(own))] if own else next(empty, {})
            found.append({key: value for key, value in values.items() if key not in _NOT_VALUES})
        else:
            keys = {key: None for s in own for key in saved[s] if key not in (*_NOT_VALUES, "name")}
            merged = {key: _agreed(ungrouped, key, saved, own) for key in keys}
            found.append({key: value[0] for key, value in merged.items() if value})
    return found


def _check_split(
    ungrouped: UngroupedPlan, groups: Sequence[ParamGroup], takers: Mapping[int, int]
) -> None:
    """One saved value must not flatten groups that the new chain tells apart."""
    seen: dict[str, Any] = {}
    for g, leaf in takers.items() if len(takers) > 1 else ():
        for key in ungrouped.owners(leaf):
            if not same_value(seen.setdefault(key, groups[g][key]), groups[g][key]):
                raise ValueError(
                    f"The checkpoint has one param group where this optimizer has several, which "
                    f"differ in {key!r}. {LOOSELY}"
                )


def _agreed(
    ungrouped: UngroupedPlan,
    key: str,
    saved: Sequence[Mapping[str, Any]],
    sources: Mapping[int, list[int]],
) -> list[Any]:
    """The one value of several saved groups, if there is one. A mask stands for a value of 0."""
    held = {s: saved[s][key] for s in sources if key in saved[s]}
    first = next(iter(held.values()))
    if all(same_value(first, value) for value in held.values()):
        return [first]
    read = [(s, i) for s in held for i in sources[s] if key in ungrouped.owners(i)]
    acting = [held[s] for s, i in read if not is_masked(ungrouped.owners(i)[key], key, i)]
    masked = [held[s] for s, i in read if is_masked(ungrouped.owners(i)[key], key, i)]
    if all(same_value(value, 0) for value in masked) and all(
        same_value(acting[0], v) for v in acting
    ):
        return acting[:1]
    names = [ungrouped.builder.leaves.names[sources[s][0]] for s in held]
    raise ValueError(
        f"The checkpoint has other values of {key!r} for {listing(names)}, which this optimizer "
        f"treats alike. Build it with the groups or the mask that saved it. {LOOSELY}"
    )


def warn_of_overrides(
    ungrouped: UngroupedPlan, groups: Sequence[ParamGroup], values: Sequence[Mapping[str, Any]]
) -> None:
    """In torch, a clip's bound is an argument in the script, and a checkpoint cannot change it."""
    changes: dict[str, None] = {}
    for g, leaf in ungrouped.one_leaf_a_group().items():
        for key, stage in ungrouped.owners(leaf).items():
            of_torch = key in TORCH_GROUP_KEYS and not isinstance(stage.rule, Ascent)
            ours = groups[g].get(key, values[g].get(key))
            saved = values[g].get(key, ours)
            if not (of_torch or is_scheduled(stage, key, leaf) or same_value(ours, saved)):
                changes[f"{key}={saved!r} in place of {ours!r}"] = None
    if changes:
        warnings.warn(
            f"The checkpoint sets {', '.join(changes)}. To keep the new chain's values, pass "
            "strict=False, or write them to the param groups after loading.",
            stacklevel=2,
        )
