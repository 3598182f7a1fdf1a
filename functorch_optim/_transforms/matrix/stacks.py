"""Treating each matrix of a stack by itself, for the rules that are written for one leaf."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._rule.rule import LeafState, Stepped
from ..._trees.hidden import fused_experts

EXPERTS = fused_experts()


def check_stack(stack: Tensor) -> None:
    if stack.ndim != 3:
        raise ValueError(
            f"stacks= selects it, but its shape {tuple(stack.shape)} is no stack of matrices."
        )


def init_each(init: Callable[[Tensor], LeafState], stack: Tensor) -> LeafState:
    """The first state of one matrix, repeated along a first axis. It must not depend on values."""
    check_stack(stack)
    first = init(stack.new_zeros(stack.shape[1:]))
    return {key: x.expand(len(stack), *x.shape).contiguous() for key, x in first.items()}


def update_each(
    update: Callable[[Tensor, LeafState], Stepped], grads: Tensor, state: LeafState
) -> Stepped:
    stepped: Stepped = torch.vmap(update)(grads, state)
    return stepped
