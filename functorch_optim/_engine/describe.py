"""`describe`: a chain's table, and the path that the engine takes for each stage and leaf."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from .._plan.builder import PlanBuilder
from .._plan.description import Description, described
from .._plan.plan import Plan
from .._plan.stage import Stage
from .._rule.numerics import initial_scalar
from .._rule.transformation import GradientTransformation, require_transformation
from .._tracing.formula import LeafFormula
from .._trees.leaves import Leaves, leaves_of
from .._trees.names import aliases_in, layers_in
from .backends.native_loop import why_not_native
from .backends.sections import Path, gathered_stages, path_of
from .bundles import Bundle
from .distributed.owners import ALONE
from .engine import can_compile
from .executor import Executor

_MOST_NAMES = 4


def describe(
    tx: GradientTransformation, params: Any, *, full: bool = False, compile: bool = False
) -> Description:
    """A table of each parameter's group, rate, decay and stages, to print or show in a notebook.

    Below it stand the bytes of each stage's tensors, and how the stage runs in `fo.make_step` and
    `fo.Optimizer`: on slices or on whole leaves, and why, and the path that each leaf takes.

    Args:
        tx: The transformation.
        params: A tree of tensors, or a module, which is named as `fo.Optimizer` would name it.
        full: Keep one line a parameter, however many there are. Otherwise like rows of a large
            model are folded.
        compile: Show the paths of a step that has `compile=True`.

    Examples:
        >>> fo.describe(fo.sgd(0.1, weight_decay=0.01, mask=fo.min_ndim(2)), torch.nn.Linear(3, 2))
        name    shape  values  group  lr   decay  stages
        ------  -----  ------  -----  ---  -----  --------------------------------------------
        weight  2x3         6  -      0.1  0.01   add_decayed_weights > scale_by_learning_rate
        bias    2           2  -      0.1  -      scale_by_learning_rate
        <BLANKLINE>
        total: 2 tensors, 8 values
        decayed: 1 tensor, 6 values
        <BLANKLINE>
        add_decayed_weights: fused (is elementwise)
          the native step: weight
        scale_by_learning_rate: fused (is elementwise)
          the native step: weight, bias
    """
    require_transformation("describe", tx)
    if isinstance(params, nn.Module):
        aliases = aliases_in(params)
        names = tuple(of_param[0] for of_param in aliases.values())
        leaves = Leaves(names, list(aliases), tuple(map(tuple, aliases.values())))
        builder = PlanBuilder(leaves._replace(layers=functools.partial(layers_in, params)))
        builder.freeze([i for i, param in enumerate(aliases) if not param.requires_grad])
    else:
        builder = PlanBuilder(leaves_of(params))
    plan = Plan(builder, builder.stages(tx))
    executor = Executor(plan, compile and can_compile(plan), True, ALONE)
    return described(plan, full, _ways(plan, executor, full))


def _ways(plan: Plan, executor: Executor, full: bool) -> dict[str, list[str]]:
    """For each way of each stage, its paths with their leaves, and what else runs as Python."""
    borrowed = _in_fused_kernels(plan, executor)
    fastest = executor.fastest_path()
    leaves: dict[str, dict[str, list[int]]] = {}  # By way and by path.
    notes: dict[str, list[str]] = {}  # By way.
    for stage in plan.stages:
        if stage.plain is not None:
            way = f"{stage.title}: whole trees, uncompiled (is a {stage.plain.description})"
            leaves.setdefault(way, {})
            continue
        for bundle in executor.layout.bundles_at[stage.position]:
            formula = bundle.stages[stage.position].formula
            path = path_of(formula, bundle, fastest)
            if stage.position in borrowed.get(bundle, ()):
                path = Path.TORCH_FUSED
            way = f"{stage.title}: {formula.way.value} ({formula.reason})"
            label = path.value + _where(stage, bundle) + _why(path, formula, bundle)
            leaves.setdefault(way, {}).setdefault(label, []).extend(bundle.leaves)
            notes.setdefault(way, []).extend(_notes(stage, executor))

    lines: dict[str, list[str]] = {way: [] for way in leaves}
    for way, paths in leaves.items():
        for label, on_path in paths.items():
            names = [plan.leaves.names[i] for i in sorted(set(on_path))]
            lines[way].append(f"{label}: {_listed(names, full)}")
        lines[way] += dict.fromkeys(notes.get(way, ()))
    return lines


def _in_fused_kernels(plan: Plan, executor: Executor) -> dict[Bundle, set[int]]:
    """For each bundle, the stages that torch's kernel would run at the first step."""
    hypers = executor.hypers
    counts = {key: initial_scalar(first, plan.device) for key, first in plan.tree_scalars.items()}
    may_call = all(schedule.is_declared for schedule in hypers.schedules.values())
    vector = hypers.current(counts) if may_call else hypers.uploaded
    last_plain = max([stage.position for stage in plan.plain], default=-1)
    positions = {}
    for bundle, fused in executor.layout.torch_fused.items():
        if min(fused.positions) > last_plain and fused.serves(hypers, vector):
            positions[bundle] = fused.positions
    return positions


def _where(stage: Stage, bundle: Bundle) -> str:
    if list(bundle.stages).index(stage.position) in gathered_stages(bundle.signature.stages):
        return ", on gathered shards"
    if bundle.packed and bundle.stages[stage.position].formula.is_elementwise:
        return ", on packs"
    return ""


def _why(path: Path, formula: LeafFormula, bundle: Bundle) -> str:
    """Why an elementwise stage on a CPU is not part of the native step."""
    if path not in (Path.FOREACH, Path.GRAPH) or not bundle.signature.on_cpu:
        return ""
    if not bundle.signature.native:
        return " (the native step needs llvmlite, and Linux on x86-64 with AVX2)"
    if not bundle.is_plain:
        return " (there is no native code for a subclass of Tensor or a negated view)"
    return f" ({why_not_native(formula) or 'there is no native code for this order in memory'})"


def _notes(stage: Stage, executor: Executor) -> Iterator[str]:
    """The scalar work of the stage that has no graph."""
    formula = executor.formulas[stage.position][0]
    if not formula.why_untraced and (reason := formula.why_scalars_need_python()):
        yield f"its scalar hooks run as Python ({reason})"
    for name, values in stage.values.items():
        for value in values.distinct:
            if not value.scheduled or values.field.is_option:
                continue
            if reason := executor.hypers.schedules[id(value.given)].reason:
                yield f"the schedule of {name} runs as Python ({reason})"


def _listed(names: Sequence[str], full: bool) -> str:
    if full or len(names) <= _MOST_NAMES:
        return ", ".join(names)
    return f"{', '.join(names[: _MOST_NAMES - 1])} and {len(names) - _MOST_NAMES + 1:,} more"
