"""The backward pass of `unroll`: one step's graph at a time, from stored or recomputed carries."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._compat.torch_private import forward_levels, inside_vmap
from ..._step.updates import detach
from ..._trees.structure import Path
from ..moment import Moment
from ..tensors import Cotangents, Slots, Tensors, is_tracked, tensors_in
from .checkpoints import backwards
from .comparison import are_identical, require_repeated
from .forward import Checkpoint, Storage
from .loop import Loop, Parts, row
from .pullback import pulled_back
from .purity import RefusingOtherWrites
from .rows import Rows


class Reversal:
    """The pullback of a loop. Its records are the kept carries' tensors, and then the `ys`."""

    def __init__(self, loop: Loop, storage: Storage, tracked: Sequence[bool]) -> None:
        self._loop = loop
        self._spare = storage.spare
        self._kept = [checkpoint._replace(carry=()) for checkpoint in storage.kept]
        self._tracked = loop.split(tracked)

    # Gradients are enabled as in the forward pass, since torch's modules choose kernels by that.
    @torch.enable_grad()
    def __call__(self, inputs: Tensors, records: Tensors, cotangents: Cotangents) -> Cotangents:
        loop = self._loop
        is_nested = bool(forward_levels()) or any(map(is_tracked, inputs))
        tracks_cotangents = any(is_tracked(x) for x in cotangents if x is not None)
        is_plain = not (is_nested or tracks_cotangents or inside_vmap())
        with loop.where_compiled(is_plain) as taken_along:
            remaining = map(taken_along, records)
            kept = []
            for checkpoint in self._kept:
                carry = list(itertools.islice(remaining, len(checkpoint.slots.paths)))
                kept.append(checkpoint._replace(carry=carry))
            parts = loop.split(list(map(taken_along, inputs)))
            sweep = _Sweep(loop, parts, self._tracked, kept, list(remaining), self._spare)
            sweep.refuse_side_effects()
            if is_nested:
                sweep.recompute_starts()
            found = None
            while found is None:
                found = sweep.run(list(map(taken_along, cotangents)))
        return found


