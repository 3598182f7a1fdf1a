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
        names = tuple(own[0] for own in aliases.values())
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
    layout, hypers = executor.layout, executor.hypers
    counts = {key: initial_scalar(first, plan.device) for key, first in plan.tree_scalars.items()}
    may_call = all(schedule.is_declared for schedule in hypers.schedules.values())
    vector = hypers.current(counts) if may_call else hypers.uploaded
    notes = {stage.position: list(_notes(stage, executor)) for stage in plan.stages}
    fastest = executor.fastest_path()
    last_plain = max([stage.position for stage in plan.plain], default=-1)
    leaves: dict[str, dict[str, list[int]]] = {}
    for stage in plan.stages:
        if stage.plain is not None:
            leaves.setdefault(
                f"{stage.title}: whole trees, uncompiled (is a {stage.plain.description})", {}
            )
            continue
        for bundle in layout.bundles_at[stage.position]:
            formula, fused = bundle.stages[stage.position].formula, layout.torch_fused.get(bundle)
            path = path_of(formula, bundle, fastest)
            if fused and stage.position in fused.positions and min(fused.positions) > last_plain:
                path = Path.TORCH_FUSED if fused.serves(hypers, vector) else path
            own = leaves.setdefault(f"{stage.title}: {formula.way.value} ({formula.reason})", {})
            own.setdefault(
                path.value + _where(stage, bundle) + _why(path, formula, bundle), []
            ).extend(bundle.leaves)
            own.update({note: [] for note in notes[stage.position]})
    return {
        way: [
            f"{path}: {_listed([plan.leaves.names[i] for i in sorted(own)], full)}" if own else path
            for path, own in sorted(paths.items(), key=lambda item: not item[1])
        ]
        for way, paths in leaves.items()
    }


def _where(stage: Stage, bundle: Bundle) -> str:
    if list(bundle.stages).index(stage.position) in gathered_stages(bundle.signature.stages):
        return ", on gathered shards"
    return (
        ", on packs"
        if bundle.packed and bundle.stages[stage.position].formula.is_elementwise
        else ""
    )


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
        for value in [
            value for value in values.distinct if value.scheduled and not values.field.is_option
        ]:
            if reason := executor.hypers.schedules[id(value.given)].reason:
                yield f"the schedule of {name} runs as Python ({reason})"


def _listed(names: Sequence[str], full: bool) -> str:
    if full or len(names) <= _MOST_NAMES:
        return ", ".join(names)
    return f"{', '.join(names[: _MOST_NAMES - 1])} and {len(names) - _MOST_NAMES + 1:,} more"
