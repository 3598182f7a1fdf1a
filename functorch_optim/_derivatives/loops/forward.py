"""The forward pass of `unroll`, and the carries that it stores for the backward pass."""

import contextlib
from typing import NamedTuple

import torch

from ..._trees.structure import Flat, Tree, flatten
from ..moment import Moment
from ..tensors import Slots, Tensors, tensors_in
from .loop import Loop, row
from .purity import refuse_closed_over, refuse_hidden_tensors, refusing_writes_to
from .rows import Rows

CHECKPOINT_BYTES = 2**28
# The states of the random generators, and what Python and torch need for each tensor.
_BYTES_FOR_A_MOMENT = 2**15
_BYTES_FOR_A_TENSOR = 2**9


class Checkpoint(NamedTuple):
    """All that a run needs in order to go on with step `t`."""

    t: int
    slots: Slots
    carry: Tensors
    moment: Moment


class Storage:
    """Which carries the forward pass keeps, and how many more the backward pass may store."""

    def __init__(self, length: int, allowed: int | None) -> None:
        self._length = length
        self._allowed = allowed
        self._stride = length
        self.spare = 0
        self.kept: list[Checkpoint] = []

    def offer(self, t: int, carry: Tree, inputs: Tensors) -> None:
        """The first and the last carry are always kept. The second one tells their size."""
        if t == 1:
            self._share_out(tensors_in(carry))
        if t % self._stride == 0 or t == self._length:
            tensors = tensors_in(carry)
            self.kept.append(Checkpoint(t, Slots(carry), tensors, Moment(inputs)))

    def _share_out(self, carry: Tensors) -> None:
        allowed = self._allowed
        if allowed is None:
            size = _BYTES_FOR_A_MOMENT
            for x in map(torch.func.debug_unwrap, carry):
                size += x.numel() * x.element_size() + _BYTES_FOR_A_TENSOR
            allowed = max(CHECKPOINT_BYTES // size, 1 + 2 * self._length.bit_length() // 3)
        # What the forward pass keeps stays until the end, so half is left for the steps in between.
        segments = self._length if allowed >= self._length - 1 else allowed // 2 + 1
        self._stride = -(-self._length // segments)
        self.spare = allowed - (self._length - 1) // self._stride


def forward(loop: Loop, inputs: Tensors, storage: Storage | None) -> tuple[Tree, Tree]:
    """The last carry and the stacked `ys`. With a storage, the steps must be fit for a replay."""
    first, xs, args = loop.split(inputs)
    carry = loop.carry.filled(first)
    for t in loop.counted(range(loop.length), "forward"):
        guard: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if storage is not None:
            refuse_hidden_tensors(flatten(carry))
            storage.offer(t, carry, inputs)
            guard = refusing_writes_to([*tensors_in(carry), *xs, *args])
        with guard:
            carry, y = loop.call(carry, row(xs, t), args)
        if t == 0:
            first_y = y
            ys = [Rows() for _ in y.values]
        _require_one_form(first_y, y, t)
        for column, value in zip(ys, y.values, strict=True):
            column.add(value)
        refuse_closed_over([*y.values, *tensors_in(carry)])
    if storage is not None:
        refuse_hidden_tensors(flatten(carry))
        storage.offer(loop.length, carry, inputs)
    return carry, first_y.structure.unflatten([column.stacked() for column in ys])


def _require_one_form(first: Flat, y: Flat, t: int) -> None:
    if y.paths != first.paths or [x.shape for x in y.values] != [x.shape for x in first.values]:
        raise ValueError(
            f"unroll: step {t} returned a y with other keys or shapes than step 0, so they "
            "cannot be stacked. Return the same form at each step."
        )
