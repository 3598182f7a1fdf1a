"""Sorting the leaves by what their kernels have in common."""

from collections.abc import Hashable, Sequence

import torch

from .._native import platform
from .._native.text import TYPES
from .._plan.plan import Plan
from .._rule.numerics import working_dtype
from .._tracing.formula import Formula, Way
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
    param, route = plan.leaves.tensors[leaf], plan.route(leaf)
    sharding, stages, dtypes = sharding_of(param), list[KernelStage](), dict[str, torch.dtype]()
    fits_packs = []  # For each stage that needs whole leaves: whether views of a pack will do.
    for stage in route:
        seen, stored, stored_as = plan.kept(stage, leaf)
        of_rule = formulas[stage.position][stage.variant.get(leaf, 0)]
        formula = of_rule.for_leaf(param, seen)
        held = seen if stored_as is None else stored  # Complex state is held as pairs of reals.
        state = {name: stage.prefix + name for name in held}
        dtypes |= {state[name]: spec.dtype for name, spec in held.items()}
        for name in stage.rule.scratch_keys:
            state[name] = SCRATCH_PREFIX + name
            dtypes[state[name]] = working_dtype(param.dtype)
        own = KernelStage(
            formula,
            tuple(state.items()),
            stored_as,
            plan.residual_key(stage, leaf, param.dtype) if formula.reads_param else None,
            plan.anchor_keys(stage, leaf, param.dtype),
            stage.remembers,
            stage.recalls,
            not formula.is_elementwise if sharding else has_replicas and formula.way is Way.WHOLE,
        )
        # After an earlier gather, the first half would run on whole leaves too.
        is_first = own.needs_gather and not any(earlier.needs_gather for earlier in stages)
        if is_first and formula.way is Way.WHOLE and not own.anchors:
            halves = of_rule.halves(param, seen)
            if halves and (stored_as is None or halves.first_keys.issuperset(stored_as.keys)):
                own = own._replace(halves=halves)
        stages.append(own)
        if not formula.is_elementwise:
            by_itself = formula.way is Way.IN_ORDER or formula.is_stacked or own.needs_gather
            alike = param.numel() > 0 and all(spec.shape == param.shape for spec in seen.values())
            fits_packs.append(alike and not (by_itself or own.draws))
    packable = not fits_packs or (all(fits_packs) and len(fits_packs) < len(stages))
    positions, state_dtypes = tuple([stage.position for stage in route]), tuple(dtypes.items())
    has_target = blocks.is_cpu(param.device) and platform.target() is not None
    has_code = all(
        stage.formula.is_elementwise and why_not_native(stage.formula) is None for stage in stages
    )
    is_all_native = has_target and has_code and param.dtype in TYPES
    # Where a leaf needs Inductor anyway, that fuses its elementwise stages with the others.
    native = is_all_native or (has_target and not compiled)
    return Signature(
        positions,
        tuple(stages),
        state_dtypes,
        packable and not native,
        param.dtype,
        param.device,
        sharding,
        native,
        is_all_native,
    )
