"""The line search that only shrinks."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from ..._compat.any_member import in_any_member
from ..._rule.fields import Count, Range, Size
from ..._trees.structure import Tree
from .linesearch import EVALUATIONS, STEP_SIZE, Line, LineSearch, Share, Trial, either

Growth = Annotated[float | Tensor, Range(at_least=1, at_most=math.inf)]


@dataclass(frozen=True)
class scale_by_backtracking_linesearch(LineSearch):
    """Shrink the update until the loss falls enough, as in Optax.

        f(w + t u) <= (1 + rtol) * f(w) + slope_rtol * t * g'u + atol

    It goes after the learning rate. If no trial meets that, it takes the last one if that is lower,
    or else no step. `fo.metrics` reports `linesearch/step_size` and `linesearch/evaluations`.
    Derivatives treat `t` as a constant.

    Args:
        max_backtracking_steps: The most trials in a step, after the first.
        slope_rtol: The share of the predicted decrease that a step must achieve.
        decrease_factor: The factor from one trial's `t` to the next.
        increase_factor: The factor from the last step's `t` to the first trial's.
        max_learning_rate: The largest `t`.
        atol: By how much the loss may rise.
        rtol: The same, as a share of the loss.
        store_grad: Take each trial's gradient too, for `value_and_grad_from_state`.

    Examples:
        >>> tx = fo.chain(fo.sgd(1.0), fo.scale_by_backtracking_linesearch(15))
    """

    max_backtracking_steps: Count
    _: KW_ONLY
    slope_rtol: Annotated[float | Tensor, Range(at_least=0, below=1)] = 1e-4
    decrease_factor: Share = 0.8
    increase_factor: Growth = 1.5
    max_learning_rate: Annotated[float | Tensor, Range(above=0)] = 1.0
    atol: Size = 0.0
    rtol: Size = 0.0
    store_grad: bool = False

    @property
    def _keeps_grads(self) -> bool:
        return self.store_grad

    def init_tree(self, params: Tree) -> dict[str, Any]:
        state = super().init_tree(params)
        return {**state, "next_step_size": state[STEP_SIZE]}

    def update_tree(
        self, updates: Tree, state: dict[str, Any], params: Tree, *taken: Any
    ) -> tuple[Tree, dict[str, Any]]:
        """A search that has failed is taken up where it ended."""
        last = state["next_step_size"]
        updates, new = super().update_tree(updates, {STEP_SIZE: last}, params, *taken)
        ended = self._first(last) * self.decrease_factor ** new[EVALUATIONS].to(last.dtype)
        failed = torch.where(new[EVALUATIONS] > 0, ended / self.increase_factor, last)
        following = torch.where(new[STEP_SIZE] > 0, new[STEP_SIZE], failed)
        return updates, {**new, "next_step_size": following}

    def _first(self, last: Tensor) -> Tensor:
        return (last * self.increase_factor).clamp(max=self.max_learning_rate)

    def _search(self, line: Line, last: Tensor) -> tuple[Trial, Tensor]:
        start = found = line.start
        t, goes_on = self._first(last), line.descends
        count = torch.zeros_like(goes_on, dtype=torch.int64)
        highest = start.height + self.rtol * start.height.abs() + self.atol
        for i in range(self.max_backtracking_steps + 1):
            if not in_any_member(goes_on):
                break
            new = line.at(torch.where(goes_on, t, 0.0), self.store_grad)
            is_good = new.height <= highest + self.slope_rtol * t * start.slope
            if i == self.max_backtracking_steps:
                is_good = is_good | (new.height < start.height)
            found, count = either(goes_on & is_good, new, found), count + goes_on
            t, goes_on = t * self.decrease_factor, goes_on & ~is_good
        return found, count
