"""Taking apart and rebuilding every tree that optree or `torch.func` takes.

optree does the work, except for the containers that it does not know (those registered with torch)
or whose children it only numbers (namedtuples). Under `torch.compile` there is a third kind:
Dynamo cannot trace optree through a dict without tensors, such as a mask.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import optree
import torch
from torch import Tensor

from .._compat.torch_private import close_container, is_registered_container, open_container

Tree: TypeAlias = Any
SameTree = TypeVar("SameTree")
Path: TypeAlias = tuple[Any, ...]


class _Container(NamedTuple):
    """A container that optree took for a leaf, and how to rebuild it."""

    kind: Any
    context: Any
    length: int  # of its own children, without the dataclass fields that hold `None`
    children: "Structure"


class Structure(NamedTuple):
    """A tree's containers without its leaves. `flatten` makes it."""

    spec: Any
    containers: dict[int, _Container]  # by their place among optree's leaves
    size: int

    def unflatten(self, values: Sequence[Any]) -> Tree:
        if not self.containers:
            return optree.tree_unflatten(self.spec, values)
        outer, start = [], 0
        for place in range(self.spec.num_leaves):
            if place in self.containers:
                kind, context, length, children = self.containers[place]
                items = children.unflatten(values[start : start + children.size])[:length]
                outer.append(_closed(kind, items, context))
                start += children.size
            else:
                outer.append(values[start])
                start += 1
        return optree.tree_unflatten(self.spec, outer)

    def leaves_in(self, tree: Tree) -> list[Any] | None:
        """What another tree holds in the places of this one's leaves, if it has its containers."""
        if self.containers:
            flat = flatten(tree)
            return flat.values if flat.structure == self else None
        try:
            return self.spec.flatten_up_to(tree)  # type: ignore[no-any-return]
        except ValueError:
            return None


class Flat(NamedTuple):
    """A tree's leaves, with the way to each."""

    values: list[Any]
    paths: list[Path]
    numbered_paths: list[Path]  # with a namedtuple's fields by position
    structure: Structure


def _is_namedtuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _holds_no_tensor(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return all([_holds_no_tensor(item) for item in items])
    return not isinstance(value, Tensor)


def _is_opened_here_when_tracing(value: Any) -> bool:
    return _is_namedtuple(value) or (isinstance(value, dict) and _holds_no_tensor(value))


def _is_dicts_of_tensors(tree: Tree) -> bool:
    if type(tree) is not dict:
        return False
    kinds = set(map(type, tree.values())) - {Tensor, torch.nn.Parameter}
    inner = (value for value in tree.values() if type(value) is dict)
    return not kinds or (kinds == {dict} and all(map(_is_dicts_of_tensors, inner)))


def flatten(tree: Tree, none_is_leaf: bool = False) -> Flat:
    ours = _is_opened_here_when_tracing if torch.compiler.is_compiling() else _is_namedtuple
    if ours is _is_namedtuple and _is_dicts_of_tensors(tree):  # The usual tree needs no callback.
        paths, values, spec = optree.tree_flatten_with_path(tree, none_is_leaf=none_is_leaf)
        return Flat(values, paths, paths, Structure(spec, {}, len(values)))
    paths, values, spec = optree.tree_flatten_with_path(tree, ours, none_is_leaf=none_is_leaf)
    closed = {
        place
        for place, value in enumerate(values)
        if not isinstance(value, Tensor) and (ours(value) or is_registered_container(value))
    }
    if not closed:
        return Flat(values, paths, paths, Structure(spec, {}, len(values)))
    leaves, named, numbered, containers = [], [], [], {}
    for place, (path, value) in enumerate(zip(paths, values, strict=True)):
        if place in closed:
            keys, children, context = _opened(value)
            empty = _empty_fields(value, keys)
            inner = flatten([*children, *[None] * len(empty)], none_is_leaf)
            keys = [*keys, *empty]
            numbers = list(range(len(keys))) if _is_namedtuple(value) else keys
            leaves += inner.values
            named += [(*path, keys[p[0]], *p[1:]) for p in inner.paths]
            numbered += [(*path, numbers[p[0]], *p[1:]) for p in inner.numbered_paths]
            containers[place] = _Container(type(value), context, len(children), inner.structure)
        else:
            leaves.append(value)
            named.append(path)
            numbered.append(path)
    return Flat(leaves, named, numbered, Structure(spec, containers, len(leaves)))


def _opened(value: Any) -> tuple[list[Any], list[Any], Any]:
    if _is_namedtuple(value):
        return list(value._fields), list(value), None
    if type(value) is dict:
        keys = sorted(value, key=str)
        return keys, [value[key] for key in keys], keys
    return open_container(value)


def _closed(kind: Any, children: list[Any], context: Any) -> Any:
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return kind(*children)
    return close_container(kind, children, context)


def _empty_fields(value: Any, keys: Sequence[Any]) -> list[str]:
    """torch leaves out a dataclass's `None`s, but among gradients each stands for a leaf."""
    names = [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return [name for name in names if name not in keys and getattr(value, name, 0) is None]


def map_tensors(function: Callable[[Tensor], Any], tree: SameTree) -> SameTree:
    """The tree with `function` applied to each of its tensors. Other leaves stay as they are."""
    flat = flatten(tree)
    values = [function(x) if isinstance(x, Tensor) else x for x in flat.values]
    mapped: SameTree = flat.structure.unflatten(values)
    return mapped


def is_tree(value: Any) -> bool:
    if isinstance(value, float):  # It is the usual hyperparameter, and `Mapping` is slow to ask.
        return False
    return isinstance(value, (Mapping, list, tuple)) or is_registered_container(value)


def is_plain_tree(tree: Tree) -> bool:
    """Whether torch's own trees take this one apart as ours do, and it holds only tensors."""
    if type(tree) is dict:
        return all([is_plain_tree(child) for child in tree.values()])
    if type(tree) in (list, tuple):
        return all([is_plain_tree(child) for child in tree])
    return tree is None or type(tree) in (Tensor, torch.nn.Parameter)


def are_equal(first: Any, second: Any) -> bool:
    """`==` for the values of options, which may hold tensors, also inside lists and dicts."""
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and first.equal(second.to(first.device))
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    equal = first == second
    return bool(equal.all() if hasattr(equal, "all") else equal)
