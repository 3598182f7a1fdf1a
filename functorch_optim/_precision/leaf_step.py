"""Running a leaf hook on stored state: what the pure update and the kernels share around it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._rule.numerics import promote
from .._rule.partial_derivatives import without_derivative
from .._rule.rule import LeafState, Rule, Stepped, advance_leaf
from .._rule.scalars import Deferred, Scalars
from .formats import INT8_STATE, Format
from .random_bits import RANDOM_KEY, element_bits, uniform


class Positions(NamedTuple):
    """Where the elements that a hook is given lie in their leaves."""

    numbers: Tensor  # In int32, with the gradient's shape.
    real: Tensor | None = None  # In a pack, the elements that are no padding.
    keeps_state: bool = True  # Whether this pass writes state at all.


def as_seen(
    rule: Rule,
    stored_as: Format | None,
    grad: Tensor,
    stored: LeafState,
    s: Scalars,
    place: Positions,
) -> tuple[LeafState, Scalars]:
    """The state and the scalars that the rule's hooks get."""
    if rule.needs_uniform:
        key = getattr(s, RANDOM_KEY)
        drawn = {"uniform": lambda: uniform(element_bits(place.numbers, key, 0)).to(grad.dtype)}
        s = Deferred(s, drawn)
    return stored if stored_as is None else stored_as.read(stored, grad.dtype), s


def advance_stored(
    rule: Rule,
    stored_as: Format | None,
    arguments: tuple[Tensor, LeafState, Tensor, Scalars],
    on: Tensor | None,
    place: Positions,
    surely_on: bool = False,
    partial_derivative: bool = True,
) -> Stepped:
    """`advance_leaf` for a stage that draws. The update comes from the unrounded new state.

    If it is `surely_on`, the flag only keeps exact state from being an alias of an operand.
    """
    grad, stored, param, scalars = arguments
    state, s = as_seen(rule, stored_as, grad, stored, scalars, place)
    if stored_as is None:
        return advance_leaf(rule, grad, state, param, s, on)
    update, changed = advance_leaf(rule, grad, state, param, s, None)
    if stored_as.in_blocks and not partial_derivative:
        encoded = [new for key, new in changed.items() if key in stored_as.keys]
        update = without_derivative(update, encoded, INT8_STATE)
    if place.keeps_state:
        key = getattr(scalars, RANDOM_KEY)
        changed = stored_as.written(changed, place.numbers, key, place.real)
    else:
        changed = {key: new for key, new in changed.items() if key not in stored_as.keys}
    kept = {
        key: new if new.shape == stored[key].shape else new.view(stored[key].shape)
        for key, new in changed.items()
    }
    exact = {key: kept.pop(key) for key in list(kept) if key in state and key not in stored_as.keys}
    return update, {
        **_where_on(on, exact, stored),
        **_where_on(None if surely_on else on, kept, stored),
    }


def moved_along(
    anchors: Mapping[Any, Tensor], exact: Tensor, rounded: Tensor, on: Tensor | None
) -> dict[Any, Tensor]:
    """Copies of the weights, moved by what rounding has added to the update."""
    moved = {key: old + (rounded - exact) for key, old in anchors.items()}
    return _where_on(on, moved, anchors)


def _where_on(
    on: Tensor | None, new: dict[Any, Tensor], old: Mapping[Any, Tensor]
) -> dict[Any, Tensor]:
    """It narrows last, because Inductor selects among int8 values one at a time."""
    if on is not None:
        new = {
            key: torch.where(on, value, promote(old[key]).to(value.dtype))
            for key, value in new.items()
        }
    return {key: value.to(old[key].dtype) for key, value in new.items()}
