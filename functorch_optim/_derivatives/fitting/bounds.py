"""`bounds=(lower, upper)`, as two vectors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.any_member import in_any_member
from ..._trees.leaves import Leaves, spread
from ..._trees.pairs import as_pairs
from ..._trees.structure import is_tree
from ..space import Space


class Box(NamedTuple):
    """The least and the greatest value of each trained weight."""

    lower: Tensor
    upper: Tensor

    def holds_back(self, x: Tensor, gradient: Tensor) -> Tensor:
        """Which weights lie on a bound that keeps them from lowering the loss."""
        is_held_up = (x <= self.lower) & (gradient > 0)
        is_held_down = (x >= self.upper) & (gradient < 0)
        return is_held_up | is_held_down | (self.lower == self.upper)

    def detached(self) -> "Box":
        return Box(self.lower.detach(), self.upper.detach())


def box_of(where: str, bounds: Any, leaves: Leaves, trained: Sequence[int], space: Space) -> Box:
    if not (isinstance(bounds, tuple | list) and len(bounds) == 2):
        raise ValueError(
            f"{where}: bounds must be the pair (lower, upper), but is {bounds!r}. Each side is "
            "None, a number, or a tree like the params."
        )
    lower = space.vector(_side(f"{where}: the lower bound", bounds[0], -math.inf, leaves, trained))
    upper = space.vector(_side(f"{where}: the upper bound", bounds[1], math.inf, leaves, trained))
    is_open = (lower <= upper) & (lower < math.inf) & (upper > -math.inf)
    if in_any_member(~is_open.all()):
        raise ValueError(
            f"{where}: the bounds leave some weight no value. They are the pair (lower, upper), "
            "and not one pair for each weight. Use None or an infinity where there is no bound."
        )
    return Box(lower, upper)


def _side(
    what: str, side: Any, missing: float, leaves: Leaves, trained: Sequence[int]
) -> list[Tensor]:
    """One tensor for each trained leaf, in that leaf's dtype, so that a weight can equal it."""
    is_one_tensor = leaves.names == ("",)
    if is_tree(side) and not is_one_tensor:
        values = spread(leaves, side, what)
    else:
        values = [side] * len(leaves.names)
    tensors = []
    for i in trained:
        param = leaves.tensors[i]
        name = leaves.names[i] or "params"
        if values[i] is not None and param.is_complex():
            raise ValueError(f"{what} of {name} must be None, as complex numbers have no order.")
        try:
            value = missing if values[i] is None else values[i]
            bound = torch.as_tensor(value, dtype=param.dtype.to_real(), device=param.device)
            tensors.append(bound.expand(as_pairs(param).shape))
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{what} of {name} must be None, a number, or numbers that broadcast to the shape "
                f"{tuple(param.shape)}, but is {values[i]!r}."
            ) from error
    return tensors
