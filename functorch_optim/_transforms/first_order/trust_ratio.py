"""Scaling each leaf by the size of its weights: LAMB and LARS."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._rule.fields import Betas, NonNegative, Traits
from ..._rule.numerics import safe_divide, safe_sqrt
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from ..._wrappers.chain import chain
from ..stages.decay import add_decayed_weights
from ..stages.scaling import scale_by_learning_rate
from .adam import scale_by_adam
from .momentum import trace


@traceable
@dataclass(frozen=True)
class scale_by_trust_ratio(Rule):
    """Make each leaf's update as large as its weights, as LARS and LAMB do.

    `g * trust_coefficient * |w| / (|g| + eps)`, or `g` where either norm is 0.

    Args:
        min_norm: A floor under both norms.
        trust_coefficient: The ratio of the two sizes.
        eps: Keeps the denominator away from 0. Param groups show it as `trust_eps`.
        mask: The leaves to scale.

    Examples:
        >>> tx, w = fo.scale_by_trust_ratio(), torch.tensor([3.0, 4.0])
        >>> tx.update(torch.tensor([0.0, 0.1]), tx.init(w), w)[0]
        tensor([0., 5.])
    """

    min_norm: NonNegative = 0.0
    _: KW_ONLY
    trust_coefficient: NonNegative = 1.0
    eps: Annotated[NonNegative, Traits(group_key="trust_eps")] = 0.0
    mask: Mask | None = None

    sums = ("weight_squares", "squares")
    sums_per_leaf = True

    def measure(
        self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars
    ) -> tuple[Tensor, ...]:
        return param * param, grad * grad

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        weights = torch.maximum(safe_sqrt(s.weight_squares), s.min_norm)
        update = torch.maximum(safe_sqrt(s.squares), s.min_norm)
        ratio = safe_divide(s.trust_coefficient * weights, update + s.eps)
        return {"ratio": torch.where((weights == 0) | (update == 0), 1.0, ratio)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad * s.ratio, {}


@ready_made
def lamb(
    lr: NonNegative,
    *,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
    mask: Mask | None = None,
) -> GradientTransformation:
    """LAMB: `scale_by_adam`, weight decay, `scale_by_trust_ratio`, then the learning rate.

    Args:
        lr: The learning rate.
        betas: The decay rates `b1` and `b2` of the gradient's average and of its square's.
        eps: Keeps the denominator away from 0.
        weight_decay: This multiple of the weights is added to Adam's direction.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.lamb(1e-2, weight_decay=0.01)
    """
    return chain(
        scale_by_adam(betas, eps=eps),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(),
        scale_by_learning_rate(lr),
    )


@ready_made
def lars(
    lr: NonNegative,
    *,
    weight_decay: NonNegative = 0.0,
    trust_coefficient: NonNegative = 1e-3,
    eps: NonNegative = 0.0,
    momentum: NonNegative = 0.9,
    nesterov: bool = False,
    mask: Mask | None = None,
    trust_ratio_mask: Mask | None = None,
) -> GradientTransformation:
    """LARS as in Optax: weight decay, `scale_by_trust_ratio`, the learning rate, then `trace`.

    Args:
        lr: The learning rate.
        weight_decay: An L2 penalty: this multiple of the weights is added to the gradient.
        trust_coefficient: The size of a step over that of the weights, before the learning rate.
        eps: Keeps the denominator away from 0.
        momentum: The decay rate of a momentum over the steps.
        nesterov: Whether to look one step ahead.
        mask: The parameters to decay.
        trust_ratio_mask: The parameters to scale by their trust ratio.

    Examples:
        >>> weights = fo.min_ndim(2)
        >>> tx = fo.lars(1.0, weight_decay=1e-4, mask=weights, trust_ratio_mask=weights)
    """
    return chain(
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(trust_coefficient=trust_coefficient, eps=eps, mask=trust_ratio_mask),
        scale_by_learning_rate(lr),
        trace(momentum, nesterov=nesterov),
    )
