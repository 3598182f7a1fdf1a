"""SignSGD."""

from dataclasses import dataclass

from torch import Tensor

from ..._rule.fields import NonNegative
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._wrappers.chain import chain
from ..stages.scaling import scale_by_learning_rate


@traceable
@dataclass(frozen=True)
class scale_by_sign(Rule):
    """Replace each element by its sign: -1, 0 or 1.

    Examples:
        >>> signum = fo.chain(fo.ema(0.9), fo.scale_by_sign(), fo.scale_by_learning_rate(1e-3))
    """

    role = "optimizer"
    on_sparse = "rows"

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad.sign(), {}


@ready_made
def sign_sgd(lr: NonNegative) -> GradientTransformation:
    """SignSGD: `scale_by_sign`, then the learning rate.

    Args:
        lr: The learning rate, which is the size of every step.

    Examples:
        >>> tx = fo.sign_sgd(1e-3)

    Bernstein et al. study it in arXiv 1802.04434.
    """
    return chain(scale_by_sign(), scale_by_learning_rate(lr))
