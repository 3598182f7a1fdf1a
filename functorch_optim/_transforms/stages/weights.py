"""Stages that end a chain, and work with the weights that the step is about to produce."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._rule.fields import Fraction, PositiveCount, Traits
from ..._rule.numerics import lerp
from ..._rule.promise import traceable
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._wrappers.chain import chain


@traceable
@dataclass(frozen=True)
class average_weights(Rule):
    """Keep a moving average of the weights, and leave the updates as they are.

    `a = decay * a + (1 - decay) * (w + u)`, from the first weights. Read it with
    `fo.eval_params`, or with the adapter's `eval()`. Buffers are not averaged. The average also
    follows a weight that gets no gradient.

    Args:
        decay: The average's decay. Param groups show it as `average_decay`.

    Examples:
        >>> tx = fo.chain(fo.adamw(1e-3), fo.average_weights(0.999))
    """

    decay: Annotated[Fraction, Traits(group_key="average_decay")] = 0.999

    role = "weights"
    needs_grad = False
    leaf_scalars = {"average_step": 0}

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"average": param}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"average_step": s.average_step + 1, "one_minus_decay": 1 - s.decay}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        average = torch.where(s.average_step > 1, state["average"], param)
        return grad, {"average": lerp(average, param + grad, s.one_minus_decay)}

    def eval_leaf(self, state: LeafState, param: Tensor, s: Scalars) -> Tensor:
        return torch.where(s.average_step > 0, state["average"], param)


@traceable
@dataclass(frozen=True)
class sync_slow_weights(Rule):
    """The stage that `lookahead` appends."""

    sync_period: PositiveCount
    slow_step_size: Fraction

    role = "weights"
    leaf_scalars = {"lookahead_step": 0}

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"slow_params": param}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        step = s.lookahead_step + 1
        return {"lookahead_step": step, "phase": step % self.sync_period}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        slow = torch.where(s.lookahead_step > 1, state["slow_params"], param)
        slow = torch.where(s.phase == 0, lerp(slow, param + grad, s.slow_step_size), slow)
        return torch.where(s.phase == 0, slow - param, grad), {"slow_params": slow}


def lookahead(
    tx: GradientTransformation, sync_period: PositiveCount = 5, slow_step_size: Fraction = 0.5
) -> GradientTransformation:
    """Every `sync_period` steps, go back to part of the way that `tx` has come.

        slow = slow + slow_step_size * (w - slow),   then w = slow

    The parameters are the fast weights, and the state `slow_params` holds the slow ones.

    Args:
        tx: The inner optimizer, with its learning rate.
        sync_period: The number of its steps between two returns.
        slow_step_size: The share of the way to keep.

    Examples:
        >>> tx = fo.lookahead(fo.radam(1e-3), sync_period=6)
    """
    return chain(tx, sync_slow_weights(sync_period, slow_step_size))
