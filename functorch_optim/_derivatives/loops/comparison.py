"""Whether the backward pass has repeated what the forward pass computed."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ..._compat.any_member import in_any_member
from ..._rule.numerics import promote
from ..._trees.pairs import as_pairs, is_inexact
from ..tensors import Tensors

Origins: TypeAlias = Sequence[Tensor | None]  # `None` stands for zeros.


def are_identical(first: Tensors, second: Tensors) -> bool:
    if [x.shape for x in first] != [x.shape for x in second]:
        return False
    pairs = zip(first, second, strict=True)
    differences = [(a != b).any().to(first[0].device) for a, b in pairs]
    return not (differences and in_any_member(torch.stack(differences).any()))


def require_repeated(recorded: Tensors, repeated: Tensors, origins: Origins) -> None:
    """Raise if two runs have ended far apart, for how far they have come from the origins."""
    if are_identical(recorded, repeated):
        return
    is_alike = [x.shape for x in recorded] == [x.shape for x in repeated]
    if not is_alike or _are_apart(recorded, repeated, origins):
        raise RuntimeError(
            "The backward pass called step again, and got another result. It reads something "
            "that has changed, such as a loop variable, an iterator, a torch.Generator or a "
            "module's mode. Pass what it needs as arguments, and draw from the global generator."
        )


def _are_apart(recorded: Tensors, repeated: Tensors, origins: Origins) -> bool:
    gaps = []
    ways = []
    for first, second, origin in zip(recorded, repeated, origins, strict=True):
        if not is_inexact(first) and first.is_cpu and in_any_member((first != second).any()):
            return True
        if is_inexact(first):
            gaps.append(_distance(first, second).cpu())
            has_origin = origin is not None and origin.shape == first.shape
            ways.append(_distance(first, origin if has_origin else None).cpu())
    if not gaps:
        return False
    if all(x.is_cpu for x in recorded):
        return in_any_member((torch.stack(gaps) > 1e-3 * torch.stack(ways)).any())
    # A GPU adds in varying order, and Adam turns a gradient that is only rounding into a full step.
    return in_any_member(torch.stack(gaps).norm() > 0.3 * torch.stack(ways).norm())


def _distance(first: Tensor, second: Tensor | None) -> Tensor:
    """Two equal infinities, and two NaNs, are no distance apart."""
    difference = first if second is None else first - second
    distance: Tensor = promote(as_pairs(difference)).nan_to_num(0.0).norm()
    return distance
