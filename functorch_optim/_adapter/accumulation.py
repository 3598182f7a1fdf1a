"""Noticing a closure that adds to gradients from before it, which SAM could not repeat."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .._compat.torch_private import is_traced, version
from .._trees.shards import local


def _watched(params: Sequence[Tensor]) -> list[Tensor]:
    stale = [p for p in params if p.grad is not None and p.requires_grad and p.numel()]
    return stale[:1] + stale[1:][-1:]


def _stamp(grad: Any) -> tuple[int, int]:
    return id(grad), 0 if grad.is_inference() else version(grad)


class AccumulationWatch:
    """Looks at the first and the last gradient. On a GPU it goes by their writes, where it can."""

    def __init__(self) -> None:
        self._zeroed: list[tuple[int, int]] = []
        self._writes_in_place = False  # Whether the last closure has kept its gradient tensors.

    def clear(self, params: Sequence[Tensor]) -> None:
        """Clear the gradients for another call of the closure, which may expect to find tensors."""
        for param in params:
            keeps = self._writes_in_place and param.grad is not None
            param.grad = torch.zeros_like(param.grad) if keeps else None  # type: ignore[arg-type]

    def note_zeroed(self, params: Sequence[Tensor]) -> None:
        self._zeroed = [_stamp(param.grad) for param in _watched(params)]

    @contextlib.contextmanager
    def around(self, params: Sequence[Tensor]) -> Iterator[list[bool]]:
        """Gives a list that is not empty if a backward pass added to an older, nonzero gradient."""
        found: list[bool] = []
        zeroed, self._zeroed = self._zeroed, []

        def watch(param: Tensor) -> Any:
            before = [_stamp(param.grad)]

            def before_accumulating(_: Any) -> None:
                stamp, grad = before.pop() if before else None, param.grad
                if stamp is not None and grad is not None:
                    cleared = _stamp(grad) != stamp or stamp in zeroed
                    if not (cleared and _writes_tell(grad)) and bool(grad.any()):
                        found.append(True)

            # A hook on the tensor would also run for `autograd.grad`, which accumulates nothing.
            node = get_gradient_edge(param).node
            return node, node.register_prehook(before_accumulating)

        watched = _watched(params)
        handles = list(map(watch, watched))
        old = [(p, weakref.ref(p.grad), _stamp(p.grad)) for p in watched]
        try:
            yield found
        finally:
            for _, handle in handles:
                handle.remove()
        self._writes_in_place = any(
            p.grad is not None and p.grad is grad() and _stamp(p.grad) != stamp
            for p, grad, stamp in old
        )


def _writes_tell(grad: Tensor) -> bool:
    """Reading is surer, and costs a CPU nothing. Views of one bucket count each other's writes."""
    shard = local(grad)
    alone = shard.is_sparse or shard.untyped_storage().nbytes() == shard.nbytes
    return alone and (is_traced() or not shard.is_cpu)
