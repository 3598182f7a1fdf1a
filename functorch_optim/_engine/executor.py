"""The engine's executor: it makes the passes of each step, by a script that it records once."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .._compat.torch_private import is_traced
from .._plan.plan import Plan
from .._rule.objective import LOSS
from .._tracing.formula import formula_of
from .backends.sections import Path
from .backup import Backup
from .distributed.owners import Ranks
from .gradients import Loaded
from .hypers import HyperVector
from .jobs import Mode
from .layout import make_layout
from .recording import Answer, Recording, Report, StepInputs
from .script import Script
from .storage import Storage, shards_of
from .worker import PlainInputs, StepContext, Worker


class SamPhase(NamedTuple):
    """Where a call stands in a step with SAM. The defaults are those of any other step."""

    perturbs: bool = False  # True for the first pass.
    # The first pass saves the weights here. If the step gets it, large leaves are still moved.
    backup: Backup | None = None
    was_open: Mapping[int, Tensor] = {}  # The gates' answers in the first pass, by position.


WITHOUT_SAM = SamPhase()


class Executor:
    """All that follows from the formulas of a plan: the layout, and the scripts over it."""

    def __init__(self, plan: Plan, compiled: bool, rate_metrics: bool, ranks: Ranks) -> None:
        self.compiled = compiled
        self.formulas = [list(map(formula_of, stage.variants)) for stage in plan.stages]
        self.hypers = HyperVector(plan)
        shards = shards_of(plan, plan.leaves.tensors)
        self.layout = make_layout(plan.in_pairs(), self.formulas, shards, compiled, ranks)
        self._rate_metrics = rate_metrics
        self._scripts: dict[Hashable, Script] = {}

    def fastest_path(self) -> Path:
        """Whoever traces a step must see its scalars as tensors, so a CPU then goes a GPU's way."""
        return Path.COMPILED if self.compiled else Path.FOREACH if is_traced() else Path.IN_PLACE

    def run(
        self, storage: Storage, loaded: Loaded, plain: PlainInputs, phase: SamPhase
    ) -> tuple[Report, Mapping[str, Any], object]:
        """Return the report, the plain functions' new states, and all scalars that were read."""
        layout, hypers, (perturbs, backup, was_open) = self.layout, self.hypers, phase
        presence, scalars = loaded.presence, storage.scalars
        given = StepInputs(
            hypers.current(scalars),
            presence.has_grad,
            presence.only,
            plain.extras.get(LOSS),
            presence.is_dense,
            scalars,
            was_open,
        )
        fusing = () if perturbs else layout.torch_fused.items()
        fused = tuple([bundle for bundle, own in fusing if own.serves(hypers, given.hypers)])
        saved, backup = (None, backup) if perturbs or not backup else (backup.copies, None)
        mode = Mode(perturbs, saved is not None, fused)
        answers: list[Answer] = []
        key, inputs = (mode, given.form()), given.flat()
        script = self._scripts.get(key) or self._script(key, mode, given, answers)
        places, grads = presence.sliced(loaded.grads, saved)
        for buffer in storage.scratch if perturbs or phase is WITHOUT_SAM else ():
            buffer.zero_()  # Scratch is zero unless a first pass has filled it.
        as_one_graph = presence.one_graph and script.is_whole_step
        if backup is not None:  # The worker saves a large leaf just before it moves that.
            first = [b for b in places if b.packed or (as_one_graph and b in layout.perturbed())]
            backup.save([place[0] for b in first for place in places[b] if place is not None])
        if as_one_graph:
            one_graph = script.run_as_one_graph
            return one_graph(layout, inputs, places, grads, presence.prepared), {}, inputs
        context = StepContext(loaded, plain, hypers, backup, storage.buffers)
        worker = Worker(layout, self.fastest_path(), places, grads, context)
        while (report := script.run(inputs, worker, answers)) is None:
            forms = [(k, x.shape, x.stride(), x.dtype, x.device) for k, x in answers[-1].items()]
            key = key, (len(answers), *forms)  # type: ignore[assignment]
            script = self._script(key, mode, given, answers)
        return report, worker.plain_states, worker.values

    def _script(
        self, key: Hashable, mode: Mode, given: StepInputs, answers: list[Answer]
    ) -> Script:
        script = self._scripts.get(key)
        if script is None:
            arguments = self.formulas, self.hypers, mode, self._rate_metrics, given, answers
            script = self._scripts[key] = Script(Recording(self.layout, *arguments), len(answers))
        return script
