"""A vector-Jacobian product that works under plain autograd and inside any transform."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat.torch_private import forward_levels, inside_func_transform
from ..._trees.pairs import is_inexact
from ..tensors import Cotangents, Tensors, is_tracked


def pulled_back(
    function: Callable[[Tensors], Cotangents],
    inputs: Tensors,
    cotangents: Cotangents,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The inputs' cotangents, with `None` for each input that the given ones do not reach.

    Zeros would not do. An earlier step would multiply them by its derivatives, and make NaN of an
    infinite one that the loss does not depend on.
    """
    chosen = [i for i, x in enumerate(inputs) if wanted[i] and is_inexact(x)]
    given = {i: cotangent for i, cotangent in enumerate(cotangents) if cotangent is not None}
    is_nested = bool(forward_levels()) or any(map(is_tracked, [*inputs, *given.values()]))

    def products(sources: list[Tensor]) -> dict[int, Tensor]:
        tracked = dict(zip(chosen, sources, strict=True))
        outputs = enumerate(function([tracked.get(i, x) for i, x in enumerate(inputs)]))
        ends = {i: x for i, x in outputs if i in given and x is not None and x.requires_grad}
        if not ends:
            return {}
        found = torch.autograd.grad(
            list(ends.values()),
            sources,
            [given[i] for i in ends],
            allow_unused=True,
            create_graph=is_nested,
        )
        return {i: x for i, x in zip(chosen, found, strict=True) if x is not None}

    sources = [inputs[i] for i in chosen]
    found: Any
    if not sources:
        found = {}
    elif is_nested or inside_func_transform():  # There, only a transform may start to track.
        found = torch.func.vjp(lambda x: (torch.zeros(()), products(x)), sources, has_aux=True)[-1]
    else:  # This way, the function may be compiled.
        with torch.enable_grad():
            found = products([x.detach().requires_grad_() for x in sources])
    return list(map(found.get, range(len(inputs))))
