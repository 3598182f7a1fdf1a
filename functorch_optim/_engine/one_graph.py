"""A whole pass over a small tree, scalars included, as one compiled call."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from torch import Tensor

from .._core.program import Outcome
from .compiling import Compiled
from .kernel import Finish

GateSums: TypeAlias = Mapping[int, Sequence[Tensor]]


class OneGraph:
    """Turns the pass into a function from tensors to tensors, which `Compiled` needs."""

    def __init__(self, whole_pass: Callable[..., Outcome], finish: Finish) -> None:
        self._whole_pass, self._finish = whole_pass, finish
        self._compiled: Compiled | None = None
        self._binding = -1
        # Filled in by the traced function: the key of each result.
        self._scalar_keys: list[str] = []
        self._sum_keys: list[int] = []

    def __call__(
        self,
        binding: int,
        values: Tensor,
        flags: Tensor,
        grads: dict[int, Tensor],
        carried: GateSums,
    ) -> Outcome:
        """`binding` changes whenever the tensors that the pass reads by itself are replaced."""
        carried_keys = [gate for gate, sums in carried.items() for _ in sums]
        if self._compiled is None:
            self._compiled = Compiled(self._flat(list(grads), carried_keys), dynamic=False)
        if binding != self._binding:
            self._compiled.forget()
            self._binding = binding
        signature = tuple([(grad.dtype, grad.stride()) for grad in grads.values()])
        # One tensor may be two leaves' gradient. As aliases they stay two operands.
        operands = [values, flags, *[grad.detach() for grad in grads.values()]]
        operands += [total for sums in carried.values() for total in sums]
        results = self._compiled.ready(signature, operands)()
        scalars = dict(zip(self._scalar_keys, results, strict=False))
        return Outcome(scalars, _grouped(self._sum_keys, results[len(scalars) :]))

    def _flat(self, leaves: list[int], carried_keys: list[int]) -> Callable[..., list[Tensor]]:
        def whole_pass(values: Tensor, flags: Tensor, *rest: Tensor) -> list[Tensor]:
            grads = dict(zip(leaves, rest[: len(leaves)], strict=True))
            carried = _grouped(carried_keys, rest[len(leaves) :])
            scalars, gate_sums = self._whole_pass(self._finish, values, flags, grads, carried)
            self._scalar_keys = list(scalars)
            self._sum_keys = [gate for gate, sums in gate_sums.items() for _ in sums]
            return [*scalars.values(), *[s for sums in gate_sums.values() for s in sums]]

        return whole_pass


def _grouped(keys: Sequence[int], tensors: Sequence[Tensor]) -> dict[int, Sequence[Tensor]]:
    grouped: dict[int, Sequence[Tensor]] = {}
    for key, tensor in zip(keys, tensors, strict=True):
        grouped[key] = [*grouped.get(key, ()), tensor]
    return grouped
