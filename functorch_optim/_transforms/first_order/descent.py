"""The chain that most ready-made optimizers share."""

from ..._rule.fields import NonNegative
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from ..._wrappers.chain import chain
from ..stages.decay import add_decayed_weights
from ..stages.scaling import negate_if, scale_by_learning_rate


def descend(
    direction: GradientTransformation,
    lr: NonNegative,
    weight_decay: NonNegative,
    mask: Mask | None,
    maximize: bool = False,
    decoupled: bool = False,
) -> GradientTransformation:
    """The direction, with weight decay before it (coupled) or after it, and then the rate."""
    decay = add_decayed_weights(weight_decay, mask)
    middle = (direction, decay) if decoupled else (decay, direction)
    return chain(negate_if(maximize), *middle, scale_by_learning_rate(lr))
