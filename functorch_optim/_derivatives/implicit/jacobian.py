"""A function's Jacobian at one point, from one call of that function."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from ..._compat.torch_private import (
    inside_func_transform,
    outside_transforms,
    recorded_beneath_transforms,
)
from .linear_map import IDENTITY, Axes, LinearMap

VectorFunction: TypeAlias = Callable[[Tensor], Tensor]


def jacobian_at_zero(function: VectorFunction, marker: Tensor, name: str) -> LinearMap:
    """The marker has the shape of the argument, and is batched wherever the result is."""
    with outside_transforms():
        anchor = torch.zeros((), requires_grad=True)
    with recorded_beneath_transforms():
        argument = _with_leading_axes(torch.zeros_like(marker) + anchor, marker)
        result = _with_leading_axes(function(argument), marker)
    graph = _Graph(torch.func.debug_unwrap(argument), torch.func.debug_unwrap(result), name)
    return LinearMap(graph.product)


def _with_leading_axes(vector: Tensor, marker: Tensor) -> Tensor:
    """The same values, in a plain tensor that has the members' axes where a map expects them."""
    return IDENTITY(vector, marker) if inside_func_transform() else vector


class _Graph:
    """What plain autograd has recorded between a function's argument and its result."""

    def __init__(self, argument: Tensor, result: Tensor, name: str) -> None:
        self._argument = argument
        self._result = result
        self._name = name

    def product(self, vector: Tensor, marker: Tensor, axes: Axes, is_transposed: bool) -> Tensor:
        if is_transposed:
            product = functools.partial(self._pulled_back, self._result, self._argument)
        else:
            product = functools.partial(self._pulled_back, *self._transposed)
        multiply: VectorFunction = product
        for axis, has_members in enumerate(axes):
            if not has_members:
                multiply = torch.func.vmap(multiply, axis, axis)
        return multiply(vector)

    @functools.cached_property
    def _transposed(self) -> tuple[Tensor, Tensor]:
        """The result and the argument of the backward pass, whose own is the plain product."""
        cotangent = torch.zeros_like(self._result, requires_grad=True)
        with torch.enable_grad():
            return self._pulled_back(self._result, self._argument, cotangent), cotangent

    def _pulled_back(self, result: Tensor, argument: Tensor, cotangent: Tensor) -> Tensor:
        found = None
        if result.requires_grad:
            (found,) = torch.autograd.grad(
                result,
                argument,
                cotangent,
                retain_graph=True,
                create_graph=cotangent.requires_grad and torch.is_grad_enabled(),
                allow_unused=True,
            )
        if found is None:
            raise RuntimeError(
                f"An implicit derivative needs the derivative of {self._name} in its first "
                "argument, but autograd has recorded none. Write it in torch's operations, without "
                "detach or no_grad, and give torch.autograd.grad create_graph=True."
            )
        return found
