"""Running a leaf's loop over many leaves, on torch's own threads.

The leaves are cut into chunks of a fixed size, which the threads take as they become free. The
sums of the chunks are added in order, so no result depends on the number of threads.
"""

import functools
import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .jit import addresses_of
from .platform import parallel_for
from .program import Instruction, address_of, words_of
from .text import ENTRY, HELPER, Function, Source

CHUNK = 1 << 14
_VALUES_A_TASK = 1 << 15  # With less work than this, waking a thread costs more than it saves.
_COST_OF_A_CHUNK = 128  # in values


class Leaf(NamedTuple):
    """What the loop needs of one leaf, besides its gradient."""

    size: int
    place: int  # among the results of each sum
    scalars: int  # in bytes from the beginning of the table
    first: int  # the position of its first element
    operands: Sequence[int]


class Gradients:
    """The table of the gradients' addresses, which is filled anew for each step."""

    def __init__(self, count: int) -> None:
        self.words = words_of([0] * count)
        self._pack = struct.Struct(f"{count}q").pack_into

    def point_at(self, addresses: Sequence[int]) -> None:
        self._pack(self.words, 0, *addresses)


class _Header(NamedTuple):
    """The words of a launch. The plurals without a count are addresses."""

    table: int
    loop: int
    gradients: int
    leaves: int
    leaf_count: int
    words_a_leaf: int
    owners: int  # For each chunk, its leaf.
    chunk_count: int
    chunks_a_task: int
    task_count: int
    counter: int  # The next task that no thread has taken.
    is_backwards: int
    partial_sums: int
    sum_count: int
    results: int
    result_bytes: int
    are_doubles: int


_OF_A_LEAF = ("first_chunk", "end_chunk", "size", "place", "scalars", "first")


