"""SAM's copy of the weights."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat.torch_private import copy_all


class Backup:
    """Copies of the pieces that one step perturbs, from which it restores them bit for bit.

    A piece counts as saved only once its copy is complete, so an interrupt is safe anywhere.
    """

    def __init__(self, copies: dict[Tensor, Tensor]) -> None:
        """`copies` lasts from step to step, because fresh memory costs more than the copying."""
        self.copies = copies
        self._saved: list[Tensor] = []

    def save(self, pieces: Sequence[Tensor]) -> None:
        for piece in itertools.filterfalse(self.copies.__contains__, pieces):
            self.copies[piece] = torch.empty_like(piece)
        copy_all(list(map(self.copies.__getitem__, pieces)), pieces)
        self._saved += pieces

    def restore(self, pieces: Sequence[Tensor] | None = None) -> bool:
        """Copy back these pieces or all that were saved, and say whether there were any."""
        pieces = self._saved[::-1] if pieces is None else pieces  # The last may still be cached.
        copy_all(pieces, list(map(self.copies.__getitem__, pieces)))
        return bool(pieces)
