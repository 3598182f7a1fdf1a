"""Trees as lists of tensors, which is all that an `autograd.Function` can take."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from .._trees.structure import Tree, flatten

Tensors: TypeAlias = Sequence[Tensor]
Cotangents: TypeAlias = Sequence[Tensor | None]  # `None` is a zero that no formula is applied to.


class Slots:
    """A tree without its tensors. Its other leaves stay as they are."""

    def __init__(self, tree: Tree) -> None:
        flat = flatten(tree)
        self._structure = flat.structure
        self._places = [i for i, x in enumerate(flat.values) if isinstance(x, Tensor)]
        self._others = [None if isinstance(x, Tensor) else x for x in flat.values]
        self.paths = [flat.paths[i] for i in self._places]

    def filled(self, tensors: Iterable[Tensor]) -> Tree:
        values = list(self._others)
        for place, tensor in zip(self._places, tensors, strict=True):
            values[place] = tensor
        return self._structure.unflatten(values)


def tensors_in(tree: Tree) -> list[Tensor]:
    return [x for x in flatten(tree).values if isinstance(x, Tensor)]


def is_tracked(tensor: Tensor) -> bool:
    """Whether autograd or any `torch.func.grad` around this code records what the tensor enters."""
    while not tensor.requires_grad:
        inner = torch.func.debug_unwrap(tensor, recurse=False)
        if inner is tensor:
            return False
        tensor = inner
    return torch.is_grad_enabled()
