"""Trees as lists of named leaves. Leaves pair by name, never by position."""

import difflib
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import optree
import torch
from torch import Tensor

from .numerics import promote, safe_sqrt

Tree: TypeAlias = Any
SameTree = TypeVar("SameTree")


class Leaves(NamedTuple):
    """The parameters that a chain is laid over."""

    names: tuple[str, ...]
    tensors: list[Tensor]
    # Each leaf's names: several for a tied weight, none where a caller gave no name.
    aliases: tuple[tuple[str, ...], ...]
    spec: Any = None

    def tree(self, values: Sequence[Any]) -> Tree:
        """One value a leaf, in the caller's own containers where they are known."""
        if self.spec is None:
            return dict(zip(self.names, values, strict=True))
        return optree.tree_unflatten(self.spec, values)

    def subtree(self, values: Sequence[Any], members: Sequence[bool]) -> Tree:
        """The whole tree if every leaf is a member, or else a flat dict of the members."""
        if all(members):
            return self.tree(values)
        return {self.names[i]: values[i] for i, member in enumerate(members) if member}


def dotted(path: Iterable[Any]) -> str:
    return ".".join([str(entry) for entry in path])


def by_name(tree: Tree, what: str) -> dict[str, Any]:
    """A tree's leaves, `None` included, under their dotted paths."""
    paths, values, _ = optree.tree_flatten_with_path(tree, none_is_leaf=True)
    return dict(zip(_unique_names(paths, what), values, strict=True))


def _unique_names(paths: Sequence[Iterable[Any]], what: str) -> tuple[str, ...]:
    names = [dotted(path) for path in paths]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"Two leaves of {what} are both named {twice!r}. Rename one of the keys.")
    return tuple(names)


def leaves_of(params: Tree, what: str = "params", none_is_leaf: bool = False) -> Leaves:
    paths, tensors, spec = optree.tree_flatten_with_path(params, none_is_leaf=none_is_leaf)
    names = _unique_names(paths, what)
    for name, tensor in zip(names, tensors, strict=True):
        if tensor is not None:
            check_tensor(name, tensor, what)
    return Leaves(names, tensors, tuple([(name,) for name in names]), spec)


def check_tensor(name: str, leaf: Any, what: str) -> None:
    if not isinstance(leaf, Tensor):
        raise ValueError(
            f"{what} must be a tree of tensors, but holds a {type(leaf).__name__} at {name!r}. "
            "For a module, pass fo.detach(dict(model.named_parameters()))."
        )
    if leaf.layout != torch.strided:
        raise ValueError(
            f"{what} holds a sparse tensor at {name!r}, and only dense ones are supported. "
            "Build the embedding with sparse=False, or call .to_dense()."
        )
    if leaf.is_complex():
        raise ValueError(
            f"{what} holds a complex tensor at {name!r}, and only real ones are supported. "
            "Store it as torch.view_as_real(...)."
        )


def is_dtensor(tensor: Tensor) -> bool:
    if type(tensor) in (Tensor, torch.nn.Parameter):
        return False
    # Nobody holds a DTensor without having imported it, and the import takes a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def refuse_sharded(leaves: Leaves) -> None:
    for name, tensor in zip(leaves.names, leaves.tensors, strict=True):
        if is_dtensor(tensor):
            raise ValueError(
                f"{name!r} is a DTensor, and the pure update makes no collectives. "
                "Use fo.make_step or fo.Optimizer for a sharded model."
            )


def pair(leaves: Leaves, tree: Tree, what: str) -> list[Tensor | None]:
    """The leaves of `tree` in the order of `leaves`, once names and shapes are seen to match."""
    named = by_name(tree, what)
    missing = [name for name in leaves.names if name not in named]
    paired = [named.pop(name, None) for name in leaves.names]
    extra = [name for name, value in named.items() if value is not None]
    if missing or extra:
        raise ValueError(
            f"The trees of {what} and params do not match: {difference(missing, extra, what)}. "
            "Give both the same keys, with None for a leaf that has no gradient."
        )
    for name, param, leaf in zip(leaves.names, leaves.tensors, paired, strict=True):
        if leaf is not None:
            check_tensor(name, leaf, what)
            if leaf.shape != param.shape:
                raise ValueError(
                    f"At {name!r}, {what} has shape {tuple(leaf.shape)} but the parameter has "
                    f"shape {tuple(param.shape)}. They must be equal."
                )
    return paired


