"""Limiting the size of gradients."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._core.fields import Bound
from .._core.formula import LeafState, Scalars, Stepped
from .._core.numerics import safe_sqrt
from .._core.transformation import Rule


@dataclass(frozen=True)
class clip_by_global_norm(Rule):
    """Scale all gradients so that their joint norm is at most `max_norm`.

    `g * min(1, max_norm / (|g| + 1e-6))`, as in torch's `clip_grad_norm_`. `fo.metrics` reports
    the norm before clipping as `grad_norm`.

    Args:
        max_norm: The bound. With infinity, the norm is only measured.

    Example:
        >>> tx, grads = fo.clip_by_global_norm(1.0), torch.tensor([3.0, 4.0])
        >>> tx.update(grads, tx.init(grads))[0]
        tensor([0.6000, 0.8000])
    """

    max_norm: Bound

    sums = ("squares",)
    tree_scalars = {"grad_norm": 0.0}
    metrics = ("grad_norm",)

    def measure(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> tuple[Tensor]:
        return (grad * grad,)

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        norm = safe_sqrt(s.squares)
        return {"grad_norm": norm, "factor": (s.max_norm / (norm + 1e-6)).clamp(max=1.0)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad * s.factor, {}


@dataclass(frozen=True)
class clip(Rule):
    """Clip each value to `[-max_delta, max_delta]`.

    Args:
        max_delta: The bound.

    Example:
        >>> tx, grads = fo.clip(1.0), torch.tensor([-3.0, 0.5])
        >>> tx.update(grads, tx.init(grads))[0]
        tensor([-1.0000,  0.5000])
    """

    max_delta: Bound

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return torch.clamp(grad, -s.max_delta, s.max_delta), {}
