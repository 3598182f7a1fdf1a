"""Choosing among the ways of the pure update, which all give the same bits."""

from collections.abc import Sequence
from typing import Any

from .._compat.devices import is_capturing
from .._compat.torch_private import forward_levels, is_traced
from .._plan.plan import Plan
from .._rule.transformation import State
from .pure_executor import PureExecutor
from .recorded import Recorded, Step, recorded
from .stacking import StackingExecutor, Stacks

# A plan is traced at these counts of the updates that no graph has served. Each later one gives
# a run whose tensors have changed their form another chance.
_TRACED_AT = frozenset([12, 120, 1200])


class Shortcuts:
    """What the updates with one cached plan work out from it. The first has no use for any."""

    def __init__(self) -> None:
        self._stacks: Stacks | None = None
        self._recorded: Recorded | None = None
        self._misses = 0

    def executor(self, plan: Plan, *arguments: Any) -> PureExecutor:
        self._stacks = stacks = self._stacks or Stacks(plan)
        if any(stacks.at) and not stacks.changed():
            return StackingExecutor(stacks, plan, *arguments)
        return PureExecutor(plan, *arguments)

    def replayed(self, plan: Plan, grads: Any, state: State) -> tuple[list[Any], State] | None:
        """The updates and the new state, if the arguments have the form that was traced."""
        if self._recorded is None or plan.leaves.structure is None:
            return None
        paired = plan.leaves.structure.leaves_in(grads)
        found: tuple[list[Any], State] | None
        found = self._recorded(plan, paired, state) if paired else None
        return found

    def note_miss(self, step: Step, plan: Plan, grads: Sequence[Any], state: State) -> None:
        self._misses += 1
        if self._misses in _TRACED_AT:
            self._recorded = recorded(step, plan, grads, state) or self._recorded


def shortcuts_of(plan: Plan) -> Shortcuts | None:
    """There are none under a transform, a tracer or a capture, or for a plan that is new."""
    if not plan.is_reused or is_traced() or forward_levels() or is_capturing(plan.device):
        return None
    if Shortcuts not in plan.derived:
        plan.derived[Shortcuts] = Shortcuts()
    shortcuts: Shortcuts = plan.derived[Shortcuts]
    return shortcuts
