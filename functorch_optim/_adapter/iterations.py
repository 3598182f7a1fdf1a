"""Several steps on one closure, until a limit or a tolerance is met."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._trees.pairs import as_pairs
from .._trees.sparse import stored_values
from .groups.params import params_of
from .optimizer import Optimizer
from .stepping import take_step


class Limits(NamedTuple):
    """When to stop, under torch's names. A tolerance is for the largest element, and the loss."""

    max_iter: int
    max_eval: int
    tolerance_grad: float
    tolerance_change: float


class _CountedClosure:
    """It also fills in zeros, because in torch a parameter without a gradient moves on."""

    def __init__(self, closure: Callable[[], Any], params: Sequence[Tensor]) -> None:
        self.calls = 0
        self._closure = closure
        self._params = params
        self._filled: set[Tensor] = set()

    def __call__(self) -> Any:
        self.calls += 1
        loss = self._closure()
        if any(param.grad is not None for param in self._params):
            for param in self._params:
                if param.grad is None and param.requires_grad:
                    param.grad = torch.zeros_like(param)
                    self._filled.add(param)
        return loss

    def drop_zeros(self) -> None:
        for param in self._filled:
            if param.grad is not None and not param.grad.any():
                param.grad = None


def iterate(optimizer: Optimizer, closure: Callable[[], Any], limits: Limits) -> Any:
    """Return the first loss."""
    params = params_of(optimizer.param_groups)
    trials = optimizer._passes.trials
    counted = _CountedClosure(closure, params)
    trials.forget()  # The closure may have another batch than at the last call.
    try:
        first = trials.evaluate(optimizer, counted, reuse=True)
        steps = _take_steps(optimizer, counted, first, limits)
    finally:
        trials.forget()
        counted.drop_zeros()
    if not optimizer.state:  # The counts alone would make a checkpoint with half of the state.
        optimizer._adapter.prepare(optimizer, {})
    entry = optimizer.state[params[0]]
    entry["func_evals"] = int(entry.get("func_evals", 0)) + counted.calls
    entry["n_iter"] = int(entry.get("n_iter", 0)) + steps
    return first


def _take_steps(optimizer: Optimizer, closure: _CountedClosure, loss: Any, limits: Limits) -> int:
    params = params_of(optimizer.param_groups)
    trials = optimizer._passes.trials
    steps = 0
    while steps < limits.max_iter:
        if _largest([param.grad for param in params]) <= limits.tolerance_grad:
            break
        old_loss = trials.loss_of(optimizer, loss)
        old_params = [param.detach().clone() for param in params]
        take_step(optimizer, closure, {}, loss)
        steps += 1
        if steps == limits.max_iter:
            break
        loss = trials.evaluate(optimizer, closure, reuse=True)
        move = _largest([new.detach() - old for new, old in zip(params, old_params, strict=True)])
        change = float((trials.loss_of(optimizer, loss) - old_loss).abs())
        has_settled = move <= limits.tolerance_change or change < limits.tolerance_change
        if has_settled or closure.calls >= limits.max_eval:
            break
    return steps


def _largest(tensors: list[Any]) -> float:
    sizes = [stored_values(as_pairs(x)).detach().abs() for x in tensors if x is not None]
    largest = [size.max().to(sizes[0].device) for size in sizes if size.numel()]
    return float(torch.stack(largest).max()) if largest else 0.0
