"""The functional state that earlier releases have saved, where it differs from today's.

The first release named the leaves of a namedtuple by their positions, and not by their fields.
"""

from collections.abc import Collection, Container, Sequence

from ..._trees.leaves import Leaves
from ..._trees.structure import Path


def saved_keys(leaves: Leaves, paths: Sequence[Path], saved: Collection[str]) -> list[str]:
    """The key of each path of the state, in the spelling that the checkpoint has."""
    position_of = dict(zip(leaves.names, leaves.numbered, strict=False))
    by_field = []
    by_position = []
    for path in paths:
        parts = list(map(str, path))
        by_field.append("/".join(parts))
        if parts:
            parts[-1] = position_of.get(parts[-1], parts[-1])
        by_position.append("/".join(parts))
    return max(by_field, by_position, key=lambda keys: len(set(saved).intersection(keys)))


def saved_names(leaves: Leaves, saved: Container[str]) -> list[str]:
    """The name under which the checkpoint has each leaf."""
    pairs = zip(leaves.names, leaves.numbered or leaves.names, strict=True)
    return [name if name in saved else numbered for name, numbered in pairs]
