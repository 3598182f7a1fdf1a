"""Noticing a closure that adds to gradients from before it, which SAM could not repeat."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..._compat.torch_private import is_traced, version
from ..._trees.shards import local


class _Stamp(NamedTuple):
    """It changes when a gradient is replaced or written to."""

    identity: int
    writes: int


def _stamp(grad: Any) -> _Stamp:
    return _Stamp(id(grad), 0 if grad.is_inference() else version(grad))


class AccumulationWatch:
    """Looks at the first and the last gradient. On a GPU it goes by their writes, where it can."""

    def __init__(self) -> None:
        self._zeroed: list[_Stamp] = []
        self._writes_in_place = False  # It is true if the last closure kept its gradient tensors.

    def clear(self, params: Sequence[Tensor]) -> None:
        """Clear the gradients for another call of the closure, which may expect to find tensors."""
        for param in params:
            if self._writes_in_place and param.grad is not None:
                param.grad = torch.zeros_like(param.grad)
            else:
                param.grad = None

    def note_zeroed(self, params: Sequence[Tensor]) -> None:
        self._zeroed = [_stamp(param.grad) for param in _watched(params)]

    @contextlib.contextmanager
    def around(self, params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Gives a list of the parameters whose older, nonzero gradient a backward pass adds to."""
        accumulated: list[Tensor] = []
        watches = [_GradientWatch(param, self._zeroed, accumulated) for param in _watched(params)]
        self._zeroed = []
        try:
            yield accumulated
        finally:
            for watch in watches:
                watch.end()
        self._writes_in_place = any(watch.was_written_in_place() for watch in watches)


class _GradientWatch:
    """Looks at one parameter's gradient just before the first backward pass adds to it."""

    def __init__(self, param: Tensor, zeroed: Sequence[_Stamp], accumulated: list[Tensor]) -> None:
        self._param = param
        self._accumulated = accumulated
        self._grad = weakref.ref(param.grad)
        self._before = _stamp(param.grad)
        self._was_zeroed = self._before in zeroed
        self._has_looked = False
        # A hook on the tensor would also run for `autograd.grad`, which accumulates nothing.
        # The parameter holds this node only weakly.
        self._node = get_gradient_edge(param).node
        self._handle = self._node.register_prehook(self._look)

    def _look(self, _: Any) -> None:
        grad = self._param.grad
        if grad is not None and not self._has_looked:
            was_cleared = self._was_zeroed or _stamp(grad) != self._before
            if not (was_cleared and _writes_tell(grad)) and bool(grad.any()):
                self._accumulated.append(self._param)
        self._has_looked = True

    def end(self) -> None:
        self._handle.remove()

    def was_written_in_place(self) -> bool:
        grad = self._param.grad
        return grad is not None and grad is self._grad() and _stamp(grad) != self._before


def _watched(params: Sequence[Tensor]) -> list[Tensor]:
    with_grads = [p for p in params if p.grad is not None and p.requires_grad and p.numel()]
    return with_grads if len(with_grads) <= 2 else [with_grads[0], with_grads[-1]]


def _writes_tell(grad: Tensor) -> bool:
    """Reading is surer, and costs a CPU nothing. Views of one bucket count each other's writes."""
    shard = local(grad)
    is_alone = shard.is_sparse or shard.untyped_storage().nbytes() == shard.nbytes
    return is_alone and (is_traced() or not shard.is_cpu)