def launch(
    loop: Source,
    leaves: Sequence[Leaf],
    gradients: Gradients,
    table: Tensor,
    sums: Sequence[Tensor],
    is_backwards: bool,
) -> Instruction:
    """The caller keeps all tensors alive.

    Each of `sums` is a contiguous vector, and gets 0 at each place that no leaf has. Backwards, a
    pass ends on the memory with which the next one begins.
    """
    records = words_of([])
    owners = words_of([])
    for i, leaf in enumerate(leaves):
        first_chunk = len(owners)
        owners.extend(itertools.repeat(i, -(-leaf.size // CHUNK)))
        records.extend((first_chunk, len(owners), *leaf[:4], *leaf.operands))
    cost = sum(leaf.size for leaf in leaves) + _COST_OF_A_CHUNK * len(owners)
    chunks_a_task = -(-_VALUES_A_TASK * len(owners) // cost) if owners else 1
    counter = words_of([0] * 16)  # The threads write to its middle, far from any other word.
    partial_sums = words_of([0]) * (len(owners) * len(sums))
    results = words_of([vector.data_ptr() for vector in sums])
    header = _Header(
        table=table.data_ptr(),
        loop=addresses_of([loop])[0],
        gradients=address_of(gradients.words),
        leaves=address_of(records),
        leaf_count=len(leaves),
        words_a_leaf=len(records) // max(len(leaves), 1),
        owners=address_of(owners),
        chunk_count=len(owners),
        chunks_a_task=chunks_a_task,
        task_count=-(-len(owners) // chunks_a_task),
        counter=address_of(counter) + 64,
        is_backwards=is_backwards,
        partial_sums=address_of(partial_sums),
        sum_count=len(sums),
        results=address_of(results),
        result_bytes=sums[0].nbytes if sums else 0,
        are_doubles=bool(sums) and sums[0].dtype is torch.float64,
    )
    memory = gradients, records, owners, counter, partial_sums, results
    return Instruction(_launcher(), words_of(header), memory)


def read_from(instruction: Instruction, table: Tensor) -> None:
    """Point a launch at another table of the same form."""
    instruction.words[_Header._fields.index("table")] = table.data_ptr()


class _Reader:
    """Reads the words of a launch in generated code."""

    def __init__(self, code: Function) -> None:
        self._code = code

    def number(self, name: str) -> str:
        return self._code.read("i64", "%words", _Header._fields.index(name))

    def pointer(self, name: str) -> str:
        return self._code.read("ptr", "%words", _Header._fields.index(name))

    def flag(self, name: str) -> str:
        return self._code.integer("icmp ne", self.number(name), 0)

    def record(self, leaf: str) -> str:
        offset = self._code.integer("mul", leaf, self.number("words_a_leaf"))
        return self._code.at("i64", self.pointer("leaves"), offset)

    def of(self, record: str, name: str) -> str:
        return self._code.read("i64", record, _OF_A_LEAF.index(name))

    def partial_sums(self, chunk: str) -> str:
        offset = self._code.integer("mul", chunk, self.number("sum_count"))
        return self._code.at("double", self.pointer("partial_sums"), offset)


@functools.cache
def _launcher() -> Source:
    code = Function(ENTRY, "ptr %words")
    words = _Reader(code)
    code.write("i64", 0, words.pointer("counter"), 0)
    tasks = ("i64", 0), ("i64", words.number("task_count")), ("i64", 1)
    code.call(parallel_for(), "i32", *tasks, ("ptr", HELPER), ("ptr", "%words"))
    with code.loop(0, words.number("sum_count")) as which:
        result = code.read("ptr", words.pointer("results"), which)
        code.zero(result, words.number("result_bytes"))
        with code.loop(0, words.number("leaf_count")) as leaf:
            _add_up(code, words, which, words.record(leaf), result)
    return code.source(_thread())


def _add_up(code: Function, words: _Reader, which: str, record: str, result: str) -> None:
    cell = code.array("double", 1)
    code.write("double", "0.0", cell, 0)
    with code.loop(words.of(record, "first_chunk"), words.of(record, "end_chunk")) as chunk:
        term = code.read("double", words.partial_sums(chunk), which)
        code.write(
            "double", code.value(f"fadd double {code.read('double', cell, 0)}, {term}"), cell, 0
        )
    total = code.read("double", cell, 0)
    place = words.of(record, "place")
    are_doubles = words.flag("are_doubles")
    with code.when(are_doubles):
        code.write("double", total, result, place)
    with code.when(code.value(f"xor i1 {are_doubles}, 1")):
        code.write("float", code.value(f"fptrunc double {total} to float"), result, place)


def _thread() -> Function:
    """torch would give each thread a fixed share. Taking turns suits threads of unequal speed."""
    code = Function(HELPER, "i64 %share_begin, i64 %share_end, ptr %words")
    words = _Reader(code)
    task_count = words.number("task_count")
    chunk_count = words.number("chunk_count")
    with code.loop(0, task_count):
        task = code.value(f"atomicrmw add ptr {words.pointer('counter')}, i64 1 monotonic")
        code.leave_if(code.integer("icmp sge", task, task_count))
        first = code.integer("mul", task, words.number("chunks_a_task"))
        end = code.smaller(code.integer("add", first, words.number("chunks_a_task")), chunk_count)
        with code.loop(first, end) as turn:
            from_the_end = code.integer("sub", code.integer("sub", chunk_count, 1), turn)
            chunk = code.value(
                f"select i1 {words.flag('is_backwards')}, i64 {from_the_end}, i64 {turn}"
            )
            _run_chunk(code, words, chunk)
    return code


def _run_chunk(code: Function, words: _Reader, chunk: str) -> None:
    leaf = code.read("i64", words.pointer("owners"), chunk)
    record = words.record(leaf)
    begin = code.integer("mul", code.integer("sub", chunk, words.of(record, "first_chunk")), CHUNK)
    code.call(
        words.pointer("loop"),
        "void",
        ("ptr", code.read("ptr", words.pointer("gradients"), leaf)),
        ("ptr", code.at("i64", record, len(_OF_A_LEAF))),
        ("ptr", code.at("i8", words.pointer("table"), words.of(record, "scalars"))),
        ("i64", begin),
        ("i64", code.smaller(code.integer("add", begin, CHUNK), words.of(record, "size"))),
        ("i64", words.of(record, "first")),
        ("ptr", words.partial_sums(chunk)),
    )
