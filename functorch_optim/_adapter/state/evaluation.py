"""Swapping evaluation weights in and out of the model."""

from typing import Any

import torch
from torch import Tensor

from ..._plan.plan import Plan
from ..._rule.rule import Rule
from ..._step.evaluation import eval_weights
from ..._tracing.formula import formula_of
from ..._trees.shards import local
from ..groups.params import params_of
from ..resharding import resharding
from .adapter import AdapterState
from .unlisted import listed, scalars_in

TRAIN_MODE = "train_mode"  # Each group has this key, if the chain has evaluation weights.
TRAIN_PARAMS = "train_params"  # It is in the state, so that a checkpoint in eval mode resumes.


def in_eval_mode(optimizer: torch.optim.Optimizer) -> bool:
    return not optimizer.param_groups[0].get(TRAIN_MODE, True)


def require_train_mode(optimizer: torch.optim.Optimizer) -> None:
    if in_eval_mode(optimizer):
        raise ValueError("The model holds evaluation weights. Call optimizer.train() first.")


@torch.inference_mode(False)  # Lightning validates in it, and training could not use its tensors.
@torch.no_grad()
def set_mode(optimizer: torch.optim.Optimizer, adapter: AdapterState, train: bool) -> None:
    groups = optimizer.param_groups
    if TRAIN_MODE not in groups[0] or in_eval_mode(optimizer) != train:
        return
    plan = adapter.current(optimizer).plan
    records = adapter.unlisted.records(groups, optimizer.state)
    for leaf, param in enumerate(params_of(groups)):
        entry = optimizer.state.get(param, {})
        held = scalars_in(records[leaf]) | listed(entry)
        if held and not train:
            entry[TRAIN_PARAMS] = param.detach().clone()
            param.copy_(_evaluated(plan, leaf, param, held))
        elif TRAIN_PARAMS in held:
            weights = held[TRAIN_PARAMS].to(param.device)
            if _still_holds(param, _evaluated(plan, leaf, weights, held)):
                param.copy_(weights)
            else:
                _forget_old_weights(plan, leaf, param, entry)
            del entry[TRAIN_PARAMS]
    for group in groups:
        group[TRAIN_MODE] = train
    torch.clear_autocast_cache()
    reshard = resharding(adapter.module)
    reshard()


def add_training_weights(optimizer: torch.optim.Optimizer) -> None:
    """State that is made in eval mode needs them, as a place for a checkpoint to fill."""
    if not in_eval_mode(optimizer):
        return
    for param in params_of(optimizer.param_groups):
        if param in optimizer.state:
            optimizer.state[param][TRAIN_PARAMS] = param.detach().clone()


def _forget_old_weights(plan: Plan, leaf: int, param: Tensor, entry: dict[str, Any]) -> None:
    """After other weights were loaded, restart the stages whose copies would pull them back."""
    for stage in plan.route(leaf):
        rule = stage.rule_for(leaf)
        specs = plan.state_specs(stage, leaf)
        if not specs:
            continue
        copies = formula_of(rule).keys_made_from_weights(param.shape, param.dtype, param.device)
        if copies != () or type(rule).eval_leaf is not Rule.eval_leaf:
            for name in (*specs, *rule.leaf_scalars):
                entry.pop(stage.prefix + name, None)


def _evaluated(plan: Plan, leaf: int, weights: Tensor, held: dict[str, Any]) -> Tensor:
    """A leaf's evaluation weights. Offloaded state is brought to them for as long as it is read."""
    beside = {}
    for key, value in held.items():
        beside[key] = value.to(weights.device) if isinstance(value, Tensor) else value
    return eval_weights(plan, leaf, weights, beside)


def _still_holds(param: Tensor, evaluated: Tensor) -> bool:
    """Whether they are equal up to the rounding of a cast, or of another device."""
    now = local(param)
    then = local(evaluated)
    if now.shape != then.shape or not now.numel():
        return now.shape == then.shape
    spacing = 2 * max(torch.finfo(now.dtype).eps, torch.finfo(then.dtype).eps)
    margin = spacing * float(then.nan_to_num().abs().max())
    return torch.allclose(now.to(then.dtype), then, rtol=0, atol=margin, equal_nan=True)
