"""Calling a user's solver, which `torch.func`'s transforms may be unable to follow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._compat.torch_private import inside_func_transform
from ..._step.updates import detach
from ..._trees.structure import Tree
from ..tensors import Slots, Tensors, tensors_in


def solved(solver: Callable[..., Tree], start: Tree, args: Tree) -> Tree:
    """The detached result. The solver may overwrite the `start` that it gets.

    A solver that calls NumPy or `backward()`, or that branches on a value under `vmap`, raises
    inside a transform. It is then called beneath the transforms, for one member at a time. That
    cannot be the first choice, because there it could not use tensors that it closes over.
    """
    slots = Slots((start, args))
    tensors = tensors_in((start, args))
    in_start = len(tensors_in(start))
    forms: list[Slots] = []

    def solve(*given: Tensor) -> tuple[Tensor, ...]:
        detached = detach(given)
        copies = [x.clone() for x in detached[:in_start]]
        first, rest = slots.filled([*copies, *detached[in_start:]])
        result = solver(first, *rest)
        forms.append(Slots(result))
        return tuple(detach(tensors_in(result)))

    try:
        found = solve(*tensors)
    except RuntimeError:
        if not inside_func_transform():
            raise
        found = _BeneathTransforms.apply(solve, *detach(tensors))  # type: ignore[no-untyped-call]
    return forms[-1].filled(found)


class _BeneathTransforms(torch.autograd.Function):
    """Calls a function of detached tensors on plain ones."""

    @staticmethod
    def forward(function: Callable[..., Tensors], *tensors: Tensor) -> Tensors:
        with torch.enable_grad():
            return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensors, int]:
        pairs = list(zip(arguments, in_dims, strict=True))
        members = [
            _BeneathTransforms.apply(*[x if at is None else x.select(at, i) for x, at in pairs])  # type: ignore[no-untyped-call]
            for i in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*members, strict=True))), 0
