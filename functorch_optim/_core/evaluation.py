"""Weights to evaluate with, for the stages that train one set and recommend another."""

from collections.abc import Mapping

from torch import Tensor

from .formula import Formula, Scalars
from .numerics import promote
from .plan import Plan
from .state import State, check_state
from .transformation import GradientTransformation
from .trees import SameTree, leaves_of


def has_eval_weights(plan: Plan) -> bool:
    return any(type(stage.formula).eval_leaf is not Formula.eval_leaf for stage in plan.stages)


def eval_weights(plan: Plan, leaf: int, param: Tensor, state: Mapping[str, Tensor]) -> Tensor:
    """One leaf's evaluation weights, from its state. The last stage that has any decides."""
    weights = promote(param)
    for stage in reversed(plan.stages):
        held = {name: state.get(stage.prefix + name) for name in stage.formula.leaf_scalars}
        tensors = {name: state.get(stage.prefix + name) for name in plan.probe(stage, leaf)}
        if stage.members[leaf] and all(t is not None for t in (*held.values(), *tensors.values())):
            s = Scalars(
                {
                    name: state[stage.prefix + name].to(weights.device, weights.dtype)
                    for name in held
                }
            )
            own = {name: state[stage.prefix + name] for name in tensors}
            found = stage.formula_for(leaf).eval_leaf(own, weights, s)
            if found is not None:
                return found.to(param.dtype, copy=True)
    return param


def eval_params(tx: GradientTransformation, state: State, params: SameTree) -> SameTree:
    """The weights to evaluate or ship: schedule-free's average, or that of `average_weights`.

    For any other chain they are `params`. In `fo.Optimizer`, call `eval()` and `train()`.

    Examples:
        >>> tx, params = fo.chain(fo.sgd(1.0), fo.average_weights(0.75)), torch.zeros(1)
        >>> updates, state = tx.update(torch.ones(1), tx.init(params), params)
        >>> fo.eval_params(tx, state, fo.apply_updates(params, updates))
        tensor([-0.2500])
    """
    leaves = leaves_of(params)
    plan = tx._plan(leaves)
    state = tx._inner_state(plan, state)
    check_state(plan, state)
    folders = {key: folder for key, folder in state.items() if isinstance(folder, dict)}
    weights = [
        eval_weights(plan, i, param, {key: f[name] for key, f in folders.items() if name in f})
        for i, (name, param) in enumerate(zip(leaves.names, leaves.tensors, strict=True))
    ]
    chosen: SameTree = leaves.tree(weights)
    return chosen
