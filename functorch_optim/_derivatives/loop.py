"""The forward pass of `unroll`: calling a step, and checking what it does."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._compat.torch_private import forward_levels, version
from .._trees.pairs import as_pairs, is_inexact
from .._trees.structure import Flat, Tree, flatten
from .tensors import Rows, Slots, Tensors, is_tracked, tensors_in

Item = TypeVar("Item")
_SAMPLED = 4096  # So many values of the first step's result are kept, to compare a replay with.


class Loop:
    """One call of `unroll`. It keeps no tensor of its arguments, which autograd has to save."""

    def __init__(self, step: Callable[..., Any], trees: Tree, length: int, progress: bool) -> None:
        """`trees` are the first carry, `xs` and `args`. Their tensors are the loop's inputs."""
        self._step, self.length, self._progress = step, length, progress
        self.carry, self._xs, self._args = map(Slots, trees)

    def split(self, inputs: Sequence[Item]) -> tuple[Sequence[Item], ...]:
        """The items that belong to a carry, to `xs` and to `args`."""
        second = len(inputs) - len(self._args.paths)
        first = second - len(self._xs.paths)
        return inputs[:first], inputs[first:second], inputs[second:]

    def call(self, carry: Tree, x: Tensors, args: Tensors) -> tuple[Tree, Flat]:
        """The next carry, and the flat `y` as a copy: a view would keep a whole carry alive."""
        result = self._step(carry, self._xs.filled(x), *self._args.filled(args))
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError("unroll: step must return the pair (carry, y). y may be None.")
        y = flatten(result[1])
        return result[0], y._replace(values=[torch.as_tensor(own).clone() for own in y.values])

    def forward(self, inputs: Tensors, is_replayed: bool) -> tuple[tuple[Any, Tree], Any]:
        """The last carry with the stacked `ys`, and for a replay the `sample` of the first step."""
        first, xs, args = self.split(inputs)
        carry, sample = self.carry.filled(first), None
        versions, rows = _versions(inputs) if is_replayed else None, [x.unbind() for x in xs]
        for t in self.counted(range(self.length), "forward"):
            carry, y = self.call(carry, [own[t] for own in rows], args)
            if t == 0:
                first_y, ys = y, [Rows() for _ in y.values]
            _require_one_form(first_y, y, t)
            for column, row in zip(ys, y.values, strict=True):
                column.add(row)
            _refuse_closed_over(
                [*y.values, *(tensors_in(carry) if t in (0, self.length - 1) else ())]
            )
            if is_replayed and versions != _versions(inputs):
                raise ValueError(
                    "unroll: step writes to a tensor of its arguments, so the backward pass could "
                    "not repeat it. Compute new tensors, or clone that one first."
                )
            if is_replayed and t == 0:
                sample = self.sample(first, carry, y)
        return (carry, first_y.structure.unflatten([column.stacked() for column in ys])), sample

    def sample(self, first: Tensors, carry: Tree, y: Flat) -> Tensor:
        """Some values of the first `y`, and of what the first step has added to the carry."""
        old = dict(zip(self.carry.paths, first, strict=True))
        changes = [
            x - old[path] if path in old and old[path].shape == x.shape else x
            for path, x in zip(Slots(carry).paths, tensors_in(carry), strict=True)
            if is_inexact(x)
        ]
        changes = [as_pairs(x.detach()) for x in (*changes, *filter(is_inexact, y.values))]
        stride = sum(x.numel() for x in changes) // _SAMPLED + 1
        parts = [x.flatten()[::stride].to(changes[0].device).float() for x in changes]
        return torch.cat(parts) if parts else torch.zeros(0)

    def counted(self, items: Iterable[Item], label: str) -> Iterator[Item]:
        """One item for each step, with the progress shown if that was asked for."""
        shown_at = -1.0
        for done, item in enumerate(items, start=1):
            yield item
            if self._progress and (done == self.length or time.monotonic() > shown_at + 0.2):
                end, shown_at = "\n" * (done == self.length), time.monotonic()
                text = f"\runroll, {label}: {done}/{self.length}"
                print(text, end=end, file=sys.stderr, flush=True)


def _versions(tensors: Tensors) -> list[int]:
    return [version(x) for x in map(torch.func.debug_unwrap, tensors) if not x.is_inference()]


def _refuse_closed_over(results: Tensors) -> None:
    """The step's arguments have no graph, so a result that has one got it from elsewhere."""
    if any(map(is_tracked, results)) and not forward_levels():
        raise ValueError(
            "unroll: step uses a tensor that requires a gradient, and that is none of its "
            "arguments, such as a rate in a chain that was built outside, or a module's parameter. "
            "Pass it in args, or detach it. Inside step, take gradients with torch.func.grad."
        )


def _require_one_form(first: Flat, y: Flat, t: int) -> None:
    if y.paths != first.paths or [x.shape for x in y.values] != [x.shape for x in first.values]:
        raise ValueError(
            f"unroll: step {t} returned a y with other keys or shapes than step 0, so they "
            "cannot be stacked. Return the same form at each step."
        )
