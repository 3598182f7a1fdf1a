"""ADOPT."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ..._rule.fields import Betas, NonNegative, Positive
from ..._rule.numerics import safe_sqrt
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from .adam import AdamMoments, first_moment, second_moment
from .descent import descend


@traceable
@dataclass(frozen=True)
class scale_by_adopt(AdamMoments):
    """Momentum of the gradient over the second moment of the earlier ones, for any `b2`.

        m = b1 * m + (1 - b1) * clip(g / max(sqrt(v), eps), (t - 1)^(1/4))
        v = b2 * v + (1 - b2) * g^2
        u = m

    The first step only sets `v = g^2`, and its update is 0.

    Args:
        betas: The decay rates `b1` and `b2`.
        eps: The smallest denominator.
        clip: Whether to clip, which steadies the first steps.

    Examples:
        >>> tx = fo.chain(fo.scale_by_adopt(), fo.scale_by_learning_rate(1e-3))

    Taniguchi et al. propose it in arXiv 2411.02853. Their code is at github.com/iShohei220/adopt.
    """

    betas: Betas = (0.9, 0.9999)
    _: KW_ONLY
    eps: Positive = 1e-6
    clip: bool = True

    leaf_options = ("clip",)

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        has_begun, (beta1, beta2) = s.step.clamp(max=1), s.betas
        return {
            "step": s.step + 1,
            "one_minus_beta1": (1 - beta1) * has_begun,
            "beta2": beta2 * has_begun,
            "one_minus_beta2": 1 - beta2 * has_begun,
            "bound": s.step**0.25,
        }

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        normalised = grad / torch.maximum(safe_sqrt(state["exp_avg_sq"]), s.eps)
        if self.clip:
            normalised = torch.minimum(torch.maximum(normalised, -s.bound), s.bound)
        m = first_moment(normalised, state, s)
        return m, {"exp_avg": m, "exp_avg_sq": second_moment(grad, state, s)}


@ready_made
def adopt(
    lr: NonNegative = 1e-3,
    *,
    betas: Betas = (0.9, 0.9999),
    eps: Positive = 1e-6,
    clip: bool = True,
    weight_decay: NonNegative = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """ADOPT: weight decay, `scale_by_adopt`, then the learning rate.

    Args:
        lr: The learning rate.
        betas: The decay rates `b1` and `b2`.
        eps: The smallest denominator.
        clip: Whether to clip the normalised gradient, which steadies the first steps.
        weight_decay: An L2 penalty: this multiple of the weights is added to the gradient.
        decoupled_weight_decay: Decay the weights directly, as AdamW does. Unlike in the authors'
            code, that includes the first step.
        maximize: Climb the objective instead of descending it.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.adopt(1e-3, weight_decay=0.05, decoupled_weight_decay=True)
    """
    direction = scale_by_adopt(betas, eps=eps, clip=clip)
    return descend(direction, lr, weight_decay, mask, maximize, decoupled_weight_decay)
