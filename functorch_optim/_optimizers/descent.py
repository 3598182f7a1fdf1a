"""The shape that most ready-made optimizers share."""

from .._core.chain import chain
from .._core.fields import NonNegative
from .._core.selectors import Mask
from .._core.transformation import GradientTransformation
from .._transforms.decay import add_decayed_weights
from .._transforms.scaling import negate_if, scale_by_learning_rate


def descend(
    direction: GradientTransformation,
    lr: NonNegative,
    weight_decay: NonNegative,
    mask: Mask | None,
    maximize: bool = False,
    decoupled: bool = False,
) -> GradientTransformation:
    decay = add_decayed_weights(weight_decay, mask)
    middle = (direction, decay) if decoupled else (decay, direction)
    return chain(negate_if(maximize), *middle, scale_by_learning_rate(lr))
