"""Reading values under `vmap`, where Python cannot branch on a member's own."""

from typing import Any

import torch
from torch import Tensor

from .torch_private import inside_func_transform


def in_any_member(flag: Tensor) -> bool:
    """Whether a 0-d flag is true for any member of any `vmap`. It is True where it has no value."""
    if torch.compiler.is_compiling() or flag.is_meta:
        return True
    return bool(torch.func.debug_unwrap(flag).any() if inside_func_transform() else flag)


def shared_if_equal(x: Tensor) -> Tensor:
    """`x` without the batch axis of each `vmap` whose members all have the same value."""
    shared: Tensor = _Shared.apply(x) if inside_func_transform() else x  # type: ignore[no-untyped-call]
    return shared


class _Shared(torch.autograd.Function):
    """The identity without a derivative, whose rule for `vmap` keeps one of equal members."""

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        return None

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, Any]:
        x = arguments[0]
        first = x.narrow(in_dims[0], 0, 1)
        if in_any_member((x != first).any()):
            return x, in_dims[0]
        return shared_if_equal(first.squeeze(in_dims[0])), None
