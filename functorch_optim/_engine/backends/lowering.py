"""An elementwise kernel as one graph, whose operations overwrite what is no longer needed.

A formula makes a new tensor at each operation. The same arithmetic needs far less memory traffic
if it writes into spent temporaries, and straight into the state.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..._rule.numerics import working_dtype
from ..._tracing.graph_analysis import square_root_of
from ..._tracing.overhead import ADD_TO, COPY
from ..._tracing.tracer import Tracer, ancestors, aten, in_isolation, nodes_in, subgraph
from ..blocks import ROW
from ..compose import compose
from ..pieces import FILL, OWNER, START, KernelSpec, piece_of

_SHAPE = torch.Size([2, ROW])
MayWrite: TypeAlias = Callable[[Node, Node], bool]
"""Whether a backend can have an operation write its result into the memory of another node."""


def is_leaf(node: Any) -> bool:
    """Whether this operand has a value for each element, as no scalar has."""
    return isinstance(node, Node) and getattr(node.meta["val"], "shape", None) == _SHAPE


def is_view(node: Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def alike(*nodes: Any) -> bool:
    """Whether all of these have a value for each element, in one dtype."""
    return all(map(is_leaf, nodes)) and len({node.meta["val"].dtype for node in nodes}) == 1


class KernelGraph(NamedTuple):
    """`compose` as a graph. It takes the columns, `Piece.operands` and then the constants."""

    graph: Graph
    columns: list[Node]
    operands: list[Node]
    constants: list[Tensor]
    squared: list[bool]  # For each sum, whether the graph returns the roots of its terms.

    @property
    def sums(self) -> Sequence[Node]:
        result: Any = self.graph.output_node().args[0]
        return list(result.sums)


def kernel_graph(
    spec: KernelSpec,
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    columns: int,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
) -> KernelGraph:
    """Trace the kernel for operands of these dtypes. A pack's scalars are columns, and not 0-d."""
    tracer = Tracer(decompositions)
    dtype = working_dtype(dtypes[1])
    with in_isolation():
        shape = [_SHAPE[0], 1] if spec.packed else []
        scalars = [torch.ones(shape, dtype=dtype, device=device) for _ in range(columns)]
        by_row = {START, OWNER, FILL, *[key for stage in spec.stages for key in stage.scales]}
        shapes = [(_SHAPE[0], 1) if key in by_row else _SHAPE for key in ("", "", *spec.keys)]
        forms = zip(shapes, dtypes, strict=True)
        operands = [torch.ones(size, dtype=of_operand, device=device) for size, of_operand in forms]
        scalars = list(map(tracer.input, scalars))
        operands = list(map(tracer.input, operands))
        with tracer:
            result = tracer.nodes_of(compose(spec, scalars, piece_of(operands, spec.keys)))
    # The kernel may overwrite any operand but the gradient, before a norm has read it.
    overwritten = list(tracer.names)[columns + 1 :] if spec.writes else []
    sums = []
    squared = []
    for terms in result.sums:
        # A norm takes no temporary for the squares. A pack's sums by row do need one.
        root = None if spec.packed else square_root_of(terms)
        is_norm = root is not None and is_leaf(root) and root.meta["val"].dtype == dtype
        squared.append(is_norm and root not in overwritten)
        sums.append(root if squared[-1] else terms)
    result = result._replace(sums=sums)
    writes = [node for node in tracer.graph.nodes if node.target in (COPY, ADD_TO)]
    operations = ancestors([*nodes_in(result), *writes])
    graph = subgraph([*tracer.names, *tracer.constants], operations, result)
    for node in graph.nodes:  # The passes that follow expect `x * scalar`, not `scalar * x`.
        commutes = node.target in (aten.mul.Tensor, aten.add.Tensor) and not node.kwargs
        if commutes and is_leaf(node.args[1]) and not is_leaf(node.args[0]):
            node.args = node.args[::-1]
    inputs = list(graph.nodes)[: len(tracer.names)]
    constants = list(tracer.constants.values())
    return KernelGraph(graph, inputs[:columns], inputs[columns:], constants, squared)


def destinations(graph: Graph, may_write: MayWrite) -> dict[Node, Node]:
    """For each operation that can overwrite a node's memory, that node. Needless copies go."""
    order = {node: i for i, node in enumerate(graph.nodes)}
    last_read = {read: order[node] for node in graph.nodes for read in _reads(node)}
    in_state: dict[Node, Node] = {}
    for copy in graph.find_nodes(op="call_function", target=COPY):
        found = _made_in_the_target(copy, order, last_read, may_write)
        if found and found.keys().isdisjoint(in_state):
            in_state.update(found)
            graph.erase_node(copy)

    def is_spent(node: Node, operand: Node) -> bool:
        is_temporary = operand.op != "placeholder" and operand not in in_state
        is_free = is_temporary and last_read.get(operand) == order[node]
        is_free = is_free and not any(map(is_view, (operand, *operand.users)))
        return is_free and alike(operand, node) and may_write(node, operand)

    spent: dict[Node, Node] = {}
    for node in graph.nodes:
        for operand in node.all_input_nodes if node.op == "call_function" else ():
            if is_spent(node, operand):
                spent.setdefault(node, operand)
    return spent | in_state


def _reads(node: Node) -> list[Node]:
    return nodes_in(node.args[1:]) if node.target is COPY else node.all_input_nodes


def _made_in_the_target(
    copy: Node, order: Mapping[Node, int], last_read: Mapping[Node, int], may_write: MayWrite
) -> dict[Node, Node]:
    """How a new state tensor can be made in the old one's memory, once that is spent.

    It gives, for the last few operations that lead to it, the node that each overwrites.
    """
    target: Any = copy.args[0]
    node: Any = copy.args[1]
    chain: list[Node] = []
    while alike(node, target) and node.op != "placeholder":
        if order[node] < last_read.get(target, 0) or (chain and len(node.users) > 1):
            break
        chain.insert(0, node)
        node = node.args[0]
    for start in range(len(chain)):
        olds = [target, *chain[start:-1]]
        if all(map(may_write, chain[start:], olds)):
            return dict(zip(chain[start:], olds, strict=True))
    return {}
