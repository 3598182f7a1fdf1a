"""A whole pass over a small tree, scalars included, as one compiled call."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from .._compat.guards import Compiled
from .._step.program import Outcome
from .kernel import Finish


class OneGraph:
    """Turns the engine's pass into a function from tensors to tensors, which `Compiled` needs."""

    def __init__(self, whole_pass: Callable[..., Outcome], finish: Finish) -> None:
        self._whole_pass, self._finish = whole_pass, finish
        self._compiled: Compiled | None = None
        # Filled in by the traced function: for each result, its field of the outcome and its key.
        self._keys: list[tuple[int, Any]] = []

    def forget(self) -> None:
        """Call this whenever the tensors that the pass reads by itself are replaced."""
        if self._compiled is not None:
            self._compiled.forget()

    def __call__(
        self,
        hypers: Tensor,
        has_grad: Tensor,
        grads: dict[int, Tensor],
        was_open: Mapping[int, Tensor],
    ) -> Outcome:
        if self._compiled is None:
            function = self._flat(list(grads), list(was_open))
            self._compiled = Compiled(function, dynamic=False, trusted=True)
        signature = tuple([(grad.dtype, grad.stride()) for grad in grads.values()])
        # One tensor may be two leaves' gradient. As aliases they stay two operands.
        operands = [hypers, has_grad, *[grad.detach() for grad in grads.values()]]
        results = self._compiled.ready(signature, [*operands, *was_open.values()])()
        outcome = Outcome({}, {}, {})
        for (field, key), result in zip(self._keys, results, strict=True):
            outcome[field][key] = result
        return outcome

    def _flat(self, leaves: list[int], gates: list[int]) -> Callable[..., list[Tensor]]:
        def whole_pass(hypers: Tensor, has_grad: Tensor, *rest: Tensor) -> list[Tensor]:
            grads = dict(zip(leaves, rest[: len(leaves)], strict=True))
            was_open = dict(zip(gates, rest[len(leaves) :], strict=True))
            outcome = self._whole_pass(self._finish, hypers, has_grad, grads, was_open)
            fields: list[Mapping[Any, Tensor]] = [outcome.scalars, outcome.opened, outcome.rates]
            self._keys = [(field, key) for field, found in enumerate(fields) for key in found]
            return [result for found in fields for result in found.values()]

        return whole_pass
