"""Lowering the rate when the loss stops falling."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._rule.fields import Count, PositiveCount, Range, Size
from ..._rule.promise import traceable
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars


@traceable
@dataclass(frozen=True)
class reduce_on_plateau(Rule):
    """Multiply the updates by a scale that shrinks whenever the loss has stopped falling.

    It goes after the optimizer, and needs `value=` at each step, or a closure that returns the
    loss. `fo.metrics` reports `plateau_scale`. As in Optax, the scale shrinks at the `patience`-th
    value without progress, which is one sooner than in torch's `ReduceLROnPlateau`.

    Args:
        factor: By how much the scale shrinks.
        patience: How many values in a row must lack progress.
        rtol: Progress is a value below the best one by this share of it, and by `atol` more.
        atol: See `rtol`.
        cooldown: How many values to ignore after the scale has shrunk.
        accumulation_size: The number of steps whose losses are averaged into one value.
        min_scale: The smallest scale.

    Examples:
        >>> tx, w = fo.chain(fo.sgd(1.0), fo.reduce_on_plateau(0.5, patience=1)), torch.ones(())
        >>> _, state = tx.update(w, tx.init(w), value=2.0)
        >>> tx.update(w, state, value=2.0)[0]
        tensor(-0.5000)
    """

    factor: Annotated[float | Tensor, Range(above=0, below=1)] = 0.1
    _: KW_ONLY
    patience: PositiveCount = 10
    rtol: Annotated[float | Tensor, Range(at_least=0, below=1)] = 1e-4
    atol: Size = 0.0
    cooldown: Count = 0
    accumulation_size: PositiveCount = 1
    min_scale: Annotated[float | Tensor, Range(at_least=0, at_most=1)] = 0.0

    needs_value = True
    on_sparse = "rows"
    metrics = ("plateau_scale",)
    tree_scalars = {
        "plateau_scale": 1.0,
        "best_value": math.inf,
        "plateau_count": 0,
        "cooldown_count": 0,
        "value_sum": 0.0,
        "value_count": 0,
    }

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        total, count = s.value_sum + s.value, s.value_count + 1
        is_full, value = count >= self.accumulation_size, total / count
        is_better = value < s.best_value * (1 - self.rtol * s.best_value.sign()) - self.atol
        waited = torch.where(is_better | (s.cooldown_count > 0), 0.0, s.plateau_count + 1)
        shrinks = waited >= self.patience
        shrunk = (s.plateau_scale * self.factor).clamp(min=self.min_scale)
        cooling = (s.cooldown_count - 1).clamp(min=0)
        judged = {
            "plateau_scale": torch.where(shrinks, shrunk, s.plateau_scale),
            "best_value": torch.where(is_better, value, s.best_value),
            "plateau_count": torch.where(shrinks, 0.0, waited),
            "cooldown_count": torch.where(shrinks, self.cooldown, cooling),
        }
        return {
            **{name: torch.where(is_full, new, getattr(s, name)) for name, new in judged.items()},
            "value_sum": torch.where(is_full, 0.0, total),
            "value_count": torch.where(is_full, 0.0, count),
        }

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad * s.plateau_scale, {}
