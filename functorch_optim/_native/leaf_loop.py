"""The loop over a stretch of one leaf.

A leaf is seen as rows of 64 values, which is what one int8 scale serves. The loop takes a tile of
up to 16 rows through all phases, so that the arithmetic of the rows is one vector too. A last row
that is not full goes through a copy on the stack. So no access lies outside an operand.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from .instructions import computed, constant, suffix_of
from .text import ENTRY, HELPER, TYPES, Function, Operand, Source, in_memory, vector_of
from .values import REDUCTIONS, Level, Value, Values

ROW = 64
_TILE = 16  # in rows


class Memory(NamedTuple):
    """An operand of the loop."""

    dtype: torch.dtype
    is_by_row: bool = False  # Whether it has one value for each row, and not for each element.


class Sum(NamedTuple):
    """A sum over the elements."""

    term: Value
    switch: Value | None  # A column. If there is one, the sum is 0 unless that is above 0.


class Body:
    """What the loop computes for each element. The first operand is the gradient."""

    def __init__(self) -> None:
        self.values = Values()
        self.operands: list[Memory] = []
        self.stores: dict[int, Value] = {}  # By the operand's place.
        self.sums: list[Sum] = []

    @property
    def terms(self) -> list[Value]:
        """Two sums with the same terms are added up only once."""
        return list(dict.fromkeys(total.term for total in self.sums))

    def operand(self, memory: Memory) -> Value:
        """Add an operand, and return its old value."""
        level = Level.ROW if memory.is_by_row else Level.ELEMENT
        self.operands.append(memory)
        return self.values.make("load", memory.dtype, literal=len(self.operands) - 1, level=level)

    def column(self, place: int, dtype: torch.dtype) -> Value:
        """One of the leaf's scalars."""
        return self.values.make("column", dtype, literal=place)

    def lane(self) -> Value:
        """An element's place in its row."""
        return self.values.make("lane", torch.int32, level=Level.ELEMENT)

    def row_start(self) -> Value:
        """The position of a row's first element."""
        return self.values.make("row_start", torch.int32, level=Level.ROW)

    def fill(self) -> Value:
        """How many elements of a row are real. The others are zeros."""
        return self.values.make("fill", torch.int32)


def loop_source(body: Body, width: int) -> Source:
    """A function of the operands, the scalars, a range of elements, and the place for the sums."""
    parameters = (
        "ptr %gradient, ptr %others, ptr %scalars, i64 %begin, i64 %end, i64 %first, ptr %sums"
    )
    code = Function(ENTRY, parameters)
    pointers = ["%gradient"]
    pointers += [code.read("ptr", "%others", i) for i in range(len(body.operands) - 1)]
    # Each sum has 64 lanes, so that its order does not depend on the processor's vectors.
    lanes = {term: code.array(TYPES[term.dtype], ROW) for term in body.terms}
    for term, array in lanes.items():
        code.zero(array, ROW * term.dtype.itemsize)

    def from_element(element: str) -> list[str]:
        row = code.integer("sdiv", element, ROW)
        return [
            code.at(in_memory(memory.dtype), pointer, row if memory.is_by_row else element)
            for memory, pointer in zip(body.operands, pointers, strict=True)
        ]

    def run_tile(operands: Sequence[str], element: str, rows: Operand, fill: Operand) -> None:
        position = code.integer("add", "%first", element)
        addresses = [("ptr", x) for x in (*operands, *lanes.values(), "%scalars")]
        code.call(HELPER, "void", *addresses, ("i64", position), ("i64", rows), ("i64", fill))

    whole = code.integer("and", "%end", -ROW)
    with code.loop("%begin", whole, _TILE * ROW) as element:
        rows_left = code.integer("sdiv", code.integer("sub", whole, element), ROW)
        run_tile(from_element(element), element, code.smaller(rows_left, _TILE), ROW)
    with code.when(code.integer("icmp slt", whole, "%end")):
        fill = code.integer("sub", "%end", whole)
        places = from_element(whole)
        copies = list(places)
        sizes = {}
        for i, memory in enumerate(body.operands):
            if not memory.is_by_row:
                sizes[i] = code.integer("mul", fill, memory.dtype.itemsize)
                copies[i] = code.array(in_memory(memory.dtype), ROW)
                code.zero(copies[i], ROW * memory.dtype.itemsize)
                code.copy(copies[i], places[i], sizes[i])
        with _ignoring_padding(code, lanes, fill):
            run_tile(copies, whole, 1, fill)
        for i in sizes:
            if i in body.stores:
                code.copy(places[i], copies[i], sizes[i])
    for i, (term, switch) in enumerate(body.sums):
        total = _total(code, lanes[term], term.dtype)
        if switch is not None:
            flag = code.load(switch.dtype, "%scalars", switch.literal)
            is_on = code.value(f"fcmp ogt {TYPES[switch.dtype]} {flag}, 0.0")
            total = code.value(f"select i1 {is_on}, double {total}, double 0.0")
        code.write("double", total, "%sums", i)
    return code.source(_Tile(body, width).code)


