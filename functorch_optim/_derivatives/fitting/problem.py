"""A loss over a tree, as a function of one vector of the trained weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._step.asking import one_number
from ..._step.updates import detach
from ..._trees.leaves import Leaves, leaves_of
from ..._trees.structure import Tree, flatten
from ..space import Space
from .bounds import box_of

Tensors = TypeVar("Tensors", bound=tuple[Any, ...])


class Point(NamedTuple):
    """What is known at some weights. Nothing in it has a derivative."""

    x: Tensor
    value: Tensor
    gradient: Tensor


def either(flag: Tensor, first: Tensors, second: Tensors) -> Tensors:
    """Of two named tuples of tensors, the first for each member whose flag is true."""
    chosen = [torch.where(flag, a, b) for a, b in zip(first, second, strict=True)]
    return type(first)(*chosen)


def is_finite(point: Point) -> Tensor:
    return point.value.isfinite() & point.gradient.isfinite().all()


class Problem:
    """`loss(params, *args)`, of which the leaves at the places `trained` may move within bounds."""

    def __init__(
        self,
        name: str,
        loss: Callable[..., Tensor],
        leaves: Leaves,
        trained: Sequence[int],
        args: Sequence[Any],
        bounds: Any,
    ) -> None:
        if not any(leaves.tensors[i].numel() for i in trained):
            raise ValueError(
                f"{name} has nothing to train: no leaf of params is an unfrozen float."
            )
        self.name = name
        self.loss = loss
        self.leaves = leaves
        self.args = args
        self.fixed_args = detach(args)
        self._fixed_leaves = detach(leaves.tensors)
        moving = leaves_of(leaves.subtree(self._fixed_leaves, frozenset(trained)))
        # A flat dict is sorted by its keys, so its order may differ from that of the leaves.
        places = {leaves.names[i]: i for i in trained}
        self._trained = [places[name] for name in moving.names]
        self.space = Space(moving)
        self.box = None
        if bounds is not None:
            self.box = box_of(name, bounds, leaves, self._trained, self.space)
        self._fixed_box = self.box and self.box.detached()
        self.start = self.within_bounds(self.space.vector(moving.tensors))

    def tree(self, x: Tensor, others: Sequence[Tensor | None] | None = None) -> Tree:
        """A tree like the params. The leaves that are not trained come from `others`."""
        tensors = list(self._fixed_leaves if others is None else others)
        for i, tensor in zip(self._trained, self.space.tensors(x), strict=True):
            tensors[i] = tensor
        return self.leaves.tree(tensors)

    def vector(self, params: Tree) -> Tensor:
        tensors = flatten(params).values
        return self.space.vector([tensors[i] for i in self._trained])

    def within_bounds(self, x: Tensor) -> Tensor:
        return x if self._fixed_box is None else x.clamp(*self._fixed_box)

    def nearest(self, x: Tensor) -> Tensor:
        """The closest weights that lie within the bounds, and that the leaves' dtypes can hold."""
        if self.space.eps > torch.finfo(x.dtype).eps:
            x = self.space.vector(self.space.tensors(x))
        return self.within_bounds(x)

    def is_held(self, point: Point) -> Tensor:
        if self._fixed_box is None:
            return torch.zeros_like(point.x, dtype=torch.bool)
        return self._fixed_box.holds_back(point.x, point.gradient)

    def free_gradient(self, point: Point) -> Tensor:
        """The gradient of the weights that no bound holds back. It is zero at a minimum."""
        if self._fixed_box is None:
            return point.gradient
        return torch.where(self.is_held(point), 0.0, point.gradient)

    def value(self, params: Tree, args: Sequence[Any]) -> Tensor:
        value: Tensor = one_number(self.loss(params, *args), f"{self.name}: the function's result")
        return value

    @torch.no_grad()
    def at(self, x: Tensor) -> Point:
        def value_at(x: Tensor) -> Tensor:
            return self.value(self.tree(x), self.fixed_args)

        gradient, value = torch.func.grad_and_value(value_at)(x)
        return Point(x, value.detach().to(x.device), gradient.detach())
