"""The memory side of a step: running jobs over its pieces, and calling what must run as Python."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._plan.plain_formats import call_compressed
from .._plan.table import Values
from .._rule.rule import call_scalar_hook
from .._step.program import StageInputs
from .._step.pure_executor import after_plain
from .._trees.pairs import as_pairs
from .._trees.shards import as_shard_of, local
from .._trees.structure import map_tensors
from .backends.sections import Path
from .backends.torch_fused import FusedStep
from .backup import Backup
from .bundles import Bundle
from .gradients import Loaded
from .hypers import HyperVector
from .jobs import Job, Jobs, sums_of
from .kernel import Call, Calls
from .layout import Layout
from .pieces import Piece, Result
from .presence import Places

# By the places of a job and of a stage among those that measure in it: the terms of its sums.
Partials: TypeAlias = dict[tuple[int, int], Tensor]


class PlainInputs(NamedTuple):
    """What only plain functions need at a step."""

    params: Sequence[Tensor]
    states: Mapping[str, Any]
    extras: Mapping[str, Any]


class StepContext(NamedTuple):
    """What the passes need besides the pieces."""

    loaded: Loaded
    plain: PlainInputs
    hypers: HyperVector
    backup: Backup | None  # Only SAM's first pass has one. It saves the weights there.


class _PreparedJob(NamedTuple):
    """A job that is ready but for its table and its gradients. The lists go by batch."""

    calls: Calls
    weights: list[list[Tensor]]
    fused: list[FusedStep]


class Worker:
    """Holds the pieces of one step. Each public method is a pass, and only `finish` writes."""

    def __init__(
        self,
        layout: Layout,
        fastest: Path,
        places: Places,
        slices: Mapping[Bundle, Sequence[Tensor]],
        context: StepContext,
    ) -> None:
        """`slices` are the gradients of the pieces that are not left out."""
        self.layout = layout
        self.fastest = fastest
        self._places = dict(places)
        self._slices = dict(slices)
        self._context = context
        self._grads = context.loaded.grads
        self._sparse = context.loaded.sparse
        # A pass has replaced these bundles' gradients, so their calls serve only this step.
        self._advanced: set[Bundle] = set()
        self._state_writes: list[Callable[[], object]] = []  # Of the stages that have run already.
        self.plain_states: dict[str, Any] = dict(context.plain.states)
        # These are all scalars of the step, which a CUDA graph would read.
        self.values: list[Mapping[Any, Tensor]] = []

    def _pieces(self, bundle: Bundle) -> list[Piece | None]:
        grads = iter(self._slices[bundle])
        return [
            None if place is None else Piece(next(grads), *place) for place in self._places[bundle]
        ]

    def _replace_pieces(self, bundle: Bundle, pieces: Sequence[Piece | None]) -> None:
        self._places[bundle] = [None if piece is None else piece[1:] for piece in pieces]
        self._slices[bundle] = [piece.grad for piece in pieces if piece is not None]
        self._advanced.add(bundle)

    def _prepared(self, job: Job, table: Tensor) -> _PreparedJob:
        bundle = job.bundle
        key = job, self.fastest, torch.get_num_threads()
        known = {} if bundle in self._advanced else self._context.loaded.presence.prepared
        if key not in known:
            kernel = job.kernel(self.fastest)
            batches = kernel.batches(list(filter(None, self._pieces(bundle))))
            weights = [[piece.param for piece in batch] for batch in batches]
            fused = []
            if job.ends_fused:
                fused = list(map(self.layout.torch_fused[bundle].prepared, batches))
            known[key] = _PreparedJob(kernel.prepared(table, batches), weights, fused)
        prepared: _PreparedJob = known[key]
        return prepared

    def _calls(self, job: Job, table: Tensor) -> list[Call]:
        """The call for each batch of the pieces that are present."""
        return self._prepared(job, table).calls(table, self._slices[job.bundle])

    def _results(self, job: Job, table: Tensor) -> list[Result]:
        """The result of each piece that is present."""
        return [result for call in self._calls(job, table) for result in call()]

    def measure(self, jobs: Jobs) -> Partials:
        partials: Partials = {}
        for i, (job, table) in enumerate(jobs):
            partials |= self._partials(i, job, self._results(job, table))
        return partials

    def _partials(self, place: int, job: Job, results: Sequence[Result]) -> Partials:
        joined = self._joined(job, results)
        counts = job.spec.sum_counts
        if len(counts) == 1:
            return {(place, 0): joined}
        terms = len(joined) // job.spec.sum_count
        by_stage = joined.split_with_sizes([count * terms for count in counts])
        return {(place, k): part for k, part in enumerate(by_stage)}

    def _joined(self, job: Job, results: Sequence[Result]) -> Tensor:
        """All partial sums of the first sum, then those of the next."""
        bundle = job.bundle
        count = job.spec.sum_count
        if not results:
            return bundle.no_partials(count)
        sums = [result.sums for result in results]
        if len(sums) < len(self._places[bundle]):
            sums = self._with_zeros(bundle, sums)
        terms = [of_piece[k] for k in range(count) for of_piece in sums]
        if not bundle.sums_by_row:
            return torch.stack(terms)
        return torch.cat(terms) if len(terms) > 1 else terms[0]

    def _with_zeros(self, bundle: Bundle, sums: list[Sequence[Tensor]]) -> list[Sequence[Tensor]]:
        """The sums of the pieces that are present, with zeros in the places of the others."""
        zeros = bundle.no_partials(1)
        blanks = zeros.split_with_sizes(bundle.partials) if bundle.sums_by_row else zeros.unbind()
        present = iter(sums)
        complete: list[Sequence[Tensor]] = []
        for place, blank in zip(self._places[bundle], blanks, strict=True):
            complete.append([blank] * len(sums[0]) if place is None else next(present))
        return complete

    def measure_on_ranks(self, jobs: Jobs, position: int) -> dict[int, Tensor]:
        partials = list(self.measure(jobs).values())
        return {0: sums_of(self.layout, self.layout.plan.stages[position], partials)}

    def add_over_pipeline(self, sums: Tensor) -> dict[int, Tensor]:
        meshes = [sharding.mesh for sharding in self.layout.shardings if sharding is not None]
        total = sums.to(meshes[0].device_type if meshes else sums.device, copy=True)
        torch.distributed.all_reduce(total, group=self.layout.pipeline)
        return {0: total.to(sums.device)}

    def advance(self, jobs: Jobs) -> None:
        """Replace each piece's gradient by its update. New state waits for `finish`."""
        for job, table in jobs:
            results = self._results(job, table)
            pieces = self._pieces(job.bundle)
            present = [(i, piece) for i, piece in enumerate(pieces) if piece is not None]
            for (i, piece), result in zip(present, results, strict=True):
                pieces[i] = piece.after(result)
                for key, new in result.state.items():
                    self._state_writes.append(functools.partial(piece.state[key].copy_, new))
            self._replace_pieces(job.bundle, pieces)

    def write_later(self, jobs: Jobs) -> None:
        """Have `finish` run these jobs on the pieces as they are now."""
        for job, table in jobs:
            self._state_writes += self._calls(job, table)

    def finish(
        self,
        jobs: Jobs,
        hypers: Tensor,
        counts: Sequence[Tensor],
        is_closed: Sequence[Tensor | None],
    ) -> Partials:
        """Write the state and the weights, and return the sums that only metrics read.

        torch's fused kernels need the last two: the new counts, and for each job its gate's answer.
        """
        if self._sparse is not None and self._context.backup is None:
            self._sparse.catch_up()  # If a rule raises, nothing has been written yet.
        for buffer, new in zip(self.layout.fused_counts.values(), counts, strict=False):
            buffer.copy_(new)
        # Making a call ready may compile it, which may fail. So all are ready before any writes.
        ready = []
        for (job, table), closed in zip(jobs, is_closed, strict=True):
            ready.append(self._last_calls(job, table, hypers, closed))
        for write in self._state_writes:
            write()
        partials: Partials = {}
        for i, (job, _) in enumerate(jobs):
            results = [result for call in ready[i] for result in call() or ()]
            if job.spec.sum_count:
                partials |= self._partials(i, job, results)
        return partials

    def _last_calls(
        self, job: Job, table: Tensor, hypers: Tensor, is_closed: Tensor | None
    ) -> list[Callable[[], Any]]:
        prepared = self._prepared(job, table)
        calls: list[Callable[[], Any]] = [*prepared.calls(table, self._slices[job.bundle])]
        if job.ends_fused:
            fused = self.layout.torch_fused[job.bundle]
            keywords = fused.keywords(self._context.hypers, hypers, self.fastest is Path.FOREACH)
            if is_closed is not None:
                keywords = {**keywords, "found_inf": is_closed}
            pairs = zip(prepared.fused, calls, strict=True)
            calls = [functools.partial(step, keywords, call) for step, call in pairs]
        backup = self._context.backup
        if backup is None or job.bundle.packed:
            return calls
        with_saves: list[Callable[[], Any]] = []
        for weights, call in zip(prepared.weights, calls, strict=True):
            with_saves += [functools.partial(backup.save, weights), call]
        return with_saves

    def call_hook(self, position: int, hook: str, values: Values) -> Values:
        return call_scalar_hook(self.layout.plan.stages[position].variants[0], hook, values)

    def call_plain(
        self, position: int, values: Values, on: Tensor | None, tree_on: Tensor | None
    ) -> dict[str, Tensor]:
        """Call plain functions. If they drop some leaves, the answer says which ones remain."""
        plan = self.layout.plan
        stage = plan.stages[position]
        params, _, extras = self._context.plain
        if plan.complex_leaves:
            params = list(map(as_pairs, params))
        updates = self._updates_by_leaf()
        given: list[Any] = list(updates)
        for i, update in enumerate(updates):
            if update is not None:
                given[i] = as_shard_of(update, params[i])

        old_state = self.plain_states.get(stage.plain_key, ())
        returned, state = call_compressed(
            stage, plan.leaves, given, old_state, params, extras, tree_on, values
        )
        # The results are copied, because the functions may have returned the weights themselves.
        if self._context.backup is None and stage.plain_key in self.plain_states:
            self.plain_states[stage.plain_key] = map_tensors(torch.clone, state)
        for i, new in returned.items():
            returned[i] = None if new is None else local(new, params[i]).clone()

        present = [None if self._grads[i] is None else update for i, update in enumerate(updates)]
        self._grads, remaining = after_plain(plan, present, returned, on)
        self._slice_anew()
        return {} if remaining is None else {"remaining": remaining}

    def _updates_by_leaf(self) -> list[Tensor | None]:
        """They are copies, because an update may still be the caller's gradient."""
        updates: list[Tensor | None] = [None] * len(self.layout.plan.frozen)
        for bundle in self._places:
            copies = [None if x is None else x.grad.clone() for x in self._pieces(bundle)]
            for leaf, update in bundle.unpack(copies):
                updates[leaf] = update
        return updates

    def _slice_anew(self) -> None:
        """Give the pieces the updates that plain functions have returned."""
        stepped = [grad is not None for grad in self._grads]
        for bundle in list(self._places):
            sliced = bundle.pieces(self._grads, stepped, anew=True)
            pieces: list[Piece | None] = []
            for old, new in zip(self._pieces(bundle), sliced, strict=True):
                if old is None or new is None:
                    pieces.append(None)
                else:
                    pieces.append(new._replace(state=old.state))
            self._replace_pieces(bundle, pieces)

    def _stage_inputs(self, position: int, *rest: Any) -> StageInputs:
        return StageInputs(self.layout.plan.stages[position], *rest)

    def apply_to_rows(self, stages: Sequence[tuple[Any, ...]]) -> None:
        assert self._sparse is not None
        for arguments in stages:
            self._sparse.executor.apply(self._stage_inputs(*arguments))

    def measure_rows(self, stage: tuple[Any, ...]) -> dict[int, Tensor]:
        assert self._sparse is not None
        return dict(enumerate(self._sparse.executor.measure(self._stage_inputs(*stage))))
