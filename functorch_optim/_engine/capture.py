"""Refusing to go into a CUDA graph where its replays would not be further steps."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._compat.devices import cannot_capture, is_capturing
from .._tracing.formula import Way
from .._tracing.tracer import DRAWS, READS_VALUES
from .._trees.structure import flatten
from .hypers import HyperVector
from .layout import Layout

_OUTSIDE = "Capture only the forward and backward pass, and step outside the graph."


def check_warm(*devices: torch.device) -> None:
    """Call this before state is created or moved, which each replay would do again."""
    if any(map(is_capturing, devices)):
        raise cannot_capture(
            "it would create or move the optimizer's state",
            "Take a step with the same tensors just before the capture.",
        )


def check_capturable(layout: Layout, hypers: HyperVector, plain_states: Mapping[str, Any]) -> None:
    """A replay repeats the device's operations, and none of the Python or the CPU's."""
    device = layout.plan.device
    if layout.plan.search is not None:
        raise cannot_capture(f"{layout.plan.search.title} decides how often to evaluate", _OUTSIDE)
    for bundle in layout.bundles:
        if (other := bundle.signature.device) != device:
            raise cannot_capture(f"it has parameters on {device} and on {other}", _OUTSIDE)
        for position, (formula, *_) in bundle.stages.items():
            reads = formula.way is Way.IN_ORDER and not formula.reason.startswith(DRAWS)
            if reads or formula.rule.branch_scalars:
                title = layout.plan.stages[position].title
                raise cannot_capture(f"{title} {formula.reason}", _OUTSIDE)
    for key, state in plain_states.items():
        for leaf in flatten(state).values:
            if leaf is not None and not (isinstance(leaf, Tensor) and leaf.device == device):
                raise cannot_capture(
                    f"the state of {key!r} holds {leaf!r}, which a replay cannot advance",
                    f"Keep all of that state in tensors on {device}.",
                )
    for row in layout.plan.table.rows:
        if not row.value.scheduled:
            continue
        schedule = hypers.schedules[id(row.value.given)]
        if not schedule.is_declared:
            raise cannot_capture(
                f"the schedule of {row.name!r} {schedule.reason}",
                "A replay calls no Python, so it must depend on its count alone.",
            )
        if schedule.reason == READS_VALUES:
            raise cannot_capture(
                f"the schedule of {row.name!r} reads its count as a Python number",
                "Write it with tensor operations.",
            )
