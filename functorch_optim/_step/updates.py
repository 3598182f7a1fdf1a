"""Arithmetic on whole trees: applying updates, norms, and cutting histories."""

import torch
from torch import Tensor

from .._compat.torch_private import nonstrict_trace
from .._rule.numerics import promote, safe_sqrt
from .._trees.leaves import leaves_of, pair
from .._trees.pairs import as_pairs
from .._trees.sparse import stored_values
from .._trees.structure import SameTree, Tree, flatten, is_plain_tree, map_tensors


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
    # In one call of the graph, this code leaves Dynamo no guards to check at each step.
    is_one_call = torch.compiler.is_compiling() and is_plain_tree(params) and is_plain_tree(updates)
    return _applied_in_one_call(params, updates) if is_one_call else _applied(params, updates)


def _applied(params: SameTree, updates: Tree) -> SameTree:
    leaves = leaves_of(params)
    paired = zip(leaves.tensors, pair(leaves, updates, "updates"), strict=True)
    kept = torch.clone if torch.compiler.is_compiling() else lambda w: w  # for `while_loop`
    moved: SameTree = leaves.tree([kept(w) if u is None else add_update(w, u) for w, u in paired])
    return moved


_applied_in_one_call = nonstrict_trace(_applied)


def add_update(param: Tensor, update: Tensor) -> Tensor:
    moved = param + update
    return moved if moved.dtype is param.dtype else moved.to(param.dtype)


def global_norm(tree: Tree) -> Tensor:
    """The Euclidean norm of all the values in a tree: gradients, weights or moments.

    `sqrt(sum(|x|^2))`, in at least float32, with a finite derivative at 0.

    Args:
        tree: A tree of tensors. A `None` counts as nothing.

    Examples:
        >>> fo.global_norm({"a": torch.tensor([3.0]), "b": [torch.tensor(4.0), None]})
        tensor(5.)
    """
    values = [stored_values(as_pairs(x)) for x in flatten(tree).values]
    if not values:
        return torch.zeros(())
    squares = [promote(x).square().sum().to(values[0].device) for x in values]
    return safe_sqrt(torch.stack(squares).sum())


def detach(tree: SameTree) -> SameTree:
    """Cut every tensor of a tree from its autograd history.

    Use it on `dict(model.named_parameters())` before a functional loop, which otherwise keeps
    every step's graph alive, and on `(params, state)` to truncate an unrolled loop.
    The result shares memory with the argument.

    Args:
        tree: Any tree. Leaves that are not tensors stay as they are.

    Examples:
        >>> fo.detach({"w": torch.ones(1, requires_grad=True)})
        {'w': tensor([1.])}
    """
    return map_tensors(lambda tensor: tensor.detach(), tree)
