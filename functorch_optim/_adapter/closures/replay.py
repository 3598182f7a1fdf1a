"""Making a second forward pass leave no trace: the same random draws, and the same buffers."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from ..._compat.devices import cannot_capture, is_capturing
from ..._compat.torch_private import buffers_of, copy_all, outside_transforms
from ..._trees.shards import local


def _accelerators_in_use() -> set[torch.device]:
    """Under CPU offload or `DataParallel`, a model also draws where none of its parameters lies."""
    accelerator = torch.accelerator.current_accelerator()
    module = None if accelerator is None else torch.get_device_module(accelerator)
    if accelerator is None or not getattr(module, "is_initialized", lambda: False)():
        return set()
    return {torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())}


class RandomState:
    """The global generators of torch, Python and NumPy at one moment."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        devices = set(devices)
        if any(map(is_capturing, devices)):
            raise cannot_capture(
                "SAM would rewind the GPU's random numbers for its second pass",
                "Use `with optimizer.second_pass():` without `first_pass`, which draws anew.",
            )
        self._cpu = torch.get_rng_state()
        self._python = random.getstate()
        self._accelerators = {}
        for device in devices | _accelerators_in_use():
            if device.type not in ("cpu", "meta"):
                self._accelerators[device] = torch.get_device_module(device).get_rng_state(device)
        numpy = sys.modules.get("numpy.random")
        self._numpy = None if numpy is None else numpy.get_state()

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        random.setstate(self._python)
        for device, state in self._accelerators.items():
            with outside_transforms():  # MPS clones the state, and a transform would wrap that.
                torch.get_device_module(device).set_rng_state(state, device)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_state(self._numpy)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[bool]:
        """Draw as from that moment, then go on as if nothing had been drawn.

        It gives whether an accelerator has drawn since that moment.
        """
        now = RandomState(self._accelerators)
        self.restore()
        try:
            yield any(not now._accelerators[d].equal(s) for d, s in self._accelerators.items())
        finally:
            now.restore()


@contextlib.contextmanager
def buffers_kept(module: nn.Module | None) -> Iterator[None]:
    """Undo what a forward pass does to buffers, such as BatchNorm's running statistics."""
    registered = []
    # CUDA copies a list in one launch only if it has one dtype.
    by_kind: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for owner in [] if module is None else module.modules():
        for name, buffer in buffers_of(owner).items():
            if buffer is None:
                continue
            registered.append((owner, name, buffer))
            shard = local(buffer).detach()
            # An expanded buffer cannot be written to, neither by the forward pass nor here.
            if 0 not in shard.stride():
                by_kind.setdefault((shard.dtype, shard.device), []).append(shard)
    backups = {}
    for kind, shards in by_kind.items():
        backups[kind] = list(map(torch.empty_like, shards))
        copy_all(backups[kind], shards)
    try:
        yield
    finally:
        for kind, shards in by_kind.items():
            copy_all(shards, backups[kind])
        for owner, name, buffer in registered:
            if getattr(owner, name) is not buffer:
                setattr(owner, name, buffer)


class MicroBatches:
    """The forward and backward passes since the last step, which SAM must repeat."""

    def __init__(self) -> None:
        self._recorded: list[tuple[Callable[[], object], RandomState]] = []

    def __len__(self) -> int:
        return len(self._recorded)

    def record(self, run: Callable[[], object], module: nn.Module) -> None:
        """Call this just before the first run, so that the second can have its random draws."""
        self._recorded.append((run, RandomState(param.device for param in module.parameters())))

    def clear(self) -> None:
        self._recorded.clear()

    def replay(self, module: nn.Module) -> list[object]:
        """Run them all again. DDP averages the gradients after the last one only."""
        results = []
        for i, (run, draws) in enumerate(self._recorded, start=1):
            with draws.replayed(), unsynced(module, i < len(self._recorded)):
                results.append(run())
        return results


def unsynced(module: nn.Module | None, wanted: bool) -> contextlib.AbstractContextManager[object]:
    """DDP's `no_sync`, which must cover the forward pass too."""
    no_sync = getattr(module, "no_sync", None) if wanted else None
    return contextlib.nullcontext() if no_sync is None else no_sync()
