"""The functional state: `{key: {leaf name: tensor}}` for leaves, `{key: tensor}` for the tree."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import Tensor

from .numerics import initial_scalar
from .plan import Plan, members_of
from .stage import METRICS
from .trees import difference

State: TypeAlias = Any
"""What `init` returns: nested plain dicts of tensors."""

_FIX = "Use the state that this chain's init made for these params."


def first_state(plan: Plan) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for i, (name, param) in enumerate(zip(plan.leaves.names, plan.leaves.tensors, strict=True)):
        for key, tensor in plan.first_leaf_state(i, param).items():
            state.setdefault(key, {})[name] = tensor
    scalars = {**plan.tree_scalars, **dict.fromkeys(plan.rate_metrics, 0.0)}
    plain_states = plan.first_plain_states(plan.leaves.tensors)
    for key in (*scalars, *plain_states):
        if key in state or (key in scalars and key in plain_states):
            raise ValueError(f"Two stages would share the state key {key!r}. Use fo.named on one.")
    state.update({key: initial_scalar(value, plan.device) for key, value in scalars.items()})
    state.update(plain_states)
    return state


def check_state(plan: Plan, state: State) -> None:
    """Raise unless `state` is what `init` gives for this plan, up to its values."""
    if not isinstance(state, dict):
        raise ValueError(f"The state is a {type(state).__name__}, not a dict. {_FIX}")
    if not plan.state_shapes:
        plan.state_shapes.update(_state_shapes(plan))
    shapes = plan.state_shapes
    expected = [*shapes, *plan.tree_scalars, *plan.rate_metrics]
    allowed = {*expected, *[plain.key(stage) for stage, plain in plan.plain]}
    missing = [key for key in expected if key not in state]
    extra = [key for key in state if key not in allowed]
    if missing or extra:
        raise ValueError(
            f"This is another chain's state: {difference(missing, extra, 'it')}. {_FIX}"
        )
    for key, wanted in shapes.items():
        _check_leaves(key, wanted, state[key])


def _state_shapes(plan: Plan) -> dict[str, dict[str, Any]]:
    names, tensors = plan.leaves.names, plan.leaves.tensors
    shapes: dict[str, dict[str, Any]] = {}
    for stage in plan.stages:
        for i in members_of(stage):
            for name, empty in plan.probe(stage, i).items():
                like_param = empty.shape == (0,) * tensors[i].ndim
                shape = tensors[i].shape if like_param else None
                shapes.setdefault(stage.prefix + name, {})[names[i]] = shape
            for name in stage.formula.leaf_scalars:
                shapes.setdefault(stage.prefix + name, {})[names[i]] = ()
    return shapes


def _check_leaves(key: str, wanted: Mapping[str, Any], found: Mapping[str, Tensor]) -> None:
    missing = [name for name in wanted if name not in found]
    if missing or len(found) != len(wanted):
        extra = [name for name in found if name not in wanted]
        problem = difference(missing, extra, f"state[{key!r}]")
        raise ValueError(f"The state and the params do not match: {problem}. {_FIX}")
    for name, shape in wanted.items():
        if shape is not None and found[name].shape != shape:
            raise ValueError(
                f"state[{key!r}] has shape {tuple(found[name].shape)} at {name!r}, where "
                f"{tuple(shape)} is needed. {_FIX}"
            )


def metrics(state: State) -> dict[str, Tensor]:
    """What the chain learned at its last step, at no extra cost.

    | Key | Stage | Value |
    |---|---|---|
    | `lr`, or `lr/<group>` | the rate stage | the rate that was applied |
    | `grad_norm` | `clip_by_global_norm` | the norm before clipping; under SAM, the second |
    | `skipped_steps` | `apply_if_finite` | how many steps were skipped so far |

    Examples:
        >>> tx, params = fo.clip_by_global_norm(1.0), torch.zeros(2)
        >>> _, state = tx.update(torch.tensor([3.0, 4.0]), tx.init(params))
        >>> float(fo.metrics(state)["grad_norm"])
        5.0
    """
    keys = [key for key in state if isinstance(key, str)] if isinstance(state, dict) else []
    # Copies, because an in-place step would change values that a logger still holds.
    return {key[len(METRICS) :]: state[key].clone() for key in keys if key.startswith(METRICS)}