@contextlib.contextmanager
def _ignoring_padding(code: Function, lanes: Mapping[Value, str], fill: str) -> Iterator[None]:
    """Around the last row: the lanes beyond its `fill` get their old sums back."""
    sizes = {}
    saved = {}
    for term, array in lanes.items():
        sizes[term] = code.integer("mul", code.integer("sub", ROW, fill), term.dtype.itemsize)
        saved[term] = code.array(TYPES[term.dtype], ROW)
        code.copy(saved[term], code.at(TYPES[term.dtype], array, fill), sizes[term])
    yield
    for term, array in lanes.items():
        code.copy(code.at(TYPES[term.dtype], array, fill), saved[term], sizes[term])


def _total(code: Function, lanes: str, dtype: torch.dtype) -> str:
    """The lanes' sum in float64, in a fixed order."""
    doubles = vector_of("double", 8)
    total = "zeroinitializer"
    for start in range(0, ROW, 8):
        part = code.load(dtype, lanes, start, 8)
        if dtype is not torch.float64:
            part = code.value(f"fpext {vector_of(TYPES[dtype], 8)} {part} to {doubles}")
        total = code.value(f"fadd {doubles} {total}, {part}")
    return code.intrinsic("vector.reduce.fadd.v8f64", "double", ("double", "0.0"), (doubles, total))


class _Tile:
    """The function for up to 16 rows. It writes to the operands only in its last phase."""

    def __init__(self, body: Body, width: int) -> None:
        operands = [f"ptr %operand{i}" for i in range(len(body.operands))]
        lanes = [f"ptr %lanes{i}" for i in range(len(body.terms))]
        others = ["ptr %scalars", "i64 %position", "i64 %rows", "i64 %fill"]
        self.code = Function(HELPER, ", ".join([*operands, *lanes, *others]))
        self.body = body
        self.width = width
        results = [*body.stores.values(), *body.terms]
        self._needed = body.values.needed_for(results)
        self._last_phase = max([1, *[value.phase | 1 for value in self._needed]])
        self.arrays = self._arrays_for(results)
        self._of_the_leaf: dict[Value, str] = {}
        for value in self._needed:
            if value.level is Level.LEAF:
                self._of_the_leaf[value] = self._leaf_value(value)
        for phase in range(0, self._last_phase, 2):
            self._over_rows(phase)
            self._over_elements(phase + 1)
        self._store_rows()

    def _arrays_for(self, results: Sequence[Value]) -> dict[Value, str]:
        """Memory for each row's values, and for those of the elements that a later phase reads."""
        read_later = {x for x in results if x.phase < self._last_phase}
        for value in self._needed:
            phase = value.phase - (value.operation in REDUCTIONS)
            read_later.update(x for x in value.operands if x.phase < phase)
        arrays = {}
        for value in self._needed:
            if value.level is Level.ROW:
                arrays[value] = self.code.array(in_memory(value.dtype), _TILE)
            elif value.level is Level.ELEMENT and value in read_later and value.operands:
                arrays[value] = self.code.array(in_memory(value.dtype), _TILE * ROW)
        return arrays

    def _in_int32(self, x: str) -> str:
        return self.code.value(f"trunc i64 {x} to i32")

    def counting_from(self, first: str, step: int, width: int) -> str:
        offsets = ", ".join(f"i32 {step * i}" for i in range(width))
        firsts = self.code.broadcast("i32", self._in_int32(first), width)
        return self.code.value(f"add {vector_of('i32', width)} {firsts}, <{offsets}>")

    def _leaf_value(self, value: Value) -> str:
        if value.operation == "column":
            return self.code.load(value.dtype, "%scalars", value.literal)
        if value.operation == "fill":
            return self._in_int32("%fill")
        return computed(self.code, value, [self._of_the_leaf[x] for x in value.operands], 0)

    def spread(self, value: Value, width: int) -> str:
        """A value of the leaf, in each lane."""
        if value.operation == "constant":
            return constant(value.dtype, value.literal, width)
        return self.code.broadcast(TYPES[value.dtype], self._of_the_leaf[value], width)

    def _of_all_rows(self, value: Value) -> str:
        if value.level is Level.LEAF:
            return self.spread(value, _TILE)
        return self.code.load(value.dtype, self.arrays[value], 0, _TILE)

    def _size_of_rows(self, dtype: torch.dtype) -> str:
        return self.code.integer("mul", "%rows", dtype.itemsize)

    def _over_rows(self, phase: int) -> None:
        code = self.code
        for value in self._needed:
            if (
                value.level is not Level.ROW
                or value.phase != phase
                or value.operation in REDUCTIONS
            ):
                continue
            array = self.arrays[value]
            if value.operation == "load":
                code.zero(array, _TILE * value.dtype.itemsize)
                code.copy(array, f"%operand{value.literal}", self._size_of_rows(value.dtype))
                continue
            if value.operation == "row_start":
                x = self.counting_from("%position", ROW, _TILE)
            else:
                x = computed(code, value, list(map(self._of_all_rows, value.operands)), _TILE)
            code.store(value.dtype, x, array, 0, _TILE)

    def _store_rows(self) -> None:
        for place, value in self.body.stores.items():
            if self.body.operands[place].is_by_row:
                array = self.code.array(in_memory(value.dtype), _TILE)
                self.code.store(value.dtype, self._of_all_rows(value), array, 0, _TILE)
                self.code.copy(f"%operand{place}", array, self._size_of_rows(value.dtype))

    def _over_elements(self, phase: int) -> None:
        code = self.code
        width = self.width
        vector = vector_of("i32", width)
        reductions = [x for x in self._needed if x.operation in REDUCTIONS and x.phase == phase + 1]
        so_far = {x: code.array("i32", width) for x in reductions}
        for reduction in reductions:
            code.zero(self.arrays[reduction], _TILE * 4)
        with code.loop(0, "%rows") as row:
            for reduction, array in so_far.items():
                neutral = -(2**31) if reduction.operation == "row_max" else 2**31 - 1
                code.write("i32", constant(torch.int32, neutral, width), array, 0, width)
            with code.loop(0, ROW, width) as lane:
                elements = _Elements(self, row, lane)
                for value in self._needed:
                    if value.level is Level.ELEMENT and value.phase == phase and value.operands:
                        elements.compute(value)
                for reduction, array in so_far.items():
                    pair = code.read("i32", array, 0, width), elements[reduction.operands[0]]
                    name = f"{_extreme(reduction)}.{suffix_of(torch.int32, width)}"
                    best = code.intrinsic(name, vector, *[(vector, x) for x in pair])
                    code.write("i32", best, array, 0, width)
                if phase == self._last_phase:
                    elements.finish()
            for reduction, array in so_far.items():
                name = f"vector.reduce.{_extreme(reduction)}.{suffix_of(torch.int32, width)}"
                best = code.intrinsic(name, "i32", (vector, code.read("i32", array, 0, width)))
                code.write("i32", best, self.arrays[reduction], row)