class _Sweep:
    """One pass from the last step to the first.

    It tracks only the leaves of the carry that depend on a tracked input, as a plain loop would:
    BatchNorm, for one, refuses tracked statistics. It learns those as it goes.
    """

    def __init__(
        self,
        loop: Loop,
        inputs: Parts,
        tracked: Parts,
        kept: Sequence[Checkpoint],
        ys: Tensors,
        spare: int,
    ) -> None:
        self._loop = loop
        self._inputs = inputs
        self._kept = kept
        self._starts = list(kept[:-1])
        self._ys = ys
        self._spare = spare
        self._others_wanted = [*tracked.xs, *tracked.args]
        paths = zip(loop.carry.paths, tracked.carry, strict=True)
        self._active: set[Path] = {path for path, is_on in paths if is_on}
        self._doubted: set[int] = set()
        self._verified: set[int] = set()

    def refuse_side_effects(self) -> None:
        """Watch the first step. Compiled code would hide which tensors it has made."""
        first = self._kept[0]
        x = detach(row(self._inputs.xs, 0))
        args = detach(self._inputs.args)
        with first.moment.again(), torch.compiler.set_stance("force_eager"), RefusingOtherWrites():
            self._loop.call(first.slots.filled(first.carry), x, args, may_compile=False)

    def recompute_starts(self) -> None:
        """For a second derivative, each carry must follow from the inputs."""
        self._starts = [self._kept[0]._replace(carry=self._inputs.carry)]
        for checkpoint in self._kept[1:-1]:
            last = self._starts[-1]
            self._starts.append(self._advanced(last, range(checkpoint.t - last.t)))

    def run(self, cotangents: Cotangents) -> Cotangents | None:
        """The inputs' cotangents, or `None` if it has left out a leaf that turns out to matter."""
        loop = self._loop
        carried = len(self._kept[-1].carry)
        of_carry = cotangents[:carried]
        of_ys = cotangents[carried:]
        of_xs = [Rows() for _ in self._inputs.xs]
        of_args: Cotangents = [None] * len(self._inputs.args)
        for segment, before in loop.counted(self._backwards(), "backward"):
            given = [*of_carry, *row(of_ys, before.t)]
            while (found := self._through_step(segment, before, given)) is None:
                if before.t < loop.length - 1:
                    return None
            of_carry, of_x, of_this_step = loop.split(found)
            for rows, cotangent in zip(of_xs, of_x, strict=True):
                rows.add(cotangent)
            of_args = list(map(_added, of_args, of_this_step))
            del given
        last_first = [rows.stacked() for rows in of_xs]
        return [*of_carry, *[None if x is None else x.flip(0) for x in last_first], *of_args]

    def _backwards(self) -> Iterator[tuple[int, Checkpoint]]:
        """The carry before each step, with the number of the kept one from which it follows."""
        for segment in reversed(range(len(self._starts))):
            start = self._starts[segment]
            length = self._kept[segment + 1].t - start.t
            for _, before in backwards(start, length, self._spare, self._advanced):
                yield segment, before

    def _advanced(self, start: Checkpoint, steps: range) -> Checkpoint:
        carry = start.slots.filled(start.carry)
        end = start.t + len(steps)
        with start.moment.again():
            for t in range(start.t, end):
                carry = self._loop.call(carry, row(self._inputs.xs, t), self._inputs.args)[0]
            moment = Moment([x for part in self._inputs for x in part])
        return Checkpoint(end, Slots(carry), tensors_in(carry), moment)

    def _through_step(
        self, segment: int, before: Checkpoint, cotangents: Cotangents
    ) -> Cotangents | None:
        """The cotangents of one step's carry, `x` and args, or `None` if a leaf became active."""
        known = len(self._active)
        # The last step is where the active leaves are learned, and each trial would compile anew.
        may_compile = before.t < self._loop.length - 1

        def step(inputs: Tensors) -> Tensors:
            carry, x, args = self._loop.split(inputs)
            with before.moment.again():
                carry, y = self._loop.call(before.slots.filled(carry), x, args, may_compile)
            new = tensors_in(carry)
            for path, tensor in zip(Slots(carry).paths, new, strict=True):
                if tensor.requires_grad:
                    self._active.add(path)
            if len(self._active) > known:
                return []
            self._compare(segment, before.t, new, y.values)
            return [*new, *y.values]

        wanted = [path in self._active for path in before.slots.paths] + self._others_wanted
        inputs = [*before.carry, *row(self._inputs.xs, before.t), *self._inputs.args]
        found = pulled_back(step, inputs, cotangents, wanted)
        if len(self._active) > known:
            return None
        if segment in self._doubted:
            self._verify(segment)
        return found

    def _compare(self, segment: int, t: int, carry: Tensors, y: Tensors) -> None:
        end = self._kept[segment + 1]
        found = [*y, *carry] if t + 1 == end.t else y
        recorded = [*row(self._ys, t), *(end.carry if t + 1 == end.t else ())]
        if segment not in self._verified and not are_identical(recorded, found):
            self._doubted.add(segment)

    def _verify(self, segment: int) -> None:
        """Tracked tensors may take other kernels. So repeat the steps just as they first ran."""
        self._doubted.remove(segment)
        self._verified.add(segment)
        start = self._kept[segment]
        end = self._kept[segment + 1]
        with self._loop.where_compiled() as taken_along, start.moment.again():

            def fixed(tensors: Tensors) -> Tensors:
                return [taken_along(x).detach() for x in tensors]

            xs = fixed(self._inputs.xs)
            args = fixed(self._inputs.args)
            ys = fixed(self._ys)
            first = fixed(start.carry)
            last = fixed(end.carry)
            carry = start.slots.filled(first)
            for t in range(start.t, end.t):
                carry, y = self._loop.call(carry, row(xs, t), args)
                recorded = row(ys, t)
                require_repeated(recorded, y.values, [None] * len(recorded))
            origins = dict(zip(start.slots.paths, first, strict=True))
            require_repeated(last, tensors_in(carry), list(map(origins.get, end.slots.paths)))


def _added(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    if total is None or term is None:
        return term if total is None else total
    return total + term
