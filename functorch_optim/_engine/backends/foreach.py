"""An elementwise kernel without a compiler: each operation takes a batch of leaves."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..._compat.torch_private import copy_all, foreach_operator, norms_of
from ..._rule.numerics import lerp_by_products
from ..._tracing.formula import LeafFormula
from ..._tracing.graph_analysis import square_root_of
from ..._tracing.overhead import ADD_TO, COPY, is_cast
from ..._tracing.tracer import as_function, aten, descendants
from ..kernel import Batch, Kernel
from ..pieces import KernelSpec, Piece, Result
from .lowering import alike, destinations, is_leaf, kernel_graph

_UNARY = {
    getattr(aten, name).default: name
    for name in ("sqrt", "rsqrt", "reciprocal", "exp", "log", "tanh", "neg", "abs", "sign")
}
_BINARY = {getattr(aten, name).Tensor: name for name in ("add", "sub", "mul", "div")}
_BINARY |= {aten.maximum.default: "maximum", aten.minimum.default: "minimum", ADD_TO: "add"}
_TAKE_ONE_TENSOR = ("add", "mul", "div")


def _addcmul(start: Tensor, left: Tensor, right: Tensor, value: Any = 1) -> Any:
    return NotImplemented if right.ndim or value != 1 else start + left * right


# The `foreach` forms of these two take no weight that lies on the device.
_DECOMPOSITIONS: dict[Any, Any] = {
    aten.lerp.Tensor: lerp_by_products,
    aten.addcmul.default: _addcmul,
}


class _Lowered(NamedTuple):
    """A kernel's graph over lists with one tensor a piece. A shared column stays one tensor."""

    function: Callable[..., Any]
    constants: list[Tensor]
    read: list[bool]  # For each column, whether the graph reads it.
    squared: list[bool]


@functools.lru_cache(maxsize=1024)
def _lowered(
    spec: KernelSpec,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    shared: tuple[bool, ...],
) -> _Lowered:
    traced = kernel_graph(spec, dtypes, device, len(shared), _DECOMPOSITIONS)
    graph, columns, operands, constants, squared = traced
    for root in set(traced.sums) if all(squared) else ():
        widens = is_cast(root) and root.args[0] in operands[:1] and dtypes[0].itemsize < 4
        if widens and len(root.users) == 1:  # A norm casts by itself.
            root.replace_all_uses_with(root.all_input_nodes[0])
            graph.erase_node(root)
    by_piece = [column for column, is_shared in zip(columns, shared, strict=True) if not is_shared]
    lists = descendants(graph, [*by_piece, *operands])

    def may_write(node: Node, operand: Node) -> bool:
        return node.args[0] is operand and _operator(node, lists, True) is not None

    into = destinations(graph, may_write)
    for node in graph.nodes:
        if node in lists and node.op == "call_function":
            in_place = node in into or node.target is ADD_TO
            node.target = _operator(node, lists, in_place) or _otherwise(node)
    return _Lowered(as_function(graph), constants, [bool(node.users) for node in columns], squared)


def _operator(node: Node, lists: set[Node], in_place: bool) -> Callable[..., Any] | None:
    """The `foreach` form of an operation, if it has one that does not go tensor by tensor."""
    func = node.target
    first, *rest = node.args
    if node.kwargs or not alike(first, node, *filter(is_leaf, rest)):
        return None
    if func in _UNARY:
        return foreach_operator(_UNARY[func], "default", in_place)
    if func is aten.addcmul.default and alike(*node.args):
        return foreach_operator("addcmul", "Scalar", in_place)
    if func not in _BINARY:
        return None
    if not isinstance(rest[0], Node):
        return foreach_operator(_BINARY[func], "Scalar", in_place)
    if rest[0] in lists:  # Over a list of scalars torch loops, but without Python.
        return foreach_operator(_BINARY[func], "List", in_place)
    takes_one = _BINARY[func] in _TAKE_ONE_TENSOR
    return foreach_operator(_BINARY[func], "Tensor", in_place) if takes_one else None


def _otherwise(node: Node) -> Callable[..., Any]:
    func: Any = node.target
    if func is COPY:
        return copy_all
    if is_cast(node) and is_leaf(node):
        return cast_all

    def for_each(*args: Any, **kwargs: Any) -> list[Tensor]:
        count = next(len(x) for x in (*args, *kwargs.values()) if isinstance(x, list))

        def of(x: Any, i: int) -> Any:
            return x[i] if isinstance(x, list) else x

        return [
            func(*[of(x, i) for x in args], **{key: of(x, i) for key, x in kwargs.items()})
            for i in range(count)
        ]

    return for_each


def needs_launch_a_leaf(formula: LeafFormula) -> bool:
    """Whether an elementwise stage has a scalar for each leaf, or no `foreach` form."""
    if formula.rule.sums_per_leaf or formula.rule.leaf_scalars:
        return True
    measure = formula.graphs.get("measure")
    if measure is not None and not all(map(square_root_of, measure.outputs)):
        return True
    batched = {*_UNARY, *_BINARY, *_DECOMPOSITIONS}
    operations = [node for graph in formula.graphs.values() for node in graph.operations]
    return not all(node.target in batched or is_cast(node) for node in operations)


def cast_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Copies in another dtype, made in few launches."""
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    copy_all(copies, tensors)
    return copies


class ForeachKernel(Kernel):
    """Runs the lowered graph on batches, and reads no scalar back from the device.

    A scalar that may differ between leaves, such as a bias correction, costs a launch a leaf, and
    so does an operation without a `foreach` form.
    """

    def __init__(self, spec: KernelSpec, batch_size: int, shared: tuple[bool, ...]) -> None:
        """`shared` says for each column whether it is the same for all pieces."""
        super().__init__(spec, batch_size)
        self._shared = shared

    def batches(self, pieces: Sequence[Piece]) -> Sequence[Batch]:
        spec = self.spec
        are_norms = all(stage.measures and stage.formula.measures_norm for stage in spec.stages)
        if "sums" in spec.returns and are_norms and pieces:  # A norm makes no temporaries.
            return [pieces]
        return super().batches(pieces)

    def _run(self, table: Tensor, batch: Batch) -> Sequence[Result]:
        spec = self.spec
        shared = self._shared
        by_piece = [piece.operands(spec.keys) for piece in batch]
        operands = list(map(list, zip(*by_piece, strict=True)))
        dtypes = tuple([tensors[0].dtype for tensors in operands])
        function, constants, read, squared = _lowered(spec, dtypes, batch[0].param.device, shared)

        def column(c: int) -> Any:
            if shared[c]:
                return table[c] if table.ndim == 1 else table[batch[0].row, c]
            return [table[piece.row, c] for piece in batch]

        columns = [column(c) if is_read else None for c, is_read in enumerate(read)]
        result = function(*columns, *operands, *constants)
        sums = []
        for terms, is_squared, on in zip(result.sums, squared, spec.sum_flags, strict=True):
            totals = _totals(terms, is_squared, table.dtype)
            if on is not None:
                is_on = (column(on) if shared[on] else torch.stack(column(on))) > 0
                totals = torch.where(is_on, torch.stack(totals), 0.0).unbind()
            sums.append(totals)
        return list(map(result._replace(sums=sums).of, range(len(batch))))


def _totals(terms: list[Tensor], squared: bool, dtype: torch.dtype) -> Any:
    if not squared:
        return [each.sum().to(dtype) for each in terms]
    norms = norms_of(terms, dtype)
    return foreach_operator("mul", "List", False)(norms, norms)
