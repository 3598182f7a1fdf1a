"""Trees as lists of tensors, which is all that an `autograd.Function` can take."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._compat.torch_private import forward_levels, inside_func_transform
from .._trees.pairs import is_inexact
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


class Rows:
    """One tensor for each step, to be stacked. `None` stands for zeros.

    Small objects that outlive their step keep the C allocator from reusing the large blocks around
    them, and the process would grow with each step. So every few rows are stacked at once.
    """

    def __init__(self) -> None:
        self._recent: list[Tensor | None] = []
        self._stacks: list[Tensor] = []

    def add(self, row: Tensor | None) -> None:
        self._recent.append(row)
        if row is not None and len(self._recent) >= 16:
            self._stack()

    def stacked(self) -> Tensor | None:
        self._stack()
        return torch.cat(self._stacks) if self._stacks else None

    def _stack(self) -> None:
        known = [x for x in self._recent if x is not None] + [x[0] for x in self._stacks[:1]]
        if known and self._recent:
            rows = [torch.zeros_like(known[0]) if x is None else x for x in self._recent]
            self._stacks.append(torch.stack(rows))
            self._recent.clear()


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


def with_transpose(
    function: Callable[[Tensors], Tensors], inputs: Tensors
) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
    """The outputs, and the product of vectors with the Jacobian, which may be called many times."""
    if inside_func_transform() or forward_levels():
        outputs, product = torch.func.vjp(function, list(inputs))[:2]
        return outputs, lambda vectors: product(list(vectors))[0]
    # Plain autograd is faster, and takes any `autograd.Function`.
    own = [x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        outputs = function(own)
    ends = [i for i, x in enumerate(outputs) if x.requires_grad]

    def plain_product(vectors: Tensors) -> Tensors:
        arguments = [outputs[i] for i in ends], own, [vectors[i] for i in ends]
        return torch.autograd.grad(*arguments, retain_graph=True, materialize_grads=True)

    return [x.detach() for x in outputs], plain_product


def pulled_back(
    function: Callable[[Tensors], Cotangents],
    inputs: Tensors,
    cotangents: Cotangents,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """A vector-Jacobian product, with `None` for each input that the cotangents do not reach.

    Zeros would not do. An earlier step would multiply them by its derivatives, and make NaN of an
    infinite one that the loss does not depend on.
    """
    chosen = [i for i, x in enumerate(inputs) if wanted[i] and is_inexact(x)]
    given = {i: cotangent for i, cotangent in enumerate(cotangents) if cotangent is not None}
    is_nested = bool(forward_levels()) or any(map(is_tracked, [*inputs, *given.values()]))

    def products(own: list[Tensor]) -> dict[int, Tensor]:
        tracked = dict(zip(chosen, own, strict=True))
        outputs = enumerate(function([tracked.get(i, x) for i, x in enumerate(inputs)]))
        ends = {i: x for i, x in outputs if i in given and x is not None and x.requires_grad}
        if not ends:
            return {}
        arguments = list(ends.values()), own, [given[i] for i in ends]
        found = torch.autograd.grad(*arguments, allow_unused=True, create_graph=is_nested)
        return {i: x for i, x in zip(chosen, found, strict=True) if x is not None}

    own = [inputs[i] for i in chosen]
    found: Any
    if not own:
        found = {}
    elif is_nested or inside_func_transform():  # There, only a transform may start to track.
        found = torch.func.vjp(lambda x: (torch.zeros(()), products(x)), own, has_aux=True)[-1]
    else:  # This way, the function may be compiled.
        with torch.enable_grad():
            found = products([x.detach().requires_grad_() for x in own])
    return list(map(found.get, range(len(inputs))))
