"""The scalar side of a pass: from waiting stages to kernels and tables, and from terms to sums."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._compat.torch_private import outside_transforms
from .._plan.stage import Stage
from .._precision.random_bits import RANDOM_KEY
from .._rule.numerics import scalar_dtype, working_dtype
from .._step.program import StageInputs
from .._tracing.tracer import Tracer
from .._trees.shards import Sharding
from .backends.sections import Path, kernel_for
from .bundles import Bundle
from .distributed.sharding import add_across_ranks
from .flags import conditions_of, without
from .kernel import Kernel
from .layout import Layout
from .leaf_sums import leaf_sums
from .pieces import STATE, UPDATE, KernelSpec, KernelStage, Output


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
    titles: list[str]  # Those of its stages, for a profiler.
    # For each column, whether it is the same for all of the bundle's leaves. The script sets it.
    shared: tuple[bool, ...] = ()
    _kernels: dict[Path, Kernel] = dataclasses.field(default_factory=dict)

    def kernel(self, fastest: Path) -> Kernel:
        if fastest not in self._kernels:
            self._kernels[fastest] = kernel_for(self.spec, self.bundle, fastest, self.shared)
        return self._kernels[fastest]


Jobs: TypeAlias = Sequence[tuple[Job, Tensor]]  # Each job comes with its table.


class Waiting(NamedTuple):
    """A stage that is yet to update a bundle, or to measure it."""

    inputs: StageInputs
    measures: bool = False


class _Columns:
    """The scalars and the flags that go into one job's table."""

    def __init__(self, needless: Tensor | None) -> None:
        """The `needless` flag is true of every piece that the job gets."""
        self.tensors: list[Tensor] = []
        self._needless = needless
        self._of_flags: dict[Tensor, int] = {}

    def add(self, scalar: Tensor) -> int:
        self.tensors.append(scalar)
        return len(self.tensors) - 1

    def of_flag(self, flag: Tensor | None) -> int | None:
        if flag is None or flag is self._needless:
            return None
        if flag not in self._of_flags:
            self._of_flags[flag] = self.add(flag)
        return self._of_flags[flag]


