"""Calling the step of `unroll`, as it is or compiled."""

import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._compat.torch_private import (
    forward_levels,
    has_met_a_wrapper,
    inside_func_transform,
    inside_vmap,
    outside_transforms,
)
from ..._trees.structure import Flat, Tree, flatten
from ..tensors import Slots, Tensors

Item = TypeVar("Item")


class Parts(NamedTuple):
    """The items that belong to a carry, to `xs` and to `args`."""

    carry: Sequence[Any]
    xs: Sequence[Any]
    args: Sequence[Any]


class Loop:
    """One call of `unroll`. It keeps no tensor of its arguments, which autograd has to save."""

    def __init__(
        self, step: Callable[..., Any], trees: Tree, length: int, progress: bool, compile: bool
    ) -> None:
        """`trees` are the first carry, `xs` and `args`. Their tensors are the loop's inputs."""
        self._step = step
        self.length = length
        self._progress = progress
        self.carry, self._xs, self._args = map(Slots, trees)
        self._compiled = None
        if compile and _may_leave_transforms():
            # A replay may run uncompiled, so both ways must draw the same random numbers.
            self._compiled = torch.compile(step, options={"fallback_random": True})

    def split(self, inputs: Sequence[Any]) -> Parts:
        second = len(inputs) - len(self._args.paths)
        first = second - len(self._xs.paths)
        return Parts(inputs[:first], inputs[first:second], inputs[second:])

    def call(
        self, carry: Tree, x: Tensors, args: Tensors, may_compile: bool = True
    ) -> tuple[Tree, Flat]:
        """The next carry, and the flat `y` as a copy: a view would keep a whole carry alive."""
        step = self._step
        if self._compiled and may_compile and not (inside_func_transform() or forward_levels()):
            step = self._call_compiled
        result = step(carry, self._xs.filled(x), *self._args.filled(args))
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError("unroll: step must return the pair (carry, y). y may be None.")
        y = flatten(result[1])
        return result[0], y._replace(values=[torch.as_tensor(leaf).clone() for leaf in y.values])

    def _call_compiled(self, *arguments: Any) -> Any:
        assert self._compiled is not None
        try:
            return self._compiled(*arguments)
        except RuntimeError as error:
            if not has_met_a_wrapper(error):
                raise
        warnings.warn(
            "unroll runs step uncompiled, because it closes over a tensor that was made inside "
            "torch.func.grad, which torch.compile cannot read. Pass that tensor in args.",
            stacklevel=1,
        )
        self._compiled = None
        return self._step(*arguments)

    @contextlib.contextmanager
    def where_compiled(self, is_allowed: bool = True) -> Iterator[Callable[[Any], Any]]:
        """Go where compiled code can run, which is beneath `torch.func.grad`.

        It gives a function that takes a tensor along. That tensor must not be batched, and must
        have no derivative.
        """
        if not (self._compiled and is_allowed and inside_func_transform()):
            yield lambda x: x
            return
        with outside_transforms():
            yield _plain

    def counted(self, items: Iterable[Item], label: str) -> Iterator[Item]:
        """One item for each step, with the progress shown if that was asked for."""
        shown_at = -1.0
        for done, item in enumerate(items, start=1):
            yield item
            is_last = done == self.length
            if self._progress and (is_last or time.monotonic() > shown_at + 0.2):
                shown_at = time.monotonic()
                text = f"\runroll, {label}: {done}/{self.length}"
                print(text, end="\n" * is_last, file=sys.stderr, flush=True)


def _may_leave_transforms() -> bool:
    return not (inside_vmap() or forward_levels())


def _plain(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else torch.func.debug_unwrap(tensor).detach()


def row(tensors: Sequence[Any], t: int) -> list[Any]:
    return [None if x is None else x[t] for x in tensors]
