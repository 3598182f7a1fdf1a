"""Ending a run in which a gate skips every step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._compat.devices import is_capturing
from .._plan.plan import Plan
from .._plan.stage import Stage
from .._rule.roles import Gate

# Reading a count makes a GPU wait, so it happens only once in so many steps.
_STEPS_BETWEEN_READS = 50


class SkipWatch:
    """One gate's counts, as they were when it was last seen to have opened."""

    def __init__(self, gate: Stage, clock: str, most_skips: int) -> None:
        self._title = gate.title
        self._keys = gate.tree_key(clock), gate.tree_key("skipped_steps")
        self._most_skips = most_skips
        self._steps = 0
        self._opened: int | None = None
        self._skipped = 0

    def check(self, scalars: Mapping[str, Tensor]) -> None:
        """Call this before each step."""
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_READS:
            return
        counts = [scalars[key] for key in self._keys]
        if counts[0].is_meta or is_capturing(counts[0].device):
            return
        opened, skipped = torch.stack(counts).tolist()
        in_a_row = skipped - self._skipped if opened == self._opened else 0
        if not 0 < in_a_row < self._most_skips:
            self._opened = opened
            self._skipped = skipped
        if in_a_row >= self._most_skips:
            raise FloatingPointError(
                f"{self._title} has skipped the last {in_a_row} steps, so the run learns nothing. "
                "Most likely a weight or every batch holds a NaN or an infinity. Find it, and go "
                "back to an earlier checkpoint."
            )


def skip_watches(plan: Plan) -> list[SkipWatch]:
    watches = []
    for stage in plan.stages:
        gate = stage.rule
        if isinstance(gate, Gate) and (most := gate.most_skips()) is not None:
            watches.append(SkipWatch(stage, gate.gate_clock, most))
    return watches
