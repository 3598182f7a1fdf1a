"""A schedule's formula: its graph, if it has one."""

from typing import Any

import torch
from torch import Tensor

from .graph_analysis import why_not_compiled, why_not_elementwise
from .tracer import Traced, Untraceable, in_isolation, trace
from .variables import Variables


class ScheduleFormula:
    """A schedule as an elementwise graph of its count, or the reason why it runs as Python."""

    def __init__(
        self, schedule: Any, device: torch.device, variables: Variables | None = None
    ) -> None:
        self._schedule, self._device = schedule, device
        self.variables = variables or Variables(schedule, ("__call__",))
        self.graph: Traced | None = None
        self.reason = self.variables.unknown or (
            "appends to a list" if self.variables.logs else None
        )
        if self.reason is None:
            self.graph, self.reason = self.trace(device)

    def renewed(self) -> "ScheduleFormula":
        return ScheduleFormula(self._schedule, self._device, self.variables.renewed())

    def trace(self, device: torch.device) -> tuple[Traced | None, str | None]:
        def function(tracer: Any) -> Any:
            return self._schedule(tracer.input(count, "count").clone())

        with in_isolation():
            count = torch.zeros((), dtype=torch.int64, device=device)
        try:
            graph = trace(function, device)
        except Untraceable as failure:
            return None, str(failure)
        reason = why_not_elementwise(graph) or why_not_compiled(graph, ())
        return None if reason else graph, reason

    def __call__(self, count: Tensor) -> Any:
        assert self.graph is not None
        return self.graph(*[count] * len(self.graph.inputs))
