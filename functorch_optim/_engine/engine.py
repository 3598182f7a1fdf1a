"""One chain over one tree, stepped in place. `make_step` and the adapter both drive this."""

import contextlib
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.autocast import without_autocast
from .._compat.devices import is_capturing
from .._compat.torch_private import copy_all
from .._plan.plan import Plan
from .._step.objective import Grads
from .._trees.shards import local
from .capture import check_capturable, check_warm
from .distributed.owners import ALONE, Ranks
from .executor import WITHOUT_SAM, Executor, SamPhase
from .gradients import Loaded, load_gradients
from .layout import Layout
from .passes import Report
from .plain_buffers import PlainBuffers
from .skips import skip_watches
from .storage import Pinned, Storage
from .worker import PlainInputs


def for_lasting_tensors(params: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """No autograd, and no inference mode, whose tensors a later step could not write to."""
    if not torch.is_inference_mode_enabled() or any(map(Tensor.is_inference, params)):
        return torch.set_grad_enabled(False)  # It costs less than `no_grad`.
    stack = contextlib.ExitStack()
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.no_grad())
    return stack


def can_compile(plan: Plan) -> bool:
    """A compiled kernel would write to a negated view without its sign."""
    pairs = zip(plan.leaves.tensors, plan.frozen, strict=True)
    return not any(param.is_neg() for param, is_frozen in pairs if not is_frozen)


class PartialStep(NamedTuple):
    """The leaves that one of several calls of `Engine.step` takes. Together they are one step."""

    leaves: list[bool]
    is_last: bool  # Only the last call advances the state of the whole tree.


class Engine:
    """Gives the pure update's result, in the memory of the parameters and the state.

    Before each step, `holds` must be true of the caller's tensors. Otherwise the caller must call
    `bind` and then `storage.watch`. Between steps the engine keeps none of those tensors alive.
    """

    def __init__(
        self,
        plan: Plan,
        compiled: bool,
        rate_metrics: bool,
        as_floats: Sequence[str] = (),
        ranks: Ranks = ALONE,
    ) -> None:
        """`as_floats` are the leaves' counts that are to be stored as floats."""
        pairs = zip(plan.leaves.tensors, plan.frozen, strict=True)
        self._devices = {param.device for param, is_frozen in pairs if not is_frozen}
        self._devices.add(plan.device)
        check_warm(*self._devices)
        self.plan = plan.without_tensors()
        rates = plan.rate_metrics if rate_metrics else ()
        self.storage = Storage(plan, [*plan.tree_scalars, *rates], as_floats)
        with for_lasting_tensors(plan.leaves.tensors):
            self._executor = Executor(plan, compiled and can_compile(plan), rate_metrics, ranks)
        self._plain_buffers = PlainBuffers()
        self._skip_watches = skip_watches(plan)
        self._is_mid_step = False  # True between two calls of `step` that belong to one step.
        self._captured: list[object] = []  # What a CUDA graph reads, and a later step may replace.

    @property
    def layout(self) -> Layout:
        return self._executor.layout

    @property
    def called(self) -> Mapping[Any, Tensor]:
        """What the schedules that run as Python gave in the last step, under `Row.sample`."""
        return self._executor.hypers.called

    def holds(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> bool:
        """Whether these are the tensors of the last `bind`."""
        return self.storage.holds(params, state)

    def bind(self, params: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
        """Take over the state at `storage.addresses`, and return the tensors that now hold it."""
        check_warm(*self._devices)
        self.storage.release()
        with for_lasting_tensors(params):
            return self.storage.bind(self.layout, params, state)

    def keep_for_replays(self, tensors: object) -> None:
        """If the step is being captured, keep these allocated for as long as the engine lives."""
        if any(map(is_capturing, self._devices)):
            self._captured.append(tensors)

    def step(
        self,
        grads: Grads,
        inputs: PlainInputs,
        phase: SamPhase = WITHOUT_SAM,
        partial: PartialStep | None = None,
    ) -> tuple[Report, Mapping[str, Any]]:
        """Update the parameters and the state, or perturb the parameters if `phase` says so.

        It returns what the scalar work has found, and the new states of the plain functions.
        """
        plan = self.plan
        layout = self.layout
        storage = self.storage
        if capturing := any(map(is_capturing, self._devices)):
            check_capturable(layout, self._executor.hypers, inputs.states)
        if phase.perturbs or not self._is_mid_step:
            for watch in self._skip_watches:
                watch.check(storage.scalars)
            self._executor.hypers.begin_step()
        self._is_mid_step = False
        params = inputs.params
        only = None
        if partial is not None:
            only = list(map(operator.and_, partial.leaves, storage.trainable))
        # User code runs within a step, and may drop memory to which the engine holds bare pointers.
        with Pinned(storage), for_lasting_tensors(params), without_autocast(plan.autocast_types):
            stages = plan.first_pass if phase.perturbs else plan.main_pass
            loaded = load_gradients(layout, storage, params, grads, stages, only)
            is_whole = partial is None or partial.is_last
            report, plain_states, values = self._executor.run(
                storage, loaded, inputs, phase, is_whole
            )
            self._write_back(loaded, params, phase)
            if report.outcome.scalars:
                self._write_scalars(report.outcome.scalars, partial)
            if plain_states and not phase.perturbs:
                plain_states = self._plain_buffers.settled(inputs.states, plain_states)
        if capturing:
            self._captured.append(values)
        self._is_mid_step = phase.perturbs or (partial is not None and not partial.is_last)
        return report, plain_states

    def _write_scalars(self, changed: Mapping[str, Tensor], partial: PartialStep | None) -> None:
        waiting = self.plan.tree_scalars if partial is not None and not partial.is_last else ()
        if waiting:
            changed = {key: new for key, new in changed.items() if key not in waiting}
        copy_all(list(map(self.storage.scalars.__getitem__, changed)), list(changed.values()))

    def _write_back(self, loaded: Loaded, params: Sequence[Tensor], phase: SamPhase) -> None:
        presence = loaded.presence
        for pack in presence.packs:
            pack.store_params(None if presence.complete else presence.stepped)
        written = list(itertools.compress(params, presence.stepped))
        if loaded.sparse is not None and not phase.perturbs:
            loaded.sparse.write()
            written += [params[i] for i in loaded.sparse.rows]
        # The engine's aliases have version counters of their own.
        torch.autograd.graph.increment_version(
            list(map(local, written)) if self.storage.has_dtensors else written
        )
