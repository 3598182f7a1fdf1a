"""The memory side of a step: running jobs over its pieces, and calling what must run as Python."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.inductor import computed_once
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
from .blocks import Grads
from .bundles import Bundle
from .gradients import Loaded
from .hypers import HyperVector
from .jobs import Job, Jobs, sums_of
from .kernel import Buffers, Call, Calls, Piece, Result
from .layout import Layout
from .presence import Places
from .sparse_step import SparseStep

_SUMS_OF = operator.attrgetter("sums")


class PlainInputs(NamedTuple):
    """What only plain functions need at a step."""

    params: Sequence[Tensor]
    states: Mapping[str, Any]
    extras: Mapping[str, Any]


class StepContext(NamedTuple):
    """What only some passes need besides the pieces. A step as one graph has none of those."""

    loaded: Loaded
    plain: PlainInputs
    hypers: HyperVector
    backup: Backup | None  # Only SAM's first pass has one. It saves the weights there.
    buffers: Buffers


class _PreparedJob(NamedTuple):
    """A job that is ready but for its table and its gradients. The lists go by batch."""

    calls: Calls
    weights: list[list[Tensor]]
    fused: list[FusedStep]


class Worker:
    """Holds the pieces of one step. Each public method is a pass, and only `finish` writes.

    A kernel empties the CPU's caches, after which Python is several times slower. So all calls of
    a pass are made ready first, and then made back to back.
    """

    def __init__(
        self,
        layout: Layout,
        fastest: Path,
        places: Places,
        slices: Mapping[Bundle, Sequence[Tensor]],
        context: Any = None,
    ) -> None:
        """`slices` are the gradients of the pieces that are not left out."""
        self.layout, self.fastest = layout, fastest
        self._places, self._slices = dict(places), dict(slices)
        self._context: StepContext = context
        self._grads: Grads = context.loaded.grads if context else []
        self._sparse: SparseStep | None = context.loaded.sparse if context else None
        self._buffers: Buffers = context.buffers if context else {}
        self._prepared: dict[Hashable, Any] = context.loaded.presence.prepared if context else {}
        # A pass has replaced these bundles' gradients, so their calls serve only this step.
        self._advanced: set[Bundle] = set()
        self._state_writes: list[Callable[[], object]] = []  # Of the stages that have run already.
        self.plain_states: dict[str, Any] = dict(context.plain.states) if context else {}
        # These are all scalars of the step, which a CUDA graph would read.
        self.values: list[Mapping[Any, Tensor]] = []

    def _pieces(self, bundle: Bundle) -> list[Piece | None]:
        grads = iter(self._slices[bundle])
        return [place and Piece(next(grads), *place) for place in self._places[bundle]]  # type: ignore[misc]

    def _replace_pieces(self, bundle: Bundle, pieces: Sequence[Piece | None]) -> None:
        self._places[bundle] = [piece and piece[1:] for piece in pieces]
        self._slices[bundle] = [piece.grad for piece in pieces if piece is not None]
        self._advanced.add(bundle)

    def _calls(
        self, job: Job, table: Tensor, buffers: Buffers | None
    ) -> tuple[_PreparedJob, list[Call]]:
        """The call for each batch of the pieces that are present."""
        bundle, key = job.bundle, (job, self.fastest, torch.get_num_threads())
        table = computed_once(table) if self.fastest is Path.ONE_GRAPH else table
        known = {} if bundle in self._advanced else self._prepared
        if key not in known:
            kernel = job.kernel(self.fastest)
            batches = kernel.batches(list(filter(None, self._pieces(bundle))))
            known[key] = _PreparedJob(
                kernel.prepared(table, batches, buffers),
                [[piece.param for piece in batch] for batch in batches],
                [self.layout.torch_fused[bundle].prepared(b) for b in batches if job.ends_fused],
            )
        prepared = known[key]
        return prepared, prepared.calls(table, self._slices[bundle])

    def _results(self, jobs: Jobs, buffers: Buffers | None, order: int = 1) -> list[list[Result]]:
        """Run the jobs. For each, return the result of each piece that is present."""
        ready = [self._calls(job, table, buffers)[1] for job, table in jobs]
        return [
            list(itertools.chain(*list(map(operator.call, calls[::order]))[::order]))
            for calls in ready[::order]
        ][::order]

    def measure(self, jobs: Jobs) -> dict[int, Tensor]:
        """For each job, all partial sums of the first sum, then those of the next."""
        # Backwards, the pass ends on the memory with which the next one begins.
        results = self._results(jobs, self._buffers, 1 if self.layout.in_order else -1)
        return {i: self._joined(job, results[i]) for i, (job, _) in enumerate(jobs)}

    def _joined(self, job: Job, results: Sequence[Result]) -> Tensor:
        bundle, pieces, count = job.bundle, self._places[job.bundle], job.spec.sum_count
        if not results:
            return bundle.no_partials(count)
        sums = list(map(_SUMS_OF, results))
        if len(sums) < len(pieces):
            zeros, found = bundle.no_partials(1), iter(sums)
            blanks = (
                zeros.split_with_sizes(bundle.partials) if bundle.sums_by_row else zeros.unbind()
            )
            pairs = zip(pieces, blanks, strict=True)
            sums = [[blank] * count if piece is None else next(found) for piece, blank in pairs]
        terms = list(itertools.chain(*zip(*sums, strict=True)))
        if not bundle.sums_by_row:
            return torch.stack(terms)
        return torch.cat(terms) if terms[1:] else terms[0]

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
        for (job, _), results in zip(jobs, self._results(jobs, None), strict=True):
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
            self._state_writes += self._calls(job, table, self._buffers)[1]

    def finish(self, jobs: Jobs, hypers: Tensor, counts: Sequence[Tensor]) -> None:
        """Write the state and the weights. `counts` are the new ones, for torch's fused kernels."""
        calls, context = self._state_writes, self._context
        if self._sparse is not None and context.backup is None:
            self._sparse.catch_up()  # If a rule raises, nothing has been written yet.
        for buffer, new in zip(self.layout.fused_counts.values(), counts, strict=False):
            buffer.copy_(new)
        for job, table in jobs:
            own: list[Any]
            prepared, own = self._calls(job, table, self._buffers)
            if job.ends_fused:
                fused, traced = self.layout.torch_fused[job.bundle], self.fastest is Path.FOREACH
                keywords = itertools.repeat(fused.keywords(context.hypers, hypers, traced))
                own = list(map(functools.partial, prepared.fused, keywords, own))
            if context and context.backup is not None and not job.bundle.packed:
                # Each batch is saved just in time, so that the kernel finds it in the cache.
                saves = [functools.partial(context.backup.save, each) for each in prepared.weights]
                own = list(itertools.chain(*zip(saves, own, strict=True)))
            calls += own
        for call in calls:
            call()

    def call_hook(self, position: int, hook: str, values: Values) -> Values:
        return call_scalar_hook(self.layout.plan.stages[position].variants[0], hook, values)

    def call_plain(
        self, position: int, values: Values, on: Tensor | None, tree_on: Tensor | None
    ) -> dict[str, Tensor]:
        """Call plain functions. If they drop some leaves, the answer says which ones remain."""
        plan, context = self.layout.plan, self._context
        stage, (params, _, extras) = plan.stages[position], context.plain
        params = list(map(as_pairs, params)) if plan.complex_leaves else params
        updates: list[Any] = [None] * len(plan.frozen)
        by_bundle = {bundle: self._pieces(bundle) for bundle in self._places}
        for bundle, pieces in by_bundle.items():
            # They are copies, because an update may still be the caller's gradient.
            for i, update in bundle.unpack([piece and piece.grad.clone() for piece in pieces]):
                updates[i] = update
        given: list[Any] = [
            x if x is None else as_shard_of(x, params[i]) for i, x in enumerate(updates)
        ]
        old_state = self.plain_states.get(stage.plain_key, ())
        returned, state = call_compressed(
            stage, plan.leaves, given, old_state, params, extras, tree_on, values
        )
        # These are copies, because the functions may have returned weights, which are to change.
        if context.backup is None and stage.plain_key in self.plain_states:
            self.plain_states[stage.plain_key] = map_tensors(torch.clone, state)
        for i, new in returned.items():
            returned[i] = None if new is None else local(new, params[i]).clone()
        present = [None if self._grads[i] is None else update for i, update in enumerate(updates)]
        self._grads, remaining = after_plain(plan, present, returned, on)
        stepped = [grad is not None for grad in self._grads]
        for bundle, pieces in by_bundle.items():
            pairs = zip(pieces, bundle.pieces(self._grads, stepped, anew=True), strict=True)
            pieces = [old and new and new._replace(state=old.state) for old, new in pairs]
            self._replace_pieces(bundle, pieces)
        return {} if remaining is None else {"remaining": remaining}

    def _stage_inputs(self, position: int, *rest: Any) -> StageInputs:
        return StageInputs(self.layout.plan.stages[position], *rest)

    def apply_to_rows(self, stages: Sequence[tuple[Any, ...]]) -> None:
        assert self._sparse is not None
        for own in stages:
            self._sparse.executor.apply(self._stage_inputs(*own))

    def measure_rows(self, stage: tuple[Any, ...]) -> dict[int, Tensor]:
        assert self._sparse is not None
        return dict(enumerate(self._sparse.executor.measure(self._stage_inputs(*stage))))
