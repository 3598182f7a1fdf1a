"""A schedule's formula: its graph, if it has one."""

from typing import Any

import torch
from torch import Tensor

from .._rule.promise import missing_promise
from .graph_analysis import why_not_compiled, why_not_elementwise
from .tracer import Traced, Tracer, Untraceable, in_isolation, trace


class ScheduleFormula:
    """A schedule as an elementwise graph of its count, or the reason why it runs as Python."""

    def __init__(self, schedule: Any, device: torch.device) -> None:
        self.graph: Traced | None = None
        self.reason = missing_promise(schedule)
        self.is_declared = self.reason is None
        if not self.is_declared:
            return
        try:
            graph = _traced(schedule, device)
        except Untraceable as failure:
            self.reason = str(failure)
            return
        self.reason = why_not_elementwise(graph) or why_not_compiled(graph, ())
        if self.reason is None:
            self.graph = graph

    def __call__(self, count: Tensor) -> Any:
        assert self.graph is not None
        return self.graph(*[count] * len(self.graph.inputs))


def _traced(schedule: Any, device: torch.device) -> Traced:
    def function(tracer: Tracer) -> Any:
        return schedule(tracer.input(count, "count").clone())

    with in_isolation():
        count = torch.zeros((), dtype=torch.int64, device=device)
    return trace(function, device)
