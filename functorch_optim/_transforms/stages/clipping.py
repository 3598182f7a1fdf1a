"""Limiting the size of gradients."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._rule.fields import Bound, NonNegative, Positive, Traits
from ..._rule.numerics import safe_divide, safe_sqrt
from ..._rule.promise import traceable
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._trees.selectors import Mask


@traceable
@dataclass(frozen=True)
class clip_by_global_norm(Rule):
    """Scale all gradients so that their joint norm is at most `max_norm`.

    `g * min(1, max_norm / (|g| + 1e-6))`, as in torch's `clip_grad_norm_`. `fo.metrics` reports
    the norm before clipping as `grad_norm`.

    Args:
        max_norm: The bound. With infinity, the norm is only measured.

    Examples:
        >>> tx, grads = fo.clip_by_global_norm(1.0), torch.tensor([3.0, 4.0])
        >>> tx.update(grads, tx.init(grads))[0]
        tensor([0.6000, 0.8000])
    """

    max_norm: Bound

    on_sparse = "rows"
    sums = ("squares",)
    tree_scalars = {"grad_norm": 0.0}
    metrics = ("grad_norm",)
    reports_skipped = True

    def measure(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> tuple[Tensor]:
        return (grad * grad,)

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        norm = safe_sqrt(s.squares)
        return {"grad_norm": norm, "factor": (s.max_norm / (norm + 1e-6)).clamp(max=1.0)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad * s.factor, {}


@traceable
@dataclass(frozen=True)
class clip(Rule):
    """Clip each element to `[-max_delta, max_delta]`.

    Args:
        max_delta: The bound.

    Examples:
        >>> tx, grads = fo.clip(1.0), torch.tensor([-3.0, 0.5])
        >>> tx.update(grads, tx.init(grads))[0]
        tensor([-1.0000,  0.5000])
    """

    max_delta: Bound

    on_sparse = "rows"

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return torch.clamp(grad, -s.max_delta, s.max_delta), {}


@traceable
@dataclass(frozen=True)
class clip_by_block_rms(Rule):
    """Limit each leaf's root mean square: `g / max(1, rms(g) / threshold)`.

    Args:
        threshold: The largest root mean square.

    Examples:
        >>> tx, grads = fo.clip_by_block_rms(1.0), torch.tensor([2.0, -2.0])
        >>> tx.update(grads, tx.init(grads))[0]
        tensor([ 1., -1.])
    """

    threshold: Bound

    sums = ("squares", "size")
    sums_per_leaf = True

    def measure(
        self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars
    ) -> tuple[Tensor, ...]:
        return grad * grad, torch.ones_like(grad)

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        rms = safe_sqrt(safe_divide(s.squares, s.size))
        return {"factor": 1 / (rms / s.threshold).clamp(min=1)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad * s.factor, {}


@traceable
@dataclass(frozen=True)
class adaptive_grad_clip(Rule):
    """Limit each unit's gradient norm to `clipping * max(|w|, eps)`.

    A unit is a slice along axis 0, or the whole tensor at rank 0 or 1.

    Args:
        clipping: The largest ratio of the two norms.
        eps: The floor under the weights' norm. Param groups show it as `clipping_eps`.
        mask: The leaves to clip.

    Examples:
        >>> tx, w = fo.adaptive_grad_clip(0.1), torch.tensor([3.0, 4.0])
        >>> tx.update(torch.tensor([0.0, 2.0]), tx.init(w), w)[0]
        tensor([0.0000, 0.5000])
    """

    clipping: Positive
    _: KW_ONLY
    eps: Annotated[NonNegative, Traits(group_key="clipping_eps")] = 1e-3
    mask: Mask | None = None

    elementwise = False

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        norm, limit = _unit_norms(grad), _unit_norms(param).clamp(min=s.eps) * s.clipping
        return grad * torch.where(norm <= limit, 1.0, safe_divide(limit, norm)), {}


def _unit_norms(x: Tensor) -> Tensor:
    squares = x.square()
    return safe_sqrt(squares.sum(tuple(range(1, x.ndim)), True) if x.ndim > 1 else squares.sum())
