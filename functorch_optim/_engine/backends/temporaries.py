"""Giving a kernel's graph few passes over few temporaries, so that those stay in a CPU's cache."""

import collections
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..._compat.torch_private import writes_to_an_operand
from ..._tracing.overhead import ADD_TO, COMPARISONS, COPY, WITH_OUT, is_cast
from ..._tracing.tracer import aten
from .lowering import alike, is_leaf, is_view


class Temporary(NamedTuple):
    """A buffer as one dtype sees it. All dtypes of one size share the slots."""

    slot: int
    dtype: torch.dtype


def _cast(x: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    return x.to(dtype, copy=True) if out is None else out.copy_(x)


def _as_number(compare: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """torch vectorizes a comparison only if its result has the dtype of the operands."""

    def compared(x: Tensor, y: Tensor, out: Tensor | None) -> Tensor:
        return compare(x, y, out=torch.empty_like(x) if out is None else out)

    return compared


_AS_NUMBERS = {operator.Tensor: _as_number(own) for operator, own in COMPARISONS.items()}
_TAKE_OUT = {*WITH_OUT, *_AS_NUMBERS.values(), _cast}


def takes_out(node: Node) -> bool:
    return node.target in _TAKE_OUT and is_leaf(node)


def without_needless_passes(graph: Graph) -> None:
    """Merge repeated operations, and spell casts so that they make no temporary of their own.

    All writes come at the end of the graph, so equal operations have equal results.
    """
    known: dict[Hashable, Node] = {}
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        first = known.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
        if first is not node and not writes_to_an_operand(node.target):
            node.replace_all_uses_with(first)
            graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=ADD_TO):
        _add_in_working_dtype(node)
    for node in [node for node in graph.nodes if is_cast(node) and is_leaf(node)]:
        source: Any = node.args[0]
        if source.target in _AS_NUMBERS and len(source.users) == 1 and alike(source.args[0], node):
            node.target, node.args, node.kwargs = _AS_NUMBERS[source.target], source.args, {}
            graph.erase_node(source)
        else:
            node.target = _cast


def _add_in_working_dtype(node: Node) -> None:
    """`add_` would cast half-precision weights once more, into fresh memory."""
    operands: Any = node.args
    weights, update = operands
    casts = [user for user in weights.users if is_cast(user) and alike(user, update)]
    if casts:
        with node.graph.inserting_before(node):
            total = node.graph.call_function(aten.add.Tensor, (casts[0], update), node.kwargs)
        total.meta["val"] = update.meta["val"]
        node.target, node.args, node.kwargs = COPY, (weights, total), {}


def share_memory(graph: Graph, into: Mapping[Node, Node]) -> dict[Node, Temporary]:
    """The memory for each result that overwrites no operand. It is used again once that is dead."""
    first: dict[Node, Node] = {}  # For each node, the first of those that lie in its memory.
    last_read: dict[Node, Node] = {}
    for node in graph.nodes:
        last_read.update({first[operand]: node for operand in node.all_input_nodes})
        source = node.all_input_nodes[0] if is_view(node) else into.get(node)
        first[node] = node if source is None else first[source]
    dying = collections.defaultdict[Node, list[Node]](list)
    for owner, reader in last_read.items():
        dying[reader].append(owner)
    fresh: dict[Node, Temporary] = {}
    free = collections.defaultdict[int, list[int]](list)  # The slots, by the size of an element.
    made = collections.Counter[int]()
    for node in graph.nodes:
        # An elementwise operation may write to an operand that it reads for the last time.
        for owner in dying[node]:
            if owner in fresh and first[node] is not owner:
                free[fresh[owner].dtype.itemsize].append(fresh[owner].slot)
        if takes_out(node) and node not in into:
            dtype = node.meta["val"].dtype
            if not free[dtype.itemsize]:
                free[dtype.itemsize].append(made[dtype.itemsize])
                made[dtype.itemsize] += 1
            fresh[node] = Temporary(free[dtype.itemsize].pop(), dtype)
    return fresh
