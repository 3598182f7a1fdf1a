"""Choosing each stage's backend, and dividing a kernel into sections where those differ."""

import dataclasses
import enum
import itertools
from collections.abc import Sequence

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


def kernel_for(
    spec: KernelSpec, bundle: Bundle, fastest: Path, shared: tuple[bool, ...], whole: bool = False
) -> Kernel:
    """`shared` is for `ForeachKernel`. `whole` says that the shards have been joined."""
    if not whole:
        halves = [half for stage in spec.stages for half in stage.in_halves()]
        if len(halves) > len(spec.stages):
            spec = dataclasses.replace(spec, stages=tuple(halves))
    gathered = range(0) if whole else gathered_stages(spec.stages)

    def key_of(i: int) -> tuple[Path | None, bool]:
        """The path, or `None` for a gather, and whether a pack must be split into its leaves."""
        formula = spec.stages[i].formula
        path = None if i in gathered else path_of(formula, bundle, fastest)
        return path, spec.packed and not formula.is_elementwise

    def kernel(own: KernelSpec, path: Path | None, unpacks: bool = False) -> Kernel:
        if unpacks:
            on_leaves = dataclasses.replace(own, packed=False, sums_by_row=False)
            return UnpackedKernel(own, kernel(on_leaves, path))
        match path:
            case None:
                inner = kernel_for(own.without_writes(), bundle, fastest, shared, whole=True)
                assert bundle.deal is not None
                return GatheredKernel(own, inner, bundle.deal)
            case Path.COMPILED:
                in_rows = own.packed or bundle.has_short_rows
                return compiled_kernel(own, bundle.side_by_side, in_rows)
            case Path.NATIVE:
                return NativeKernel(own, bundle.batch_size)
            case Path.GRAPH if own.packed:
                return PackedKernel(own)
            case Path.FOREACH:
                return ForeachKernel(own, bundle.batch_size, shared)
            case Path.STACKED:
                return StackedKernel(own, bundle.batch_size)
        return Kernel(own)

    runs = [(key, list(own)) for key, own in itertools.groupby(range(len(spec.stages)), key_of)]
    if len(runs) < 2:
        return kernel(spec, *runs[0][0]) if runs else kernel(spec, path_of(None, bundle, fastest))
    sections = []
    for key, places in runs:
        passes_on = UPDATE | (spec.returns & STATE), spec.writes - PARAM
        outputs = (spec.returns, spec.writes) if places is runs[-1][1] else passes_on
        sections.append(kernel(spec.narrowed([spec.stages[i] for i in places], *outputs), *key))
    return _InSections(spec, bundle.batch_size, sections)


class _InSections(Kernel):
    """Takes each batch through all sections, so that only one batch's updates are in memory."""

    def __init__(self, spec: KernelSpec, batch_size: int, sections: list[Kernel]) -> None:
        super().__init__(spec, batch_size)
        self._sections = sections

    def batches(self, pieces: Sequence[Piece]) -> Sequence[Batch]:
        choosy = [own for own in self._sections if isinstance(own, GatheredKernel | StackedKernel)]
        return choosy[0].batches(pieces) if choosy else super().batches(pieces)

    def _run(self, table: Tensor, batch: Batch) -> Sequence[Result]:
        so_far = [Result()] * len(batch)
        for section in self._sections:
            pieces = list(map(Piece.after, batch, so_far))
            so_far = [
                Result(
                    new.update,
                    {**old.state, **new.state},
                    {**old.remembered, **new.remembered},
                    [*old.sums, *new.sums],
                )
                for old, new in zip(so_far, section.results(table, pieces), strict=True)
            ]
        return so_far