class JobMaker:
    """Makes the jobs of one step, each with its table of scalars. It touches no leaf."""

    def __init__(self, layout: Layout, mode: Mode, has_grad: Tensor | None, tracer: Tracer) -> None:
        self._layout = layout
        self._mode = mode
        self._has_grad = has_grad
        self._tracer = tracer
        self._tables: dict[Hashable, Tensor] = {}
        self.columns: dict[Job, list[Tensor]] = {}
        # For a job whose fused kernel is behind a gate, this is 1 if that gate is closed.
        self.is_closed: dict[Job, Tensor] = {}

    def job(
        self,
        bundle: Bundle,
        waiting: Sequence[Waiting],
        returns: frozenset[Output],
        writes: frozenset[Output],
    ) -> tuple[Job, Tensor]:
        """The job that takes a bundle through these stages."""
        layout = self._layout
        titles = [entry.inputs.stage.title for entry in waiting]
        fused = self._fused_stages(bundle, waiting) if "param" in writes else []
        gates: list[Tensor] = []
        if fused:
            conditions = conditions_of(fused[-1].inputs.on, self._tracer)
            gates = [flag for flag in conditions if not flag.ndim]
            waiting = [entry for entry in waiting if not any(entry is last for last in fused)]
            if gates and all(_has_graph(bundle, entry) for entry in waiting):
                waiting = [self._without_mask(entry, conditions) for entry in waiting]
            returns = UPDATE
            writes = STATE
        # A large leaf without a gradient is left out of the call.
        leaves_out = not (bundle.packed or layout.plan.runs_without_grads)
        # Compiled code keeps the flag, so that a missing gradient compiles nothing new.
        keeps_flag = self._is_compiled(bundle) or not leaves_out
        columns = _Columns(None if keeps_flag else self._has_grad)
        stages = [self._kernel_stage(bundle, entry, columns, leaves_out) for entry in waiting]
        is_moved = self._mode.from_saved and not bundle.packed and bundle in layout.perturbed()
        has_target = is_moved and "param" in writes
        spec = KernelSpec(
            tuple(stages), returns, writes, bundle.packed, bundle.sums_by_row, has_target
        )
        job = Job(bundle, spec, bool(fused), titles)
        self.columns[job] = columns.tensors
        if gates:
            is_open = functools.reduce(torch.bitwise_and, gates)
            self.is_closed[job] = (~is_open).to(bundle.signature.device, torch.float32)
        table = self._table(bundle, columns.tensors)
        return job, table if bundle.table_rows is None else table[bundle.table_rows]

    def _is_compiled(self, bundle: Bundle) -> bool:
        return self._layout.compiled and not bundle.signature.native

    def _fused_stages(self, bundle: Bundle, waiting: Sequence[Waiting]) -> list[Waiting]:
        """The last stages, if torch's kernel is to run them."""
        if bundle not in self._mode.torch_fused:
            return []
        positions = self._layout.torch_fused[bundle].positions
        fused = [entry for entry in waiting if entry.inputs.stage.position in positions]
        # A later stage on other leaves may have ended the wait of some of those stages.
        return fused if len(fused) == len(positions) else []

    def _without_mask(self, entry: Waiting, conditions: list[Tensor]) -> Waiting:
        """An update need not be zeroed where the fused kernel ignores it anyway."""
        if without(conditions_of(entry.inputs.passes, self._tracer), conditions):
            return entry
        return entry._replace(inputs=entry.inputs._replace(passes=None))

    def _kernel_stage(
        self, bundle: Bundle, entry: Waiting, columns: _Columns, leaves_out: bool
    ) -> KernelStage:
        stage, values, on, passes = entry.inputs
        template = bundle.stages[stage.position]
        hook = "measure" if entry.measures else "update_leaf"
        places = []
        for name, scalar in values.items():
            is_read = template.draws if name == RANDOM_KEY else template.formula.reads(hook, name)
            if is_read:
                places.append((name, columns.add(scalar)))
        return template._replace(
            columns=tuple(places),
            on=columns.of_flag(on),
            passes=columns.of_flag(passes),
            measures=entry.measures,
            surely_on=leaves_out and on is self._has_grad and template.format is not None,
        )

    def _table(self, bundle: Bundle, columns: list[Tensor]) -> Tensor:
        """One row a leaf. Uncompiled, it is a single row if that serves all leaves."""
        plan = self._layout.plan
        signature = bundle.signature
        compiled = self._is_compiled(bundle)
        dtype = working_dtype(signature.dtype)
        # Bundles with the same scalars share it.
        key = dtype, signature.device, compiled, *map(id, columns)
        if key in self._tables:
            return self._tables[key]
        if not (columns or compiled):
            with outside_transforms():  # As a constant of the graph, it costs a step nothing.
                self._tables[key] = torch.zeros(1, dtype=dtype, device=signature.device)
            return self._tables[key]
        columns = columns or [torch.zeros((), dtype=dtype, device=plan.device)]
        if compiled and not signature.on_cpu:  # Inductor would copy unaligned rows.
            columns = columns + columns[:1] * (-len(columns) % 4)
        if compiled or any(column.ndim for column in columns):
            count = len(plan.leaves.names)
            table = torch.stack([x if x.ndim else x.expand(count) for x in columns], 1)
        else:
            table = torch.stack(columns) if len(columns) > 1 else columns[0].view(1)
        self._tables[key] = table.to(signature.device, dtype)
        return self._tables[key]


def _has_graph(bundle: Bundle, entry: Waiting) -> bool:
    """Python might raise on the values of a step that is skipped."""
    formula = bundle.stages[entry.inputs.stage.position].formula
    return formula.is_elementwise and not formula.needs_python


def sums_of(layout: Layout, stage: Stage, partials: Sequence[Tensor]) -> Tensor:
    """The stage's sums, from the partial sums of each of its bundles. `as_rows` divides them."""
    dtype = scalar_dtype(layout.plan.device)
    totals = []
    # Every rank makes the same collectives, one for each sharding, whatever its shards hold.
    for sharding in layout.shardings:
        terms = _terms_of(layout, stage, partials, sharding)
        if stage.rule.sums_per_leaf:
            rows = terms if terms.ndim == 2 else terms[None]
            total = leaf_sums(rows.to(dtype), layout.by_leaf[stage.position, sharding])
        else:
            total = terms.sum(-1, dtype=dtype)
        totals.append(add_across_ranks(total, sharding))
    return torch.stack(totals).sum(0) if len(totals) > 1 else totals[0]


def _terms_of(
    layout: Layout, stage: Stage, partials: Sequence[Tensor], sharding: Sharding | None
) -> Tensor:
    """The partial sums of one sharding's bundles. With several sums, there is a row for each."""
    device = layout.plan.device
    count = len(stage.rule.sums)
    parts = []
    for bundle, flat in zip(layout.bundles_at[stage.position], partials, strict=True):
        if bundle.signature.sharding == sharding and flat.numel():
            parts.append((flat if count == 1 else flat.view(count, -1)).to(device))
    if not parts:
        return torch.zeros(count, 0, dtype=scalar_dtype(device), device=device).squeeze(0)
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def as_rows(sums: Tensor) -> Sequence[Tensor]:
    """One tensor for each of a stage's sums. A single sum over the tree has no axis for that."""
    return sums.unbind() if sums.ndim else [sums]
