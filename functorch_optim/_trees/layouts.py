"""Keeping the strides of state, which the compiler and `while_loop` take for part of a type."""

from torch import Tensor

from .structure import Tree, flatten


def with_strides_of(old: Tensor, new: Tensor) -> Tensor:
    """`new`, with its axes in the same order in memory as those of `old`."""
    if new.ndim < 2 or new.stride() == old.stride() or new.shape != old.shape:
        return new
    strides = old.stride()
    order: list[int] = []
    for axis in range(old.ndim):  # Dynamo cannot sort by a symbolic stride.
        order.insert(len([a for a in order if strides[a] >= strides[axis]]), axis)
    return new.permute(order).contiguous().permute([order.index(a) for a in range(old.ndim)])


def with_old_strides(old: Tree, new: Tree) -> Tree:
    """The same for two trees of one structure."""
    flat = flatten(new)
    return flat.structure.unflatten(
        [
            with_strides_of(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else b
            for a, b in zip(flatten(old).values, flat.values, strict=True)
        ]
    )
