"""Weights to evaluate with, for the stages that train one set and recommend another."""

from collections.abc import Mapping

from torch import Tensor

from .._compat.autocast import without_autocast
from .._plan.plan import Plan, make_plan
from .._precision.formats import expanded
from .._rule.numerics import promote
from .._rule.rule import Rule
from .._rule.scalars import Scalars
from .._rule.transformation import GradientTransformation, State
from .._trees.leaves import leaves_of
from .._trees.pairs import as_pairs, in_kind_of
from .._trees.structure import SameTree
from .state import checked_state


def has_eval_weights(plan: Plan) -> bool:
    return any(type(stage.rule).eval_leaf is not Rule.eval_leaf for stage in plan.stages)


def eval_weights(plan: Plan, leaf: int, param: Tensor, state: Mapping[str, Tensor]) -> Tensor:
    """One leaf's evaluation weights, from its state. The last stage that has any decides."""
    for stage in reversed(plan.route(leaf)):
        (_, keys, stored_as), scalars = plan.kept(stage, leaf), stage.rule.leaf_scalars
        has_any = type(stage.rule).eval_leaf is not Rule.eval_leaf
        if has_any and all(state.get(stage.prefix + key) is not None for key in (*keys, *scalars)):
            weights = promote(as_pairs(param))
            own = {key: state[stage.prefix + key] for key in keys}
            own = {key: as_pairs(x) for key, x in own.items()} if param.is_complex() else own
            residual = plan.residual_key(stage, leaf, param.dtype)
            if residual is not None and residual in state:
                weights = weights + state[residual]
            own = own if stored_as is None else stored_as.read(own, weights.dtype, expanded)
            s = {
                key: state[stage.prefix + key].to(weights.device, weights.dtype) for key in scalars
            }
            with without_autocast(plan.autocast_types):
                found: Tensor | None = stage.rule_for(leaf).eval_leaf(own, weights, Scalars(s))
            if found is not None:
                return in_kind_of(param, found).to(param.dtype, copy=True)
    return param


def eval_params(tx: GradientTransformation, state: State, params: SameTree) -> SameTree:
    """The weights to evaluate or ship: schedule-free's average, or that of `average_weights`.

    For any other chain they are `params`. In `fo.Optimizer`, call `eval()` and `train()`.

    Args:
        tx: The transformation.
        state: Its state after the last step.
        params: The weights that are being trained.

    Examples:
        >>> tx, params = fo.chain(fo.sgd(1.0), fo.average_weights(0.75)), torch.zeros(1)
        >>> updates, state = tx.update(torch.ones(1), tx.init(params), params)
        >>> fo.eval_params(tx, state, fo.apply_updates(params, updates))
        tensor([-0.2500])
    """
    leaves = leaves_of(params)
    plan = make_plan(tx, leaves)
    state = checked_state(tx, plan, state)
    folders = {key: state[key] for key in plan.state_shapes}
    weights = [
        eval_weights(plan, i, param, {key: f[name] for key, f in folders.items() if name in f})
        for i, (name, param) in enumerate(zip(leaves.names, leaves.tensors, strict=True))
    ]
    chosen: SameTree = leaves.tree(weights)
    return chosen
