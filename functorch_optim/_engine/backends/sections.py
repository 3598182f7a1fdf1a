"""Choosing each stage's backend, and dividing a kernel into sections where those differ."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..._tracing.formula import LeafFormula
from ..bundles import Bundle
from ..kernel import Batch, Kernel
from ..pieces import PARAM, STATE, UPDATE, KernelSpec, KernelStage, Piece, Result
from .compiled import compiled_kernel
from .foreach import ForeachKernel
from .gathered import GatheredKernel
from .native import NativeKernel
from .native_loop import why_not_native
from .packed import PackedKernel
from .stacked import StackedKernel
from .unpacked import UnpackedKernel


class Path(enum.Enum):
    """What runs a stage's leaf hooks. The values are what `describe` shows."""

    NATIVE = "the native step"
    TORCH_FUSED = "torch's fused kernel"
    COMPILED = "compiled"
    FOREACH = "its graph, as foreach operations"
    GRAPH = "its graph"
    STACKED = "its Python, on stacks of leaves"
    PYTHON = "its Python"

    __hash__ = object.__hash__  # That of `Enum` is written in Python, and would show in a step.


def path_of(formula: LeafFormula | None, bundle: Bundle, fastest: Path) -> Path:
    """The path of a stage, or of a kernel without stages, in a step that would like `fastest`."""
    if formula is not None and formula.is_stacked:
        return Path.STACKED
    if formula is not None and formula.needs_python:
        return Path.PYTHON
    signature = bundle.signature
    if fastest is Path.COMPILED and not signature.native:
        return fastest
    if formula is not None and not formula.is_elementwise:
        return Path.PYTHON
    if not bundle.is_plain:  # A subclass may lack the operators that we use.
        return Path.GRAPH
    has_code = formula is None or why_not_native(formula) is None
    if signature.native and fastest is not Path.FOREACH and has_code and bundle.is_flat:
        return Path.NATIVE
    # Random bits depend on the piece's shape, so no one graph serves a batch of leaves.
    return Path.GRAPH if bundle.packed or signature.draws else Path.FOREACH


def gathered_stages(stages: Sequence[KernelStage]) -> range:
    """Shards are joined once, for all stages from the first that needs it to the last."""
    places = [i for i, stage in enumerate(stages) if stage.needs_gather]
    return range(places[0], places[-1] + 1) if places else range(0)


class _Backend(NamedTuple):
    """How a stage runs. Neighbouring stages with the same backend form a section."""

    path: Path | None  # `None` stands for a stage on gathered shards.
    unpacks: bool = False  # Whether a pack must be split into its leaves.


def kernel_for(
    spec: KernelSpec, bundle: Bundle, fastest: Path, shared: tuple[bool, ...], whole: bool = False
) -> Kernel:
    """`shared` is for `ForeachKernel`. `whole` says that the shards have been joined."""
    if not whole:
        halves = [half for stage in spec.stages for half in stage.in_halves()]
        if len(halves) > len(spec.stages):
            spec = dataclasses.replace(spec, stages=tuple(halves))
    gathered = range(0) if whole else gathered_stages(spec.stages)

    backends: list[_Backend] = []
    sections: list[list[KernelStage]] = []
    for i, stage in enumerate(spec.stages):
        path = None if i in gathered else path_of(stage.formula, bundle, fastest)
        backend = _Backend(path, spec.packed and not stage.formula.is_elementwise)
        if not backends or backend != backends[-1]:
            backends.append(backend)
            sections.append([])
        sections[-1].append(stage)
    if len(sections) < 2:
        backend = backends[0] if backends else _Backend(path_of(None, bundle, fastest))
        return _kernel(spec, backend, bundle, fastest, shared)

    returns = UPDATE | (spec.returns & STATE)
    specs = [spec.narrowed(stages, returns, spec.writes - PARAM) for stages in sections[:-1]]
    specs.append(spec.narrowed(sections[-1], spec.returns, spec.writes))
    kernels = []
    for section, backend in zip(specs, backends, strict=True):
        kernels.append(_kernel(section, backend, bundle, fastest, shared))
    return _InSections(spec, bundle.batch_size, kernels)


def _kernel(
    spec: KernelSpec, backend: _Backend, bundle: Bundle, fastest: Path, shared: tuple[bool, ...]
) -> Kernel:
    if backend.unpacks:
        on_leaves = dataclasses.replace(spec, packed=False, sums_by_row=False)
        inner = _kernel(on_leaves, _Backend(backend.path), bundle, fastest, shared)
        return UnpackedKernel(spec, inner)
    match backend.path:
        case None:
            inner = kernel_for(spec.without_writes(), bundle, fastest, shared, whole=True)
            assert bundle.deal is not None
            return GatheredKernel(spec, inner, bundle.deal)
        case Path.COMPILED:
            in_rows = spec.packed or bundle.has_short_rows
            return compiled_kernel(spec, bundle.side_by_side, in_rows)
        case Path.NATIVE:
            return NativeKernel(spec, bundle.batch_size)
        case Path.GRAPH if spec.packed:
            return PackedKernel(spec)
        case Path.FOREACH:
            return ForeachKernel(spec, bundle.batch_size, shared)
        case Path.STACKED:
            return StackedKernel(spec, bundle.batch_size)
    return Kernel(spec)


class _InSections(Kernel):
    """Takes each batch through all sections, so that only one batch's updates are in memory."""

    def __init__(self, spec: KernelSpec, batch_size: int, sections: list[Kernel]) -> None:
        super().__init__(spec, batch_size)
        self._sections = sections

    def batches(self, pieces: Sequence[Piece]) -> Sequence[Batch]:
        for section in self._sections:
            if isinstance(section, GatheredKernel | StackedKernel):
                return section.batches(pieces)
        return super().batches(pieces)

    def _run(self, table: Tensor, batch: Batch) -> Sequence[Result]:
        so_far = [Result()] * len(batch)
        for section in self._sections:
            pieces = list(map(Piece.after, batch, so_far))
            so_far = list(map(_merged, so_far, section.results(table, pieces)))
        return so_far


def _merged(earlier: Result, later: Result) -> Result:
    state = {**earlier.state, **later.state}
    remembered = {**earlier.remembered, **later.remembered}
    return Result(later.update, state, remembered, [*earlier.sums, *later.sums])
