"""The backward pass of `unroll`: one step's graph at a time, from recomputed carries."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._trees.structure import Path, Tree
from .checkpoints import backwards
from .loop import Loop
from .recomputation import Moment, require_repeated
from .tensors import Cotangents, Rows, Slots, Tensors, is_tracked, pulled_back, tensors_in


class _Checkpoint(NamedTuple):
    """All that a run needs in order to go on from some step."""

    slots: Slots
    carry: Tensors
    moment: Moment


class Reversal:
    """The pullback of a loop. Make it just before the forward pass, whose draws it repeats.

    It tracks only the leaves of the carry that depend on a tracked input, as a plain loop would:
    BatchNorm, for one, refuses tracked statistics. It learns those as it goes.
    """

    def __init__(self, loop: Loop, inputs: Tensors, spare: int) -> None:
        self._loop, self._spare, self._moment = loop, spare, Moment(inputs)
        of_carry, of_xs, of_args = loop.split(list(map(is_tracked, inputs)))
        self._others_wanted = [*of_xs, *of_args]
        self._active: set[Path] = {
            p for p, on in zip(loop.carry.paths, of_carry, strict=True) if on
        }

    # Gradients are enabled as in the forward pass, since torch's modules choose kernels by that.
    @torch.enable_grad()
    def __call__(self, carried: int, saved: Tensors, cotangents: Cotangents) -> Cotangents:
        """`saved` are the inputs and the sample. The first `carried` cotangents are the carry's."""
        loop, sample = self._loop, saved[-1]
        first, xs, args = loop.split(saved[:-1])
        with self._moment.again():
            again = loop.sample(first, *loop.call(loop.carry.filled(first), _row(xs, 0), args))
        require_repeated("step", sample, again, sample.norm)
        found = None
        while found is None:
            found = self._sweep(first, xs, args, cotangents[:carried], cotangents[carried:])
        return [*found, None]

    def _sweep(
        self, first: Tensors, xs: Tensors, args: Tensors, of_carry: Cotangents, of_ys: Cotangents
    ) -> Cotangents | None:
        """The inputs' cotangents, or `None` if it has left out a leaf that turns out to matter."""
        loop = self._loop

        def advance(start: _Checkpoint, steps: range) -> _Checkpoint:
            carry: Tree = start.slots.filled(start.carry)
            with start.moment.again():
                for t in steps:
                    carry = loop.call(carry, _row(xs, t), args)[0]
                return _Checkpoint(Slots(carry), tensors_in(carry), Moment([*first, *xs, *args]))

        of_xs = [Rows() for _ in xs]
        of_args: Cotangents = [None] * len(args)
        start = _Checkpoint(loop.carry, first, self._moment)
        for t, before in loop.counted(
            backwards(start, loop.length, self._spare, advance), "backward"
        ):
            others, given = [*_row(xs, t), *args], [*of_carry, *_row(of_ys, t)]
            while (found := self._through_step(before, others, given)) is None:
                if t < loop.length - 1:
                    return None
            of_carry, of_x, own = loop.split(found)
            for rows, row in zip(of_xs, of_x, strict=True):
                rows.add(row)
            of_args = list(map(_added, of_args, own))
            del given
        last_first = [rows.stacked() for rows in of_xs]
        return [*of_carry, *[None if x is None else x.flip(0) for x in last_first], *of_args]

    def _through_step(
        self, before: _Checkpoint, others: Tensors, cotangents: Cotangents
    ) -> Cotangents | None:
        """The cotangents of one step's carry and `others`, or `None` if a leaf became active."""
        known = len(self._active)

        def step(inputs: Tensors) -> Tensors:
            own, x, args = self._loop.split(inputs)
            with before.moment.again():
                carry, y = self._loop.call(before.slots.filled(own), x, args)
            new = tensors_in(carry)
            self._active |= {
                p for p, x in zip(Slots(carry).paths, new, strict=True) if x.requires_grad
            }
            return [*new, *y.values] if len(self._active) == known else []

        wanted = [path in self._active for path in before.slots.paths] + self._others_wanted
        found = pulled_back(step, [*before.carry, *others], cotangents, wanted)
        return found if len(self._active) == known else None


def _row(tensors: Sequence[Any], t: int) -> list[Any]:
    return [None if x is None else x[t] for x in tensors]


def _added(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    if total is None or term is None:
        return term if total is None else total
    return total + term
