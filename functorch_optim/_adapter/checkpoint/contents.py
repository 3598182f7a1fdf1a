"""Taking a checkpoint apart, whether it is ours or torch's."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..._plan.stage import COUNT
from ..._trees.messages import listing
from ..groups.params import ParamGroup
from .report import damaged
from .to_torch import UNLISTED

SavedEntry: TypeAlias = dict[str, Any]
_USUAL_STATE = (COUNT, "step", "momentum_buffer")


class Contents(NamedTuple):
    """A checkpoint whose layout has been checked."""

    groups: list[ParamGroup]
    entries: dict[str, SavedEntry]  # The key is a parameter's id as text, which JSON makes of it.
    foreign: dict[Any, Any]  # Other tools keep this under keys that are no parameter.


def contents_of(checkpoint: Any) -> Contents:
    if not {"state", "param_groups"} <= checkpoint.keys():
        raise ValueError(
            "An optimizer's checkpoint has the keys 'state' and 'param_groups', but this has "
            f"{listing(list(checkpoint))}."
        )
    groups = checkpoint["param_groups"]
    ids = _ids_in(groups)
    if not isinstance(checkpoint["state"], Mapping):
        raise damaged("'state' is no dict of dicts")
    contents = Contents(list(groups), {}, {})
    for key, value in checkpoint["state"].items():
        if str(key) not in ids and not str(key).isdigit():
            contents.foreign[key] = value
        elif isinstance(value, Mapping):
            contents.entries[str(key)] = dict(value)
        else:
            raise damaged("'state' is no dict of dicts")
    _refuse_strays(contents, ids)
    if UNLISTED in checkpoint:
        _restore_unlisted(contents, checkpoint[UNLISTED])
    return contents


def _ids_in(groups: Any) -> set[str]:
    if not isinstance(groups, Sequence) or not all(map(_is_a_group, groups)):
        raise damaged("'param_groups' is no list of dicts with 'params'")
    ids: list[str] = []
    for group in groups:
        ids += map(str, group["params"])
    if len(set(ids)) < len(ids):
        raise damaged("its param groups list a parameter twice")
    return set(ids)


def _is_a_group(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("params"), Sequence)


def _refuse_strays(contents: Contents, ids: set[str]) -> None:
    strays = sorted(key for key, entry in contents.entries.items() if entry and key not in ids)
    if not contents.entries:
        # State under names, while the groups list numbers, must not pass for another tool's.
        for key, value in contents.foreign.items():
            if isinstance(value, Mapping) and not value.keys().isdisjoint(_USUAL_STATE):
                strays.append(str(key))
    if strays:
        raise damaged(f"it has state for {listing(strays)}, which no param group lists")


def _restore_unlisted(contents: Contents, unlisted: Mapping[str, Any]) -> None:
    """Undo `with_torchs_keys`."""
    contents.groups[:] = [{**unlisted["groups"], **group} for group in contents.groups]
    for saved_id, scalars in unlisted["state"].items():
        if str(saved_id) in contents.entries:
            contents.entries[str(saved_id)] = {**scalars, **contents.entries[str(saved_id)]}
