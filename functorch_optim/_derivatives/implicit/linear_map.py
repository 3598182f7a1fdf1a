"""Constant linear maps, which autograd and each transform of `torch.func` can follow.

A map is computed beneath all transforms, on plain tensors. So it may hold a graph of plain
autograd, which stays valid after the `vmap` in which it was recorded has ended.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..._compat.torch_private import computes_tangents, inside_func_transform

Axes: TypeAlias = tuple[bool, ...]
"""The leading axes that `vmap`s have added to a vector, the outermost first.

An axis is True if each member along it has a map of its own. Along any other, such as the axis of
`jacrev`, one map is applied to many vectors.
"""


@dataclasses.dataclass(frozen=True)
class LinearMap:
    """A square matrix, or one for each member of the `vmap`s around it.

    Call it with a vector and a marker. The marker is batched in exactly those `vmap`s whose members
    have maps of their own. `compute(vector, marker, axes, is_transposed)` gets plain tensors.
    """

    compute: Callable[[Tensor, Tensor, Axes, bool], Tensor]
    is_transposed: bool = False
    axes: Axes = ()
    has_value: bool = True

    def __call__(self, vector: Tensor, marker: Tensor) -> Tensor:
        is_recorded = vector.requires_grad and torch.is_grad_enabled()
        if not (is_recorded or inside_func_transform() or computes_tangents()):
            return _Applied.forward(self, vector, marker)
        result: Tensor = _Applied.apply(self, vector, marker)  # type: ignore[no-untyped-call]
        return result

    def transposed(self) -> "LinearMap":
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def of_change(self, vector: Tensor, marker: Tensor) -> Tensor:
        """The map of `vector - vector.detach()`, which is zero but has derivatives."""
        return dataclasses.replace(self, has_value=False)(vector, marker)


class _Applied(torch.autograd.Function):
    """A linear map is its own derivative, so these rules serve at any order."""

    @staticmethod
    def forward(linear_map: LinearMap, vector: Tensor, marker: Tensor) -> Tensor:
        if not linear_map.has_value:
            return torch.zeros_like(vector)
        return linear_map.compute(vector, marker, linear_map.axes, linear_map.is_transposed)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        linear_map, _, marker = inputs
        ctx.derivative = dataclasses.replace(linear_map, has_value=True)
        ctx.save_for_backward(marker)
        ctx.save_for_forward(marker)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[None, Tensor, None]:
        return None, ctx.derivative.transposed()(cotangents[0], *ctx.saved_tensors), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        # Any other operation here would be hidden from an outer `jvp`.
        return ctx.derivative(tangents[1], *ctx.saved_tensors)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, int]:
        linear_map, vector, marker = arguments
        _, vector_axis, marker_axis = in_dims
        if vector_axis is None:
            vector = vector.expand(info.batch_size, *vector.shape)
        else:
            vector = vector.movedim(vector_axis, 0)
        if marker_axis is not None:
            marker = marker.movedim(marker_axis, 0)
        axes = (marker_axis is not None, *linear_map.axes)
        return dataclasses.replace(linear_map, axes=axes)(vector, marker), 0


IDENTITY = LinearMap(lambda vector, marker, axes, is_transposed: vector.clone())
