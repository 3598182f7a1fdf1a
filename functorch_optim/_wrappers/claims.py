"""Sharing leaves out among named groups or parts. The first match wins."""

from collections.abc import Mapping
from typing import Any

from .._trees.leaves import Leaves, Members
from .._trees.selectors import Mask, Selector, both, select


def check_names(where: str, named: Any, example: str) -> None:
    if not (isinstance(named, Mapping) and all(isinstance(k, str) and k for k in named)):
        raise ValueError(f"{where} takes a dict with names for keys, as in {example}.")


def claim(leaves: Leaves, within: Members, masks: Mapping[str, Mask | None]) -> list[Members]:
    """For each mask, the leaves that it takes and no earlier one has taken."""
    chosen = [
        within if mask is None else both(within, select(mask, leaves)) for mask in masks.values()
    ]
    takers: dict[int, list[int]] = {}
    for place, members in enumerate(chosen):
        for i in members:
            takers.setdefault(i, []).append(place)
    if any(len(leaves.aliases[i]) > 1 for i in takers):
        _check_ties(leaves, masks, takers)
    return [
        frozenset([i for i in own if takers[i][0] == place]) for place, own in enumerate(chosen)
    ]


def _check_ties(
    leaves: Leaves, masks: Mapping[str, Mask | None], takers: dict[int, list[int]]
) -> None:
    """Refuse a tied weight whose names would go to different groups if they were not tied."""
    owners = [(i, alias) for i, aliases in enumerate(leaves.aliases) for alias in aliases]
    aliases = tuple(alias for _, alias in owners)
    untied = Leaves(
        aliases,
        [leaves.tensors[i] for i, _ in owners],
        tuple((a,) for a in aliases),
        partial=leaves.partial,
        layers=leaves.layers,
    )
    names = list(masks)
    chosen = {
        place: select(mask, untied)
        for place, mask in enumerate(masks.values())
        if isinstance(mask, Selector)
    }
    first: dict[int, tuple[str, int]] = {}
    for row, (leaf, alias) in enumerate(owners):
        place = next((p for p in takers.get(leaf, ()) if row in chosen.get(p, ())), None)
        if place is not None and first.setdefault(leaf, (alias, place))[1] != place:
            other, other_place = first[leaf]
            raise ValueError(
                f"{other!r} and {alias!r} are one tied weight, but {names[other_place]!r} takes "
                f"the first and {names[place]!r} the second. Let one of them take both names."
            )
