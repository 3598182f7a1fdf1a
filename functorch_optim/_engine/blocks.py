"""What the two kinds of blocks share. A block is a pack of small leaves, or a single leaf."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._precision.int8_blocks import BLOCK
from .._precision.random_bits import as_int32
from .._tracing.formula import Way
from .._trees.shards import Sharding
from .pieces import KernelStage

ROW = BLOCK  # So a row of a pack has one scale for each int8 state.
Grads: TypeAlias = Sequence[Tensor | None]


def is_cpu(device: torch.device) -> bool:
    """Whether a device takes a CPU's ways. Tests send a CPU down those of a GPU, too."""
    return device.type == "cpu"


class Signature(NamedTuple):
    """What the leaves of one block have in common."""

    positions: tuple[int, ...]  # Those of the stages that the leaves pass through.
    stages: tuple[KernelStage, ...]
    state: tuple[tuple[str, torch.dtype], ...]  # The key of each state or scratch tensor.
    packable: bool
    dtype: torch.dtype
    device: torch.device
    sharding: Sharding | None
    native: bool  # Whether elementwise stages run as generated code. If so, no leaf is packed.
    is_all_native: bool  # Whether all stages do, so that a leaf needs no slices either.

    @property
    def on_cpu(self) -> bool:
        return is_cpu(self.device)

    @property
    def is_elementwise(self) -> bool:
        return all(stage.formula.is_elementwise for stage in self.stages)

    @property
    def in_order(self) -> bool:
        return any(stage.formula.way is Way.IN_ORDER for stage in self.stages)

    @property
    def draws(self) -> bool:
        """Whether an element's position matters, so that pieces must keep the flattened order."""
        return any(stage.draws for stage in self.stages)

    @property
    def goes_by_shape(self) -> bool:
        """Whether leaves of one shape should be neighbours, to be stacked or dealt out evenly."""
        return any(stage.needs_gather or stage.formula.is_stacked for stage in self.stages)

    @property
    def scales(self) -> set[str]:
        """The keys of the state that has one value a row."""
        return {key for stage in self.stages for key in stage.scales}


def positions_on(numbers: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(list(map(as_int32, numbers)), dtype=torch.int32, device=device)
