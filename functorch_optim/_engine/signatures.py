"""Sorting the leaves by what their kernels have in common."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from .._native import platform
from .._native.text import TYPES
from .._plan.plan import Plan
from .._plan.stage import Stage
from .._rule.numerics import working_dtype
from .._tracing.formula import Formula, Way
from .._tracing.specs import Specs
from .._trees.shards import sharding_of
from . import blocks
from .backends.native_loop import why_not_native
from .blocks import Signature
from .pieces import SCRATCH_PREFIX, KernelStage


def leaves_by_signature(
    plan: Plan, formulas: Sequence[Sequence[Formula]], has_replicas: bool, compiled: bool
) -> dict[Signature, list[int]]:
    """The leaves of each signature, in the order of the first ones."""
    by_signature: dict[Signature, list[int]] = {}
    by_form: dict[Hashable, list[int]] = {}
    for i, param in enumerate(plan.leaves.tensors):
        if not plan.frozen[i]:
            route = plan.route(i)
            variants = [(s.position, s.variant.get(i, 0), plan.kept(s, i).format) for s in route]
            form = tuple(variants), param.shape, param.dtype, param.device, sharding_of(param)
            if form not in by_form:
                signature = _signature(plan, formulas, i, has_replicas, compiled)
                by_form[form] = by_signature.setdefault(signature, [])
            by_form[form].append(i)
    return by_signature


def _signature(
    plan: Plan, formulas: Sequence[Sequence[Formula]], leaf: int, has_replicas: bool, compiled: bool
) -> Signature:
    param = plan.leaves.tensors[leaf]
    route = plan.route(leaf)
    stages: list[KernelStage] = []
    dtypes: dict[str, torch.dtype] = {}
    fits_packs = []  # For each stage that needs whole leaves: whether views of a pack will do.
    for stage in route:
        of_rule = formulas[stage.position][stage.variant.get(leaf, 0)]
        kernel_stage = _kernel_stage(plan, stage, of_rule, leaf, has_replicas, dtypes)
        seen = plan.kept(stage, leaf).seen
        # After an earlier gather, the first half would run on whole leaves too.
        if kernel_stage.needs_gather and not any(earlier.needs_gather for earlier in stages):
            kernel_stage = _with_halves(kernel_stage, of_rule, param, seen)
        stages.append(kernel_stage)
        if not kernel_stage.formula.is_elementwise:
            fits_packs.append(_fits_packs(kernel_stage, param, seen))
    packable = not fits_packs or (all(fits_packs) and len(fits_packs) < len(stages))

    has_target = blocks.is_cpu(param.device) and platform.target() is not None
    is_all_native = has_target and param.dtype in TYPES and all(map(_has_native_code, stages))
    # Where a leaf needs Inductor anyway, that fuses its elementwise stages with the others.
    native = is_all_native or (has_target and not compiled)
    return Signature(
        tuple([stage.position for stage in route]),
        tuple(stages),
        tuple(dtypes.items()),
        packable and not native,
        param.dtype,
        param.device,
        sharding_of(param),
        native,
        is_all_native,
    )


def _kernel_stage(
    plan: Plan,
    stage: Stage,
    of_rule: Formula,
    leaf: int,
    has_replicas: bool,
    dtypes: dict[str, torch.dtype],
) -> KernelStage:
    """It adds the stage's state and scratch tensors to `dtypes`."""
    param = plan.leaves.tensors[leaf]
    seen, stored, stored_as = plan.kept(stage, leaf)
    formula = of_rule.for_leaf(param, seen)
    held = seen if stored_as is None else stored  # Complex state is held as pairs of reals.
    keys = {}
    for name, spec in held.items():
        keys[name] = stage.prefix + name
        dtypes[keys[name]] = spec.dtype
    for name in stage.rule.scratch_keys:
        keys[name] = SCRATCH_PREFIX + name
        dtypes[keys[name]] = working_dtype(param.dtype)
    if sharding_of(param):
        needs_gather = not formula.is_elementwise
    else:
        needs_gather = has_replicas and formula.way is Way.WHOLE
    return KernelStage(
        formula,
        tuple(keys.items()),
        stored_as,
        plan.residual_key(stage, leaf, param.dtype) if formula.reads_param else None,
        plan.anchor_keys(stage, leaf, param.dtype),
        stage.remembers,
        stage.recalls,
        needs_gather,
    )


def _with_halves(stage: KernelStage, of_rule: Formula, param: Tensor, seen: Specs) -> KernelStage:
    if stage.formula.way is not Way.WHOLE or stage.anchors:
        return stage
    halves = of_rule.halves(param, seen)
    if halves is None:
        return stage
    compressed = () if stage.format is None else stage.format.keys
    return stage._replace(halves=halves) if halves.first_keys.issuperset(compressed) else stage


def _fits_packs(stage: KernelStage, param: Tensor, seen: Specs) -> bool:
    formula = stage.formula
    if formula.way is Way.IN_ORDER or formula.is_stacked or stage.needs_gather or stage.draws:
        return False
    return param.numel() > 0 and all(spec.shape == param.shape for spec in seen.values())


def _has_native_code(stage: KernelStage) -> bool:
    return stage.formula.is_elementwise and why_not_native(stage.formula) is None
