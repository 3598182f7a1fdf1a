"""Reading values under `vmap`, where Python cannot branch on a member's own."""

from typing import Any

import torch
from torch import Tensor

from .torch_private import inside_func_transform


def in_any_member(flag: Tensor) -> bool:
    """Whether a 0-d flag is true for any member of any `vmap`. It is True where it has no value."""
    if torch.compiler.is_compiling() or flag.is_meta:
        return True
    return bool(_reduced(flag))


def shared_if_equal(x: Tensor) -> Tensor:
    """`x` without the batch axis of each `vmap` whose members all have the same value."""
    shared: Tensor = _Shared.apply(x) if inside_func_transform() else x  # type: ignore[no-untyped-call]
    return shared


def _reduced(flag: Tensor) -> Tensor:
    if not inside_func_transform():
        return flag
    reduced: Tensor = _AnyMember.apply(flag)  # type: ignore[no-untyped-call]
    return reduced


class _AnyMember(torch.autograd.Function):
    """The identity, whose rule for `vmap` gives one answer for all members."""

    @staticmethod
    def forward(flag: Tensor) -> Tensor:
        return flag.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        return None

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, None]:
        return _reduced(arguments[0].any()), None


class _Shared(_AnyMember):
    """The identity without a derivative, whose rule for `vmap` keeps one of equal members."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, Any]:
        x, first = arguments[0], arguments[0].narrow(in_dims[0], 0, 1)
        if in_any_member((x != first).any()):
            return x, in_dims[0]
        return shared_if_equal(first.squeeze(in_dims[0])), None
