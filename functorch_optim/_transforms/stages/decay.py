"""Weight decay."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._rule.fields import NonNegative, Traits
from ..._rule.promise import traceable
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._trees.selectors import Mask


@traceable
@dataclass(frozen=True)
class add_decayed_weights(Rule):
    """Add a multiple of the weights: `g + weight_decay * w`.

    Before an optimizer stage this is L2 regularisation, and after it decoupled decay, as in
    AdamW. Either way it must come before the learning rate.

    Args:
        weight_decay: The multiple.
        mask: The parameters to decay. A false mask beats a group's `weight_decay`.

    Examples:
        >>> decay = fo.add_decayed_weights(0.1, mask=~fo.glob("*.bias"))
    """

    weight_decay: Annotated[NonNegative, Traits(off_at_zero=True)] = 0.0
    mask: Mask | None = None

    role = "decay"

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        # An infinite weight, as in a mask of logits, would otherwise step to NaN.
        largest = torch.finfo(param.dtype).max
        return torch.addcmul(grad, param.clamp(-largest, largest), s.weight_decay), {}
