"""The one table of a plan's hyperparameters."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._compat.devices import as_device_tensor, is_capturing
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

    @property
    def sample(self) -> tuple[int, str, int]:
        """Rows for which this is equal read one tensor, or one schedule at one count."""
        return id(self.value.given), self.clock, self.value.ahead

    def has_sample_of(self, other: "Row") -> bool:
        """Whether both have the same `sample`. Dynamo cannot take the `id` of every object."""
        at_same_count = self.clock == other.clock and self.value.ahead == other.value.ahead
        return self.value.given is other.value.given and at_same_count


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
        self._numbers: list[float] | None = None  # The rows, while all are plain numbers.
        if all([is_number(r.value.given) and r.value.has_plain_factors for r in self.rows]):
            self._numbers = [row.value.scaled(row.value.given) for row in self.rows]
        self.version = 0  # It counts the calls of `assign`.

    def row(self, stage: Stage, name: str, leaf: int) -> int:
        rows, values, _ = self._slots[stage.position][name]
        return rows[values.choice.get(leaf, 0)]

    def rows_of(self, route: Iterable[Stage], leaf: int) -> tuple[int, ...]:
        """The rows of all hyperparameters that a leaf meets in these stages."""
        return tuple([self.row(s, name, leaf) for s in route for name in self._slots[s.position]])

    def value(self, stage: Stage, name: str, leaf: int) -> Value:
        return self.rows[self.row(stage, name, leaf)].value

    def assign(self, by_source: Mapping[Any, Any]) -> None:
        """Give new numbers or tensors to the rows that stand for these places in param groups."""
        self.version += 1
        self._numbers = None
        for i, row in enumerate(self.rows):
            if row.value.source in by_source:
                given = by_source[row.value.source]
                self.rows[i] = Row(Value(given, *row.value[1:]), *row[1:])

    def separate(self, counts: Mapping[str, Tensor]) -> list[Values]:
        """For each stage, its hyperparameters at this step."""
        now: Sequence[Tensor]
        if self._numbers is not None and not (is_traced() or is_capturing(self._device)):
            now = as_device_tensor(self._numbers, self._device, scalar_dtype(self._device)).unbind()
        else:
            now = self._evaluated(counts)
        by_stage = []
        for slots in self._slots:
            values = {}
            for name, slot in slots.items():
                if slot.only is None:
                    values[name] = _stack([now[row] for row in slot.each()])
                else:
                    values[name] = now[slot.only]
            by_stage.append(values)
        return by_stage

    def _evaluated(self, counts: Mapping[str, Tensor]) -> list[Tensor]:
        """Every row. A schedule that several rows share is called once."""
        called: list[tuple[Row, Tensor]] = []
        values = []
        for row in self.rows:
            earlier = [x for other, x in called if row.has_sample_of(other)]
            if earlier:
                sample = earlier[0]
            else:
                sample = row.value.unscaled(counts.get(row.clock), self._device)
                if row.value.scheduled:
                    called.append((row, sample))
            values.append(row.value.scaled(sample))
        return values

    def places(self) -> list[dict[str, int | list[int]]]:
        """For each stage and hyperparameter: its row, or each leaf's row if they differ."""
        return [
            {name: slot.each() if slot.only is None else slot.only for name, slot in slots.items()}
            for slots in self._slots
        ]


def _only_choice(values: PerLeaf, stage: Stage) -> int | None:
    if len(values.distinct) == 1 or not stage.members:
        return 0
    choices = list({values.choice.get(i, 0) for i in stage.members})
    return choices[0] if len(choices) == 1 else None


def _stack(values: list[Tensor]) -> Tensor:
    return torch.stack(values) if values else torch.zeros(1)  # a tree without leaves
