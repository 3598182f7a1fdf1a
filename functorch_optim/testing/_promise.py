"""Testing the promise of `fo.traceable`: the same arguments always lead to the same graph."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._plan.plan import Plan, make_plan
from .._rule.promise import missing_promise
from .._rule.transformation import GradientTransformation
from .._tracing.formula import Formula, formula_of
from .._tracing.hooks import trace_leaf_hook
from .._tracing.specs import Specs
from .._tracing.tracer import Traced, Untraceable
from .._trees.leaves import leaves_of
from .._trees.structure import Tree


def check_promises(tx: GradientTransformation, params: Tree, steps: int) -> None:
    plan = make_plan(tx, leaves_of(params)).in_pairs()
    for stage in plan.stages:
        for leaf in stage.member_leaves():
            kept = formula_of(stage.rule_for(leaf))
            if kept.why_untraced or stage.plain is not None:
                continue
            param = plan.leaves.tensors[leaf]
            specs = plan.kept(stage, leaf).seen
            # The kept graphs may be from before a global was changed.
            fresh = Formula(kept.rule, None)
            if _computations(kept, param, specs) != _computations(fresh, param, specs):
                raise _broken(stage.title, "its hooks computed something else")
    _check_schedules(plan, steps)


def _check_schedules(plan: Plan, steps: int) -> None:
    for row in plan.table.rows:
        if not row.value.scheduled or missing_promise(row.value.given):
            continue
        counts = torch.arange(steps, device=plan.device)
        first = [float(row.value.unscaled(count, plan.device)) for count in counts]
        second = [float(row.value.unscaled(count, plan.device)) for count in counts]
        if first != second:
            raise _broken(f"The schedule of {row.name}", "it gave another value")


def _broken(what: str, difference: str) -> AssertionError:
    return AssertionError(
        f"{what} is declared with fo.traceable, but {difference} when called again with the same "
        "arguments. Move what it reads from elsewhere into a hyperparameter or the state, or "
        "remove the decorator."
    )


def _computations(formula: Formula, param: Tensor, specs: Specs) -> list[Any]:
    """What each hook does. One that cannot be traced runs as Python, and needs no promise."""
    graphs = list(formula.for_leaf(param, specs).graphs.values())
    with contextlib.suppress(Untraceable):
        graphs.append(formula.scalar_work())
    for hook in ("measure", "update_leaf"):  # The compiler traces a whole-leaf rule in this way.
        with contextlib.suppress(Untraceable):
            form = param.shape, param.dtype, param.device
            graphs.append(trace_leaf_hook(formula.rule, hook, *form, specs))
    return _as_text(graphs)


def _as_text(graphs: Iterable[Traced]) -> list[Any]:
    return [(str(graph.graph), [str(x.tolist()) for x in graph.constants]) for graph in graphs]
