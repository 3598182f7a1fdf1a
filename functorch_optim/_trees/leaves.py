"""Trees as lists of named leaves. Leaves pair by name, never by their order."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .messages import difference
from .names import Layers
from .structure import Flat, Path, Structure, Tree, flatten

Members: TypeAlias = frozenset[int]  # some leaves, by their places


class Leaves(NamedTuple):
    """The parameters that a chain is laid over."""

    names: tuple[str, ...]
    tensors: list[Tensor]
    # Each leaf's names: several for a tied weight, none where a caller gave no name.
    aliases: tuple[tuple[str, ...], ...]
    structure: Structure | None = None
    # If the tree has namedtuples: the names with their fields by position, which count as well.
    numbered: tuple[str, ...] = ()
    partial: bool = False  # only some of the model's leaves, so a pattern may match none
    # If the model is known: it gives the names of the embeddings' and convolutions' parameters.
    layers: Callable[[], Layers] | None = None

    def tree(self, values: Sequence[Any]) -> Tree:
        """One value a leaf, in the caller's own containers where they are known."""
        if self.structure is None:
            return dict(zip(self.names, values, strict=True))
        return self.structure.unflatten(values)

    def subtree(self, values: Sequence[Any], members: Members) -> Tree:
        """The whole tree if every leaf is a member, or else a flat dict of the members."""
        if len(members) == len(self.names):
            return self.tree(values)
        return {self.names[i]: values[i] for i in sorted(members)}

    def of_members(
        self, like: Sequence[Tensor], members: Members, tree: Tree, what: str
    ) -> list[Tensor | None]:
        """The opposite of `subtree`, with `None` for the other leaves. `like` has the shapes."""
        if len(members) == len(self.names):
            return pair(self._replace(tensors=list(like)), tree, what)
        own = sorted(members)
        names = tuple([self.names[i] for i in own])
        numbered = tuple([self.numbered[i] for i in own]) if self.numbered else ()
        given = Leaves(names, [like[i] for i in own], (), None, numbered)
        found = dict(zip(own, pair(given, tree, what), strict=True))
        return [found.get(i) for i in range(len(self.names))]

    @property
    def has_dtensors(self) -> bool:
        return any([is_dtensor(tensor) for tensor in self.tensors])

    def everyone(self) -> Members:
        return frozenset(range(len(self.names)))

    def all_names(self) -> tuple[tuple[str, ...], ...]:
        """For each leaf, every name by which a pattern may find it."""
        if not self.numbered:
            return self.aliases
        return tuple([(*own, n) for own, n in zip(self.aliases, self.numbered, strict=True)])

    def pure_order(self) -> list[int]:
        """The order in which the pure update visits these leaves. It sorts a dict by key."""
        if self.structure is None and all(self.aliases):
            return sorted(range(len(self.names)), key=self.names.__getitem__)
        return list(range(len(self.names)))


def _names(paths: Sequence[Path], what: str) -> tuple[str, ...]:
    names = [
        str(path[0]) if len(path) == 1 else ".".join([str(entry) for entry in path])
        for path in paths
    ]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"Two leaves of {what} are both named {twice!r}. Rename one of the keys.")
    return tuple(names)


def by_name(tree: Tree, what: str) -> dict[str, Any]:
    """A tree's leaves, `None` included, under their dotted paths."""
    flat = flatten(tree, none_is_leaf=True)
    return dict(zip(_names(flat.paths, what), flat.values, strict=True))


def leaves_of(params: Tree, what: str = "params", are_grads: bool = False) -> Leaves:
    """Among gradients, a leaf may be sparse or `None`."""
    leaves = named_leaves(flatten(params, none_is_leaf=are_grads), what)
    for name, tensor in zip(leaves.names, leaves.tensors, strict=True):
        if tensor is not None:
            check_tensor(name, tensor, what, are_grads)
    return leaves


def named_leaves(flat: Flat, what: str) -> Leaves:
    """Leaves of any kind, such as the bools of a mask."""
    names = _names(flat.paths, what)
    numbered = _names(flat.numbered_paths, what) if flat.structure.containers else ()
    return Leaves(names, flat.values, tuple([(name,) for name in names]), flat.structure, numbered)


