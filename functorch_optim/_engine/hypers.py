"""All hyperparameters of a plan as one tensor, so that changing one compiles nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.fields import is_number
from .._core.numerics import scalar_dtype
from .._core.plan import Plan
from .._core.program import Values
from .._core.pure import value_at
from .._core.stage import Setting


class HyperTable:
    def __init__(self, plan: Plan) -> None:
        self._device = plan.device
        self.settings: list[Setting] = []
        self.clocks: list[str] = []
        # For each stage and hyperparameter: its one slot, or a tensor of each leaf's slot.
        self._slots: list[dict[str, int | Tensor]] = []
        for stage in plan.stages:
            self._slots.append({})
            for name, column in stage.columns.items():
                if column.field.live:
                    start, count = len(self.settings), len(column.settings)
                    slots = (
                        start if count == 1 else self._upload(column.choice, torch.int64) + start
                    )
                    self._slots[-1][name] = slots
                    self.settings += column.settings
                    self.clocks += [stage.clock] * count
        self._factors = [setting.factor * setting.hidden for setting in self.settings]
        self._moving: list[int] | None = None
        self.assign([setting.value for setting in self.settings])

    def _upload(self, numbers: Sequence[Any], dtype: torch.dtype | None = None) -> Tensor:
        on_host = torch.tensor(numbers, dtype=dtype or scalar_dtype(self._device), device="cpu")
        return on_host.to(self._device, non_blocking=True)

    def assign(self, values: Sequence[Any]) -> None:
        """Give each slot a new value: a number, a tensor or a schedule."""
        self._values = values
        fixed = [is_number(v) and is_number(f) for v, f in zip(values, self._factors, strict=True)]
        slots = range(len(values))
        self._numbers = self._upload(
            [values[i] * self._factors[i] if fixed[i] else 0 for i in slots]
        )
        moving = [i for i in slots if not fixed[i]]
        if moving != self._moving:
            self._moving, self._moving_index = moving, self._upload(moving, torch.int64)

    def values(self, scalars: Mapping[str, Tensor]) -> Tensor:
        """Every slot's value at this step. Tensors and schedules are read on their device."""
        if not self._moving:
            return self._numbers
        known: dict[tuple[int, str, int], Tensor] = {}
        moving = []
        for i in self._moving:
            setting, clock = self.settings[i]._replace(value=self._values[i]), self.clocks[i]
            key, factor = (id(setting.value), clock, setting.ahead), self._factors[i]
            if key not in known:
                known[key] = value_at(setting, scalars[clock], self._device)
            moving.append(known[key] if is_number(factor) and factor == 1 else known[key] * factor)
        return self._numbers.index_copy(0, self._moving_index, torch.stack(moving))

    def by_stage(self, values: Tensor) -> list[Values]:
        return [{name: values[slot] for name, slot in slots.items()} for slots in self._slots]
