"""Functions that keep no graph, because their backward pass evaluates them again."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._adapter.closures.replay import RandomState
from .._compat.any_member import in_any_member
from .._compat.autocast import autocast_as_now
from .._compat.torch_private import forward_levels
from .._trees.pairs import is_inexact
from .tensors import Cotangents, Tensors, is_tracked, pulled_back

Pullback: TypeAlias = Callable[[Tensors, Cotangents], Cotangents]
"""From a function's inputs and the cotangents of its outputs to those of its inputs."""


class Moment:
    """The random generators and the autocast of now, for an evaluation that is repeated later."""

    def __init__(self, tensors: Tensors) -> None:
        self._draws = RandomState([x.device for x in tensors])
        self._autocast = autocast_as_now(tensors)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        with self._draws.replayed(), self._autocast():
            yield


def require_repeated(name: str, first: Tensor, second: Tensor, scale: Callable[[], Tensor]) -> None:
    """Raise if two evaluations of the user's function differ by a large share of `scale`."""
    # A GPU adds in varying order, and Adam turns a gradient that is only rounding into a full step.
    gap, share = (first - second).norm(), 1e-3 if first.is_cpu else 0.3
    if in_any_member(gap > 0) and in_any_member(gap > share * scale()):
        raise RuntimeError(
            f"The backward pass called {name} again, and got another result. It reads something "
            "that has changed, such as a loop variable, an iterator, a torch.Generator or a "
            "module's mode. Pass what it needs as arguments, and draw from the global generator."
        )


def keeps_no_graph(inputs: Tensors) -> bool:
    """Whether to detach these inputs, and to give the results a `with_pullback`.

    Forward mode gets the plain function. That needs no memory for it, and is right at any order.
    """
    return not forward_levels() and any(map(is_tracked, inputs))


def with_pullback(outputs: Cotangents, inputs: Tensors, pullback: Pullback) -> list[Any]:
    """Copies of the detached `outputs`, whose derivative in the `inputs` is what is given."""
    own = [i for i, x in enumerate(outputs) if x is not None and is_inexact(x)]

    def backward(saved: Tensors, cotangents: Cotangents) -> Cotangents:
        given = {i: x for i, x in zip(own, cotangents, strict=True) if x is not None}

        def function(tensors: Tensors) -> Cotangents:
            by_output = dict(zip(given, tensors[len(saved) :], strict=True))
            return pullback(tensors[: len(saved)], list(map(by_output.get, range(count))))

        return _recomputed(function, [*saved, *given.values()])

    count, inexact = (
        len(outputs),
        [outputs[i] for i in own],
    )  # `backward` must not hold the outputs.
    attached = _Attached.apply(backward, len(inputs), *inputs, *inexact) if own else ()  # type: ignore[no-untyped-call]
    found = dict(zip(own, attached, strict=True))
    return [found.get(i, x) for i, x in enumerate(outputs)]


def _recomputed(function: Callable[[Tensors], Cotangents], inputs: Tensors) -> Cotangents:
    """Run a backward pass, and leave its graph unbuilt until a second derivative asks for it.

    `torch.func.grad` always has its backward pass recorded, which would keep every step after all.
    """
    if forward_levels():
        return function(inputs)
    outputs = function([x.detach() for x in inputs])
    if not keeps_no_graph(inputs):
        return outputs
    pullback = functools.partial(pulled_back, function, wanted=list(map(is_tracked, inputs)))
    return with_pullback(outputs, inputs, pullback)


class _Attached(torch.autograd.Function):
    """It takes a pullback, the number of inputs, the inputs, and the outputs that it hands on."""

    generate_vmap_rule = True

    @staticmethod
    def forward(pullback: Pullback, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple([x.clone() for x in tensors[count:]])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.pullback, count, *tensors = inputs
        ctx.save_for_backward(*tensors[:count])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.pullback(ctx.saved_tensors, cotangents), *[None] * len(cotangents)
