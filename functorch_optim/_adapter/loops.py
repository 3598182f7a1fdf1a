"""What `fo.Updater` and the integrations, which own the training loop, ask of an optimizer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from .._plan.plan import Plan
from .._rule.transformation import GradientTransformation
from .closures.replay import MicroBatches
from .closures.second_pass import Loop
from .optimizer import Optimizer
from .ranks import Peers


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate and its kin."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def in_a_pipeline(optimizer: torch.optim.Optimizer) -> bool:
    return isinstance(optimizer, Optimizer) and optimizer._adapter.peers.ranks.pipeline is not None


def steps_in_backward(optimizer: Any) -> bool:
    return isinstance(optimizer, Optimizer) and optimizer._in_backward is not None


def free_gradients(optimizer: Optimizer) -> None:
    """After a backward pass that has stepped, for a loop that measures but does not clip them."""
    assert optimizer._in_backward is not None
    optimizer._in_backward.unmark()


def plan_of(optimizer: Optimizer) -> Plan:
    return optimizer._adapter.plan(optimizer)


def has_sam(optimizer: Optimizer) -> bool:
    return plan_of(optimizer).ascent is not None


def perturber_for(
    params: Sequence[Tensor], sam: GradientTransformation, model: nn.Module
) -> Optimizer:
    """An optimizer that never steps, and perturbs all the parameters of a foreign one.

    `sam` must waive the check that a chain descends.
    """
    perturber = Optimizer(params, sam, module=model)
    # These are all that the norm is to span, even if they are only a part of the model.
    perturber._adapter.peers = Peers(are_declared=True)
    return perturber


def repeat_at_perturbed_weights(
    optimizer: Optimizer,
    model: nn.Module,
    batches: MicroBatches,
    scaler: GradScaler | None,
    clip: Callable[[], None],
) -> None:
    """SAM's second pass. `clip` acts on the first gradient."""
    optimizer._passes.forget()
    with optimizer._passes.second(optimizer, {}, Loop(scaler, clip, model)) as is_needed:
        if is_needed:
            batches.replay(model)
