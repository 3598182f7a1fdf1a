"""AdaBelief."""

from dataclasses import dataclass

from torch import Tensor

from ..._rule.fields import Betas, NonNegative
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from .adam import AdamMoments, corrected_ratio, first_moment, second_moment
from .descent import descend


@traceable
@dataclass(frozen=True, kw_only=True)
class scale_by_belief(AdamMoments):
    """AdaBelief: Adam whose second moment measures how far the gradient is from its mean.

        v = b2 * v + (1 - b2) * (g - m)^2 + eps_root
        u = (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)

    With `nesterov`, the numerator is `b1 * m / (1 - b1^(t + 1)) + (1 - b1) * g / (1 - b1^t)`.

    Args:
        betas: The decay rates `b1` and `b2` of the gradient's average and of its square's.
        eps: Keeps the denominator away from 0.
        eps_root: Added to the second moment at every step.
        nesterov: Whether to look one step ahead.

    Examples:
        >>> tx = fo.chain(fo.scale_by_belief(), fo.scale_by_learning_rate(1e-3))

    The authors' code is the package `adabelief-pytorch`. This is its `rectify=False`.
    """

    eps: NonNegative = 1e-16
    eps_root: NonNegative = 1e-16
    nesterov: bool = False

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        moments, beta1 = super().scalars(s), s.betas[0]
        moment_weight = beta1 * moments["bias1"] / (1 - beta1 ** (moments["step"] + 1))
        return {**moments, "moment_weight": moment_weight}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m = first_moment(grad, state, s)
        v = second_moment(grad - m, state, s) + s.eps_root
        mean = m * s.moment_weight + grad * s.one_minus_beta1 if self.nesterov else m
        return corrected_ratio(mean, v, s), {"exp_avg": m, "exp_avg_sq": v}


@ready_made
def adabelief(
    lr: NonNegative,
    *,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-16,
    eps_root: NonNegative = 1e-16,
    weight_decay: NonNegative = 0.0,
    nesterov: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """AdaBelief with Optax's defaults: `scale_by_belief`, weight decay, then the learning rate.

    Args:
        lr: The learning rate.
        betas: The decay rates `b1` and `b2` of the gradient's average and of its square's.
        eps: Keeps the denominator away from 0.
        eps_root: Added to the second moment at every step.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights.
        nesterov: Whether to look one step ahead.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.adabelief(1e-3)
    """
    direction = scale_by_belief(betas, eps=eps, eps_root=eps_root, nesterov=nesterov)
    return descend(direction, lr, weight_decay, mask, decoupled=True)
