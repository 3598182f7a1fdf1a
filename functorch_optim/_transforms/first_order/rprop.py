"""Rprop."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._rule.fields import Hyper, NonNegative, Range
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._wrappers.chain import chain
from ..stages.scaling import negate_if

Etas = tuple[Annotated[Hyper, Range(above=0, below=1)], Annotated[Hyper, Range(above=1)]]


@traceable
@dataclass(frozen=True)
class scale_by_rprop(Rule):
    """Rprop's step, as in torch: `-sign(g) * size`. It is its chain's rate stage.

    Each element's step size starts at `lr`. It grows by `etas[1]` while the gradient keeps its
    sign. When the sign flips it shrinks by `etas[0]`, and the element rests for a step.

    Args:
        lr: The first step size. Later changes to it have no effect.
        etas: The factors by which a step size shrinks and grows.
        step_sizes: The smallest and the largest step size.

    Examples:
        >>> tx = fo.scale_by_rprop(1e-2)
    """

    lr: NonNegative = 1e-2
    _: KW_ONLY
    etas: Etas = (0.5, 1.2)
    step_sizes: tuple[NonNegative, NonNegative] = (1e-6, 50.0)

    role = "rate"
    leaf_scalars = {"step": 0}

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"prev": torch.zeros_like(param), "step_size": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"step": s.step + 1}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        agreement = grad * state["prev"]
        factor = torch.where(agreement > 0, s.etas[1], torch.where(agreement < 0, s.etas[0], 1.0))
        # A size of 0 has not been set yet, as in a fresh row after `Optimizer.reindex`.
        has_size = (s.step > 1) & (state["step_size"] != 0)
        size = torch.where(has_size, state["step_size"], s.lr) * factor
        size = torch.clamp(size, s.step_sizes[0], s.step_sizes[1])
        kept = torch.where(agreement < 0, 0.0, grad)
        return -kept.sign() * size, {"prev": kept, "step_size": size}


@ready_made
def rprop(
    lr: NonNegative = 1e-2,
    *,
    etas: Etas = (0.5, 1.2),
    step_sizes: tuple[NonNegative, NonNegative] = (1e-6, 50.0),
    maximize: bool = False,
) -> GradientTransformation:
    """`torch.optim.Rprop`: see `scale_by_rprop`.

    Args:
        lr: The first step size. Later changes to it have no effect.
        etas: The factors by which a step size shrinks and grows.
        step_sizes: The smallest and the largest step size.
        maximize: Climb the objective instead of descending it.

    Examples:
        >>> tx = fo.rprop(1e-2, etas=(0.5, 1.1))
    """
    return chain(negate_if(maximize), scale_by_rprop(lr, etas=etas, step_sizes=step_sizes))
