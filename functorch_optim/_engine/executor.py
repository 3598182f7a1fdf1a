"""The engine's passes over memory. Stages wait for a sum or the end, and then run fused."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._rule.numerics import scalar_dtype, working_dtype
from .._rule.ways import Way
from .._step.program import Visit
from .._step.pure_executor import after_plain
from .._trees.structure import map_tensors
from .backup import Backup
from .blocks import GradsByLeaf
from .kernel import Backend, Call, Finish, Kernel, KernelSpec, Link
from .layout import Layout
from .sharding import add_across_ranks, as_shard_of, local

Results: TypeAlias = dict[int, list[Sequence[Tensor]]]  # for each block, what its calls returned


class PlainInputs(NamedTuple):
    """What only plain functions need at a step."""

    params: Sequence[Tensor]
    states: Mapping[str, Any]
    extras: Mapping[str, Any]


class FusedExecutor:
    """One in-place pass, made by the engine. It writes nothing before `finish`.

    A fused stage is cheap and gives the same result each time, so it runs again for each later
    sum, and needs no memory. Any other stage runs once, and its results are kept until the end.
    """

    def __init__(
        self,
        layout: Layout,
        backend: Backend,
        grads: GradsByLeaf,
        saves_state: bool,
        plain: PlainInputs,
    ) -> None:
        self._layout, self._backend, self._grads = layout, backend, grads
        self._saves_state, self._plain = saves_state, plain
        self.plain_states = dict(plain.states)
        self._pieces = [list(block.pieces(grads)) for block in layout.blocks]
        # For each kind: the stages that its pieces have not yet been through.
        self._waiting: list[list[Visit]] = [[] for _ in layout.kinds]
        self._state_writes: list[Call] = []  # of the stages that they have been through

    def apply(self, visit: Visit) -> None:
        for k in self._layout.kinds_at[visit.stage.position]:
            self._waiting[k].append(visit)

    def measure(self, visit: Visit) -> Sequence[Tensor]:
        layout, position = self._layout, visit.stage.position
        measured = layout.kinds_at[position]
        eager = range(len(layout.kinds)) if layout.in_order else ()
        self._run_once(
            [k for k in eager if self._waits_for(k, Way.EAGER)]
            + [k for k in measured if self._waits_for(k, Way.WHOLE)]
        )
        calls = self._calls({k: [*self._waiting[k], visit] for k in measured}, "measure")
        # Backwards, it ends on the memory with which the next pass begins.
        return self._sums(visit, self._make(calls if layout.in_order else calls[::-1]))

    def _sums(self, visit: Visit, results: Results) -> Sequence[Tensor]:
        layout, rule = self._layout, visit.stage.rule
        device, dtype = layout.plan.device, scalar_dtype(layout.plan.device)

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(len(rule.sums), *shape, dtype=dtype, device=device)

        def added(terms: list[Tensor], *shape: int) -> Tensor:
            if not terms:
                return zeros(*shape)
            terms = [term if term.device == device else term.to(device) for term in terms]
            return torch.stack(terms).sum(0, dtype=dtype) if len(terms) > 1 else terms[0].to(dtype)

        # Every rank makes the same collectives, one for each sharding, whatever its shards hold.
        totals, measured = [], self._blocks_of(layout.kinds_at[visit.stage.position])
        for i, sharding in enumerate(layout.shardings):
            mine = [
                [outputs[0] for outputs in results.get(b, ())] if layout.sharding_of[b] == i else []
                for b in measured
            ]
            if rule.sums_per_leaf:
                sizes = [len(layout.blocks[b].leaves) for b in measured]
                total = torch.cat(
                    [*[added(r, n) for r, n in zip(mine, sizes, strict=True)], zeros(1)], 1
                )
                total = total[:, layout.by_leaf[visit.stage.position]].contiguous()
            else:
                total = added([term for terms in mine for term in terms])
            totals.append(add_across_ranks(total, sharding))
        return (added(totals) if totals[1:] else totals[0]).unbind()

    def _blocks_of(self, kinds: Iterable[int]) -> list[int]:
        return sorted([b for k in kinds for b in self._layout.blocks_of[k]])

    def _waits_for(self, k: int, way: Way) -> bool:
        uses = self._layout.uses[k]
        return any([uses[visit.stage.position].verdict.way is way for visit in self._waiting[k]])

    def _run_once(self, kinds: Sequence[int]) -> None:
        """Take these kinds, whose blocks are whole leaves, through their waiting stages."""
        if not kinds:
            return
        visits = {k: self._waiting[k] for k in kinds}
        results = self._make(self._calls(visits, "keep" if self._saves_state else "emit"))
        for b, outputs in results.items():
            k = self._layout.kind_of[b]
            for update, *new_state in outputs:
                (piece,) = self._pieces[b]
                self._pieces[b] = [piece._replace(grad=update)]
                for key, new in zip(self._state_keys(k, visits[k]), new_state, strict=False):
                    if new.shape == piece.state[key].shape:  # an unchanged one comes back empty
                        write: Any = functools.partial(piece.state[key].copy_, new)
                        self._state_writes.append(write)
        for k in kinds:
            self._waiting[k] = []

    def call(self, visit: Visit, tree_on: Tensor | None) -> Tensor | None:
        layout, stage = self._layout, visit.stage
        plan, leaves, params = layout.plan, layout.plan.leaves, self._plain.params
        assert stage.plain is not None
        updates = self._emit()
        given: list[Any] = [
            u if u is None else as_shard_of(u, params[i]) for i, u in enumerate(updates)
        ]
        old_state = self.plain_states.get(stage.plain_key, ())
        returned, state = stage.plain.call(
            leaves, stage.members, given, old_state, params, self._plain.extras, tree_on
        )
        # Copies, because the functions may have returned parameters, which are about to change.
        if self._saves_state and stage.plain_key in self.plain_states:
            self.plain_states[stage.plain_key] = map_tensors(torch.clone, state)
        for i, new in returned.items():
            returned[i] = None if new is None else local(new, params[i]).clone()
        present = [None if self._grads[i] is None else update for i, update in enumerate(updates)]
        self._grads, remaining = after_plain(plan, present, returned, visit.on)
        self._pieces = [list(block.pieces_of_updates(self._grads)) for block in layout.blocks]
        return remaining

    def _emit(self) -> list[Tensor | None]:
        """Each leaf's update after the waiting stages, in new memory."""
        layout, kinds = self._layout, range(len(self._layout.kinds))
        self._run_once(
            [k for k in kinds if self._waits_for(k, Way.WHOLE) or self._waits_for(k, Way.EAGER)]
        )
        visits, self._waiting = dict(enumerate(self._waiting)), [[] for _ in kinds]
        if self._saves_state:
            stateful = {k: own for k, own in visits.items() if self._state_keys(k, own)}
            self._state_writes += [call for _, call in self._calls(stateful, "state")]
        updates: list[Tensor | None] = [None] * len(layout.plan.leaves.names)
        results = self._make(self._calls(visits, "emit"))
        for b, block in enumerate(layout.blocks):
            unpacked = block.unpack([outputs[0] for outputs in results.get(b, ())])
            for i, update in zip(block.leaves, unpacked, strict=True):
                updates[i] = update
        return updates

    def finish(self, finish: Finish, backup: Backup | None = None) -> None:
        """Make the writes. `backup` saves each large piece just before it is perturbed."""
        layout, visits = self._layout, dict(enumerate(self._waiting))
        if finish == "perturb":
            assert layout.plan.ascent is not None
            position = layout.plan.ascent.position
            visits = {k: own for k, own in visits.items() if position in layout.uses[k]}
        calls = self._calls(visits, finish, backup)
        for call in [*self._state_writes, *[call for _, call in calls]]:
            call()

    def _calls(
        self, visits: Mapping[int, Sequence[Visit]], finish: Finish, backup: Backup | None = None
    ) -> list[tuple[int, Call]]:
        """For each piece of the kinds in `visits`: its block, and its call.

        A kernel empties the CPU's caches, after which Python is several times slower. So all
        calls are made ready first, and then made back to back.
        """
        layout = self._layout
        prepared = {k: self._kernel(k, own, finish) for k, own in visits.items()}
        calls: list[tuple[int, Call]] = []
        for b in self._blocks_of(list(prepared)):
            block, (kernel, table, keys) = layout.blocks[b], prepared[layout.kind_of[b]]
            if block.rows is None:
                table = table[block.leaves[0]].detach()
            for grad, param, state in self._pieces[b]:
                if backup is not None and block.rows is None:
                    calls.append((b, functools.partial(backup.save, [param])))
                operands = [state[key] for key in keys]
                calls.append((b, kernel(table, block.rows, grad, param, operands)))
        return calls

    def _make(self, calls: Sequence[tuple[int, Call]]) -> Results:
        outputs = [call() for _, call in calls]
        results: Results = {}
        for (b, _), output in zip(calls, outputs, strict=True):
            results.setdefault(b, []).append(output or ())
        return results

    def _state_keys(self, k: int, visits: Sequence[Visit]) -> list[str]:
        uses = self._layout.uses[k]
        return [key for visit in visits for _, key, _ in uses[visit.stage.position].state]

    def _kernel(
        self, k: int, visits: Sequence[Visit], finish: Finish
    ) -> tuple[Kernel, Tensor, list[str]]:
        """For one kind of block: the kernel, the table of its scalars, and its state keys."""
        plan, kind = self._layout.plan, self._layout.kinds[k]
        columns: list[Tensor] = []
        links: list[Link] = []
        flags: list[tuple[Tensor, int]] = []
        keys: list[str] = []

        def column_of(flag: Tensor | None) -> int | None:
            if flag is not None and (not flags or flags[-1][0] is not flag):
                flags.append((flag, len(columns)))
                columns.append(flag)
            return None if flag is None else flags[-1][1]

        for i, (stage, values, on, passes) in enumerate(visits, start=1):
            _, verdict, state = self._layout.uses[k][stage.position]
            hook = "measure" if finish == "measure" and i == len(visits) else "update_leaf"
            read = [n for n in values if verdict.reads is None or n in verdict.reads[hook]]
            places = tuple([(name, len(columns) + j) for j, name in enumerate(read)])
            columns += [values[name] for name in read]
            slots = tuple([(name, len(keys) + j) for j, (name, _, _) in enumerate(state)])
            keys += [key for _, key, _ in state]
            links.append(Link(verdict, places, slots, column_of(on), column_of(passes)))
        count, dtype = len(plan.leaves.names), working_dtype(kind.dtype)
        if not columns:
            columns = [torch.zeros(count, dtype=dtype, device=plan.device)]
        if kind.device.type != "cpu":  # Inductor would copy each row that is not 16-byte aligned
            columns += columns[:1] * (-len(columns) % 4)
        table = torch.stack([c if c.ndim else c.expand(count) for c in columns], 1)
        return self._backend(KernelSpec(tuple(links), finish)), table.to(kind.device, dtype), keys
