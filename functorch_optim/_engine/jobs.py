"""The scalar side of a pass: from waiting stages to kernels and tables, and from terms to sums."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._compat.torch_private import outside_transforms
from .._plan.stage import Stage
from .._precision.random_bits import RANDOM_KEY
from .._rule.numerics import scalar_dtype, working_dtype
from .._step.program import StageInputs
from .backends.sections import Path, kernel_for
from .bundles import Bundle
from .distributed.sharding import add_across_ranks
from .kernel import STATE, UPDATE, Kernel, KernelSpec, Output
from .layout import Layout
from .leaf_sums import leaf_sums


class Mode(NamedTuple):
    """What decides the passes of a step over a given layout, besides which inputs it has."""

    perturbs: bool  # True for SAM's first pass, which ends at the ascent and keeps no state.
    from_saved: bool  # True if large leaves still hold SAM's offset, which the last pass undoes.
    torch_fused: tuple[Bundle, ...]  # Those whose hyperparameters suit torch's kernel.


@dataclasses.dataclass(eq=False)
class Job:
    """What one bundle does in a pass, but for the values in its table."""

    bundle: Bundle
    spec: KernelSpec
    # True if torch's fused kernel runs the remaining stages, with this kernel's output as gradient.
    ends_fused: bool
    # For each column, whether it is the same for all of the bundle's leaves. The script sets it.
    shared: tuple[bool, ...] = ()
    _kernels: dict[Path, Kernel] = dataclasses.field(default_factory=dict)

    def kernel(self, fastest: Path) -> Kernel:
        if fastest not in self._kernels:
            self._kernels[fastest] = kernel_for(self.spec, self.bundle, fastest, self.shared)
        return self._kernels[fastest]


Jobs: TypeAlias = Sequence[tuple[Job, Tensor]]  # Each job comes with its table.


class JobMaker:
    """Makes the jobs of one step, each with its table of scalars. It touches no leaf."""

    def __init__(self, layout: Layout, mode: Mode, has_grad: Tensor | None) -> None:
        self._layout, self._mode, self._has_grad = layout, mode, has_grad
        self._tables: dict[Hashable, Tensor] = {}
        self.columns: dict[Job, list[Tensor]] = {}

    def job(
        self,
        bundle: Bundle,
        waiting: Sequence[StageInputs],
        returns: frozenset[Output],
        writes: frozenset[Output],
    ) -> tuple[Job, Tensor]:
        """The job that takes a bundle through these stages."""
        layout, mode = self._layout, self._mode
        ends_fused = "param" in writes and bundle in mode.torch_fused
        if ends_fused:
            positions = layout.torch_fused[bundle].positions
            others = [own for own in waiting if own.stage.position not in positions]
            # A later stage on other leaves may have ended the wait of some of those stages.
            if ends_fused := len(others) + len(positions) == len(waiting):
                waiting, returns, writes = others, UPDATE, STATE
        # A large leaf without a gradient is left out of the call.
        leaves_out = not (bundle.packed or layout.plan.runs_without_grads)
        columns: list[Tensor] = []
        flags: dict[Tensor, int] = {}

        def column_of(flag: Tensor | None) -> int | None:
            # Compiled code keeps the flag, so that a missing gradient compiles nothing new.
            if flag is None or (leaves_out and not layout.compiled and flag is self._has_grad):
                return None
            if flag not in flags:
                flags[flag] = len(columns)
                columns.append(flag)
            return flags[flag]

        stages = []
        for i, (stage, values, on, passes) in enumerate(waiting, start=1):
            own = bundle.stages[stage.position]
            hook = "measure" if "sums" in returns and i == len(waiting) else "update_leaf"
            read = [
                n for n in values if (own.draws if n == RANDOM_KEY else own.formula.reads(hook, n))
            ]
            places = tuple([(name, len(columns) + j) for j, name in enumerate(read)])
            columns += [values[name] for name in read]
            surely_on = leaves_out and on is self._has_grad and own.format is not None
            own = own._replace(columns=places, on=column_of(on), passes=column_of(passes))
            stages.append(own._replace(surely_on=surely_on))
        is_moved = mode.from_saved and not bundle.packed and bundle in layout.perturbed()
        has_target = is_moved and "param" in writes
        spec = KernelSpec(
            tuple(stages), returns, writes, bundle.packed, bundle.sums_by_row, has_target
        )
        job, table = Job(bundle, spec, ends_fused), self._table(bundle, columns)
        self.columns[job] = columns
        return job, table if bundle.table_rows is None else table[bundle.table_rows]

    def _table(self, bundle: Bundle, columns: list[Tensor]) -> Tensor:
        """One row a leaf. Uncompiled, it is a single row if that serves all leaves."""
        plan, compiled, signature = self._layout.plan, self._layout.compiled, bundle.signature
        count, dtype = len(plan.leaves.names), working_dtype(signature.dtype)
        key = dtype, signature.device, *map(id, columns)  # Bundles with the same scalars share it.
        if key not in self._tables and not (columns or compiled):
            with outside_transforms():  # As a constant of the graph, it costs a step nothing.
                self._tables[key] = torch.zeros(1, dtype=dtype, device=signature.device)
        if key not in self._tables:
            columns = columns or [torch.zeros((), dtype=dtype, device=plan.device)]
            if compiled and not signature.on_cpu:  # Inductor would copy unaligned rows.
                columns = columns + columns[:1] * (-len(columns) % 4)
            if compiled or any(column.ndim for column in columns):
                table = torch.stack([c if c.ndim else c.expand(count) for c in columns], 1)
            else:
                table = torch.stack(columns) if columns[1:] else columns[0].view(1)
            self._tables[key] = table.to(signature.device, dtype)
        return self._tables[key]


def sums_of(layout: Layout, stage: Stage, partials: Sequence[Tensor]) -> Tensor:
    """The stage's sums, from the partial sums of each of its bundles. `as_rows` divides them."""
    device, count = layout.plan.device, len(stage.rule.sums)
    totals, dtype = [], scalar_dtype(device)
    # Every rank makes the same collectives, one for each sharding, whatever its shards hold.
    for sharding in layout.shardings:
        mine = [
            (flat if count == 1 else flat.view(count, -1)).to(device)
            for bundle, flat in zip(layout.bundles_at[stage.position], partials, strict=True)
            if bundle.signature.sharding == sharding and flat.numel()
        ] or [torch.zeros(count, 0, dtype=dtype, device=device).squeeze(0)]
        terms = torch.cat(mine, -1) if mine[1:] else mine[0]
        if stage.rule.sums_per_leaf:
            rows = terms if terms.ndim == 2 else terms[None]
            total = leaf_sums(rows.to(dtype), layout.by_leaf[stage.position, sharding])
        else:
            total = terms.sum(-1, dtype=dtype)
        totals.append(add_across_ranks(total, sharding))
    return torch.stack(totals).sum(0) if totals[1:] else totals[0]


def as_rows(sums: Tensor) -> Sequence[Tensor]:
    """One tensor for each of a stage's sums. A single sum over the tree has no axis for that."""
    return sums.unbind() if sums.ndim else [sums]
