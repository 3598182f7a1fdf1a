"""NovoGrad."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ..._rule.fields import Betas, MaskedDecay, NonNegative
from ..._rule.numerics import safe_sqrt
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from ..._wrappers.chain import chain
from ..stages.scaling import scale_by_learning_rate


@traceable
@dataclass(frozen=True)
class scale_by_novograd(Rule):
    """Momentum over gradients that are normalised by one second moment a leaf.

        v = b2 * v + (1 - b2) * |g|^2,   at first |g|^2
        m = b1 * m + g / (sqrt(v) + eps) + weight_decay * w

    The update is `m`.

    Args:
        betas: The decay rates `b1` and `b2` of the momentum and of the second moment.
        eps: Keeps the denominator away from 0.
        weight_decay: This multiple of the weights is added to the normalised gradient.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.chain(fo.scale_by_novograd(), fo.scale_by_learning_rate(1e-2))

    The authors' code is at github.com/NVIDIA/OpenSeq2Seq.
    """

    betas: Betas = (0.9, 0.25)
    _: KW_ONLY
    eps: NonNegative = 1e-6
    weight_decay: MaskedDecay = 0.0
    mask: Mask | None = None

    role = "optimizer"
    leaf_scalars = {"step": 0, "exp_avg_sq": 0.0}
    sums = ("squares",)
    sums_per_leaf = True

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"exp_avg": torch.zeros_like(param)}

    def measure(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> tuple[Tensor]:
        return (grad * grad,)

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        beta2 = s.betas[1]  # no lerp, which would turn an overflow into NaN
        v = torch.where(s.step == 0, s.squares, beta2 * s.exp_avg_sq + (1 - beta2) * s.squares)
        return {"step": s.step + 1, "exp_avg_sq": v, "denominator": safe_sqrt(v) + s.eps}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m = state["exp_avg"] * s.betas[0] + (grad / s.denominator + param * s.weight_decay)
        return m, {"exp_avg": m}


@ready_made
def novograd(
    lr: NonNegative,
    *,
    betas: Betas = (0.9, 0.25),
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
    mask: Mask | None = None,
) -> GradientTransformation:
    """NovoGrad with Optax's defaults: `scale_by_novograd`, then the learning rate.

    Args:
        lr: The learning rate.
        betas: The decay rates `b1` and `b2` of the momentum and of the second moment.
        eps: Keeps the denominator away from 0.
        weight_decay: This multiple of the weights is added to the normalised gradient.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.novograd(1e-2, weight_decay=1e-3)
    """
    direction = scale_by_novograd(betas, eps=eps, weight_decay=weight_decay, mask=mask)
    return chain(direction, scale_by_learning_rate(lr))
