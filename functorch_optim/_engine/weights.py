"""The engine as the `Weights` of `_step/objective.py`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._plan.plan import Plan
from .._step.objective import Grads
from .engine import Engine
from .executor import PlainInputs


def ascent_is_due(plan: Plan, counts: Mapping[str, Tensor]) -> bool:
    """Whether the next step takes a second gradient. A count that is missing is 0."""
    if plan.ascent is None:
        return False
    count = counts.get(plan.ascent.clock)
    due = plan.ascent.variants[0].ascent_due(torch.tensor(0) if count is None else count)
    return due is None or bool(due)


class EngineWeights:
    """The caller's parameters for the length of one step, moved and restored in place."""

    def __init__(self, engine: Engine, inputs: PlainInputs) -> None:
        self.plan, self._engine, self._inputs = engine.plan, engine, inputs
        # While the weights are moved, the model runs, and may drop memory that must be restored.
        self._memory: list[Any] | None = None

    def due(self) -> bool:
        return ascent_is_due(self.plan, self._engine.storage.scalars)

    def move(self, grads: Grads, due: Tensor | None) -> Sequence[Tensor]:
        self._memory = self._engine.pinned()
        self._engine.perturb(grads, self._inputs)
        return self._inputs.params

    def restore(self, evaluated: bool) -> None:
        """It does nothing if the weights are back, so it is safe to call twice."""
        if self._memory is not None:
            self._engine.restore(self._inputs.params, self._memory, evaluated)
            self._memory = None
