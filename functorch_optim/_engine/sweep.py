"""The passes over memory. Stages wait until a sum or the end needs them, then run fused."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.numerics import scalar_dtype, working_dtype
from .._core.plain import Plain
from .._core.program import Values
from .._core.pure_sweep import gated
from .._core.stage import Stage
from .backup import Backup
from .blocks import Grads, Pack, Piece
from .kernel import Finish, Kernel, Link, Recipe, scalars_read
from .layout import Layout
from .sharding import add_across_ranks, as_shard_of, local


class _Waiting(NamedTuple):
    stage: Stage
    values: Values
    on: Tensor | None


class FusedSweep:
    def __init__(
        self,
        layout: Layout,
        kernel_for: Callable[[Recipe], Kernel],
        grads: Grads,
        plain_states: Mapping[str, Any],
        extras: Mapping[str, Any],
        backup: Backup | None = None,
    ) -> None:
        self.backup = backup
        self.layout, self.kernel_for, self.grads, self.extras = layout, kernel_for, grads, extras
        self.plain_states = dict(plain_states)
        self.waiting: list[_Waiting] = []
        self._pieces: dict[int, list[Piece]] = {}
        # The stages before each plain function, with their input. Their state is written last.
        self.segments: list[tuple[list[_Waiting], Grads]] = []

    def apply(self, stage: Stage, values: Values, on: Tensor | None) -> None:
        self.waiting.append(_Waiting(stage, values, on))

    def measure(self, stage: Stage, values: Values, on: Tensor | None) -> Sequence[Tensor]:
        layout, formula = self.layout, stage.formula
        device, dtype = layout.plan.device, scalar_dtype(layout.plan.device)
        results = self._run([*self.waiting, _Waiting(stage, values, on)], "measure", stage)

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(len(formula.sums), *shape, dtype=dtype, device=device)

        def added(parts: list[Tensor], *shape: int) -> Tensor:
            if not parts:
                return zeros(*shape)
            parts = [part if part.device == device else part.to(device) for part in parts]
            return torch.stack(parts).sum(0, dtype=dtype) if len(parts) > 1 else parts[0].to(dtype)

        # Every rank makes the same collectives, one for each sharding, whatever its shards hold.
        totals = []
        for i, sharding in enumerate(layout.shardings):
            mine = [r if s == i else [] for r, s in zip(results, layout.sharding_of, strict=True)]
            if formula.sums_per_leaf:
                blocks = zip(mine, layout.blocks, strict=True)
                total = torch.cat([*[added(r, len(b.leaves)) for r, b in blocks], zeros(1)], 1)
                total = total[:, layout.by_leaf].contiguous()
            else:
                total = added([part for parts in mine for part in parts])
            totals.append(add_across_ranks(total, sharding))
        return added(totals).unbind()

    def call(self, stage: Stage, plain: Plain, tree_on: Tensor | None, on: Tensor | None) -> None:
        leaves, key = self.layout.plan.leaves, plain.key(stage)
        grads: list[Any] = [None] * len(leaves.names)
        for block, parts in zip(self.layout.blocks, self._run(self.waiting, "emit"), strict=True):
            for i, update in zip(block.leaves, block.unpack(parts), strict=True):
                grads[i] = update
        pairs = zip(grads, leaves.tensors, strict=True)
        given = [param if grad is None else as_shard_of(grad, param) for grad, param in pairs]
        state = self.plain_states.get(key, ())
        updates, state = plain.call(
            stage, leaves, given, state, leaves.tensors, self.extras, tree_on
        )
        if key in self.plain_states:
            self.plain_states[key] = state
        for i, new in updates.items():
            param = leaves.tensors[i]
            # A copy, because the function may have returned the parameter that is about to change.
            grads[i] = (
                grads[i].zero_() if new is None else gated(local(new, param), on, i, param).clone()
            )
        self.segments.append((self.waiting, self.grads))
        self.waiting = []
        self._load(
            [None if old is None else new for old, new in zip(self.grads, grads, strict=True)]
        )

    def _load(self, grads: Grads) -> None:
        self.grads, self._pieces = grads, {}
        for block in self.layout.blocks:
            if isinstance(block, Pack):
                block.load(grads, complete=False)

    def finish(self, finish: Finish) -> None:
        """Make the writes. Nothing has changed before this."""
        if finish == "step" and self.segments:
            last = self.grads
            for waiting, grads in self.segments:
                self._load(grads)
                self._run(waiting, "state")
            self._load(last)
        self._run(self.waiting, finish, self.layout.plan.ascent if finish == "perturb" else None)

    def _run(
        self, waiting: Sequence[_Waiting], finish: Finish, only: Stage | None = None
    ) -> list[list[Tensor]]:
        """One pass over the blocks, or over those of stage `only`. Each gives a result a piece."""
        layout = self.layout
        prepared = [
            self._prepare(k, waiting, finish) if only is None or only.index in names else None
            for k, names in enumerate(layout.state_names)
        ]
        # A kernel empties the CPU's caches, after which Python is several times slower. So all
        # calls are made ready first, and then made back to back.
        calls: list[tuple[int, Callable[[], Sequence[Tensor] | None]]] = []
        for b, (block, k) in enumerate(zip(layout.blocks, layout.kind_of, strict=True)):
            ready = prepared[k]
            if ready is not None:
                kernel, table, keys = ready
                if block.rows is None:
                    table = table[block.leaves[0]].detach()
                if b not in self._pieces:
                    self._pieces[b] = list(block.pieces(self.grads))
                for grad, param, state in self._pieces[b]:
                    if finish == "perturb" and self.backup is not None and block.rows is None:
                        calls.append((b, functools.partial(self.backup.save, [param])))
                    calls.append(
                        (b, kernel(table, block.rows, grad, param, [state[key] for key in keys]))
                    )
        if finish == "measure":
            calls.reverse()  # it then ends on the memory with which the next pass begins
        outputs = [call() for _, call in calls]
        results: list[list[Tensor]] = [[] for _ in layout.blocks]
        for (b, _), output in zip(calls, outputs, strict=True):
            results[b] += output or ()
        return results

    def _prepare(
        self, k: int, waiting: Sequence[_Waiting], finish: Finish
    ) -> tuple[Kernel, Tensor, list[str]]:
        """For one kind of block: the kernel, the table of its scalars, and its state keys."""
        plan, kind = self.layout.plan, self.layout.kinds[k]
        variants = dict(kind.route)
        columns: list[Tensor] = []
        gates: list[tuple[Tensor, int]] = []
        links: list[Link] = []
        keys: list[str] = []
        for stage, values, on in waiting:
            if stage.index not in variants:
                continue
            formula, read = stage.variants[variants[stage.index]], tuple(values)
            if formula.elementwise and not torch.compiler.is_compiling():
                measured = finish == "measure" and stage is waiting[-1].stage
                read = scalars_read(
                    formula, "measure" if measured else "update_leaf", read, kind.dtype
                )
            places = tuple([(name, len(columns) + i) for i, name in enumerate(read)])
            columns += [values[name] for name in read]
            gate = None
            if on is not None:
                if not gates or gates[-1][0] is not on:
                    gates.append((on, len(columns)))
                    columns.append(on)
                gate = gates[-1][1]
            names = self.layout.state_names[k][stage.index]
            slots = tuple([(name, len(keys) + i) for i, name in enumerate(names)])
            keys += [operand_key(stage, name) for name in names]
            links.append(Link(formula, places, slots, gate))
        count, dtype = len(plan.leaves.names), working_dtype(kind.dtype)
        if not columns:
            columns = [torch.zeros((), dtype=dtype, device=plan.device)]
        if kind.device.type != "cpu":  # Inductor would copy each row that is not 16-byte aligned
            columns += columns[:1] * (-len(columns) % 4)
        table = torch.stack([column.expand(count) for column in columns], 1)
        return self.kernel_for(Recipe(tuple(links), finish)), table.to(kind.device, dtype), keys


def operand_key(stage: Stage, name: str) -> str:
    """A state tensor's key. Scratch has no prefix, so that both halves of SAM share it."""
    return "scratch/" + name if name in stage.formula._scratch else stage.prefix + name
