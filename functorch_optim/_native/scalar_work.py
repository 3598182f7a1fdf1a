"""A graph over small tensors, as instructions for a `Program`.

Each node gets a tensor that stays in its place. A view is then made once and for all. An operation
that only moves values is run once on their addresses, which gives the table for a gather. The
others call a loop that serves every graph, so that a new graph seldom needs new code.
"""

import functools
import operator
import struct
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from .._compat.torch_private import writes_to_an_operand
from .._tracing.graph_analysis import name_of
from .instructions import computed
from .operations import lowered
from .program import Instruction, words_of
from .text import ENTRY, TYPES, Function, Source, in_memory
from .values import Unsupported, Value, Values

_MOST_LOOPS = 4096
_loops: dict[Hashable, tuple[Source, list[int], list[int]]] = {}


class ScalarWork:
    """The tensors of a graph's nodes. It raises `Unsupported` for a node that it cannot compute."""

    def __init__(self, constants: Mapping[Node, Tensor]) -> None:
        self.tensors: dict[Node, Any] = dict(constants)
        self._constants = set(constants)
        self._instructions: list[Instruction] = []

    def add_input(self, node: Node) -> Tensor:
        """The tensor that the caller must fill."""
        self.tensors[node] = tensor = _new(node.meta["val"].shape, node.meta["val"].dtype)
        return tensor

    def instructions_for(self, operations: Iterable[Node]) -> list[Instruction]:
        self._instructions = []
        for node in operations:
            if writes_to_an_operand(node.target):
                raise Unsupported(str(node.target))
            if self._constants.issuperset(node.all_input_nodes):
                self._constants.add(node)
                self.tensors[node] = node.meta["val"]
            else:
                self.tensors[node] = self._result_of(node)
        return self._instructions

    def _result_of(self, node: Node) -> Any:
        function: Any = node.target
        arguments: Any = map_arg(node.args, self.tensors.__getitem__)
        options: Any = map_arg(node.kwargs, self.tensors.__getitem__)
        if function is operator.getitem or function.is_view:
            if function is torch.ops.aten.as_strided.default:  # Our tensors have other strides.
                raise Unsupported(str(function))
            return function(*arguments, **options)
        example = node.meta["val"]
        if not isinstance(example, Tensor) or not example.is_cpu:
            raise Unsupported(str(function))
        name = name_of(node)
        if name == "sum":
            return self._sum(example, *arguments, **options)
        if name in ("stack", "cat"):
            parts = [_addresses(self._cast(x, example.dtype)) for x in arguments[0]]
            return self._gathered(function(parts, *arguments[1:]), example.dtype)
        if name in ("index", "index_put"):
            return self._indexed(node, *arguments, **options)
        if name == "constant_pad_nd":
            filler = example.new_full((), arguments[2] if len(arguments) > 2 else 0)
            addresses = function(_addresses(arguments[0]), arguments[1], filler.data_ptr())
            return self._gathered(addresses, example.dtype, filler)
        return self._pointwise(node)

    def _indexed(
        self, node: Node, x: Tensor, indices: Any, new: Any = None, accumulate: bool = False
    ) -> Tensor:
        given: Any = node.args[1]
        if accumulate or not self._constants.issuperset(filter(None, given)):
            raise Unsupported(f"{node.target} with indices that change")
        function: Any = node.target
        rest = [] if new is None else [_addresses(self._cast(new, x.dtype))]
        return self._gathered(function(_addresses(x), indices, *rest), x.dtype)

    def _add(self, source: Source, result: Tensor, words: Sequence[int], *memory: object) -> Tensor:
        """Every loop's words begin with the length and the address of its result."""
        all_words = words_of([result.numel(), result.data_ptr(), *words])
        self._instructions.append(Instruction(source, all_words, (result, memory)))
        return result

    def _gathered(self, addresses: Tensor, dtype: torch.dtype, *memory: Tensor) -> Tensor:
        addresses = addresses.contiguous()
        result = _new(addresses.shape, dtype)
        return self._add(_gather(dtype), result, [addresses.data_ptr()], addresses, memory)

    def _stream(self, x: Tensor) -> list[int]:
        """The address of the first element, and the one stride that leads to all others."""
        if not x.is_cpu:
            raise Unsupported(str(x.device))
        if x.ndim == 1 or not any(x.stride()):
            return [x.data_ptr(), x.stride(0) if x.ndim else 0]
        return [(x if x.is_contiguous() else self._gathered(_addresses(x), x.dtype)).data_ptr(), 1]

    def _cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if x.dtype is dtype:
            return x
        return self._add(_cast(x.dtype, dtype), _new(x.shape, dtype), self._stream(x))

    def _sum(
        self, example: Tensor, x: Tensor, axes: Any = None, keepdim: bool = False, dtype: Any = None
    ) -> Tensor:
        if example.dtype not in (torch.float64, torch.int64):
            raise Unsupported(f"a sum in {example.dtype}")
        x = self._cast(x, example.dtype)
        if axes and x.ndim:
            x = x.movedim(list(axes), list(range(-len(axes), 0)))
        terms = x.numel() // max(example.numel(), 1)
        words = [*self._stream(x), terms]
        return self._add(_sum(example.dtype), _new(example.shape, example.dtype), words)

    def _pointwise(self, node: Node) -> Tensor:
        example = node.meta["val"]
        source, numbers, read = _loop_for(node)
        words = []
        for place in read:
            words += self._stream(self.tensors[node.all_input_nodes[place]].expand(example.shape))
        return self._add(source, _new(example.shape, example.dtype), [*words, *numbers])


