"""Two small functions that keep the first derivative cheap, and the third from being wrong."""

from typing import Any

import torch
from torch import Tensor

from ..._compat.torch_private import computes_tangents
from ..space import length_of


def zero_to_second_order(source: Tensor) -> Tensor:
    """A zero whose first two derivatives in `source` are zero, and whose third raises."""
    zero: Tensor = _Zero.apply(2, source.sum())  # type: ignore[no-untyped-call]
    return zero


def cancelling_twins(vector: Tensor) -> tuple[Tensor, Tensor]:
    """The vector twice. If the twins' cotangents cancel up to rounding, their sum is exactly 0."""
    if computes_tangents():  # A `jvp` method that clones would hide that from an outer `jvp`.
        return vector, vector
    twins: tuple[Tensor, Tensor] = _Twins.apply(vector)  # type: ignore[no-untyped-call]
    return twins


class _Zero(torch.autograd.Function):
    """It takes the number of derivatives that are still allowed, and a tensor."""

    @staticmethod
    def forward(allowed: int, source: Tensor) -> Tensor:
        return torch.zeros_like(source)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.allowed, source = inputs
        ctx.save_for_backward(source)
        ctx.save_for_forward(source)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[None, Tensor]:
        return None, cotangents[0] * _Zero.jvp(ctx)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        if not ctx.allowed:
            raise NotImplementedError(
                "A third derivative through an implicit solution is not implemented. Differentiate "
                "the solver's own steps, or take finite differences of the second derivative."
            )
        return _Zero.apply(ctx.allowed - 1, *ctx.saved_tensors)  # type: ignore[no-untyped-call]

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, int]:
        return _Zero.apply(*arguments), in_dims[1]  # type: ignore[no-untyped-call]


class _Twins(torch.autograd.Function):
    """Two copies of a vector. The backward pass drops what a linear solver would neglect too."""

    generate_vmap_rule = True

    @staticmethod
    def forward(vector: Tensor) -> tuple[Tensor, Tensor]:
        return vector.clone(), vector.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Tensor:
        first, second = cotangents
        total = first + second
        rounding = torch.finfo(total.dtype).eps ** (2 / 3) * length_of(first.detach())
        cancels = length_of(total.detach()) <= rounding
        # The sum keeps its own derivative, which is what a second derivative is made of.
        return total - torch.where(cancels, total.detach(), 0.0)
