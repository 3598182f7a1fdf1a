"""Sharing leaves out among named groups or parts. The first match wins."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._trees.leaves import Leaves
from .._trees.selectors import Mask, Selector, select


def check_names(where: str, named: Any, example: str) -> None:
    if not (isinstance(named, Mapping) and all(isinstance(k, str) and k for k in named)):
        raise ValueError(f"{where} takes a dict with names for keys, as in {example}.")


def claim(
    leaves: Leaves, within: Sequence[bool], masks: Mapping[str, Mask | None]
) -> list[int | None]:
    """For each leaf, the place of the first mask that takes it."""
    chosen = [select(mask, leaves) for mask in masks.values()]
    takers = [
        [place for place, taken in enumerate(chosen) if taken[i]] if inside else []
        for i, inside in enumerate(within)
    ]
    if any(len(aliases) > 1 for aliases in leaves.aliases):
        _check_ties(leaves, masks, takers)
    return [places[0] if places else None for places in takers]


def _check_ties(leaves: Leaves, masks: Mapping[str, Mask | None], takers: list[list[int]]) -> None:
    """Refuse a tied weight whose names would go to different groups if they were not tied."""
    owners = [(i, alias) for i, aliases in enumerate(leaves.aliases) for alias in aliases]
    aliases = tuple(alias for _, alias in owners)
    untied = Leaves(aliases, [leaves.tensors[i] for i, _ in owners], tuple((a,) for a in aliases))
    names = list(masks)
    chosen = {
        place: select(mask, untied)
        for place, mask in enumerate(masks.values())
        if isinstance(mask, Selector)
    }
    first: dict[int, tuple[str, int]] = {}
    for row, (leaf, alias) in enumerate(owners):
        place = next((p for p in takers[leaf] if p in chosen and chosen[p][row]), None)
        if place is not None and first.setdefault(leaf, (alias, place))[1] != place:
            other, other_place = first[leaf]
            raise ValueError(
                f"{other!r} and {alias!r} are one tied weight, but {names[other_place]!r} takes "
                f"the first and {names[place]!r} the second. Let one of them take both names."
            )
