"""Adan."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._rule.fields import NonNegative, ThreeBetas, Traits
from ..._rule.numerics import average_square, lerp, safe_sqrt
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from ..._wrappers.chain import chain
from ..stages.scaling import negate_if
from .adam import first_moment


@traceable
@dataclass(frozen=True)
class scale_by_adan(Rule):
    """Adaptive Nesterov momentum, from averages of the gradient and of its change `d`.

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * d
        n = b3 * n + (1 - b3) * (g + b2 * d)^2
        u = (m + b2 * v) / (sqrt(n + eps_root) + eps),   each corrected for its bias

    Args:
        betas: The decay rates `b1`, `b2` and `b3` of `m`, `v` and `n`. The paper's betas are 1
            minus these.
        eps: Keeps the denominator away from 0.
        eps_root: Added under the root. The authors have none: above 0, it stalls gradients below
            its root.

    Examples:
        >>> tx = fo.chain(fo.scale_by_adan(), fo.scale_by_learning_rate(1e-3))

    The authors' code is at github.com/sail-sg/Adan.
    """

    betas: ThreeBetas = (0.98, 0.92, 0.99)
    _: KW_ONLY
    eps: NonNegative = 1e-8
    eps_root: NonNegative = 0.0

    role = "optimizer"
    leaf_scalars = {"step": 0}

    def init_leaf(self, param: Tensor) -> LeafState:
        keys = ("exp_avg", "exp_avg_diff", "exp_avg_sq", "previous_grad")
        return {key: torch.zeros_like(param) for key in keys}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        t, (beta1, beta2, beta3) = s.step + 1, s.betas
        return {
            "step": t,
            "beta2": beta2,
            "beta3": beta3,
            **{f"one_minus_beta{i}": 1 - beta for i, beta in enumerate(s.betas, start=1)},
            "m_weight": 1 / (1 - beta1**t),
            "v_weight": beta2 / (1 - beta2**t),
            "n_weight": 1 / (1 - beta3**t),
        }

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        d = torch.where(s.step > 1, grad - state["previous_grad"], 0.0)
        m = first_moment(grad, state, s)
        v = lerp(state["exp_avg_diff"], d, s.one_minus_beta2)
        n = average_square(state["exp_avg_sq"], grad + d * s.beta2, s.beta3, s.one_minus_beta3)
        denominator = safe_sqrt(n * s.n_weight + s.eps_root) + s.eps
        new = {"exp_avg": m, "exp_avg_diff": v, "exp_avg_sq": n, "previous_grad": grad}
        return (m * s.m_weight + v * s.v_weight) / denominator, new


@traceable
@dataclass(frozen=True)
class proximal_descent(Rule):
    """The step with which Adan ends: `w = (w - lr * u) / (1 + lr * weight_decay)`."""

    lr: NonNegative
    weight_decay: Annotated[NonNegative, Traits(zeroed_by_mask=True, yields_key=True)]
    mask: Mask | None

    role = "rate"

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"minus_step_size": -s.lr / (1 + s.lr * s.weight_decay)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return torch.addcmul(grad, param, s.weight_decay) * s.minus_step_size, {}


@ready_made
def adan(
    lr: NonNegative,
    *,
    betas: ThreeBetas = (0.98, 0.92, 0.99),
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
    mask: Mask | None = None,
) -> GradientTransformation:
    """Adan as its authors have it: `scale_by_adan`, then the learning rate with proximal decay.

        w = (w - lr * u) / (1 + lr * weight_decay)

    For their `no_prox=True`, chain `scale_by_adan`, `add_decayed_weights` and the rate.

    Args:
        lr: The learning rate.
        betas: The decay rates `b1`, `b2` and `b3` of `m`, `v` and `n`. The paper's betas are 1
            minus these.
        eps: Keeps the denominator away from 0.
        eps_root: Added under the root. The authors have none: above 0, it stalls gradients below
            its root.
        weight_decay: The decay in the formula.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.adan(1e-3, weight_decay=0.02)
    """
    direction = scale_by_adan(betas, eps=eps, eps_root=eps_root)
    return chain(negate_if(False), direction, proximal_descent(lr, weight_decay, mask))
