"""SAM in place: moving the weights for the second gradient, and bringing them back."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.devices import cannot_capture, is_capturing
from .._plan.plan import Plan
from .._step.objective import Grads
from .backup import Backup
from .engine import Engine, for_lasting_tensors
from .executor import WITHOUT_SAM, SamPhase
from .passes import Report
from .storage import Pinned
from .worker import PlainInputs


def ascent_is_due(plan: Plan, counts: Mapping[str, Tensor]) -> bool:
    """Whether the next step takes a second gradient. A count that is missing is 0."""
    if plan.ascent is None:
        return False
    count = counts.get(plan.ascent.clock)
    due = plan.ascent_due(torch.tensor(0) if count is None else count)
    if due is not None and is_capturing(plan.device):
        raise cannot_capture(
            f"{plan.ascent.title} decides at each step whether to make a second pass",
            "Capture a chain without `every` and `start`.",
        )
    return due is None or bool(due)


class Perturbation:
    """All that one step's first pass leaves for the rest of that step.

    It is the engine's form of the `Weights` in `_step/objective.py`. It exists before the weights
    move, so that `restore` works wherever an interrupt has hit.
    """

    def __init__(self, engine: Engine, inputs: PlainInputs) -> None:
        self.plan = engine.plan
        self.engine = engine
        self._inputs = inputs
        self._backup = Backup(engine.storage.saved_weights)
        # While the weights are moved, this keeps their memory alive, which the model might drop.
        self._memory: Pinned | None = None
        self._phase: SamPhase | None = None  # That of the step, once the first pass is complete.
        self.can_fold = False

    def due(self) -> bool:
        return ascent_is_due(self.plan, self.engine.storage.scalars)

    def move(self, grads: Grads, due: Tensor | None) -> Sequence[Tensor]:
        engine = self.engine
        layout = self.engine.layout
        self._memory = Pinned(engine.storage)
        engine.keep_for_replays(grads)
        report, _ = engine.step(grads, self._inputs, SamPhase(True, self._backup))
        torch.clear_autocast_cache()  # It holds casts of the old weights.
        self._phase = SamPhase(was_open=report.outcome.opened)
        # Python that is not traced might look at the parameters themselves.
        only_kernels = not (self.plan.plain or layout.in_order)
        self.can_fold = only_kernels and bool(layout.singles) and self._are_complete(grads)
        return self._inputs.params

    def _are_complete(self, grads: Grads) -> bool:
        return all(
            [grad is not None and not grad.is_sparse for grad in self.engine.storage.trained(grads)]
        )

    def fold_into_step(self, grads: Grads) -> None:
        """Skip restoring the large leaves, if the step can compute `saved weights + update`.

        The caller must go on to `step` with these gradients, or else call `settle`.
        """
        engine = self.engine
        params = self._inputs.params
        if (
            self._phase
            and self.can_fold
            and self._are_complete(grads)
            and not engine.storage.moved(params)
        ):
            # A pack of empty leaves has no piece, so the first pass has saved nothing of it.
            packs = [pack for pack in engine.layout.packs if pack.partials]
            self._copy_back([weights for pack in packs for weights in pack.weights()])
            self._phase = self._phase._replace(backup=self._backup)

    def step(self, grads: Grads, inputs: PlainInputs) -> tuple[Report, Mapping[str, Any]]:
        """`Engine.step`, with what the first pass has found."""
        result = self.engine.step(grads, inputs, self._phase or WITHOUT_SAM)
        self._memory = self._phase = None
        return result

    def restore(self, evaluated: bool) -> None:
        """Undo `move`, unless the step is going to. It is safe to call twice."""
        if not evaluated:
            self._phase = None
        if self._phase is None or self._phase.backup is None:
            self.settle()

    def settle(self) -> None:
        """Undo `move` now, if nothing has."""
        if self._memory is not None:
            self._phase = self._phase and self._phase._replace(backup=None)
            self._copy_back(None)
            self.engine.storage.reattach(self._inputs.params, self._memory.storages)
            self._memory = None

    def _copy_back(self, pieces: Sequence[Tensor] | None) -> None:
        with for_lasting_tensors(self._inputs.params):
            if self._backup.restore(pieces):
                for pack in self.engine.layout.packs:
                    pack.store_params(None)
        torch.clear_autocast_cache()
