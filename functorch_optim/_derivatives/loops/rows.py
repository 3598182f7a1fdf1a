"""Stacking one tensor for each step of a loop."""

import torch
from torch import Tensor


class Rows:
    """One tensor for each step, to be stacked. `None` stands for zeros.

    Small objects that outlive their step keep the C allocator from reusing the large blocks around
    them, and the process would grow with each step. So every few rows are stacked at once.
    """

    def __init__(self) -> None:
        self._recent: list[Tensor | None] = []
        self._stacks: list[Tensor] = []

    def add(self, row: Tensor | None) -> None:
        self._recent.append(row)
        if row is not None and len(self._recent) >= 16:
            self._stack()

    def stacked(self) -> Tensor | None:
        self._stack()
        return torch.cat(self._stacks) if self._stacks else None

    def _stack(self) -> None:
        known = [x for x in self._recent if x is not None] + [x[0] for x in self._stacks[:1]]
        if known and self._recent:
            rows = [torch.zeros_like(known[0]) if x is None else x for x in self._recent]
            self._stacks.append(torch.stack(rows))
            self._recent.clear()
