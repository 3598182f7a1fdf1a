"""Swapping evaluation weights in and out of the model."""

import torch

from .._step.evaluation import eval_weights
from .replay import reshard
from .state import AdapterState

TRAIN_MODE = "train_mode"  # in each group, for the chains that have evaluation weights
TRAIN_PARAMS = "train_params"  # in a parameter's state, so that a checkpoint in eval mode resumes


def in_eval_mode(optimizer: torch.optim.Optimizer) -> bool:
    return not optimizer.param_groups[0].get(TRAIN_MODE, True)


@torch.no_grad()
def set_mode(optimizer: torch.optim.Optimizer, adapter: AdapterState, train: bool) -> None:
    if TRAIN_MODE not in optimizer.param_groups[0] or in_eval_mode(optimizer) != train:
        return
    reader = adapter.current(optimizer)
    for i, param in enumerate(reader.params):
        entry = optimizer.state.get(param)
        if entry and not train:
            entry[TRAIN_PARAMS] = param.detach().clone()
            param.copy_(eval_weights(reader.plan, i, param, entry))
        elif entry and TRAIN_PARAMS in entry:
            param.copy_(entry.pop(TRAIN_PARAMS))
    for group in optimizer.param_groups:
        group[TRAIN_MODE] = train
    torch.clear_autocast_cache()
    reshard(adapter.module)