def listing(names: Sequence[str], most: int = 4) -> str:
    shown = ", ".join([repr(name) for name in names[:most]])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def difference(missing: Sequence[str], extra: Sequence[str], what: str) -> str:
    lacks = [f"lacks {listing(missing)}"] if missing else []
    adds = [f"has the unknown {listing(extra)}"] if extra else []
    return f"{what} {' and '.join(lacks + adds)}"


def nearest(word: str, candidates: Iterable[str], most: int = 1) -> list[str]:
    """The candidates most like `word`, whatever their letter case."""
    folded = {candidate.lower(): candidate for candidate in candidates}
    ranked = difflib.get_close_matches(word.lower(), folded, max(len(folded), 1), cutoff=0)
    ranked.sort(key=lambda candidate: word.lower() not in candidate)  # an abbreviation comes first
    return [folded[hit] for hit in ranked[:most]]


def spread(leaves: Leaves, tree: Tree, what: str) -> list[Any]:
    """One value a leaf, from a tree like the params. A value may stand for a whole subtree."""
    named = by_name(tree, what)
    keys = []
    for name in leaves.names:
        key = name
        while key and key not in named:
            key = key.rpartition(".")[0]
        keys.append(key)
    known = set(keys) | {alias for aliases in leaves.aliases for alias in aliases}
    missing = [name for name, key in zip(leaves.names, keys, strict=True) if key not in named]
    extra = [key for key in named if key not in known]
    if missing or extra:
        raise ValueError(
            f"The trees of {what} and params do not match: {difference(missing, extra, what)}. "
            "Give both the same keys."
        )
    return [named[key] for key in keys]


def apply_updates(params: SameTree, updates: Tree) -> SameTree:
    """Add updates to parameters, and return the new parameters.

    `w + u`, computed in the wider of the two dtypes and rounded once to the parameter's.

    Args:
        params: A tree of tensors.
        updates: A tree with the same names. `None` leaves its parameter as it is.

    Examples:
        >>> fo.apply_updates({"w": torch.ones(2)}, {"w": torch.tensor([-1.0, 1.0])})
        {'w': tensor([0., 2.])}
    """
    leaves = leaves_of(params)
    paired = zip(leaves.tensors, pair(leaves, updates, "updates"), strict=True)
    moved: SameTree = leaves.tree([w if u is None else add_update(w, u) for w, u in paired])
    return moved


def add_update(param: Tensor, update: Tensor) -> Tensor:
    moved = param + update
    return moved if moved.dtype == param.dtype else moved.to(param.dtype)


def global_norm(tree: Tree) -> Tensor:
    """The Euclidean norm of all the values in a tree: gradients, weights or moments.

    `sqrt(sum(|x|^2))`, in at least float32, with a finite derivative at 0.

    Examples:
        >>> fo.global_norm({"a": torch.tensor([3.0]), "b": [torch.tensor(4.0), None]})
        tensor(5.)
    """
    values = [x.abs() if x.is_complex() else x for x in optree.tree_leaves(tree)]
    if not values:
        return torch.zeros(())
    squares = [promote(x).square().sum().to(values[0].device) for x in values]
    return safe_sqrt(torch.stack(squares).sum())


def detach(tree: SameTree) -> SameTree:
    """Cut every tensor of a tree from its autograd history.

    Use it on `dict(model.named_parameters())` before a functional loop, which otherwise keeps
    every step's graph alive, and on `(params, state)` to truncate an unrolled loop.
    The result shares memory with the argument.

    Examples:
        >>> fo.detach({"w": torch.ones(1, requires_grad=True)})
        {'w': tensor([1.])}
    """
    source: Tree = tree
    cut: Tree = optree.tree_map(lambda x: x.detach() if isinstance(x, Tensor) else x, source)
    return cut  # type: ignore[no-any-return]
