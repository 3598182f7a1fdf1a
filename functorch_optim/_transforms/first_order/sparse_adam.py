"""Adam for sparse gradients."""

from dataclasses import dataclass

from torch import Tensor

from ..._rule.fields import Betas, NonNegative
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._wrappers.chain import chain
from ..stages.scaling import negate_if, scale_by_learning_rate
from .adam import AdamMoments, adam_step


@traceable
@dataclass(frozen=True, kw_only=True)
class scale_by_sparse_adam(AdamMoments):
    """Adam's direction on the rows that a sparse gradient has. The other rows stand still.

    So do their moments, while the step count is the whole leaf's. A dense gradient has all rows.

    Args:
        betas: The decay rates of the gradient's average and of its square's.
        eps: Keeps the denominator away from 0. It is added before the bias correction.

    Examples:
        >>> tx = fo.chain(fo.scale_by_sparse_adam(), fo.scale_by_learning_rate(1e-3))
    """

    on_sparse = "lazy"

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {**super().scalars(s), "corrected_eps": s.eps}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return adam_step(grad, state, s)


@ready_made
def sparse_adam(
    lr: NonNegative = 1e-3,
    *,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    maximize: bool = False,
) -> GradientTransformation:
    """`torch.optim.SparseAdam`: `scale_by_sparse_adam`, then the learning rate.

    Args:
        lr: The learning rate.
        betas: The decay rates of the gradient's average and of its square's.
        eps: Keeps the denominator away from 0.
        maximize: Climb the objective instead of descending it.

    Examples:
        >>> table, rest = (fo.glob("embed.*"), fo.sparse_adam()), (None, fo.adamw())
        >>> tx = fo.chain(fo.clip_by_global_norm(1.0), fo.partition({"table": table, "rest": rest}))
    """
    direction = scale_by_sparse_adam(betas, eps=eps)
    return chain(negate_if(maximize), direction, scale_by_learning_rate(lr))