def _extreme(reduction: Value) -> str:
    return "smax" if reduction.operation == "row_max" else "smin"


class _Elements:
    """The registers of one vector of elements, in one phase of a tile."""

    def __init__(self, tile: _Tile, row: str, lane: str) -> None:
        self._tile = tile
        self._code = tile.code
        self._width = tile.width
        self._row = row
        self._lane = lane
        self._index = self._code.integer("add", self._code.integer("mul", row, ROW), lane)
        self._registers: dict[Value, str] = {}

    def __getitem__(self, value: Value) -> str:
        if value not in self._registers:
            self._registers[value] = self._fetched(value)
        return self._registers[value]

    def _fetched(self, value: Value) -> str:
        tile = self._tile
        if value.level is Level.LEAF:
            return tile.spread(value, self._width)
        if value.level is Level.ROW:
            of_row = self._code.load(value.dtype, tile.arrays[value], self._row)
            return self._code.broadcast(TYPES[value.dtype], of_row, self._width)
        if value.operation == "lane":
            return tile.counting_from(self._lane, 1, self._width)
        memory = f"%operand{value.literal}" if value.operation == "load" else tile.arrays[value]
        return self._code.load(value.dtype, memory, self._index, self._width)

    def compute(self, value: Value) -> None:
        x = computed(self._code, value, [self[operand] for operand in value.operands], self._width)
        self._registers[value] = x
        if value in self._tile.arrays:
            self._code.store(value.dtype, x, self._tile.arrays[value], self._index, self._width)

    def finish(self) -> None:
        """Add up the terms, and store the results. All old values are read before that."""
        code = self._code
        width = self._width
        body = self._tile.body
        for i, term in enumerate(body.terms):
            old = code.load(term.dtype, f"%lanes{i}", self._lane, width)
            new = code.value(f"fadd {vector_of(TYPES[term.dtype], width)} {old}, {self[term]}")
            code.store(term.dtype, new, f"%lanes{i}", self._lane, width)
        results = {i: self[x] for i, x in body.stores.items() if not body.operands[i].is_by_row}
        for place, x in results.items():
            code.store(body.operands[place].dtype, x, f"%operand{place}", self._index, width)
