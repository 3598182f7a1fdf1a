"""Functions that keep no graph, because their backward pass evaluates them again."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..._compat.torch_private import forward_levels
from ..._trees.pairs import is_inexact
from ..tensors import Cotangents, Tensors, is_tracked
from .pullback import pulled_back

Pullback: TypeAlias = Callable[[Tensors, Tensors, Cotangents], Cotangents]
"""From a function's inputs, its records and its outputs' cotangents to its inputs' cotangents."""


def keeps_no_graph(inputs: Tensors) -> bool:
    """Whether to detach these inputs, and to give the results a `with_pullback`.

    Forward mode gets the plain function. That needs no memory for it, and is right at any order.
    """
    return not forward_levels() and any(map(is_tracked, inputs))


def with_pullback(
    outputs: Cotangents, inputs: Tensors, records: Tensors, pullback: Pullback
) -> list[Any]:
    """Copies of the detached `outputs`, whose derivative in the `inputs` is what is given.

    The records are tensors without derivatives, which autograd keeps for the pullback.
    """
    count = len(outputs)
    inexact = {i: x for i, x in enumerate(outputs) if x is not None and is_inexact(x)}
    places = list(inexact)  # `backward` must not hold the outputs themselves.
    in_inputs = len(inputs)

    def backward(saved: Tensors, cotangents: Cotangents) -> Cotangents:
        given = {i: x for i, x in zip(places, cotangents, strict=True) if x is not None}

        def function(tensors: Tensors, records: Tensors) -> Cotangents:
            by_output = dict(zip(given, tensors[in_inputs:], strict=True))
            return pullback(tensors[:in_inputs], records, list(map(by_output.get, range(count))))

        found = _recomputed(function, [*saved[:in_inputs], *given.values()], saved[in_inputs:])
        return [*found, *[None] * (len(saved) - in_inputs)]

    if not inexact:
        return list(outputs)
    saved = [*inputs, *records]
    attached = _Attached.apply(backward, len(saved), *saved, *inexact.values())  # type: ignore[no-untyped-call]
    by_place = dict(zip(places, attached, strict=True))
    return [by_place.get(i, x) for i, x in enumerate(outputs)]


def _recomputed(
    function: Callable[[Tensors, Tensors], Cotangents], inputs: Tensors, records: Tensors
) -> Cotangents:
    """Run a backward pass, and leave its graph unbuilt until a second derivative asks for it.

    `torch.func.grad` always has its backward pass recorded, which would keep every step after all.
    """
    if forward_levels():
        return function(inputs, records)
    outputs = function([x.detach() for x in inputs], records)
    if not keeps_no_graph(inputs):
        return outputs
    wanted = list(map(is_tracked, inputs))

    def pullback(inputs: Tensors, records: Tensors, cotangents: Cotangents) -> Cotangents:
        return pulled_back(lambda inputs: function(inputs, records), inputs, cotangents, wanted)

    return with_pullback(outputs, inputs, records, pullback)


class _Attached(torch.autograd.Function):
    """It takes a pullback, the number of tensors to save, those, and the outputs to hand on."""

    generate_vmap_rule = True

    @staticmethod
    def forward(pullback: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple([x.clone() for x in tensors[count:]])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.pullback, count, *tensors = inputs
        ctx.save_for_backward(*tensors[:count])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.pullback(ctx.saved_tensors, cotangents), *[None] * len(cotangents)
