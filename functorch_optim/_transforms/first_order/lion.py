"""Lion."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._rule.fields import Betas, NonNegative
from ..._rule.numerics import lerp
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from .descent import descend


@traceable
@dataclass(frozen=True)
class scale_by_lion(Rule):
    """Lion's direction: the sign of a blend of the gradient and its average.

        u = sign(b1 * m + (1 - b1) * g)
        m = b2 * m + (1 - b2) * g

    Args:
        betas: The weight `b1` of the average in the update, and the average's decay rate `b2`.

    Examples:
        >>> tx = fo.chain(fo.scale_by_lion(), fo.scale_by_learning_rate(1e-4))

    The authors' code is at github.com/google/automl, in `lion`.
    """

    betas: Betas = (0.9, 0.99)

    role = "optimizer"

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"exp_avg": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"one_minus_beta1": 1 - s.betas[0], "one_minus_beta2": 1 - s.betas[1]}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        mix = lerp(state["exp_avg"], grad, s.one_minus_beta1)
        # torch's sign of NaN is 0, which would stop a weight for good and in silence.
        sign = torch.where(mix != mix, mix, mix.sign())
        return sign, {"exp_avg": lerp(state["exp_avg"], grad, s.one_minus_beta2)}


@ready_made
def lion(
    lr: NonNegative,
    *,
    betas: Betas = (0.9, 0.99),
    weight_decay: NonNegative = 1e-3,
    mask: Mask | None = None,
) -> GradientTransformation:
    """Lion with Optax's defaults: `scale_by_lion`, weight decay, then the learning rate.

    Args:
        lr: The learning rate.
        betas: The weight `b1` of the average in the update, and the average's decay rate `b2`.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.lion(1e-4, weight_decay=0.1)
    """
    return descend(scale_by_lion(betas), lr, weight_decay, mask, decoupled=True)
