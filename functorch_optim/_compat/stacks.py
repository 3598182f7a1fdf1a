"""Handing a function the whole stack that `vmap` maps over.

torch's rule for `addmm` under `vmap` splits it into four operations, each of which costs a pass,
and in bf16 a rounding. `tests/compat/test_workarounds.py` pins that.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .torch_private import inside_func_transform


def past_vmap(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, for a function that treats any leading axes as a stack by itself."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not inside_func_transform():
        return function(x)
    result: Tensor = _PastVmap.apply(function, x)  # type: ignore[no-untyped-call]
    return result


def bitcast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.view(dtype)`, for which `vmap` has no rule in torch 2.11."""
    if torch.compiler.is_compiling() or not inside_func_transform():
        return x.view(dtype)
    with torch.no_grad():
        return past_vmap(lambda x: x.view(dtype), x.detach())


class _PastVmap(torch.autograd.Function):
    """It needs no backward pass, as it serves only while gradients are off."""

    @staticmethod
    def forward(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return function(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.function = inputs[0]
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return torch.func.jvp(ctx.function, ctx.saved_tensors, tangents[1:])[1]

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, int]:
        function, x = arguments
        return past_vmap(function, x.movedim(in_dims[1], 0)), 0
