"""Telling FSDP2 that the shards of the weights have moved outside a step."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn


def resharding(module: nn.Module | None) -> Callable[[], None]:
    """A function that drops the weights that FSDP2 keeps gathered."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded: list[Any] = []
    if fsdp is not None and module is not None:
        sharded = [child for child in module.modules() if isinstance(child, fsdp.FSDPModule)]

    def reshard() -> None:
        for child in sharded:
            child.reshard()

    return reshard
