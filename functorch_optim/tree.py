"""Arithmetic on trees of tensors, with the names and arguments of `optax.tree`.

Leaves pair by name. A result has the containers of the first tree, and keeps its `None`s.
"""

import builtins
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._rule.numerics import promote
from ._step.updates import global_norm
from ._trees.leaves import leaves_of
from ._trees.mapping import Vectors, map_leaves, map_with_paths, selected
from ._trees.pairs import is_inexact
from ._trees.structure import SameTree, Tree, flatten, map_tensors

__all__ = [
    "add",
    "add_scale",
    "cast",
    "div",
    "full_like",
    "leaves",
    "map",
    "map_with_path",
    "mul",
    "norm",
    "ones_like",
    "random_like",
    "ravel",
    "scale",
    "size",
    "stack",
    "sub",
    "sum",
    "vdot",
    "where",
    "zeros_like",
]


def map(f: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """`f` of each leaf and of its namesakes in the other trees, like `jax.tree.map`.

    Args:
        f: A function of one leaf from each tree.
        tree: A tree of tensors, or of other values, such as the bools of a mask.
        *rest: Trees with the same names.

    Examples:
        >>> fo.tree.map(torch.maximum, {"w": torch.tensor([1, 4])}, {"w": torch.tensor([3, 2])})
        {'w': tensor([3, 4])}
    """
    return map_with_paths(lambda _, *row: f(*row), tree, *rest)


def map_with_path(f: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """Like `map`, but `f` first gets the leaf's path: the tuple of the keys that lead to it.

    Args:
        f: A function of a path, and of one leaf from each tree.
        tree: A tree.
        *rest: Trees with the same names.

    Examples:
        >>> params = {"head": {"weight": torch.ones(2), "bias": torch.ones(1)}}
        >>> fo.tree.map_with_path(lambda path, _: path[-1] != "bias", params)
        {'head': {'weight': True, 'bias': False}}
    """
    return map_with_paths(f, tree, *rest)


def leaves(tree: Tree) -> list[Any]:
    """The leaves of a tree, without its `None`s. As in JAX, a dict's come in the order of its keys.

    Args:
        tree: A tree.

    Examples:
        >>> fo.tree.leaves({"b": 2, "a": [1, None]})
        [1, 2]
    """
    return flatten(tree).values


def ravel(tree: SameTree) -> tuple[Tensor, Callable[[Tensor], SameTree]]:
    """All elements as one vector, and the function that turns such a vector back into a tree.

    It is JAX's `ravel_pytree`. If the leaves differ in dtype, the vector has the widest, and the
    function gives each leaf its dtype back.

    Args:
        tree: A tree of tensors.

    Examples:
        >>> vector, unravel = fo.tree.ravel({"a": torch.ones(2), "b": torch.tensor(3.0)})
        >>> unravel(2 * vector)
        {'a': tensor([2., 2.]), 'b': tensor(6.)}
    """
    leaves_of(tree, "The tree")
    vectors = Vectors(tree)
    is_mixed = len(vectors.dtypes) > 1
    return vectors.ravel(tree), functools.partial(vectors.unravel, in_own_dtypes=is_mixed)


def stack(trees: Sequence[SameTree], dim: int = 0) -> SameTree:
    """One tree whose leaves are the stacked leaves of several, as `vmap` takes an ensemble.

    Args:
        trees: Trees with the same names and shapes.
        dim: The place of the new axis.

    Examples:
        >>> fo.tree.stack([{"w": torch.zeros(2)}, {"w": torch.ones(2)}])["w"].shape
        torch.Size([2, 2])
    """
    if not isinstance(trees, list | tuple) or not trees:
        raise ValueError("stack takes a list of trees, with at least one.")
    stacked: SameTree = map_leaves(lambda *members: torch.stack(members, dim), *trees)
    return stacked


def add(tree_x: SameTree, tree_y: Tree, *other_trees: Tree) -> SameTree:
    """`x + y + ...`

    Args:
        tree_x: A tree.
        tree_y: A tree with the same names.
        *other_trees: More such trees.

    Examples:
        >>> fo.tree.add({"w": torch.ones(2)}, {"w": torch.ones(2)})
        {'w': tensor([2., 2.])}
    """
    total: SameTree = map_leaves(
        lambda x, *rest: builtins.sum(rest, x), tree_x, tree_y, *other_trees
    )
    return total


def sub(tree_x: SameTree, tree_y: Tree) -> SameTree:
    """`x - y`

    Args:
        tree_x: A tree.
        tree_y: A tree with the same names.
    """
    difference: SameTree = map_leaves(operator.sub, tree_x, tree_y)
    return difference


def mul(tree_x: SameTree, tree_y: Tree) -> SameTree:
    """`x * y`

    Args:
        tree_x: A tree.
        tree_y: A tree with the same names.
    """
    product: SameTree = map_leaves(operator.mul, tree_x, tree_y)
    return product


def div(tree_x: SameTree, tree_y: Tree) -> SameTree:
    """`x / y`

    Args:
        tree_x: A tree.
        tree_y: A tree with the same names.
    """
    quotient: SameTree = map_leaves(operator.truediv, tree_x, tree_y)
    return quotient


def scale(scalar: complex | Tensor, tree: SameTree) -> SameTree:
    """`scalar * x`

    Args:
        scalar: A number, or a 0-d tensor.
        tree: A tree.
    """
    return map_tensors(lambda x: scalar * x, tree)


def add_scale(tree_x: SameTree, scalar: complex | Tensor, tree_y: Tree) -> SameTree:
    """`x + scalar * y`

    Args:
        tree_x: A tree.
        scalar: A number, or a 0-d tensor.
        tree_y: A tree with the same names.
    """
    total: SameTree = map_leaves(lambda x, y: x + scalar * y, tree_x, tree_y)
    return total


def sum(tree: Tree) -> Tensor:
    """The sum of all elements. Floats are added in at least float32.

    Args:
        tree: A tree.

    Examples:
        >>> fo.tree.sum([torch.ones(2), {"b": torch.tensor(3.0)}])
        tensor(5.)
    """
    return _reduced(torch.add, [(promote(x) if is_inexact(x) else x).sum() for x in leaves(tree)])


def size(tree: Tree) -> int:
    """The number of all elements.

    Args:
        tree: A tree.
    """
    return builtins.sum([int(x.numel()) for x in flatten(tree).values])


def vdot(tree_x: Tree, tree_y: Tree) -> Tensor:
    """The sum of `conj(x) * y` over all elements, in at least float32.

    Args:
        tree_x: A tree.
        tree_y: A tree with the same names.

    Examples:
        >>> fo.tree.vdot([torch.ones(2), torch.ones(())], [torch.ones(2), torch.tensor(3.0)])
        tensor(5.)
    """
    terms = map_leaves(lambda x, y: (promote(x).conj() * y).sum(), tree_x, tree_y)
    return _reduced(torch.add, flatten(terms).values)


def norm(tree: Tree, ord: float | str | None = None, squared: bool = False) -> Tensor:
    """A norm of all elements together, in at least float32.

    Args:
        tree: A tree.
        ord: 1, 2 or `"inf"`. `None` is 2.
        squared: Whether to return the square.

    Examples:
        >>> fo.tree.norm({"a": torch.tensor([3.0]), "b": torch.tensor(-4.0)}, 1)
        tensor(7.)
    """
    if ord is None or ord == 2:
        return vdot(tree, tree).real if squared else global_norm(tree)
    sizes = [promote(x).abs() for x in flatten(tree).values if x.numel()]
    if ord == 1:
        value = _reduced(torch.add, [x.sum() for x in sizes])
    elif ord in (math.inf, "inf", "infinity"):
        value = _reduced(torch.maximum, [x.max() for x in sizes])
    else:
        raise ValueError(f"norm: ord must be 1, 2 or 'inf', but is {ord!r}.")
    return value.square() if squared else value


def _reduced(combine: Callable[[Tensor, Tensor], Tensor], terms: list[Tensor]) -> Tensor:
    together = [term.to(terms[0].device) for term in terms]
    return functools.reduce(combine, together) if terms else torch.zeros(())


def zeros_like(tree: SameTree, dtype: torch.dtype | None = None) -> SameTree:
    """Zeros in the shapes of a tree.

    Args:
        tree: A tree.
        dtype: By default, each leaf's own.
    """
    return map_tensors(lambda x: torch.zeros_like(x, dtype=dtype), tree)


def ones_like(tree: SameTree, dtype: torch.dtype | None = None) -> SameTree:
    """Ones in the shapes of a tree.

    Args:
        tree: A tree.
        dtype: By default, each leaf's own.
    """
    return full_like(tree, 1, dtype)


def full_like(
    tree: SameTree, fill_value: complex | Tensor, dtype: torch.dtype | None = None
) -> SameTree:
    """One value in the shapes of a tree.

    Args:
        tree: A tree.
        fill_value: A number, or a 0-d tensor, which a derivative then reaches.
        dtype: By default, each leaf's own.
    """
    if not isinstance(fill_value, Tensor):
        return map_tensors(lambda x: torch.full_like(x, fill_value, dtype=dtype), tree)
    return map_tensors(lambda x: x + fill_value.to(x), zeros_like(tree, dtype))


def random_like(
    rng_key: torch.Generator | None,
    target_tree: SameTree,
    sampler: Callable[..., Tensor] = torch.randn,
    dtype: torch.dtype | None = None,
) -> SameTree:
    """Random values in the shapes of a tree.

    Args:
        rng_key: The generator, which the draws advance. `None` takes torch's global one.
        target_tree: A tree.
        sampler: A function with the call of `torch.randn`, such as `torch.rand`.
        dtype: By default, each leaf's own.

    Examples:
        >>> fo.tree.random_like(torch.Generator().manual_seed(0), [torch.zeros(2, 3)])[0].shape
        torch.Size([2, 3])
    """

    def drawn(x: Tensor) -> Tensor:
        device = x.device if rng_key is None else rng_key.device
        values = sampler(x.shape, generator=rng_key, dtype=dtype or x.dtype, device=device)
        return values.to(x.device)

    return map_tensors(drawn, target_tree)


def where(condition: bool | Tensor, tree_x: SameTree, tree_y: Tree) -> SameTree:
    """`x` if the condition holds, or else `y`. It does not branch, so it works under `vmap`.

    Args:
        condition: A bool, or a 0-d tensor.
        tree_x: A tree.
        tree_y: A tree with the same names.
    """
    chosen: SameTree = selected(condition, tree_x, tree_y)
    return chosen


def cast(tree: SameTree, dtype: torch.dtype | None) -> SameTree:
    """Every tensor in one dtype, integers too.

    Args:
        tree: A tree.
        dtype: `None` changes nothing.
    """
    return tree if dtype is None else map_tensors(lambda x: x.to(dtype), tree)
