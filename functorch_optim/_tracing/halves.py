"""Dividing a hook that needs whole leaves, so that its elementwise beginning can run on shards.

Muon's is one. Its momentum is elementwise, and only one tensor goes on into the matrix products.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from .._rule.rule import LeafState, Stepped
from .._rule.scalars import Scalars
from .graph_analysis import is_pointwise
from .specs import Specs
from .tracer import Traced, ancestors, as_function, nodes_in, subgraph


class Half(NamedTuple):
    """A part of a graph, which is called as `update_leaf` is."""

    names: tuple[str, ...]  # Those of its inputs, as in `hook_tracing`.
    code: str
    function: Callable[..., Any]

    def __call__(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        given = {"grad": grad, "param": param, **{f"state.{key}": x for key, x in state.items()}}
        # The graph's views hold for the contiguous tensors on which it was traced.
        inputs = [given[n].contiguous() if n in given else getattr(s, n[2:]) for n in self.names]
        stepped: Stepped = self.function(*inputs)
        return stepped


class Division(NamedTuple):
    """The first half's update is the gradient of the second."""

    first: Half
    second: Half
    first_keys: frozenset[str]  # The state that only the first half reads and writes.


def divided(graph: Traced, specs: Specs, shape: torch.Size, dtype: torch.dtype) -> Division | None:
    """`None` unless the first half keeps some state, and hands on one tensor like the gradient."""
    if graph.constants or any("device" in node.kwargs for node in graph.operations):
        return None  # It was traced on the meta device, and would not run on another.
    (update, new), keys = graph.outputs, {key for key in specs if specs[key].shape == shape}
    while True:
        early = _elementwise_part(graph, keys)
        if not (late := {key for key in keys & new.keys() if not _is_like(new[key], early, shape)}):
            break
        keys -= late
    rest = update, {key: node for key, node in new.items() if key not in keys}
    read = [n for node in ancestors(nodes_in(rest), early) for n in node.all_input_nodes]
    handed = {node for node in (*read, *nodes_in(rest)) if _is_like(node, early, shape)}
    if not keys or len(handed) != 1 or (middle := handed.pop()).meta["val"].dtype != dtype:
        return None
    names = {node: name for name, node in graph.inputs.items()}
    first = _half(names, (middle, {key: new[key] for key in sorted(keys & new.keys())}))
    return Division(first, _half({**names, middle: "grad"}, rest), frozenset(keys))


def _elementwise_part(graph: Traced, keys: Collection[str]) -> set[Node]:
    """What follows element by element from the arguments, without the state but for `keys`."""
    names = {f"state.{key}" for key in keys}
    found = {n for name, n in graph.inputs.items() if name in names or name[:6] != "state."}
    for node in graph.operations:
        if is_pointwise(node) and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def _is_like(node: Node, among: Collection[Node], shape: Sequence[int]) -> bool:
    return node in among and node.meta["val"].shape == shape


def _half(names: Mapping[Node, str], outputs: Any) -> Half:
    operations = ancestors(nodes_in(outputs), names)
    used = {*nodes_in(outputs), *[n for node in operations for n in node.all_input_nodes]}
    inputs = [node for node in names if node in used]
    graph = subgraph(inputs, operations, outputs)
    return Half(tuple([names[node] for node in inputs]), str(graph), as_function(graph))