def check_tensor(name: str, leaf: Any, what: str, may_be_sparse: bool = False) -> None:
    if not isinstance(leaf, Tensor):
        kind = type(leaf).__name__
        fix = "For a module, pass fo.detach(dict(model.named_parameters()))."
        if dataclasses.is_dataclass(leaf):
            fix = f"Register that dataclass with torch.export.register_dataclass({kind})."
        raise ValueError(f"{what} must be a tree of tensors, but holds a {kind} at {name!r}. {fix}")
    if leaf.layout is not torch.strided and not (may_be_sparse and leaf.is_sparse):
        raise ValueError(
            f"{what} holds a sparse tensor at {name!r}. Only a gradient may be sparse, and only in "
            "the layout sparse_coo. Call .to_dense()."
        )
    if leaf.dtype is torch.complex32:
        raise ValueError(f"{what} holds a complex32 tensor at {name!r}. Cast it to complex64.")


def is_dtensor(tensor: Tensor) -> bool:
    if type(tensor) in (Tensor, torch.nn.Parameter):
        return False
    # Nobody holds a DTensor without having imported it, and the import takes a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def pair(leaves: Leaves, tree: Tree, what: str) -> list[Tensor | None]:
    """The leaves of `tree` in the order of `leaves`, once names and shapes are seen to match."""
    paired = _in_the_same_containers(leaves, tree) or matched(
        leaves, tree, what, whole_subtrees=False
    )
    for name, param, leaf in zip(leaves.names, leaves.tensors, paired, strict=True):
        if leaf is not None:
            check_tensor(name, leaf, what, may_be_sparse=True)
            if leaf.dtype is not param.dtype and leaf.is_complex() != param.is_complex():
                raise ValueError(
                    f"At {name!r}, {what} is {leaf.dtype} but the parameter is {param.dtype}. "
                    "Both must be complex, or neither."
                )
            if leaf.shape != param.shape:
                raise ValueError(
                    f"At {name!r}, {what} has shape {tuple(leaf.shape)} but the parameter has "
                    f"shape {tuple(param.shape)}. They must be equal."
                )
    return paired


def _in_the_same_containers(leaves: Leaves, tree: Tree) -> list[Any] | None:
    """The usual case, which needs no paths."""
    if torch.compiler.is_compiling():
        return None
    if leaves.structure is not None:
        found = leaves.structure.leaves_in(tree)
    else:
        is_alike = type(tree) is dict and len(tree) == len(leaves.names)
        found = list(map(tree.get, leaves.names)) if is_alike else None
    return found if found and all([isinstance(leaf, Tensor) for leaf in found]) else None


def spread(leaves: Leaves, tree: Tree, what: str) -> list[Any]:
    """One value a leaf, from a tree like the params. A value may stand for a whole subtree."""
    if leaves.partial:
        raise ValueError(f"{what} is a tree, and needs all of the parameters.")
    return matched(leaves, tree, what, whole_subtrees=True)


def matched(leaves: Leaves, tree: Tree, what: str, whole_subtrees: bool) -> list[Any]:
    flat = flatten(tree, none_is_leaf=True)
    spare = [alias for own in leaves.aliases for alias in own] if whole_subtrees else None
    values, problem = _look_up(leaves.names, flat, flat.paths, spare, what)
    if problem and (leaves.numbered or flat.structure.containers):
        numbered = leaves.numbered or leaves.names
        values, still = _look_up(numbered, flat, flat.numbered_paths, spare, what)
        problem = problem if still else ""
    if problem:
        hint = "" if whole_subtrees else ", with None for a leaf that has no gradient"
        raise ValueError(
            f"The trees of {what} and params do not match: {problem}. "
            f"Give both the same keys{hint}."
        )
    return values


def _look_up(
    names: Sequence[str], flat: Flat, paths: Sequence[Path], spare: Sequence[str] | None, what: str
) -> tuple[list[Any], str]:
    """The value for each name, and what does not match.

    With `spare`, the keys that may stay unused, a name also takes the value of its prefix.
    """
    named = dict(zip(_names(paths, what), flat.values, strict=True))
    keys = names if spare is None else [_longest_prefix(name, named) for name in names]
    missing = [name for name, key in zip(names, keys, strict=True) if key not in named]
    known = {*keys, *(spare or ())}
    extra = [key for key, value in named.items() if key not in known and value is not None]
    if missing or extra:
        return [], difference(missing, extra, what)
    return [named[key] for key in keys], ""


def _longest_prefix(name: str, named: dict[str, Any]) -> str:
    while name and name not in named:
        name = name.rpartition(".")[0]
    return name
