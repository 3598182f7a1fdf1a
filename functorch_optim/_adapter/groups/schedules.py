"""Showing the chain's own schedules in the param groups, where loggers look for the rate."""

import contextlib
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import devices
from ..._compat.autocast import without_autocast
from ..._compat.torch_private import version
from ..._plan.plan import Plan
from ..._plan.table import Row
from ..._rule.promise import missing_promise
from .params import ParamGroup
from .values import TWO_SCHEDULES, Source, same_value

Samples = Mapping[Hashable, Tensor]  # These are values of schedules, under `Row.sample`.


class ShownSchedules:
    """Writes the scheduled values into the groups, and notices when something else does.

    A traceable schedule shows its value for the next step. Any other may count its calls, so only
    a step calls it, and the group shows the value of the last step.
    """

    def __init__(self, plan: Plan) -> None:
        self._autocast_types = plan.autocast_types
        self.rows: dict[Source, Row] = {}
        for row in plan.table.rows:
            if row.value.scheduled and not row.value.ahead and row.value.source is not None:
                self.rows[row.value.source] = row
        self.traceable = {
            source for source, row in self.rows.items() if not missing_promise(row.value.given)
        }
        self._shown: dict[Source, Any] = {}
        self._versions: dict[Source, int] = {}  # Those of the values that are shown as tensors.

    def value_at(self, source: Source, counts: Mapping[str, Tensor]) -> Tensor | None:
        """Call a schedule. A table of rates may end with the run, and then has no value."""
        row = self.rows[source]
        count = counts[row.clock] if row.clock in counts else torch.tensor(0, device="cpu")
        with contextlib.suppress(Exception):  # If the run goes on, its next step raises.
            value: Tensor = row.value.scaled(row.value.unscaled(count, count.device), True)
            return value
        return None

    def show(
        self,
        groups: Sequence[ParamGroup],
        counts: Mapping[str, Tensor],
        upcoming: Samples | None = None,
        applied: Samples | None = None,
    ) -> None:
        """A step gives the `upcoming` values of the graphs, and those that Python has `applied`."""
        if not self.rows:
            return
        with torch.no_grad(), without_autocast(self._autocast_types):
            for source, row in self.rows.items():
                samples = upcoming if source in self.traceable else applied
                if samples and row.sample in samples:
                    value = row.value.scaled(samples[row.sample], for_groups=True)
                elif source in self.traceable:
                    value = self.value_at(source, counts)
                else:
                    value = None
                    self._shown.setdefault(source, source.read(groups))
                if value is not None:
                    self._write(groups, source, value)

    def _write(self, groups: Sequence[ParamGroup], source: Source, value: Tensor) -> None:
        shown: float | Tensor
        if devices.is_on_host(value.device):
            shown = float(value)
        else:  # Reading it would wait for the GPU.
            with torch.inference_mode(False):  # Inference tensors count no writes.
                shown = value.detach().clone()
            self._versions[source] = version(shown)
        self._shown[source] = shown
        source.write(groups, shown)

    def check(self, groups: Sequence[ParamGroup], counts: Mapping[str, Tensor]) -> None:
        """Raise if something else has written to a value that the chain schedules."""
        for source in self.rows:
            value = source.read(groups)
            if value is self._shown.get(source) and not self._was_overwritten(source):
                continue
            if source in self.traceable:
                expected = self.value_at(source, counts)
            elif self._was_overwritten(source):
                other = "something else wrote to its tensor"
                raise ValueError(TWO_SCHEDULES.format(key=source.key, other=other))
            else:
                expected = self._shown.get(source)
            if expected is not None and not _is_close(value, expected):
                other = f"something else set it to {float(value):g} in place of {float(expected):g}"
                raise ValueError(TWO_SCHEDULES.format(key=source.key, other=other))

    def _was_overwritten(self, source: Source) -> bool:
        return source in self._versions and version(self._shown[source]) != self._versions[source]


def _is_close(value: Any, expected: Any) -> bool:
    return same_value(value, expected) or math.isclose(float(value), float(expected), rel_tol=1e-6)
