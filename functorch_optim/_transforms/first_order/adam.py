"""Adam and AdamW, and the moments that their relatives share."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..._rule.fields import Betas, NonNegative
from ..._rule.numerics import average_square, lerp, safe_sqrt
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from .descent import descend


@dataclass(frozen=True)
class AdamMoments(Rule):
    """The two moments and their bias corrections, which Adam's relatives share."""

    betas: Betas = (0.9, 0.999)
    _: KW_ONLY
    eps: NonNegative = 1e-8

    role = "optimizer"
    leaf_scalars: ClassVar[Mapping[str, float]] = {"step": 0}

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"exp_avg": torch.zeros_like(param), "exp_avg_sq": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        t, (beta1, beta2) = s.step + 1, s.betas[:2]
        bias1, root_bias2 = 1 - beta1**t, (1 - beta2**t).sqrt()
        return {
            "step": t,
            "beta2": beta2,
            "one_minus_beta1": 1 - beta1,
            "one_minus_beta2": 1 - beta2,
            "bias1": bias1,
            "root_bias2": root_bias2,
            # Both corrections move out of the fraction, which leaves one division an element.
            "corrected_eps": s.eps * root_bias2,
            "correction": root_bias2 / bias1,
        }


def first_moment(grad: Tensor, state: LeafState, s: Scalars) -> Tensor:
    """`m = b1 * m + (1 - b1) * g`"""
    return lerp(state["exp_avg"], grad, s.one_minus_beta1)


def second_moment(grad: Tensor, state: LeafState, s: Scalars) -> Tensor:
    """`v = b2 * v + (1 - b2) * g^2`"""
    return average_square(state["exp_avg_sq"], grad, s.beta2, s.one_minus_beta2)


def corrected_ratio(m: Tensor, v: Tensor, s: Scalars) -> Tensor:
    """`(m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)`"""
    ratio: Tensor = m / (safe_sqrt(v) + s.corrected_eps) * s.correction
    return ratio


def adam_step(grad: Tensor, state: LeafState, s: Scalars) -> Stepped:
    """The direction and the new moments."""
    m, v = first_moment(grad, state, s), second_moment(grad, state, s)
    return corrected_ratio(m, v, s), {"exp_avg": m, "exp_avg_sq": v}


@traceable
@dataclass(frozen=True, kw_only=True)
class scale_by_adam(AdamMoments):
    """Adam's direction, with torch's numerics and defaults.

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g^2
        u = (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)

    Args:
        betas: The decay rates `b1` and `b2` of the gradient's average and of its square's.
        eps: Keeps the denominator away from 0.
        amsgrad: Divide by the largest second moment so far.
        raw_eps: Add `eps` before the bias correction, as TensorFlow does.

    Examples:
        >>> tx = fo.chain(fo.scale_by_adam(betas=(0.9, 0.95)), fo.scale_by_learning_rate(3e-4))
    """

    amsgrad: bool = False
    raw_eps: bool = False

    leaf_options = ("amsgrad",)

    def init_leaf(self, param: Tensor) -> LeafState:
        largest = {"max_exp_avg_sq": torch.zeros_like(param)} if self.amsgrad else {}
        return {**super().init_leaf(param), **largest}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        moments = super().scalars(s)
        return {**moments, "corrected_eps": s.eps} if self.raw_eps else moments

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m, v = first_moment(grad, state, s), second_moment(grad, state, s)
        new = {"exp_avg": m, "exp_avg_sq": v}
        if self.amsgrad:
            v = new["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], v)
        return corrected_ratio(m, v, s), new


@ready_made
def adam(
    lr: NonNegative = 1e-3,
    *,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    amsgrad: bool = False,
    decoupled_weight_decay: bool = False,
    raw_eps: bool = False,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.Adam`: weight decay, `scale_by_adam`, then the learning rate.

    Args:
        lr: The learning rate.
        betas: The decay rates `b1` and `b2` of the gradient's average and of its square's.
        eps: Keeps the denominator away from 0.
        weight_decay: An L2 penalty: this multiple of the weights is added to the gradient.
        amsgrad: Divide by the largest second moment so far.
        decoupled_weight_decay: Decay the weights directly, as AdamW does, and not through the
            gradient.
        raw_eps: Add `eps` before the bias correction, as TensorFlow does.
        maximize: Climb the objective instead of descending it.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.adam(1e-3, betas=(0.5, 0.999))
    """
    direction = scale_by_adam(betas, eps=eps, amsgrad=amsgrad, raw_eps=raw_eps)
    return descend(direction, lr, weight_decay, mask, maximize, decoupled_weight_decay)


@ready_made
def adamw(
    lr: NonNegative = 1e-3,
    *,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 1e-2,
    amsgrad: bool = False,
    raw_eps: bool = False,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.AdamW`: `scale_by_adam`, weight decay, then the learning rate.

    Args:
        lr: The learning rate.
        betas: The decay rates `b1` and `b2` of the gradient's average and of its square's.
        eps: Keeps the denominator away from 0.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights.
        amsgrad: Divide by the largest second moment so far.
        raw_eps: Add `eps` before the bias correction, as TensorFlow does.
        maximize: Climb the objective instead of descending it.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.adamw(3e-4, weight_decay=0.1, mask=fo.min_ndim(2))
    """
    direction = scale_by_adam(betas, eps=eps, amsgrad=amsgrad, raw_eps=raw_eps)
    return descend(direction, lr, weight_decay, mask, maximize, decoupled=True)
