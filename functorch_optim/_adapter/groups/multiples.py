"""Keeping a group's `fo.times` of a tensor in line with that tensor."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat.torch_private import version
from ..._plan.values import Value
from ..._rule.fields import is_number
from .params import ParamGroup
from .ungrouped import UngroupedPlan
from .values import Source, values_under


class _Multiple(NamedTuple):
    """A tensor that a group shows, and the chain's value whose product it is."""

    product: Tensor
    value: Value
    writes: int  # This is the product's version after our own last write.


class Multiples:
    """Takes each product anew before a step, until something else, such as a scheduler, sets it."""

    def __init__(self) -> None:
        self.followed: list[_Multiple] = []

    def add(self, ungrouped: UngroupedPlan, groups: Sequence[ParamGroup], first: int) -> None:
        """Follow the products in the plan's groups, from the one with the index `first` on."""
        for index, leaf in ungrouped.one_leaf_a_group().items():
            owners = ungrouped.owners(leaf) if index >= first else {}
            for key in owners.keys() & groups[index].keys():
                for place, value in values_under(owners[key], key, leaf).items():
                    shown = Source(index, key, place).read(groups)
                    if _is_product(shown, value):
                        self.followed.append(_Multiple(shown, value, version(shown)))

    @torch.no_grad()
    def update(self) -> None:
        followed = []
        for product, value, writes in self.followed:
            if version(product) == writes:
                product.copy_(value.scaled(value.given, for_groups=True))
                followed.append(_Multiple(product, value, version(product)))
        self.followed = followed


def _is_product(shown: object, value: Value) -> bool:
    """A group may have a tensor of its own in that place."""
    has_factor = not (is_number(value.factor) and value.factor == 1)
    if value.scheduled or not has_factor or not isinstance(shown, Tensor) or shown.is_inference():
        return False
    product = value.scaled(value.given, for_groups=True)
    return isinstance(product, Tensor) and not shown.is_meta and bool(shown == product.to(shown))
