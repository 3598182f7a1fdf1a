"""Reporting the norms of each leaf, to see where a run goes wrong."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from .._plan.builder import PlanBuilder
from .._plan.stage import Stage
from .._rule.fields import PositiveCount, Traits
from .._rule.numerics import safe_divide, safe_sqrt
from .._rule.promise import traceable
from .._rule.roles import Rounding
from .._rule.rule import LeafState, Rule
from .._rule.scalars import Scalars
from .._trees.leaves import Members
from .base import Wrapper

_FIRST_NONFINITE = "metrics/first_nonfinite"


@dataclass(frozen=True)
class monitor(Wrapper):
    """Run `tx`, and report the norms of each leaf in `fo.metrics`. No update changes.

    | Key | Value |
    |---|---|
    | `grad/<name>` | the norm of the gradient that entered `tx`, before any clip |
    | `update/<name>` | the norm of the update that left it |
    | `weight/<name>` | the norm of the weights before the step |
    | `ratio/<name>` | the update's norm over the weights', or 0 while the weights are all 0 |
    | `first_nonfinite/<name>` | 0, or the step at which the leaf was first not finite |

    Steps count from 1. A gradient that is not finite shows as its step `t`, and the weights that
    step `t` leaves behind as `t + 0.5`. So the lowest value above 0 marks where the trouble began.
    In float32, a norm above 1.8e19 counts as infinite. A leaf without a gradient keeps its values.

    Args:
        tx: The whole chain. Inside a gate, a monitor would not see the steps that are skipped.
        every: The four norms are renewed at the first step and at each multiple of this number.
            `first_nonfinite` watches every step.

    Examples:
        >>> tx, params = fo.monitor(fo.sgd(0.5)), {"w": torch.tensor([6.0, 8.0])}
        >>> _, state = tx.update({"w": torch.tensor([3.0, 4.0])}, tx.init(params), params)
        >>> [float(fo.metrics(state)[f"{key}/w"]) for key in ("grad", "update", "weight", "ratio")]
        [5.0, 2.5, 10.0, 0.25]
    """

    every: PositiveCount = 1

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        inner = builder.stages(self.tx, within)
        # A stage that takes the examples must begin its chain, and a rounding must end it.
        first = [stage for stage in inner if stage.needs == "examples"]
        last = [stage for stage in inner if isinstance(stage.rule, Rounding)]
        watched = [s for s in inner if s.needs != "examples" and not isinstance(s.rule, Rounding)]
        before = builder.stages(monitor_gradients(self.every), within)
        after = builder.stages(monitor_updates(self.every), within)
        return [*first, *before, *watched, *after, *last]


@traceable
@dataclass(frozen=True)
class _Norms(Rule):
    """Measures the update at its place in the chain, and the weights."""

    every: Annotated[PositiveCount, Traits(listed=False)]

    sums = ("squares", "weight_squares")
    sums_per_leaf = True

    def measure(
        self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars
    ) -> tuple[Tensor, Tensor]:
        return grad * grad, param * param

    def _renewed(self, norms: dict[str, Tensor], step: Tensor, s: Scalars) -> dict[str, Tensor]:
        if self.every == 1:
            return norms
        is_due = (step == 1) | (step % self.every == 0)
        return {key: torch.where(is_due, norm, getattr(s, key)) for key, norm in norms.items()}


@traceable
class monitor_gradients(_Norms):
    """The first stage of `monitor`."""

    leaf_scalars = {"metrics/grad": 0.0, _FIRST_NONFINITE: 0.0}
    tree_scalars = {"gradients_monitored": 0}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        step = s.gradients_monitored + 1
        by_gradient = torch.where(s.squares < math.inf, 0.0, step)
        now = torch.where(s.weight_squares < math.inf, by_gradient, step - 0.5)
        earlier = getattr(s, _FIRST_NONFINITE)
        return {
            "gradients_monitored": step,
            _FIRST_NONFINITE: torch.where(earlier > 0, earlier, now),
            **self._renewed({"metrics/grad": safe_sqrt(s.squares)}, step, s),
        }


@traceable
class monitor_updates(_Norms):
    """The last stage of `monitor`."""

    leaf_scalars = {"metrics/update": 0.0, "metrics/weight": 0.0, "metrics/ratio": 0.0}
    tree_scalars = {"updates_monitored": 0}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        step = s.updates_monitored + 1
        update = safe_sqrt(s.squares)
        weight = safe_sqrt(s.weight_squares)
        norms = {
            "metrics/update": update,
            "metrics/weight": weight,
            "metrics/ratio": safe_divide(update, weight),
        }
        return {"updates_monitored": step, **self._renewed(norms, step, s)}
