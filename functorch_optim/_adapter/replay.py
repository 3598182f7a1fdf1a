"""Making a second forward pass leave no trace: the same random draws, and the same buffers."""

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from .._core.torch_private import copy_all
from .._engine.sharding import local


class RandomState:
    """The global generators of torch, Python and NumPy at one moment."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._cpu, self._python = torch.get_rng_state(), random.getstate()
        self._accelerators = {
            d: torch.get_device_module(d).get_rng_state(d) for d in set(devices) if d.type != "cpu"
        }
        self._numpy = (
            sys.modules["numpy.random"].get_state() if "numpy.random" in sys.modules else None
        )

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        random.setstate(self._python)
        for device, state in self._accelerators.items():
            torch.get_device_module(device).set_rng_state(state, device)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_state(self._numpy)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw as from that moment, then go on as if nothing had been drawn."""
        now = RandomState(self._accelerators)
        self.restore()
        try:
            yield
        finally:
            now.restore()


@contextlib.contextmanager
def buffers_kept(module: nn.Module | None) -> Iterator[None]:
    owners = [] if module is None else module.modules()
    held = [(m, name, b) for m in owners for name, b in m.named_buffers(recurse=False)]
    buffers = [local(buffer).detach() for _, _, buffer in held]
    # An expanded buffer cannot be written to, neither by the forward pass nor here.
    buffers = [buffer for buffer in buffers if 0 not in buffer.stride()]
    copies = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        copy_all(buffers, copies)
        for owner, name, buffer in held:
            if getattr(owner, name) is not buffer:
                setattr(owner, name, buffer)


def reshard(module: nn.Module | None) -> None:
    """Drop the weights that FSDP2 keeps gathered, which no longer match their shards."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and module is not None:
        for child in module.modules():
            if isinstance(child, fsdp.FSDPModule):
                child.reshard()