def copying(source: Tensor, target: Tensor) -> Instruction:
    """`target.copy_(source)`, for a contiguous target with at most one axis."""
    assert target.is_cpu and source.is_cpu and target.ndim <= 1 and target.is_contiguous()
    source = source.expand(target.shape)
    stride = source.stride(0) if source.ndim else 0
    words = words_of([target.numel(), target.data_ptr(), source.data_ptr(), stride])
    return Instruction(_cast(source.dtype, target.dtype), words, (source, target))


def _new(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if dtype not in TYPES:
        raise Unsupported(str(dtype))
    return torch.zeros(shape, dtype=dtype, device="cpu")


def _addresses(x: Tensor) -> Tensor:
    """The address of each element, in the shape of `x`."""
    if not x.is_cpu:
        raise Unsupported(str(x.device))
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    first = x.data_ptr()
    step = x.element_size()
    memory = torch.arange(first, first + step * (max(last, 0) + 1), step, device="cpu")
    return memory.as_strided(x.shape, x.stride())


def _loop_for(node: Node) -> tuple[Source, list[int], list[int]]:
    """The loop, the words of its numbers, and the places of the node's inputs that it reads."""
    inputs = node.all_input_nodes

    def form(operand: Node) -> tuple[Any, ...]:
        return inputs.index(operand), operand.meta["val"].dtype, operand.meta["val"].ndim > 0

    key = node.target, node.meta["val"].dtype, repr(map_arg((node.args, node.kwargs), form))
    if key not in _loops:
        values = Values()
        known = {
            x: values.make("load", x.meta["val"].dtype, literal=i) for i, x in enumerate(inputs)
        }
        found = _elementwise(values, lowered(values, node, known))
        if len(_loops) >= _MOST_LOOPS:
            _loops.clear()
        _loops[key] = found
    return _loops[key]


def _elementwise(values: Values, result: Value) -> tuple[Source, list[int], list[int]]:
    """Its words go on with an address and a stride for each operand, and then with its numbers."""
    needed = values.needed_for([result])
    loads = [x for x in needed if x.operation == "load"]
    numbers = [x for x in needed if x.operation == "constant" and x.dtype.is_floating_point]
    code = Function(ENTRY, "ptr %words")
    registers = {}
    for place, number in enumerate(numbers, start=2 + 2 * len(loads)):
        registers[number] = code.load(number.dtype, code.at("i64", "%words", place), 0)
    with code.loop(0, code.read("i64", "%words", 0)) as i:
        for place, load in enumerate(loads, start=1):
            index = code.integer("mul", i, code.read("i64", "%words", 2 * place + 1))
            registers[load] = code.load(load.dtype, code.read("ptr", "%words", 2 * place), index)
        for value in needed:
            if value not in registers:
                registers[value] = computed(code, value, [registers[x] for x in value.operands], 0)
        code.store(result.dtype, registers[result], code.read("ptr", "%words", 1), i)
    return code.source(), list(map(_as_word, numbers)), [load.literal for load in loads]


def _as_word(number: Value) -> int:
    packed = struct.pack("d" if number.dtype is torch.float64 else "f4x", number.literal)
    return int.from_bytes(packed, "little", signed=True)


@functools.cache
def _cast(source: torch.dtype, dtype: torch.dtype) -> Source:
    values = Values()
    return _elementwise(values, values.cast(values.make("load", source, literal=0), dtype))[0]


@functools.cache
def _gather(dtype: torch.dtype) -> Source:
    code = Function(ENTRY, "ptr %words")
    with code.loop(0, code.read("i64", "%words", 0)) as i:
        address = code.read("ptr", code.read("ptr", "%words", 2), i)
        x = code.read(in_memory(dtype), address, 0)
        code.write(in_memory(dtype), x, code.read("ptr", "%words", 1), i)
    return code.source()


@functools.cache
def _sum(dtype: torch.dtype) -> Source:
    """Its words go on with the terms' address, their stride, and their number for each result."""
    code = Function(ENTRY, "ptr %words")
    addition = "fadd" if dtype.is_floating_point else "add"
    results = code.read("ptr", "%words", 1)
    terms = code.read("ptr", "%words", 2)
    stride = code.read("i64", "%words", 3)
    count = code.read("i64", "%words", 4)
    with code.loop(0, code.read("i64", "%words", 0)) as i:
        code.store(dtype, "zeroinitializer", results, i)
        first = code.integer("mul", i, count)
        with code.loop(first, code.integer("add", first, count)) as j:
            term = code.load(dtype, terms, code.integer("mul", j, stride))
            total = code.value(f"{addition} {TYPES[dtype]} {code.load(dtype, results, i)}, {term}")
            code.store(dtype, total, results, i)
    return code.source()
