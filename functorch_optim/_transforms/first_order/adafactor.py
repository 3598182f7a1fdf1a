"""Adafactor."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._rule.fields import Hyper, MaskedDecay, NonNegative, Range, Size
from ..._rule.numerics import lerp, safe_sqrt
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from ..._wrappers.chain import chain
from ..stages.scaling import negate_if

NonPositive = Annotated[Hyper, Range(at_most=0)]
AtLeastOne = Annotated[Hyper, Range(at_least=1)]


@traceable
@dataclass(frozen=True)
class scale_by_adafactor(Rule):
    """The step of torch's Adafactor. It is its chain's rate stage.

    The second moment `v` of the last two axes is kept as a row times a column.

        v = (1 - t^beta2_decay) * v + t^beta2_decay * g^2
        n = g / max(sqrt(v), eps[0])
        size = min(lr, 1 / sqrt(t)) * max(rms(w), eps[1])
        u = -size * n / max(1, rms(n) / d) - lr * weight_decay * w

    `fo.metrics` reports `min(lr, 1 / sqrt(t))` as the rate.

    Args:
        lr: The largest step, relative to the size of the weights.
        beta2_decay: The power by which the weight of each new squared gradient falls.
        eps: A floor under the denominator, and one under the weights' size. A first of `None` is
            the machine epsilon of float32, or of float64 for such weights.
        d: The largest root mean square of the normalised gradient.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.scale_by_adafactor(1e-2)
    """

    lr: NonNegative = 1e-2
    _: KW_ONLY
    beta2_decay: NonPositive = -0.8
    eps: tuple[Size | None, Size] = (None, 1e-3)
    d: AtLeastOne = 1.0
    weight_decay: MaskedDecay = 0.0
    mask: Mask | None = None

    role = "rate"
    elementwise = False
    leaf_scalars = {"step": 0}
    leaf_options = ("eps",)

    def init_leaf(self, param: Tensor) -> LeafState:
        if param.ndim < 2:
            return {"variance": torch.zeros_like(param)}
        rows, columns = param.sum(-1, keepdim=True), param.sum(-2, keepdim=True)
        return {"row_var": torch.zeros_like(rows), "col_var": torch.zeros_like(columns)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        t = s.step + 1
        return {
            "step": t,
            "one_minus_beta2": t**s.beta2_decay,
            "shrinkage": s.lr * s.weight_decay,
            "lr": torch.minimum(s.lr, t**-0.5),
        }

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        floor = torch.finfo(grad.dtype).eps if self.eps[0] is None else self.eps[0]
        square = grad * grad
        if grad.ndim < 2:
            v = lerp(state["variance"], square, s.one_minus_beta2)
            new = {"variance": v}
        else:
            rows = lerp(state["row_var"], _mean(square, -1), s.one_minus_beta2)
            columns = lerp(state["col_var"], _mean(square, -2), s.one_minus_beta2)
            v = rows * columns / _mean(rows, -2).clamp(min=floor)
            new = {"row_var": rows, "col_var": columns}
        normed = grad * v.clamp(min=floor * floor).rsqrt()
        size = s.lr * _rms(param).clamp(min=self.eps[1]) / (_rms(normed) / s.d).clamp(min=1)
        return -size * normed - s.shrinkage * param, new


# Unlike torch.mean, these give 0 for an empty leaf.
def _mean(x: Tensor, axis: int) -> Tensor:
    return x.sum(axis, keepdim=True) / max(x.shape[axis], 1)


def _rms(x: Tensor) -> Tensor:
    return safe_sqrt(x.square().sum() / max(x.numel(), 1))


@ready_made
def adafactor(
    lr: NonNegative = 1e-2,
    *,
    beta2_decay: NonPositive = -0.8,
    eps: tuple[Size | None, Size] = (None, 1e-3),
    d: AtLeastOne = 1.0,
    weight_decay: NonNegative = 0.0,
    maximize: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.Adafactor`: see `scale_by_adafactor`.

    Args:
        lr: The largest step, relative to the size of the weights.
        beta2_decay: The power by which the weight of each new squared gradient falls.
        eps: A floor under the denominator, and one under the weights' size. A first of `None` is
            the machine epsilon of float32, or of float64 for such weights.
        d: The largest root mean square of the normalised gradient.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights.
        maximize: Climb the objective instead of descending it.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.adafactor(1e-2, weight_decay=0.1, mask=fo.min_ndim(2))
    """
    step = scale_by_adafactor(
        lr, beta2_decay=beta2_decay, eps=eps, d=d, weight_decay=weight_decay, mask=mask
    )
    return chain(negate_if(maximize), step)
