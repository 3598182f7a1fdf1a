"""Adding up runs of partial sums, one run a leaf, by gathers alone.

`index_add` varies its order on a GPU, so replicas would drift apart. MPS lacks `segment_reduce`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_FAN_IN = 64


def gathers(runs: Sequence[tuple[int, int]], leaves: int, device: torch.device) -> list[Tensor]:
    """The indices for `leaf_sums`. Each run is a leaf and its number of terms, in their order."""
    runs = [(leaf, count) for leaf, count in runs if count]
    owners, counts = torch.tensor(runs, dtype=torch.int64, device="cpu").view(-1, 2).unbind(1)
    levels = []
    while runs and counts.max() > 1:
        level, counts = _level(counts)
        levels.append(level)
    last = torch.full((leaves, 1), len(runs), dtype=torch.int64, device="cpu")
    last[owners, 0] = torch.arange(len(runs), device="cpu")
    return [level.to(device, torch.int32) for level in (*levels, last)]


def _level(counts: Tensor) -> tuple[Tensor, Tensor]:
    """A row of indices for each group of a run's terms, and the number of each run's groups."""
    width = min(int(counts.max()), _FAN_IN)
    groups = -(-counts // width)
    ends = counts.cumsum(0)
    run_of_group = torch.repeat_interleave(groups)
    first_groups = groups.cumsum(0) - groups
    place_in_run = torch.arange(len(run_of_group), device="cpu") - first_groups[run_of_group]
    first_terms = (ends - counts)[run_of_group] + place_in_run * width
    indices = first_terms[:, None] + torch.arange(width, device="cpu")
    return torch.where(indices < ends[run_of_group, None], indices, ends[-1]), groups


def leaf_sums(terms: Tensor, levels: Sequence[Tensor]) -> Tensor:
    """For each row of `terms`, one sum for each leaf of the tree."""
    for level in levels:  # An index past the end picks the 0 that is added here.
        terms = torch.nn.functional.pad(terms, (0, 1))[:, level].sum(2)
    return terms
