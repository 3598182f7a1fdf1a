"""Noticing that a caller has replaced or dropped a tensor, without keeping its memory alive."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._compat.torch_private import form_check
from .._trees.shards import local


def _param_form(params: Sequence[Tensor]) -> list[Any]:
    """All that a layout depends on."""
    return [(p.shape, p.dtype, p.device, p.stride(), type(p), p.is_neg()) for p in params]


class Form:
    """The form of the trained parameters for which a plan was made. Another needs a new plan."""

    def __init__(self, frozen: Sequence[bool], params: Sequence[Tensor]) -> None:
        self._trainable = [not is_frozen for is_frozen in frozen]
        self._form = self._of(params)

    def _of(self, params: Sequence[Tensor]) -> list[Any]:
        return _param_form(list(itertools.compress(params, self._trainable)))

    def fits(self, params: Sequence[Tensor]) -> bool:
        return self._of(params) == self._form


class Watch:
    """The caller's tensors as they were when the engine took pointers into their memory.

    It watches storages and not tensors, for two reasons: `model.half()` frees the memory of a
    tensor that lives on, and `torch.utils.swap_tensors` refuses a tensor with a weak reference.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        state: Sequence[Tensor],
        memory: Sequence[weakref.ref[Any]],
        sharded: bool,
        when_freed: Callable[[], None],
    ) -> None:
        self._sharded = sharded
        # With a strong reference, the engine would be freed only by the garbage collector.
        method = weakref.WeakMethod(when_freed)

        def freed(_: object) -> None:
            if (call := method()) is not None:
                call()

        self._memory = [weakref.ref(storage(), freed) for storage in memory]
        shards = self._local(params)
        self._form = _param_form(shards)
        self._surely_same_form = form_check(shards)
        self._pointers = list(map(Tensor.data_ptr, [*shards, *self._local(state)]))
        # A transposed view has the same pointer.
        self._has_axes = [tensor.ndim > 1 for tensor in state]
        self._identities = list(map(id, itertools.compress(state, self._has_axes)))

    def _local(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return list(map(local, tensors)) if self._sharded else tensors

    def unchanged(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> bool:
        if self._identities != list(map(id, itertools.compress(state, self._has_axes))):
            return False
        if self._sharded:
            params = self._local(params)
            state = self._local(state)
        return self._pointers == list(map(Tensor.data_ptr, itertools.chain(params, state))) and (
            self._surely_same_form(*params) or self._form == _param_form(params)
        )

    def moved(self, params: Sequence[Tensor]) -> list[int]:
        """The places of the parameters that now lie in other memory."""
        now = list(map(Tensor.data_ptr, self._local(params)))
        if now == self._pointers[: len(now)]:
            return []
        return [i for i, pointer in enumerate(now) if pointer != self._pointers[i]]
