"""Polyak's step size."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ..._rule.fields import Bound, Hyper, NonNegative
from ..._rule.numerics import safe_divide
from ..._rule.promise import traceable
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._wrappers.chain import chain
from ..stages.scaling import scale_by_learning_rate

Variant = Literal["sps", "sps+"]


@traceable
@dataclass(frozen=True, kw_only=True)
class scale_by_polyak(Rule):
    """Scale the gradient by the step size at which a linear loss would reach `f_min`.

        u = g * min((f - f_min) / (|g|^2 + eps), max_learning_rate)

    It needs `value=` at each step, or a closure that returns the loss.

    Args:
        f_min: A lower bound of the loss.
        max_learning_rate: The largest step size.
        eps: Keeps the denominator away from 0.
        variant: `"sps+"` takes no step at a loss below `f_min`, where `"sps"` climbs.

    Examples:
        >>> tx = fo.chain(fo.scale_by_polyak(), fo.scale_by_learning_rate(0.5))
    """

    f_min: Hyper = 0.0
    max_learning_rate: Bound = 1.0
    eps: NonNegative = 0.0
    variant: Variant = "sps"

    needs_value = True
    on_sparse = "rows"
    sums = ("squares",)

    def measure(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> tuple[Tensor]:
        return (grad * grad,)

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        gap, squares = s.value - s.f_min, s.squares + s.eps
        size = safe_divide(gap.clamp(min=0) if self.variant == "sps+" else gap, squares)
        is_flat = squares <= torch.finfo(torch.float64).eps
        return {"step_size": torch.where(is_flat, 0.0, torch.minimum(size, s.max_learning_rate))}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad * s.step_size, {}


def polyak_sgd(
    max_learning_rate: Bound = 1.0,
    *,
    scaling: NonNegative = 1.0,
    f_min: Hyper = 0.0,
    eps: NonNegative = 0.0,
    variant: Variant = "sps",
) -> GradientTransformation:
    """SGD with Polyak's step size: `scale_by_polyak`, then `scaling` as the learning rate.

    Args:
        max_learning_rate: The largest step size, before `scaling`.
        scaling: A factor of every step. Param groups show it as `lr`.
        f_min: A lower bound of the loss.
        eps: Keeps the denominator away from 0.
        variant: `"sps+"` takes no step at a loss below `f_min`, where `"sps"` climbs.

    Examples:
        >>> tx, w = fo.polyak_sgd(), torch.tensor(3.0)
        >>> tx.update(2 * w, tx.init(w), value=w * w)[0]
        tensor(-1.5000)

    Loizou et al. study it in "Stochastic Polyak Step-size for SGD", arXiv 2002.10542.
    """
    size = scale_by_polyak(
        f_min=f_min, max_learning_rate=max_learning_rate, eps=eps, variant=variant
    )
    return chain(size, scale_by_learning_rate(scaling))
