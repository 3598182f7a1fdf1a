"""The pure update of a small tree as one graph, where Python would cost more than the arithmetic.

The graph makes the update's own operations, so it gives the same bits. It has lost what only
matters to a derivative, such as a `detach`, so it serves only tensors of which none is taken.
"""

from collections.abc import Callable, Sequence
from typing import Any

import optree
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from .._compat.autocast import without_autocast
from .._compat.torch_private import form_check
from .._plan.plan import Plan
from .._rule.transformation import State
from .._tracing.formula import formula_of
from .._tracing.overhead import WITH_OUT, WITHOUT_NUMBERS, with_torch_functions
from .._tracing.schedule_formula import ScheduleFormula
from .._tracing.tracer import Traced, Tracer, Untraceable, as_function, descendants, subgraph, trace
from .._tracing.variables import Variables

# Tracing keeps every temporary, and costs as much as some twenty updates.
_MOST_LEAVES, _MOST_VALUES = 64, 2**20
Step = Callable[[Plan, Sequence[Tensor], State], tuple[list[Any], State]]


class Recorded:
    """A step for tensors of one form. Calling it gives `None` for any others."""

    def __init__(self, graph: Traced, inputs: list[Tensor], state: Any, variables: Any) -> None:
        self._fits, self._changed = form_check(inputs), Variables.any_changed(variables)
        self._state, self._read = state, list(map(int, graph.inputs))
        self._leaves = (len(inputs) - state.num_leaves) // 2
        self._function, self._constants = _as_function(graph, self._leaves)

    def __call__(self, plan: Plan, grads: Sequence[Any], state: State) -> Any:
        try:
            inputs = [*grads, *plan.leaves.tensors, *self._state.flatten_up_to(state)]
        except ValueError:
            return None
        if not self._fits(*inputs) or self._changed():
            return None
        with without_autocast(plan.autocast_types):
            updates, new = self._function(*map(inputs.__getitem__, self._read), *self._constants)
        return list(updates), self._state.unflatten(new)


def recorded(step: Step, plan: Plan, grads: Sequence[Any], state: State) -> Recorded | None:
    """The step as a graph, if one can stand in for it. Its arguments have been checked."""
    params, (held, structure) = plan.leaves.tensors, optree.tree_flatten(state)
    inputs = [*grads, *params, *held]
    is_small = len(params) <= _MOST_LEAVES and sum(w.numel() for w in params) <= _MOST_VALUES
    are_plain = all(type(x) is Tensor and not (x.requires_grad or x.is_sparse) for x in inputs)
    if not (is_small and are_plain) or (variables := _variables_of(plan)) is None:
        return None

    def function(tracer: Tracer) -> Any:
        own, count = [tracer.input(x, str(i)) for i, x in enumerate(inputs)], len(params)
        given = plan.with_tensors(own[count : 2 * count]), own[:count]
        updates, new = step(*given, structure.unflatten(own[2 * count :]))
        return updates, structure.flatten_up_to(new)

    try:
        graph = trace(function, plan.device, decompositions=WITHOUT_NUMBERS)
        found = Recorded(graph, inputs, structure, variables)
        found(plan, grads, state)  # A view may need a copy that the graph has dropped.
    except (Untraceable, RuntimeError):
        return None
    return found


def _variables_of(plan: Plan) -> list[Variables] | None:
    """All that the step reads besides its arguments, or `None` if some of it needs its Python."""
    if plan.plain or plan.complex_leaves or plan.ascent or plan.reads_loss:
        return None
    schedules = {id(x.given): x.given for x, *_ in plan.table.rows if x.scheduled}
    traced = [ScheduleFormula(schedule, plan.device) for schedule in schedules.values()]
    if any(schedule.graph is None for schedule in traced):
        return None
    variables = [schedule.variables for schedule in traced]
    for stage in plan.stages:
        formulas = list(map(formula_of, stage.variants))
        variables += [own for formula in formulas for own in formula.variables.values()]
        if formulas[0].why_scalars_need_python() or any(
            formulas[stage.variant.get(i, 0)]
            .for_leaf(plan.leaves.tensors[i], plan.kept(stage, i).seen)
            .needs_python
            for i in stage.members
        ):
            return None
    return variables


def _as_function(traced: Traced, leaves: int) -> tuple[Callable[..., Any], list[Tensor]]:
    """The graph's code, and the constants that it takes last, such as `1 - beta`."""
    inputs = list(traced.inputs.values())
    varying = descendants(traced.graph, inputs)
    operations = [node for node in traced.operations if node in varying]
    read = [
        node for user in (*operations, traced.graph.output_node()) for node in user.all_input_nodes
    ]
    constants = [node for node in dict.fromkeys(read) if node not in varying]
    graph = subgraph([*inputs, *constants], operations, traced.outputs)
    end, sources = graph.output_node(), graph.find_nodes(op="placeholder")
    # The caller may overwrite what it gets, and also its own gradients and weights.
    of_caller = [
        x for name, x in zip(traced.inputs, sources, strict=False) if int(name) < 2 * leaves
    ]
    foreign = {*of_caller, *sources[len(inputs) :]}
    foreign = descendants(graph, foreign, stops=lambda node: not _is_view(node))
    with graph.inserting_before(end):
        end.args = map_arg(
            end.args, lambda x: graph.call_method("clone", (x,)) if x in foreign else x
        )
    _reuse_temporaries(graph)
    for node in graph.nodes:
        node.meta.clear()
    return as_function(with_torch_functions(graph)), [node.meta["val"] for node in constants]


def _reuse_temporaries(graph: Graph) -> None:
    """Have each common operation write into an operand that nothing reads afterwards."""
    for node in [node for node in graph.nodes if node.target in WITH_OUT]:
        for x in node.all_input_nodes:
            is_spent = x.target in WITH_OUT and max(x.users) is node
            if is_spent and _form(x) == _form(node) and not any(map(_is_view, x.users)):
                node.kwargs = {**node.kwargs, "out": x}


def _form(node: Node) -> tuple[Any, ...]:
    value = node.meta["val"]
    return value.shape, value.stride(), value.dtype, value.device


def _is_view(node: Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "is_view", True)
