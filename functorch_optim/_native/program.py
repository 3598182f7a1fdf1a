"""A list of calls of generated functions, made in one call from Python."""

import array
import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

from .jit import addresses_of
from .text import ENTRY, Function, Source

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def words_of(numbers: Sequence[int]) -> "array.array[int]":
    return array.array("q", numbers)


def address_of(words: "array.array[int]") -> int:
    return words.buffer_info()[0]


class Instruction(NamedTuple):
    """A function that takes one pointer, and the words that this points to."""

    source: Source
    words: "array.array[int]"
    memory: object = None  # What the words point to, and nothing else keeps alive.


class Program:
    """Python's lock is released while it runs, and an interrupt waits for its end."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        runner, *functions = addresses_of([_runner(), *[each.source for each in instructions]])
        words = [len(instructions)]
        for function, instruction in zip(functions, instructions, strict=True):
            words += [function, address_of(instruction.words)]
        self._instructions = list(instructions)
        self._words = words_of(words)
        self._address = address_of(self._words)
        self._function = _Entry(runner)

    def run(self) -> None:
        self._function(self._address)


@functools.cache
def _runner() -> Source:
    code = Function(ENTRY, "ptr %words")
    pairs = code.at("i64", "%words", 1)
    with code.loop(0, code.integer("mul", code.read("i64", "%words", 0), 2), 2) as i:
        words = code.read("ptr", pairs, code.integer("add", i, 1))
        code.call(code.read("ptr", pairs, i), "void", ("ptr", words))
    return code.source()
