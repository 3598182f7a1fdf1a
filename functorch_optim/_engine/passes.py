"""What goes into a recorded step, what it consists of, and what comes out of it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from .._step.program import Outcome

Answer: TypeAlias = Mapping[Any, Tensor]  # What a pass hands back to the scalar work.


class StepInputs(NamedTuple):
    """The tensors from which a step's scalar work starts. `Inputs` explains most of them."""

    hypers: Tensor  # What `HyperVector.current` gives.
    has_grad: Tensor | None
    only: Tensor | None
    loss: Tensor | None
    is_dense: Tensor | None  # If some leaves step on the rows of a sparse gradient, the others.
    scalars: Mapping[str, Tensor]
    was_open: Mapping[int, Tensor]

    def flat(self) -> list[Tensor]:
        optional = [tensor for tensor in self[:5] if tensor is not None]
        return [*optional, *self.scalars.values(), *self.was_open.values()]

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "StepInputs":
        given: Any = self
        mapped: StepInputs = map_aggregate(
            given, lambda x: function(x) if isinstance(x, Tensor) else x
        )
        return mapped

    def form(self) -> tuple[Any, ...]:
        return *map(type, self[1:5]), *self.was_open


class Report(NamedTuple):
    """What a step's scalar work has found."""

    outcome: Outcome
    hypers: Tensor
    upcoming: Mapping[Any, Tensor]  # What `HyperVector.upcoming` gives.


class Pass(NamedTuple):
    """A call of one of the worker's methods, with nodes of the graph in the place of tensors."""

    method: Callable[..., Answer | None]
    arguments: tuple[Any, ...]
    # The inputs of the graph that its answer fills, or `None` if only running it can tell.
    answer: Mapping[Any, Node] | None
    label: str  # A profiler shows the pass under this name.
