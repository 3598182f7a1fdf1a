"""Swapping evaluation weights in and out of the model."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .._step.evaluation import eval_weights
from .._trees.messages import listing
from .._trees.shards import local
from .replay import resharding
from .state import AdapterState
from .ungrouped import params_of
from .unlisted import listed

TRAIN_MODE = "train_mode"  # in each group, for the chains that have evaluation weights
TRAIN_PARAMS = "train_params"  # in a parameter's state, so that a checkpoint in eval mode resumes


def in_eval_mode(optimizer: torch.optim.Optimizer) -> bool:
    return not optimizer.param_groups[0].get(TRAIN_MODE, True)


def require_train_mode(optimizer: torch.optim.Optimizer) -> None:
    if in_eval_mode(optimizer):
        raise ValueError("The model holds evaluation weights. Call optimizer.train() first.")


@torch.inference_mode(False)  # Lightning validates in it, and training could not use its tensors
@torch.no_grad()
def set_mode(optimizer: torch.optim.Optimizer, adapter: AdapterState, train: bool) -> None:
    if TRAIN_MODE not in optimizer.param_groups[0] or in_eval_mode(optimizer) != train:
        return
    plan, groups, replaced = adapter.current(optimizer).plan, optimizer.param_groups, []
    records = adapter.unlisted.records(groups, optimizer.state)
    for i, (param, record) in enumerate(zip(params_of(groups), records, strict=True)):
        entry = optimizer.state.get(param, {})
        held = {key: tensor for key, (tensor, _) in record.items()} | listed(entry)
        if held and not train:
            entry[TRAIN_PARAMS] = param.detach().clone()
            param.copy_(eval_weights(plan, i, param, _beside(param, held)))
        elif TRAIN_PARAMS in held:
            weights = held[TRAIN_PARAMS].to(param.device)
            if _still_holds(param, eval_weights(plan, i, weights, _beside(param, held))):
                param.copy_(weights)
            else:
                replaced.append(plan.leaves.names[i])
            del entry[TRAIN_PARAMS]
    for group in optimizer.param_groups:
        group[TRAIN_MODE] = train
    torch.clear_autocast_cache()
    resharding(adapter.module)()
    if replaced:
        warnings.warn(
            f"The weights of {listing(replaced)} were changed in eval mode, as by loading a model. "
            "Training goes on from the new weights, but with the old optimizer state, averages "
            "included. Load the optimizer's checkpoint too, or build a new optimizer.",
            stacklevel=5,
        )


def add_training_weights(optimizer: torch.optim.Optimizer) -> None:
    """State that is made in eval mode needs them, as a place for a checkpoint to fill."""
    for param in params_of(optimizer.param_groups) if in_eval_mode(optimizer) else ():
        if param in optimizer.state:
            optimizer.state[param][TRAIN_PARAMS] = param.detach().clone()


def _beside(param: Tensor, held: dict[str, Any]) -> dict[str, Any]:
    """Offloaded state is brought to the parameter for as long as it is read."""
    return {key: x.to(param.device) if isinstance(x, Tensor) else x for key, x in held.items()}


def _still_holds(param: Tensor, evaluated: Tensor) -> bool:
    """Up to the rounding of a cast, or of another device."""
    now, then = local(param), local(evaluated)
    if now.shape != then.shape or not now.numel():
        return now.shape == then.shape
    spacing = 2 * max(torch.finfo(x.dtype).eps for x in (now, then))
    margin = spacing * float(then.nan_to_num().abs().max())
    return torch.allclose(now.to(then.dtype), then, rtol=0, atol=margin, equal_nan=True)
