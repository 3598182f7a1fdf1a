"""Several steps on one closure, until a limit or a tolerance is met."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._trees.pairs import as_pairs
from .._trees.sparse import stored_values
from .optimizer import Optimizer, take_step
from .ungrouped import params_of


def iterate(
    optimizer: Optimizer,
    closure: Callable[[], Any],
    max_steps: int,
    max_calls: int,
    least_grad: float,
    least_change: float,
) -> Any:
    """Return the first loss. A tolerance applies to the largest element, and to the loss."""
    params, trials, calls = params_of(optimizer.param_groups), optimizer._passes.trials, 0

    filled, steps = dict[Tensor, Tensor](), 0

    def counted() -> Any:
        nonlocal calls
        calls += 1
        loss = closure()
        # In torch, a parameter without a gradient moves on along the direction.
        if any(param.grad is not None for param in params):
            for param in [param for param in params if param.grad is None and param.requires_grad]:
                param.grad = filled[param] = torch.zeros_like(param)
        return loss

    trials.forget()  # the closure may have another batch than at the last call
    try:
        first = loss = trials.evaluate(optimizer, counted, reuse=True)
        for step in range(1, max_steps + 1):
            if _largest([param.grad for param in params]) <= least_grad:
                break
            value, before = trials.loss_of(optimizer, loss), [p.detach().clone() for p in params]
            take_step(optimizer, counted, {}, loss)
            steps = step
            if step == max_steps:
                break
            loss = trials.evaluate(optimizer, counted, reuse=True)
            moves = [param.detach() - old for param, old in zip(params, before, strict=True)]
            change = float((trials.loss_of(optimizer, loss) - value).abs())
            if calls >= max_calls or _largest(moves) <= least_change or change < least_change:
                break
    finally:
        trials.forget()
        for param in [p for p in filled if p.grad is not None and not p.grad.any()]:
            param.grad = None
    if not optimizer.state:  # The counts alone would make a checkpoint with half of the state.
        optimizer._adapter.prepare(optimizer, {})
    entry = optimizer.state[params[0]]
    entry["func_evals"] = int(entry.get("func_evals", 0)) + calls
    entry["n_iter"] = int(entry.get("n_iter", 0)) + steps
    return first


def _largest(tensors: list[Any]) -> float:
    sizes = [stored_values(as_pairs(x)).detach().abs() for x in tensors if x is not None]
    largest = [x.max().to(sizes[0].device) for x in sizes if x.numel()]
    return float(torch.stack(largest).max()) if largest else 0.0
