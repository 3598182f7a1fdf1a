"""Adafactor."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from torch import Tensor

from .._core.fields import Hyper, NonNegative, Range, Size
from .._core.formula import LeafState, Scalars, Stepped
from .._core.numerics import safe_sqrt
from .._core.selectors import Mask
from .._core.transformation import Rule

NonPositive = Annotated[Hyper, Range(at_most=0)]
AtLeastOne = Annotated[Hyper, Range(at_least=1)]


@dataclass(frozen=True)
class scale_by_adafactor(Rule):
    """The step of torch's Adafactor. It is its chain's rate stage.

    The second moment `v` of the last two axes is kept as a row times a column.

        v = (1 - t^beta2_decay) * v + t^beta2_decay * g^2
        n = g / max(sqrt(v), eps[0])
        size = min(lr, 1 / sqrt(t)) * max(rms(w), eps[1])
        u = -size * n / max(1, rms(n) / d) - lr * weight_decay * w

    An `eps[0]` of `None` is the machine epsilon of float32, or of float64 for such weights.
    `mask` chooses the parameters to decay.

    Examples:
        >>> tx = fo.scale_by_adafactor(1e-2)

    Shazeer and Stern, "Adafactor: adaptive learning rates with sublinear memory cost", 2018.
    """

    lr: NonNegative = 1e-2
    _: KW_ONLY
    beta2_decay: NonPositive = -0.8
    eps: tuple[Size | None, Size] = (None, 1e-3)
    d: AtLeastOne = 1.0
    weight_decay: NonNegative = 0.0
    mask: Mask | None = None

    role = "rate"
    elementwise = False
    leaf_scalars = {"step": 0}
    leaf_options = ("eps",)
    _mask_zeroes = "weight_decay"

    def init_leaf(self, param: Tensor) -> LeafState:
        if param.ndim < 2:
            return {"variance": torch.zeros_like(param)}
        rows, columns = param.sum(-1, keepdim=True), param.sum(-2, keepdim=True)
        return {"row_var": torch.zeros_like(rows), "col_var": torch.zeros_like(columns)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        step = s.step + 1
        return {"step": step, "gain": step**s.beta2_decay, "rate": torch.minimum(s.lr, step**-0.5)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        floor = torch.finfo(grad.dtype).eps if self.eps[0] is None else self.eps[0]
        square = grad * grad
        if grad.ndim < 2:
            v = torch.lerp(state["variance"], square, s.gain)
            new = {"variance": v}
        else:
            rows = torch.lerp(state["row_var"], _mean(square, -1), s.gain)
            columns = torch.lerp(state["col_var"], _mean(square, -2), s.gain)
            v = rows * columns / _mean(rows, -2).clamp(min=floor)
            new = {"row_var": rows, "col_var": columns}
        normed = grad * v.clamp(min=floor * floor).rsqrt()
        size = s.rate * _rms(param).clamp(min=self.eps[1]) / (_rms(normed) / s.d).clamp(min=1)
        return -size * normed - s.lr * s.weight_decay * param, new


# Unlike torch.mean, these give 0 for an empty leaf.
def _mean(x: Tensor, axis: int) -> Tensor:
    return x.sum(axis, keepdim=True) / max(x.shape[axis], 1)


def _rms(x: Tensor) -> Tensor:
    return safe_sqrt(x.square().sum() / max(x.numel(), 1))
