"""Computing with several trees at once, and with a tree as one vector."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .leaves import Leaves, leaves_of, matched, named_leaves
from .structure import Tree, flatten


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """`function` of each tensor and its namesakes in the others. A `None` in `tree` stays."""
    leaves = leaves_of(tree, "The tree", are_grads=True)
    return _mapped(lambda _, *row: function(*row), leaves, leaves.names, others)


def map_with_paths(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """The same for leaves of any kind. `function` gets each leaf's path first."""
    flat = flatten(tree, none_is_leaf=True)
    return _mapped(function, named_leaves(flat, "The tree"), flat.paths, others)


def _mapped(
    function: Callable[..., Any], leaves: Leaves, keys: Sequence[Any], others: Sequence[Tree]
) -> Tree:
    columns = [_namesakes(leaves, other) for other in others]
    results = []
    for key, leaf, *namesakes in zip(keys, leaves.tensors, *columns, strict=True):
        results.append(None if leaf is None else function(key, leaf, *namesakes))
    return leaves.tree(results)


def selected(condition: bool | Tensor, if_so: Tree, if_not: Tree) -> Tree:
    flag = torch.as_tensor(condition)
    return map_leaves(lambda x, y: torch.where(flag.to(x.device), x, y), if_so, if_not)


def _namesakes(leaves: Leaves, other: Tree) -> list[Any]:
    values = matched(leaves, other, "a later argument", whole_subtrees=False)
    for name, own, value in zip(leaves.names, leaves.tensors, values, strict=True):
        if own is not None and value is None:
            raise ValueError(f"The other tree has None at {name!r}, where the first has a tensor.")
    return values


class Vectors:
    """Turns trees like a given one into single vectors, and back."""

    def __init__(self, like: Tree) -> None:
        flat = flatten(like)
        self._structure, self._leaves = flat.structure, flat.values
        self._sizes = [x.numel() for x in flat.values]
        self.dtypes = {x.dtype for x in flat.values}
        self._devices = list(dict.fromkeys([x.device for x in flat.values]))

    def ravel(self, tree: Tree, lead: int = 0) -> Tensor:
        """All elements side by side, in the widest dtype. Each leaf's first `lead` axes stay."""
        leaves = None if torch.compiler.is_compiling() else self._structure.leaves_in(tree)
        leaves = flatten(tree).values if leaves is None else leaves
        parts = [x.flatten(lead) if x.ndim > lead else x[..., None] for x in leaves]
        if self._devices[1:]:
            parts = [x.to(self._devices[0]) for x in parts]
        return torch.cat(parts, -1) if parts else torch.zeros(0)

    def unravel(self, vector: Tensor, in_own_dtypes: bool = False) -> Tree:
        """The opposite. The vector's leading axes stay, and by default so does its dtype."""
        lead = vector.shape[:-1]
        parts = vector.split_with_sizes(self._sizes, -1) if self._sizes else ()
        pairs = list(zip(parts, self._leaves, strict=True))
        if (in_own_dtypes and self.dtypes != {vector.dtype}) or self._devices[1:]:
            pairs = [(p.to(x.device, (x if in_own_dtypes else p).dtype), x) for p, x in pairs]
        shaped = [p if x.ndim == 1 else p.reshape(lead + x.shape) for p, x in pairs]
        return self._structure.unflatten(shaped)
