"""Small corrections to gradients."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._rule.promise import traceable
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._trees.selectors import Mask


@traceable
@dataclass(frozen=True)
class centralize(Rule):
    """Subtract from each slice along axis 0 its mean. Leaves of rank 0 or 1 pass as they are.

    Args:
        mask: The leaves to centralise.

    Examples:
        >>> tx, grads = fo.centralize(), torch.tensor([[1.0, 3.0]])
        >>> tx.update(grads, tx.init(grads))[0]
        tensor([[-1.,  1.]])
    """

    mask: Mask | None = None

    elementwise = False

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        if grad.ndim < 2:
            return grad, {}
        return grad - grad.mean(tuple(range(1, grad.ndim)), keepdim=True), {}


@traceable
@dataclass(frozen=True)
class zero_nans(Rule):
    """Replace each NaN by 0. Infinities pass: `fo.apply_if_finite` stops both.

    Examples:
        >>> tx, grads = fo.zero_nans(), torch.tensor([torch.nan, 1.0])
        >>> tx.update(grads, tx.init(grads))[0]
        tensor([0., 1.])
    """

    on_sparse = "rows"

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return torch.where(grad.isnan(), 0.0, grad), {}
