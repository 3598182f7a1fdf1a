"""Adagrad."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._rule.fields import NonNegative, Size
from ..._rule.numerics import safe_sqrt
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from .descent import descend


@traceable
@dataclass(frozen=True, kw_only=True)
class scale_by_rss(Rule):
    """Adagrad's direction, as in torch: the gradient over the root of its sum of squares.

        v = v + g^2,   from `initial_accumulator_value`
        u = g / (sqrt(v) + eps) / (1 + (t - 1) * lr_decay)

    Args:
        initial_accumulator_value: The first value of the sum of squares.
        eps: Keeps the denominator away from 0.
        lr_decay: How fast the steps shrink with the step count.

    Examples:
        >>> tx = fo.chain(fo.scale_by_rss(), fo.scale_by_learning_rate(1e-2))
    """

    initial_accumulator_value: Size = 0.0
    eps: NonNegative = 1e-10
    lr_decay: NonNegative = 0.0

    role = "optimizer"
    on_sparse = "rows"
    leaf_scalars = {"step": 0}
    leaf_options = ("initial_accumulator_value",)

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"sum": torch.zeros_like(param) + self.initial_accumulator_value}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"step": s.step + 1, "decay_factor": 1 / (1 + s.step * s.lr_decay)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        v = torch.addcmul(state["sum"], grad, grad)
        return grad / (safe_sqrt(v) + s.eps) * s.decay_factor, {"sum": v}


@ready_made
def adagrad(
    lr: NonNegative = 1e-2,
    *,
    lr_decay: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
    initial_accumulator_value: Size = 0.0,
    eps: NonNegative = 1e-10,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.Adagrad`: weight decay, `scale_by_rss`, then the learning rate.

    Args:
        lr: The learning rate.
        lr_decay: How fast the steps shrink with the step count.
        weight_decay: An L2 penalty: this multiple of the weights is added to the gradient.
        initial_accumulator_value: The first value of the sum of squares.
        eps: Keeps the denominator away from 0.
        maximize: Climb the objective instead of descending it.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.adagrad(0.1)
    """
    direction = scale_by_rss(
        initial_accumulator_value=initial_accumulator_value, eps=eps, lr_decay=lr_decay
    )
    return descend(direction, lr, weight_decay, mask, maximize)
