"""Refusing a derivative of which a part would be missing."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._compat.torch_private import in_forward_mode
from .numerics import is_differentiated


def without_derivative(result: Tensor, sources: Iterable[Tensor], cause: str) -> Tensor:
    """`result`, which depends on `sources` in a way that autograd cannot see.

    A derivative that would have to take that way raises. `cause` says which way it is.
    """
    if not (torch.is_grad_enabled() or in_forward_mode()):
        return result
    for source in sources:
        if torch.compiler.is_compiling():  # The compiler would run `backward` at once.
            if source.requires_grad:
                _refuse(cause)
        elif is_differentiated(source):
            result = result + _Unseen.apply(source, cause).to(result)  # type: ignore[no-untyped-call]
    return result


def _refuse(cause: str) -> NoReturn:
    raise NotImplementedError(
        f"No derivative passes through {cause}, so this one would lack a part. To accept that, "
        "build it with partial_derivative=True. If you need no derivative, detach its inputs."
    )


class _Unseen(torch.autograd.Function):
    """A zero that depends on its input, and whose derivative raises."""

    generate_vmap_rule = True

    @staticmethod
    def forward(source: Tensor, cause: str) -> Tensor:
        return source.new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        _, ctx.cause = inputs

    @staticmethod
    def backward(ctx: Any, *of_outputs: Any) -> NoReturn:
        _refuse(ctx.cause)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse(ctx.cause)
