"""An elementwise kernel as the body of a generated loop."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._native.leaf_loop import Body, Memory, Sum, loop_source
from ..._native.operations import lowered
from ..._native.text import Source
from ..._native.values import Unsupported, Value, Values
from ..._tracing.formula import LeafFormula
from ..._tracing.graph_analysis import name_of
from ..._tracing.overhead import ADD_TO, COPY
from ..._tracing.tracer import aten
from ..pieces import FILL, OWNER, START, KernelSpec, Result
from .lowering import kernel_graph

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default, aten.slice.Tensor)
_REDUCTIONS = {"amax": "row_max", "amin": "row_min"}
# The loop works these out by itself.
_NOT_IN_MEMORY = {START: torch.int32, OWNER: torch.int64, FILL: torch.int32}


class Loop(NamedTuple):
    """Its operands are those of `keys_in_memory`, and then one for each tensor that it returns."""

    source: Source
    returned: Result  # It has each returned tensor's dtype in that tensor's place.


def keys_in_memory(spec: KernelSpec) -> list[str]:
    return [key for key in spec.keys if key not in _NOT_IN_MEMORY]


@functools.lru_cache(maxsize=4096)
def why_not_native(formula: LeafFormula) -> str | None:
    """What keeps an elementwise stage from generated code, if anything."""
    if formula.needs_python or not formula.graphs:
        return "it has no graph"
    try:
        for graph in formula.graphs.values():
            values = Values()
            known = {}
            for node in graph.graph.find_nodes(op="placeholder"):
                known[node] = values.make("load", node.meta["val"].dtype, literal=node.name)
            for node in graph.operations:
                known[node] = lowered(values, node, known)
    except Unsupported as missing:
        return f"there is no native code for {missing}"
    return None


@functools.lru_cache(maxsize=1024)
def loop_for(
    spec: KernelSpec, dtypes: tuple[torch.dtype, ...], columns: int, width: int
) -> Loop | None:
    """`dtypes` are those of the gradient, the weights and the `keys_in_memory`."""
    try:
        body, returned = _body(spec, dtypes, columns)
    except Unsupported:  # The stages have been checked, so this is a gradient's rare dtype.
        return None
    return Loop(loop_source(body, width), returned)


def _body(spec: KernelSpec, dtypes: tuple[torch.dtype, ...], columns: int) -> tuple[Body, Result]:
    """The kernel is traced as for a pack, which also has rows that may be partly empty."""
    in_rows = dataclasses.replace(spec, packed=True)
    scales = {key for stage in spec.stages for key in stage.scales}
    body = Body()
    values = body.values
    by_key = {}
    for key, dtype in zip(["grad/", "param/", *keys_in_memory(spec)], dtypes, strict=True):
        by_key[key] = body.operand(Memory(dtype, key in scales))
    by_key |= {START: body.row_start(), OWNER: values.number(0, torch.int64), FILL: body.fill()}
    operands = [by_key[key] for key in ("grad/", "param/", *in_rows.keys)]
    traced = kernel_graph(in_rows, [x.dtype for x in operands], torch.device("cpu"), columns)

    known = dict(zip(traced.operands, operands, strict=True))
    for place, node in enumerate(traced.columns):
        known[node] = body.column(place, node.meta["val"].dtype)
    others = [node for node in traced.graph.find_nodes(op="placeholder") if node not in known]
    for node, constant in zip(others, traced.constants, strict=True):
        known[node] = values.number(constant.item(), constant.dtype)
    for node in traced.graph.nodes:
        if node.op == "call_function":
            known[node] = _value_of(body, node, known)
            if node.target in (COPY, ADD_TO):
                body.stores[known[node.all_input_nodes[0]].literal] = known[node]

    for node, on in zip(traced.sums, spec.sum_flags, strict=True):
        is_double = torch.float64 in (known[node].dtype, dtypes[1])
        term = values.cast(known[node], torch.float64 if is_double else torch.float32)
        body.sums.append(Sum(term, None if on is None else known[traced.columns[on]]))

    def stored(node: Node, key: str = "") -> Any:
        value = known[node]
        body.operand(Memory(value.dtype, key in scales))
        body.stores[len(body.operands) - 1] = value
        return value.dtype

    result: Any = traced.graph.output_node().args[0]
    returned = Result(
        None if result.update is None else stored(result.update),
        {key: stored(node, key) for key, node in result.state.items()},
        {key: stored(node) for key, node in result.remembered.items()},
    )
    return body, returned


def _value_of(body: Body, node: Node, known: Mapping[Node, Value]) -> Value:
    """Hooks are pointwise. The other operations are from the engine, and from int8 state."""
    name = name_of(node)
    if node.target in _RESHAPES:
        return known[node.all_input_nodes[0]]
    if name == "arange":
        return body.values.cast(body.lane(), node.meta["val"].dtype)
    if name in _REDUCTIONS:
        assert node.meta["val"].dtype is torch.int32
        return body.values.make(_REDUCTIONS[name], torch.int32, known[node.all_input_nodes[0]])
    return lowered(body.values, node, known)
