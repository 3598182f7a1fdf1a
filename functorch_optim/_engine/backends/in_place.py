"""An elementwise kernel without a compiler, in place: on packs, and on a CPU's large leaves."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..._rule.numerics import working_dtype
from ..._tracing.overhead import ADD_TO, COPY, WITHOUT_NUMBERS, with_torch_functions
from ..._tracing.tracer import as_function, aten
from ..kernel import (
    START,
    Batch,
    Buffers,
    Call,
    Calls,
    Kernel,
    KernelSpec,
    Piece,
    Result,
    run_kernel,
)
from .lowering import KernelGraph, alike, destinations, is_leaf, kernel_graph
from .temporaries import Temporary, share_memory, takes_out, without_needless_passes

_SUMMED_AT_ONCE = 1 << 15  # A float32 sum over more values than this loses digits.
_NORM_ROW = 1024


class _Lowered(NamedTuple):
    """A kernel's graph in place.

    The function takes the columns, the columns once more as Python numbers, the operands, the
    constants, and memory for each temporary. The numbers and the memory may be `None`.
    """

    function: Callable[..., Result]
    constants: list[Tensor]
    temporaries: list[Temporary]
    reads_scalars: bool


@functools.lru_cache(maxsize=1024)
def _lowered(
    spec: KernelSpec, dtypes: tuple[torch.dtype, ...], device: torch.device, columns: int
) -> _Lowered:
    numbers_as_tensors = WITHOUT_NUMBERS if device.type == "cpu" else None
    traced = kernel_graph(spec, dtypes, device, columns, numbers_as_tensors)
    graph, reads_scalars = traced.graph, any(column.users for column in traced.columns)
    serials = itertools.count()

    def new_input(before: Node) -> Node:
        with graph.inserting_before(before):
            node = graph.placeholder(f"y{next(serials)}")
        node.meta["val"] = None
        return node

    numbers = {column: new_input(traced.operands[0]) for column in traced.columns}
    if not spec.packed:
        _use_numbers(traced, numbers)
    without_needless_passes(graph)
    into = destinations(graph, lambda node, _: takes_out(node))
    fresh = share_memory(graph, into)
    inputs = {own: new_input(graph.output_node()) for own in dict.fromkeys(fresh.values())}
    for node in filter(takes_out, graph.nodes):
        node.kwargs = {**node.kwargs, "out": into[node] if node in into else inputs[fresh[node]]}
    if not spec.packed:
        _skip_factor_of_one(traced, numbers)
    totals: list[Any] = []
    for terms, squared in () if spec.packed else zip(traced.sums, traced.squared, strict=True):
        with graph.inserting_before(graph.output_node()):
            total = graph.call_function(_total, (terms, squared, working_dtype(dtypes[1])))
        totals.append(total)
    if totals:
        graph.output_node().args = (Result(sums=totals),)
    function = as_function(with_torch_functions(graph))
    return _Lowered(function, traced.constants, list(inputs), reads_scalars)


def _use_numbers(traced: KernelGraph, numbers: dict[Node, Node]) -> None:
    """Hand a column to an operation as its `alpha` or `value`, which saves a product."""
    graph = traced.graph
    overwritten = {node.args[0] for node in graph.nodes if node.target is COPY}
    for node in [node for node in graph.nodes if node.op == "call_function" and not node.kwargs]:
        args: Any = node.args
        if not (args and is_leaf(args[0])):
            continue
        if node.target is aten.lerp.Tensor and args[2] in numbers:
            node.args = *args[:2], numbers[args[2]]
        elif node.target is aten.addcmul.default and args[2] in numbers and alike(args[1], node):
            node.target, node.args = aten.add.Tensor, args[:2]
            node.kwargs = {"alpha": numbers[args[2]]}
        elif node.target in (aten.addcmul.default, aten.add.Tensor, ADD_TO) and is_leaf(args[1]):
            product = args[1]
            is_own = product.target is aten.mul.Tensor and len(product.users) == 1
            if is_own and args.count(product) == 1 and product.args[1] in numbers:
                tensor, column = product.args
                if alike(tensor, product) and tensor not in overwritten:
                    keyword = "value" if node.target is aten.addcmul.default else "alpha"
                    node.args = args[0], tensor, *args[2:]
                    node.kwargs = {keyword: numbers[column]}
                    graph.erase_node(product)


def _skip_factor_of_one(traced: KernelGraph, numbers: dict[Node, Node]) -> None:
    """Where the update is only the scaled gradient, a clip that does not bite needs no pass."""
    result: Any = traced.graph.output_node().args[0]
    node = result.update
    if node is not None and node.target is aten.mul.Tensor and len(node.users) == 1:
        grad, factor = node.args
        if grad is traced.operands[0] and factor in numbers and not result.remembered:
            node.target, node.args = _scaled, (grad, factor, numbers[factor])


def _scaled(grad: Tensor, factor: Tensor, number: float, out: Tensor | None) -> Tensor:
    return grad if number == 1 else torch.mul(grad, factor, out=out)


class InPlaceKernel(Kernel):
    """Runs the lowered graph on each piece. For leaves it reads the table, as only a CPU may."""

    def __init__(self, spec: KernelSpec, batch_size: int) -> None:
        super().__init__(spec, batch_size)
        self._by_dtype: dict[torch.dtype, _Lowered] = {}  # By the dtype of the gradients.
        # Where the flag in this column is off, a leaf adds nothing to the sums.
        self._on = spec.stages[-1].on if "sums" in spec.returns else None

    def _lowered_for(self, piece: Piece, table: Tensor) -> _Lowered:
        if piece.grad.dtype not in self._by_dtype:
            dtypes = tuple([tensor.dtype for tensor in piece.operands(self.spec.keys)])
            form = self.spec, dtypes, piece.param.device, table.shape[-1]
            self._by_dtype[piece.grad.dtype] = _lowered(*form)
        return self._by_dtype[piece.grad.dtype]

    def _run(self, table: Tensor, batch: Batch) -> Sequence[Result]:
        """Packs, whose scalars differ from row to row."""
        function, constants, temporaries, *_ = self._lowered_for(batch[0], table)
        numbers, rest = [None] * table.shape[-1], [*constants, *[None] * len(temporaries)]

        def composed(columns: Sequence[Tensor], piece: Piece) -> Result:
            return function(*columns, *numbers, *piece.operands(self.spec.keys), *rest)

        return [run_kernel(self.spec, table, piece, composed) for piece in batch]

    def prepared(self, table: Tensor, batches: Sequence[Batch], buffers: Buffers | None) -> Calls:
        if self.spec.packed or not batches:
            return super().prepared(table, batches, buffers)
        lowered, keys = self._lowered_for(batches[0][0], table), self.spec.keys
        pieces, sizes = list(itertools.chain(*batches)), list(map(len, batches))
        memory = itertools.chain(*self._temporaries(lowered, batches, buffers))
        others: list[Any] = [
            (*piece.operands(keys)[1:], *lowered.constants, *own)
            for piece, own in zip(pieces, memory, strict=True)
        ]
        rows, ends = [piece.row for piece in pieces], itertools.accumulate(sizes, initial=0)
        parts = list(itertools.starmap(slice, itertools.pairwise(ends)))
        # The graph of a kernel that draws holds only for whole rows.
        tails = [i for i, piece in enumerate(pieces) if START in keys and piece.param.ndim == 1]
        for i in tails:
            others[i] = pieces[i][1:]

        def calls(table: Tensor, grads: Sequence[Tensor]) -> list[Call]:
            functions = self._with_scalars(lowered, table, rows)
            for i in tails:
                functions[i] = lambda *piece: run_kernel(self.spec, table, Piece(*piece))
            ready = list(zip(functions, grads, others, strict=True))
            return [functools.partial(_call_all, ready[part]) for part in parts]

        return calls

    def _with_scalars(
        self, lowered: _Lowered, table: Tensor, rows: Sequence[int]
    ) -> list[Callable[..., Result]]:
        """For each row, the lowered function with its scalars. Most rows have the same ones."""
        if not lowered.reads_scalars and self._on is None:
            return [functools.partial(lowered.function, *[None] * 2 * table.shape[-1])] * len(rows)
        by_leaf = table.tolist()
        if table.ndim == 1:
            return [self._with_row(lowered, table, by_leaf)] * len(rows)
        numbers = [tuple(by_leaf[row]) for row in rows]
        distinct = dict(zip(numbers, rows, strict=True))
        functions = {own: self._with_row(lowered, table[row], own) for own, row in distinct.items()}
        return list(map(functions.__getitem__, numbers))

    def _with_row(
        self, lowered: _Lowered, row: Tensor, numbers: Sequence[float]
    ) -> Callable[..., Result]:
        if self._on is not None and not numbers[self._on] > 0:
            return lambda *_: Result(sums=[row.new_zeros(())] * self.spec.sum_count)
        return functools.partial(lowered.function, *row.unbind(), *numbers)

    def _temporaries(
        self, lowered: _Lowered, batches: Sequence[Batch], buffers: Buffers | None
    ) -> list[list[Sequence[Tensor | None]]]:
        """All batches share these. The allocator may fault in new pages for each large tensor."""
        size, none = self._batch_size, [None] * len(lowered.temporaries)
        if len(batches) == 1 or buffers is None:
            return [[none] * len(batch) for batch in batches]
        device, memory = batches[0][0].param.device, []
        for slot, dtype in lowered.temporaries:
            key = slot, size * dtype.itemsize, device
            if key not in buffers:
                buffers[key] = torch.empty(key[1], dtype=torch.uint8, device=device)
            memory.append(buffers[key].view(dtype))

        @functools.cache
        def views(start: int, shape: torch.Size) -> Sequence[Tensor | None]:
            end = start + shape.numel()
            return none if end > size else [own[start:end].view(shape) for own in memory]

        def of(batch: Batch) -> list[Sequence[Tensor | None]]:
            # The updates of a whole batch must last until torch's fused kernel has taken them.
            sizes = [piece.param.numel() * ("update" in self.spec.returns) for piece in batch]
            starts = itertools.accumulate(sizes, initial=0)
            return [views(n, piece.param.shape) for n, piece in zip(starts, batch, strict=False)]

        return list(map(of, batches))


def _call_all(calls: list[tuple[Callable[..., Result], Tensor, Any]]) -> list[Result]:
    return [function(grad, *others) for function, grad, others in calls]


def _total(terms: Tensor, squared: bool, dtype: torch.dtype) -> Tensor:
    """The sum of the terms, or of their squares without a temporary."""
    if not squared:
        return terms.sum().to(dtype)
    size, flat = terms.numel(), terms if terms.ndim == 1 else terms.ravel()
    if size > _SUMMED_AT_ONCE:
        if size % _NORM_ROW:
            return (flat * flat).sum()
        flat = torch.linalg.vector_norm(flat.view(-1, _NORM_ROW), dim=1)
    return torch.dot(flat, flat)
