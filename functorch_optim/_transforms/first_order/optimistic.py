"""Optimism, for games in which plain gradient steps circle the solution."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._rule.fields import Betas, NonNegative
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from ..._wrappers.chain import chain
from .adam import scale_by_adam
from .descent import descend


@traceable
@dataclass(frozen=True)
class scale_by_optimistic_gradient(Rule):
    """Expect the update to go on changing as it has since the last step.

        u = alpha * g + beta * (g - the last step's g)

    The first step has no change to go by, and is `alpha * g`.

    Args:
        alpha: The weight of the update.
        beta: The weight of its change.

    Examples:
        >>> tx = fo.chain(fo.scale_by_optimistic_gradient(), fo.scale_by_learning_rate(0.1))

    Mokhtari et al. give this form in "A Unified Analysis of Extra-gradient and Optimistic Gradient
    Methods for Saddle Point Problems", arXiv 1901.08511.
    """

    alpha: NonNegative = 1.0
    beta: NonNegative = 1.0

    leaf_scalars = {"has_previous": 0}

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"previous": torch.zeros_like(param)}

    def exact_keys(self) -> tuple[str, ...]:
        return ("previous",)

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {
            "optimism": s.beta * s.has_previous,
            "has_previous": torch.ones_like(s.has_previous),
        }

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        change = grad - state["previous"]
        return torch.addcmul(grad * s.alpha, change, s.optimism), {"previous": grad}


@ready_made
def optimistic_adam(
    lr: NonNegative = 1e-3,
    *,
    alpha: NonNegative = 1.0,
    beta: NonNegative = 1.0,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """Optimistic Adam: `scale_by_adam`, `scale_by_optimistic_gradient`, decay, then the rate.

    With the defaults, a step is twice Adam's less Adam's step before.

    Args:
        lr: The learning rate.
        alpha: The weight of Adam's direction.
        beta: The weight of its change since the last step.
        betas: The decay rates `b1` and `b2` of the gradient's average and of its square's.
        eps: Keeps the denominator away from 0.
        weight_decay: Decoupled weight decay.
        maximize: Climb the objective instead of descending it, as a game's second player does.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.optimistic_adam(1e-4, betas=(0.5, 0.999))

    Daskalakis et al. propose it in "Training GANs with Optimism", arXiv 1711.00141.
    """
    direction = chain(scale_by_adam(betas, eps=eps), scale_by_optimistic_gradient(alpha, beta))
    return descend(direction, lr, weight_decay, mask, maximize, decoupled=True)
