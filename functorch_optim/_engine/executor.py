"""The engine's executor: it makes the passes of each step, by a script that it records once."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._compat.torch_private import is_traced
from .._plan.plan import Plan
from .._rule.objective import LOSS
from .._tracing.formula import formula_of
from .backends.sections import Path
from .backup import Backup
from .bundles import Bundle
from .distributed.owners import Ranks
from .gradients import Loaded
from .hypers import HyperVector
from .jobs import Mode
from .layout import make_layout
from .memory import shards_of
from .passes import Answer, Report, StepInputs
from .presence import Places
from .recording import Recording
from .script import Script
from .storage import Storage
from .worker import PlainInputs, StepContext, Worker


class SamPhase(NamedTuple):
    """Where a call stands in a step with SAM. The defaults are those of any other step."""

    perturbs: bool = False  # True for the first pass.
    # The first pass saves the weights here. The step gets it too if it is to undo the offset.
    backup: Backup | None = None
    was_open: Mapping[int, Tensor] = {}  # The gates' answers in the first pass, by position.


WITHOUT_SAM = SamPhase()


class Executor:
    """All that follows from the formulas of a plan: the layout, and the scripts over it."""

    def __init__(self, plan: Plan, compiled: bool, rate_metrics: bool, ranks: Ranks) -> None:
        self.formulas = [list(map(formula_of, stage.variants)) for stage in plan.stages]
        self.hypers = HyperVector(plan)
        shards = shards_of(plan, plan.leaves.tensors)
        self.layout = make_layout(plan.in_pairs(), self.formulas, shards, compiled, ranks)
        self._rate_metrics = rate_metrics
        self._scripts: dict[Hashable, Script] = {}

    def fastest_path(self) -> Path:
        """Whoever traces a step must see its operations, so a CPU then goes a GPU's way."""
        if self.layout.compiled:
            return Path.COMPILED
        return Path.FOREACH if is_traced() else Path.NATIVE

    def run(
        self, storage: Storage, loaded: Loaded, plain: PlainInputs, phase: SamPhase, is_whole: bool
    ) -> tuple[Report, Mapping[str, Any], object]:
        """Return the report, the plain functions' new states, and all scalars that were read.

        `is_whole` says that no later call belongs to this step.
        """
        layout = self.layout
        presence = loaded.presence
        given = StepInputs(
            self.hypers.current(storage.scalars),
            presence.has_grad,
            presence.only,
            plain.extras.get(LOSS),
            presence.is_dense,
            storage.scalars,
            phase.was_open,
        )
        backup = phase.backup if phase.perturbs else None
        saved = phase.backup.copies if phase.backup and not phase.perturbs else None
        fused: tuple[Bundle, ...] = ()
        if layout.torch_fused and not phase.perturbs:
            fused = self._fused_bundles(given.hypers)
        mode = Mode(phase.perturbs, saved is not None, fused)
        answers: list[Answer] = []
        key: Hashable = mode, given.form()
        inputs = given.flat()
        script = self._scripts.get(key) or self._script(key, mode, given, answers)
        places, grads = presence.sliced(loaded.grads, saved)
        if phase.perturbs or phase is WITHOUT_SAM:
            for buffer in storage.scratch:
                buffer.zero_()  # Scratch is zero unless a first pass has filled it.
        fastest = self.fastest_path()
        if fastest is Path.NATIVE and layout.is_all_native and script.native is not None:
            form = script, is_whole, given.hypers is self.hypers.uploaded
            if form not in presence.prepared:
                lasting = self._lasting(given)
                scalars = storage.scalars if is_whole else None
                presence.prepared[form] = script.native.bound(places, grads, lasting, scalars)
            bound = presence.prepared[form]
            if bound is not None:
                if backup is not None:
                    backup.save(_weights_in(places, layout.perturbed()))
                return script.native.run(bound, inputs, grads), {}, inputs
        if backup is not None:  # The worker saves a large leaf just before it moves that.
            backup.save(_weights_in(places, [bundle for bundle in places if bundle.packed]))
        context = StepContext(loaded, plain, self.hypers, backup)
        worker = Worker(layout, fastest, places, grads, context)
        while (report := script.run(inputs, worker, answers)) is None:
            forms = [(k, x.shape, x.stride(), x.dtype, x.device) for k, x in answers[-1].items()]
            key = key, (len(answers), *forms)
            script = self._script(key, mode, given, answers)
        return report, worker.plain_states, worker.values

    def _lasting(self, given: StepInputs) -> list[Tensor | None]:
        """The inputs that stay the same tensors for as long as the same leaves have gradients."""
        lasting = [self.hypers.uploaded, given.has_grad, given.only, *given.scalars.values()]
        ids = set(map(id, lasting))
        return [x if id(x) in ids else None for x in given.flat()]

    def _fused_bundles(self, vector: Tensor) -> tuple[Bundle, ...]:
        kernels = self.layout.torch_fused.items()
        return tuple([bundle for bundle, kernel in kernels if kernel.serves(self.hypers, vector)])

    def _script(
        self, key: Hashable, mode: Mode, given: StepInputs, answers: list[Answer]
    ) -> Script:
        if key not in self._scripts:
            recording = Recording(
                self.layout, self.formulas, self.hypers, mode, self._rate_metrics, given, answers
            )
            self._scripts[key] = Script(recording, len(answers))
        return self._scripts[key]


def _weights_in(places: Places, bundles: Sequence[Bundle]) -> list[Tensor]:
    return [place[0] for bundle in bundles for place in places[bundle] if place is not None]
