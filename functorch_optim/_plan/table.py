"""The one table of a plan's hyperparameters."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._compat.torch_private import is_traced
from .._rule.fields import is_number
from .._rule.numerics import scalar_dtype
from .settling import IS_MEMBER
from .stage import Stage
from .values import PerLeaf, Value

Values: TypeAlias = dict[str, Tensor]  # each is 0-d, or has one entry a leaf


class Row(NamedTuple):
    """One distinct value of one stage's hyperparameter."""

    value: Value
    clock: str  # the count that a schedule reads
    stage: int
    name: str


class _Slot(NamedTuple):
    """The rows of one stage's hyperparameter, and each leaf's choice among them."""

    rows: range
    values: PerLeaf
    only: int | None  # the row, if all of the stage's members have the same

    def each(self) -> list[int]:
        return [self.rows[self.values.choice.get(i, 0)] for i in range(self.values.leaves)]


class HyperTable:
    """Every value that a step hands to a rule as a tensor, one row for each distinct value.

    The pure update reads the rows as separate tensors, so that a derivative or a batch axis reaches
    only the rule that uses it. The engine reads them as one vector, so that changing a value
    compiles nothing. The adapter writes its param groups into them, and `describe` prints them.
    """

    def __init__(self, stages: Sequence[Stage], device: torch.device) -> None:
        self.rows: list[Row] = []
        self._device = device
        self._slots: list[dict[str, _Slot]] = [{} for _ in stages]
        for stage, slots in zip(stages, self._slots, strict=True):
            for name, own in stage.values.items():
                if not own.field.is_option:
                    start = len(self.rows)
                    self.rows += [
                        Row(value, stage.clock, stage.position, name) for value in own.distinct
                    ]
                    only = None if name == IS_MEMBER else _only_choice(own, stage)
                    rows = range(start, len(self.rows))
                    slots[name] = _Slot(rows, own, None if only is None else rows[only])
        self._all_numbers = all(
            [is_number(r.value.given) and is_number(r.value.factor) for r in self.rows]
        )
        # What `vector` needs. It is put on the device when the engine first asks.
        self._numbers: Tensor | None = None
        self._moving: list[int] | None = None
        self._places: list[dict[str, int | Tensor]] = []

    def value(self, stage: Stage, name: str, leaf: int) -> Value:
        rows, values, _ = self._slots[stage.position][name]
        return self.rows[rows[values.choice.get(leaf, 0)]].value

    def assign(self, by_source: Mapping[Any, Any]) -> None:
        """Give new numbers or tensors to the rows that stand for these places in param groups."""
        self._numbers, self._all_numbers = None, False
        for i, row in enumerate(self.rows):
            if row.value.source in by_source:
                given = by_source[row.value.source]
                self.rows[i] = Row(Value(given, *row.value[1:]), *row[1:])

    def separate(self, counts: Mapping[str, Tensor]) -> list[Values]:
        """For each stage, its hyperparameters at this step."""
        now: Sequence[Tensor]
        if self._all_numbers and not is_traced():
            numbers = [row.value.scaled(row.value.given) for row in self.rows]
            now = self._upload(numbers, scalar_dtype(self._device)).unbind()
        else:
            now = [v.scaled(v.unscaled(counts.get(c), self._device)) for v, c, _, _ in self.rows]
        return [
            {
                name: _stack([now[i] for i in slot.each()]) if slot.only is None else now[slot.only]
                for name, slot in slots.items()
            }
            for slots in self._slots
        ]

    def vector(self, counts: Mapping[str, Tensor]) -> Tensor:
        """Every row at this step. Tensors and schedules are read on their device."""
        numbers = self._upload_numbers() if self._numbers is None else self._numbers
        if not self._moving:
            return numbers
        known: dict[tuple[int, str, int], Tensor] = {}
        moving = []
        for value, clock, _, _ in map(self.rows.__getitem__, self._moving):
            key = id(value.given), clock, value.ahead
            if key not in known:
                known[key] = value.unscaled(counts.get(clock), self._device)
            moving.append(value.scaled(known[key]))
        return numbers.index_copy(0, self._moving_index, torch.stack(moving))

    def split(self, vector: Tensor) -> list[Values]:
        """What `separate` gives, from what `vector` gave."""
        return [{name: vector[place] for name, place in own.items()} for own in self._places]

    def _upload_numbers(self) -> Tensor:
        values = [row.value for row in self.rows]
        fixed = [is_number(value.given) and is_number(value.factor) for value in values]
        moving = [i for i, is_fixed in enumerate(fixed) if not is_fixed]
        if moving != self._moving:
            self._moving, self._moving_index = moving, self._upload(moving, torch.int64)
        self._places = self._places or [
            {
                name: self._upload(slot.each(), torch.int64) if slot.only is None else slot.only
                for name, slot in slots.items()
            }
            for slots in self._slots
        ]
        numbers = [v.scaled(v.given) if ok else 0 for v, ok in zip(values, fixed, strict=True)]
        self._numbers = self._upload(numbers, scalar_dtype(self._device))
        return self._numbers

    def _upload(self, numbers: Sequence[Any], dtype: torch.dtype) -> Tensor:
        return torch.tensor(numbers, dtype=dtype, device="cpu").to(self._device, non_blocking=True)


def _only_choice(values: PerLeaf, stage: Stage) -> int | None:
    if len(values.distinct) == 1 or not stage.members:
        return 0
    choices = list({values.choice.get(i, 0) for i in stage.members})
    return choices[0] if len(choices) == 1 else None


def _stack(values: list[Tensor]) -> Tensor:
    return torch.stack(values) if values else torch.zeros(1)  # a tree without leaves
