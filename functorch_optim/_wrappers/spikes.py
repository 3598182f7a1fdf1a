"""Skipping the steps whose gradient is far larger than the recent ones."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from torch import Tensor

from .._rule.fields import Count, Range, Traits
from .._rule.numerics import safe_sqrt
from .._rule.promise import traceable
from .._rule.roles import Gate
from .._rule.rule import LeafState
from .._rule.scalars import Scalars
from .._rule.transformation import GradientTransformation
from .gates import MOST_SKIPS, gated

# Param groups do not show these, whose names other stages have too.
Threshold = Annotated[float | Tensor, Range(above=1), Traits(listed=False)]
Memory = Annotated[float | Tensor, Range(at_least=0, below=1), Traits(listed=False)]
Patience = Annotated[Count, Traits(listed=False)]
# After this factor, no square of a finite float32 overflows.
_SHRINK = 2.0**-80


def skip_spikes(
    tx: GradientTransformation,
    threshold: Threshold = 5.0,
    *,
    decay: Memory = 0.9,
    patience: Patience = 10,
) -> GradientTransformation:
    """Skip each step whose gradient norm is not finite, or is far above the recent norms.

    A skipped step gives zero updates, and leaves the state and the schedules of `tx` as they were.
    `fo.metrics` reports `skipped_steps`. Put a clip inside, where it cannot hide a spike.
    An in-place step raises once 100 more than `patience` have been skipped in a row.

    Args:
        tx: The transformation.
        threshold: A spike is more than so many times the geometric mean of the accepted norms.
        decay: The decay rate of that mean. Norms of 0 do not count in it.
        patience: After so many spikes in a row, the next is accepted, and the mean begins anew.

    Examples:
        >>> tx, w = fo.skip_spikes(fo.sgd(1.0)), torch.zeros(1)
        >>> state = tx.init(w)
        >>> for grad in (1.0, 2.0, 100.0, 1.0):
        ...     updates, state = tx.update(torch.tensor([grad]), state)
        ...     w = w + updates
        >>> float(w), int(fo.metrics(state)["skipped_steps"])
        (-4.0, 1)
    """
    return gated(tx, check_spikes(threshold, decay=decay, patience=patience))


@traceable
@dataclass(frozen=True)
class check_spikes(Gate):
    """The gate of `skip_spikes`."""

    threshold: Threshold
    _: KW_ONLY
    decay: Memory
    patience: Patience

    gate_clock = "calm_steps"
    on_sparse = "rows"
    sums = ("squares", "shrunk_squares")
    tree_scalars = {"skipped_steps": 0, "spikes_in_a_row": 0, "norms_seen": 0, "mean_log_norm": 0.0}
    metrics = ("skipped_steps",)

    def most_skips(self) -> int:
        return MOST_SKIPS + self.patience

    def measure(
        self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars
    ) -> tuple[Tensor, Tensor]:
        shrunk = grad * _SHRINK
        return grad * grad, shrunk * shrunk

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        huge_norm = safe_sqrt(s.shrunk_squares.detach()) / _SHRINK
        norm = torch.where(s.squares < math.inf, safe_sqrt(s.squares.detach()), huge_norm)
        log_norm = norm.log()
        log_threshold = (torch.zeros_like(log_norm) + self.threshold).log()
        is_finite = log_norm < math.inf
        is_high = (log_norm > s.mean_log_norm + log_threshold) & (s.norms_seen > 0)
        is_lasting = s.spikes_in_a_row >= self.patience
        is_open = is_finite & (~is_high | is_lasting) & (s.was_open > 0)
        counts = is_open & (log_norm > -math.inf)
        seen = torch.where(is_high, 1, s.norms_seen + 1)
        mean = s.mean_log_norm + (log_norm - s.mean_log_norm) * (1 / seen).clamp(min=1 - self.decay)
        return {
            "open": is_open,
            "skipped_steps": s.skipped_steps + ~is_open,
            "spikes_in_a_row": torch.where(counts, 0, s.spikes_in_a_row + (is_finite & ~is_open)),
            "norms_seen": torch.where(counts, seen, s.norms_seen),
            "mean_log_norm": torch.where(counts, mean, s.mean_log_norm),
        }
