"""The engine's executor: it makes the passes of each step, by a script that it records once."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.devices import as_device_tensor
from .._compat.torch_private import is_traced
from .._plan.plan import Plan
from .._rule.formula import Formula, formula_of
from .._rule.objective import LOSS
from .._rule.variables import Variables
from .backends.sections import Path
from .backup import Backup
from .gradients import Loaded
from .hypers import HyperVector, schedule_formulas
from .jobs import Mode
from .kernel import TARGET, Piece
from .layout import make_layout
from .recording import Answer, Recording, Report, StepInputs
from .script import Script
from .storage import Storage, shards_of
from .worker import Pieces, PlainInputs, StepContext, Worker


class SamPhase(NamedTuple):
    """Where a call stands in a step with SAM. The defaults are those of any other step."""

    perturbs: bool = False  # True for the first pass.
    # The first pass saves the weights here. If the step gets it, large leaves are still moved.
    backup: Backup | None = None
    was_open: Mapping[int, Tensor] = {}  # The gates' answers in the first pass, by position.


WITHOUT_SAM = SamPhase()


class Executor:
    """All that follows from the formulas of a plan: the layout, and the scripts over it."""

    def __init__(
        self, plan: Plan, compiled: bool, rate_metrics: bool, before: "Executor | None" = None
    ) -> None:
        """`before` is the executor that this one replaces, because it has become stale."""
        self.compiled, self._rate_metrics = compiled, rate_metrics
        if before is None:
            formulas = [list(map(formula_of, stage.variants)) for stage in plan.stages]
            schedules = schedule_formulas(plan)
        else:
            formulas = [list(map(Formula.renewed, own)) for own in before.formulas]
            schedules = {key: own.renewed() for key, own in before.hypers.schedules.items()}
        self.formulas: list[list[Formula]] = formulas
        self.hypers: HyperVector = HyperVector(plan, schedules)
        shards = shards_of(plan, plan.leaves.tensors)
        self.layout = make_layout(plan.in_pairs(), formulas, shards, compiled)
        used = [formula.variables for own in formulas for formula in own]
        watched = [variables[hooks] for variables in used for hooks in ("leaf", "scalar")]
        watched += [schedule.variables for schedule in schedules.values()]
        self._changed = Variables.any_changed(watched)
        self._default_dtype = torch.get_default_dtype()
        self._scripts: dict[Hashable, Script] = {}
        self._flags: dict[str, tuple[Sequence[bool], Tensor]] = {}

    def is_stale(self) -> bool:
        """Whether something has changed that the graphs have taken for a constant."""
        return self._changed() or torch.get_default_dtype() != self._default_dtype

    def fastest_path(self) -> Path:
        """Whoever traces a step must see its scalars as tensors, so a CPU then goes a GPU's way."""
        return Path.COMPILED if self.compiled else Path.FOREACH if is_traced() else Path.IN_PLACE

    def run(
        self, storage: Storage, loaded: Loaded, plain: PlainInputs, phase: SamPhase
    ) -> tuple[Report, Mapping[str, Any], object]:
        """Return the report, the plain functions' new states, and all scalars that were read."""
        layout, (perturbs, backup, was_open) = self.layout, phase
        given = self._inputs(storage, loaded, plain, was_open)
        fusing = () if perturbs else layout.torch_fused.items()
        fused = tuple([bundle for bundle, own in fusing if own.serves(self.hypers, given.hypers)])
        # Since `is_stale` was asked, a schedule may have run, or the model at SAM's offset.
        ran_python = self.hypers.runs_python or (not perturbs and phase is not WITHOUT_SAM)
        stale_after = 0 if ran_python and self._changed() else None
        mode = Mode(perturbs, backup is not None and not perturbs, fused, stale_after)
        key, answers, inputs = (mode, given.form()), list[Answer](), given.flat()
        script, pieces = self._script(key, mode, given, answers), self._pieces(loaded, phase)
        for buffer in storage.scratch if perturbs or phase is WITHOUT_SAM else ():
            buffer.zero_()  # Scratch is zero unless a first pass has filled it.
        as_one_graph = loaded.one_graph and script.is_whole_step and stale_after is None
        backup = backup if perturbs else None
        if backup is not None:  # The worker saves a large leaf just before it moves that.
            saved = [b for b in pieces if b.packed or (as_one_graph and b in layout.perturbed())]
            backup.save([piece.param for b in saved for piece in pieces[b] if piece is not None])
        if as_one_graph:
            return script.run_as_one_graph(layout, inputs, pieces), {}, inputs
        context = StepContext(loaded, plain, self.hypers, backup, self._changed)
        worker = Worker(layout, self.fastest_path(), pieces, context)
        while (report := script.run(inputs, worker, answers)) is None:
            if mode.stale_after is None and self._changed():
                mode = mode._replace(stale_after=len(answers))
            forms = [(k, x.shape, x.stride(), x.dtype, x.device) for k, x in answers[-1].items()]
            key = key, (mode, len(answers), *forms)  # type: ignore[assignment]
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

    def _inputs(
        self, storage: Storage, loaded: Loaded, plain: PlainInputs, was_open: Mapping[int, Tensor]
    ) -> StepInputs:
        present, has_grad, only, is_dense = loaded.present, None, None, None
        if loaded.sparse is not None:
            dense = [i not in loaded.sparse.rows for i in range(len(present))]
            present = [own or not is_dense for own, is_dense in zip(present, dense, strict=True)]
            is_dense = self._uploaded("is_dense", dense)
        # A compiled kernel always selects on this, so a missing gradient compiles nothing new.
        if self.compiled or not loaded.complete:
            has_grad = self._uploaded("has_grad", present)
        if loaded.only is not None and self.layout.plan.runs_without_grads:
            only = self._uploaded("only", loaded.only)
        vector, loss = self.hypers.current(storage.scalars), plain.extras.get(LOSS)
        return StepInputs(vector, has_grad, only, loss, is_dense, storage.scalars, was_open)

    def _uploaded(self, name: str, flags: Sequence[bool]) -> Tensor:
        """The flags on the device. They are the same tensor for as long as they do not change."""
        if name not in self._flags or self._flags[name][0] != flags:
            self._flags[name] = flags, as_device_tensor(flags, self.layout.plan.device, torch.bool)
        return self._flags[name][1]

    def _pieces(self, loaded: Loaded, phase: SamPhase) -> Pieces:
        layout, stepped = self.layout, None if loaded.complete else loaded.stepped
        pieces = {bundle: bundle.pieces(loaded.grads, stepped) for bundle in layout.bundles}
        for bundle in layout.bundles if len(loaded.packs) < len(layout.packs) else ():
            if bundle.packed:
                packs = [pack for pack in bundle.blocks if pack.partials]
                pairs = zip(packs, pieces[bundle], strict=True)
                pieces[bundle] = [piece if pack in loaded.packs else None for pack, piece in pairs]
        if phase.backup is not None and not phase.perturbs:
            saved = phase.backup.copies
            for bundle in [bundle for bundle in layout.perturbed() if not bundle.packed]:
                pieces[bundle] = [
                    Piece(grad, saved[param], {**state, TARGET: param}, row)
                    for grad, param, state, row, _ in filter(None, pieces[bundle])
                ]
        return pieces
