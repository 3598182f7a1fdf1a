"""AdEMAMix."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ..._rule.fields import NonNegative, ThreeBetas
from ..._rule.numerics import lerp
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from .adam import AdamMoments, corrected_ratio, first_moment, second_moment
from .descent import descend


@traceable
@dataclass(frozen=True)
class scale_by_ademamix(AdamMoments):
    """Adam with a second, much slower average of the gradients.

        n = b3 * n + (1 - b3) * g
        u = (m / (1 - b1^t) + alpha * n) / (sqrt(v / (1 - b2^t)) + eps)

    The authors can warm up `b3` and `alpha`: pass schedules for that.

    Args:
        betas: The decay rates `b1`, `b2` and `b3` of the fast average, the second moment and the
            slow average.
        eps: Keeps the denominator away from 0.
        alpha: The weight of the slow average.

    Examples:
        >>> tx = fo.scale_by_ademamix(alpha=fo.linear_schedule(0.0, 5.0, 1000))

    The authors' code is at github.com/apple/ml-ademamix.
    """

    betas: ThreeBetas = (0.9, 0.999, 0.9999)  # type: ignore[assignment]
    _: KW_ONLY
    alpha: NonNegative = 5.0

    def init_leaf(self, param: Tensor) -> LeafState:
        return {**super().init_leaf(param), "exp_avg_slow": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        moments = super().scalars(s)
        return {
            **moments,
            "one_minus_beta3": 1 - s.betas[2],
            "slow_weight": s.alpha * moments["bias1"],
        }

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m, v = first_moment(grad, state, s), second_moment(grad, state, s)
        n = lerp(state["exp_avg_slow"], grad, s.one_minus_beta3)
        new = {"exp_avg": m, "exp_avg_sq": v, "exp_avg_slow": n}
        return corrected_ratio(m + n * s.slow_weight, v, s), new


@ready_made
def ademamix(
    lr: NonNegative,
    *,
    betas: ThreeBetas = (0.9, 0.999, 0.9999),
    alpha: NonNegative = 5.0,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    mask: Mask | None = None,
) -> GradientTransformation:
    """AdEMAMix with Optax's defaults: `scale_by_ademamix`, weight decay, then the learning rate.

    Args:
        lr: The learning rate.
        betas: The decay rates `b1`, `b2` and `b3` of the fast average, the second moment and the
            slow average.
        alpha: The weight of the slow average.
        eps: Keeps the denominator away from 0.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.ademamix(1e-3, weight_decay=0.1)
    """
    direction = scale_by_ademamix(betas, alpha=alpha, eps=eps)
    return descend(direction, lr, weight_decay, mask, decoupled=True)
