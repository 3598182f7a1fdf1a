"""A tree as one real vector, which is what the solvers compute with."""

import torch
from torch import Tensor

from .._rule.numerics import working_dtype
from .._trees.leaves import Leaves, pair
from .._trees.pairs import as_complex
from .._trees.structure import Tree
from .tensors import Tensors


class Space:
    """The trees that are like a given one. Their vectors are in at least float32.

    It keeps none of the given tensors, so it may outlive the transform that they belong to.
    """

    def __init__(self, leaves: Leaves) -> None:
        forms = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in leaves.tensors]
        self._leaves = leaves._replace(tensors=forms)
        self._devices = [x.device for x in leaves.tensors]
        self._sizes = [x.numel() * (2 if x.is_complex() else 1) for x in forms]
        dtypes = [x.dtype.to_real() for x in forms]
        finest = min(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
        self._dtype = working_dtype(finest)
        self.eps = max(torch.finfo(dtype).eps for dtype in dtypes)

    def vector(self, tensors: Tensors) -> Tensor:
        """The values of one tensor for each leaf, side by side. The result may be a view."""
        parts = [flat_and_real(x).to(self._devices[0], self._dtype) for x in tensors]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def tensors(self, vector: Tensor) -> list[Tensor]:
        """The opposite of `vector`, in the dtypes and on the devices of the leaves."""
        parts = vector.split_with_sizes(self._sizes) if len(self._sizes) > 1 else [vector]
        tensors = []
        for part, form, device in zip(parts, self._leaves.tensors, self._devices, strict=True):
            if form.is_complex():
                shaped = as_complex(part.reshape(*form.shape, 2))
            else:
                shaped = part.reshape(form.shape)
            tensors.append(shaped.to(device, form.dtype))
        return tensors

    def ravel(self, tree: Tree, what: str) -> Tensor:
        """The vector of a tree that a user's function has returned. `None` stands for zeros."""
        given = pair(self._leaves, tree, what)
        tensors = []
        for x, form, device in zip(given, self._leaves.tensors, self._devices, strict=True):
            tensors.append(torch.zeros_like(form, device=device) if x is None else x)
        return self.vector(tensors)

    def unravel(self, vector: Tensor) -> Tree:
        return self._leaves.tree(self.tensors(vector))

    def moved(self, tensors: Tensors, offset: Tensor) -> Tree:
        """The tree of these tensors plus a vector. Each leaf has memory of its own."""
        pairs = zip(tensors, self.tensors(offset), strict=True)
        return self._leaves.tree([x + change for x, change in pairs])


def flat_and_real(tensor: Tensor) -> Tensor:
    """A view of complex numbers as pairs has a backward pass that fails at an odd offset."""
    real = torch.stack([tensor.real, tensor.imag], -1) if tensor.is_complex() else tensor
    return real.reshape(-1)


def length_of(vector: Tensor) -> Tensor:
    """The Euclidean norm, also where the squares would overflow or vanish."""
    largest = vector.abs().max().clamp(min=torch.finfo(vector.dtype).tiny)
    length: Tensor = largest * (vector / largest).norm()
    return length
