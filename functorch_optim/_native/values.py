"""Typed operations on single values: what lies between ATen's graphs and LLVM's text."""

import dataclasses
import enum
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from .text import TYPES

HALVES = (torch.float16, torch.bfloat16)
REDUCTIONS = ("row_max", "row_min")


class Unsupported(Exception):
    """There is no generated code for something. The text says for what."""


class Level(enum.IntEnum):
    """How often a value changes within a leaf."""

    LEAF = 0
    ROW = 1
    ELEMENT = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """The result of one operation. All operands of arithmetic have the same dtype.

    Even phases are loops over rows, and odd ones are loops over elements. A value belongs to the
    first phase in which all of its operands are known.
    """

    operation: str
    dtype: torch.dtype
    operands: tuple["Value", ...]
    literal: Any  # The number of a constant, or the place of an argument.
    level: Level
    phase: int


class Values:
    """Makes values, each only once."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Value] = {}

    def make(
        self,
        operation: str,
        dtype: torch.dtype,
        *operands: Value,
        literal: Any = None,
        level: Level = Level.LEAF,
    ) -> Value:
        if dtype not in TYPES:
            raise Unsupported(str(dtype))
        key = operation, dtype, operands, repr(literal)  # The text tells 0.0 from -0.0.
        if key not in self._made:
            level = max([level, *[x.level for x in operands]])
            phase = max([0, *[x.phase for x in operands]])
            if operation in REDUCTIONS:
                level = Level.ROW
                phase = (phase | 1) + 1
            elif level is Level.ELEMENT:
                phase |= 1
            self._made[key] = Value(operation, dtype, operands, literal, level, phase)
        return self._made[key]

    def number(self, number: float, dtype: torch.dtype) -> Value:
        if dtype in HALVES:
            return self.cast(self.number(number, torch.float32), dtype)
        if dtype is torch.bool:
            number = bool(number)
        elif dtype.is_floating_point:
            number = torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
        else:  # An integer that is too large wraps around, as it does in torch.
            half = 1 << (8 * dtype.itemsize - 1)
            number = (int(number) + half) % (2 * half) - half
        return self.make("constant", dtype, literal=number)

    def cast(self, x: Value | float, dtype: torch.dtype) -> Value:
        """As in torch, half precision is reached and left by way of float32."""
        if not isinstance(x, Value):
            return self.number(x, dtype)
        if x.dtype is dtype:
            return x
        if x.dtype in HALVES:
            return self.cast(self.make("widen", torch.float32, x), dtype)
        if dtype in HALVES:
            return self.make("narrow", dtype, self.cast(x, torch.float32))
        return self.make("cast", dtype, x)

    def needed_for(self, results: Iterable[Value]) -> list[Value]:
        """The results and all that they are made from, each after its operands."""
        needed = set()
        pending = list(results)
        while pending:
            value = pending.pop()
            if value not in needed:
                needed.add(value)
                pending += value.operands
        return [value for value in self._made.values() if value in needed]
