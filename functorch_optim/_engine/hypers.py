"""The hyperparameters as one vector on the device, so that a new value compiles nothing."""

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from .._compat.devices import as_device_tensor, uploaded
from .._plan.plan import Plan
from .._plan.table import Values
from .._rule.fields import is_number
from .._rule.numerics import scalar_dtype
from .._tracing.schedule_formula import ScheduleFormula


def _schedule_formulas(plan: Plan) -> dict[int, ScheduleFormula]:
    """The formula of each schedule in the plan, by the schedule's identity."""
    schedules = {
        id(row.value.given): row.value.given for row in plan.table.rows if row.value.scheduled
    }
    return {key: ScheduleFormula(schedule, plan.device) for key, schedule in schedules.items()}


class HyperVector:
    """Numbers are uploaded when they change. Traced schedules are part of the script.

    Tensors, and schedules that run as Python, are filled in before each step.
    """

    def __init__(self, plan: Plan) -> None:
        self._table = plan.table
        self._device = plan.device
        self.schedules = _schedule_formulas(plan)
        self.called: dict[Hashable, Tensor] = {}  # What Python's schedules gave in this step.
        self.traced: dict[int, ScheduleFormula] = {}  # By row.
        for i, (value, *_) in enumerate(plan.table.rows):
            if (
                value.scheduled
                and value.has_plain_factors
                and self.schedules[id(value.given)].graph
            ):
                self.traced[i] = self.schedules[id(value.given)]
        # For each stage and hyperparameter: its row, or the row for each leaf.
        self._places: list[dict[str, int | Tensor]] = []
        for rows in plan.table.places():
            self._places.append({name: self._as_index(at) for name, at in rows.items()})
        self._traced_rows = self._indices(list(self.traced))
        # These stay in their places in memory, where a CUDA graph can read them.
        self.uploaded = torch.empty(
            len(plan.table.rows), dtype=scalar_dtype(plan.device), device=plan.device
        )
        self._other_rows: dict[tuple[int, ...], Tensor] = {}
        self._upload()

    def _as_index(self, rows: int | Sequence[int]) -> int | Tensor:
        return rows if isinstance(rows, int) else self._indices(rows)

    def _indices(self, rows: Sequence[int]) -> Tensor:
        return as_device_tensor(rows, self._device, torch.int64)

    def _upload(self) -> None:
        numbers: list[float | None] = []  # `None` stands for a tensor or a schedule.
        for value, *_ in self._table.rows:
            is_known = is_number(value.given) and value.has_plain_factors
            numbers.append(value.scaled(value.given) if is_known else None)
        others = tuple([i for i, n in enumerate(numbers) if n is None and i not in self.traced])
        if others and others not in self._other_rows:
            self._other_rows[others] = self._indices(others)
        known = [number or 0 for number in numbers]
        dtype = self.uploaded.dtype
        uploaded(torch.tensor(known, dtype=dtype, device="cpu"), self._device, dtype, self.uploaded)
        self.numbers = numbers
        self._others = others
        self._version = self._table.version

    def begin_step(self) -> None:
        """A schedule is called once a step, even if SAM or a backward pass asks for it again."""
        self.called = {}

    def current(self, counts: Mapping[str, Tensor]) -> Tensor:
        """Every row at this step, but those of the traced schedules."""
        if self._version != self._table.version:
            self._upload()
        if not self._others:
            return self.uploaded
        return self._filled(self.uploaded, self._others, self._other_rows[self._others], counts)

    def completed(self, vector: Tensor, counts: Mapping[str, Tensor]) -> Tensor:
        """What `current` gave, with the traced schedules too."""
        if not self.traced:
            return vector
        return self._filled(vector, list(self.traced), self._traced_rows, counts)

    def upcoming(self, counts: Mapping[str, Tensor]) -> dict[Hashable, Tensor]:
        """The traced schedules at the counts after a step, under the keys of `Row.sample`."""
        return self._samples(
            [i for i in self.traced if not self._table.rows[i].value.ahead], counts
        )

    def split(self, vector: Tensor) -> list[Values]:
        """For each stage, its hyperparameters."""
        return [{name: vector[place] for name, place in rows.items()} for rows in self._places]

    def _samples(self, rows: Sequence[int], counts: Mapping[str, Tensor]) -> dict[Hashable, Tensor]:
        samples: dict[Hashable, Tensor] = {}
        for i in rows:
            row = self._table.rows[i]
            if row.sample in samples:
                continue
            count = counts.get(row.clock)
            if i in self.traced:
                sample = row.value._replace(given=self.traced[i]).unscaled(count, self._device)
            elif row.sample in self.called:
                sample = self.called[row.sample]
            else:
                sample = row.value.unscaled(count, self._device)
                if row.value.scheduled:
                    self.called[row.sample] = sample
            samples[row.sample] = sample
        return samples

    def _filled(
        self, vector: Tensor, rows: Sequence[int], indices: Tensor, counts: Mapping[str, Tensor]
    ) -> Tensor:
        samples = self._samples(rows, counts)
        table = self._table.rows
        values = [table[i].value.scaled(samples[table[i].sample]) for i in rows]
        return vector.index_put((indices,), torch.stack(values))
