"""Values whose first derivative is given, and whose second is refused."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._compat.torch_private import forward_levels
from .tensors import Tensors, is_tracked

Derivative: TypeAlias = Callable[[Tensors, Tensors, bool], Tensors]
"""`derivative(saved, vectors, is_transposed)` multiplies vectors by a square Jacobian."""

_REFUSED = (
    "A second derivative through an implicit solution is not implemented. Differentiate the "
    "solver's own steps, as fo.unroll does, or take finite differences of the first derivative."
)


def to_first_order(
    values: Tensors, causes: Tensors, constants: Tensors, derivative: Derivative
) -> Tensors:
    """Copies of `values`, which change with `causes` of the same shapes as `derivative` says.

    That gets the values, the causes and the constants as its `saved`, all detached.
    """
    if forward_levels() > 1:  # torch would take the derivative of a `jvp` method to be zero.
        raise NotImplementedError(_REFUSED)
    others = [x.detach() for x in (*values, *constants)]
    count = len(values)
    attached: Tensors = _FirstOrder.apply(  # type: ignore[no-untyped-call]
        derivative, count, *others[:count], *causes, *others[count:]
    )
    return attached


def _product(ctx: Any, vectors: Tensors, is_transposed: bool) -> Tensors:
    saved = ctx.saved_tensors
    with torch.no_grad():
        detached = ([x.detach() for x in own] for own in (saved, vectors))
        results = ctx.derivative(*detached, is_transposed)
    sources = [*saved[ctx.count : 2 * ctx.count], *vectors]
    if any(map(is_tracked, sources)) or (is_transposed and forward_levels()):
        results = _Refused.apply(ctx.count, *results, *sources)  # type: ignore[no-untyped-call]
    return tuple(results)


class _FirstOrder(torch.autograd.Function):
    """It takes the derivative, the number of values, and the values, causes and constants."""

    generate_vmap_rule = True

    @staticmethod
    def forward(derivative: Derivative, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple([x.clone() for x in tensors[:count]])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.derivative, ctx.count, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.constants = len(tensors) - 2 * ctx.count

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        return *[None] * (2 + ctx.count), *_product(ctx, cotangents, True), *[None] * ctx.constants

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensors:
        return _product(ctx, tangents[2 + ctx.count : 2 + 2 * ctx.count], False)


class _Refused(torch.autograd.Function):
    """Hands on its first tensors, and raises at any derivative of them in the others."""

    generate_vmap_rule = True

    @staticmethod
    def forward(count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple([x.clone() for x in tensors[:count]])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        raise NotImplementedError(_REFUSED)

    jvp = backward
