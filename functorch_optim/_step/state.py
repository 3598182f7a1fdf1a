"""The functional state: `{key: {leaf name: tensor}}` for leaves, `{key: tensor}` for the tree."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._plan.plan import Plan
from .._plan.stage import METRICS
from .._rule.numerics import initial_scalar
from .._rule.transformation import GradientTransformation, State
from .._trees.messages import difference

_FIX = "Use the state that this chain's init made for these params."


def first_state(plan: Plan) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for i, own in plan.first_leaf_states(dict(enumerate(plan.leaves.tensors))).items():
        for key, tensor in own.items():
            state.setdefault(key, {})[plan.leaves.names[i]] = tensor
    scalars = {**plan.tree_scalars, **dict.fromkeys(plan.rate_metrics, 0.0)}
    plain_states = plan.first_plain_states(plan.leaves.tensors)
    for key in (*scalars, *plain_states):
        if key in state or (key in scalars and key in plain_states):
            raise ValueError(f"Two stages would share the state key {key!r}. Use fo.named on one.")
    state.update({key: initial_scalar(value, plan.device) for key, value in scalars.items()})
    state.update(plain_states)
    return state


# On its own, a pair of plain functions keeps its own state, with no dict around it.
def inner_state(tx: GradientTransformation, plan: Plan, state: State) -> State:
    return {plan.stages[0].plain_key: state} if type(tx) is GradientTransformation else state


def outer_state(tx: GradientTransformation, plan: Plan, state: State) -> State:
    return state.get(plan.stages[0].plain_key, ()) if type(tx) is GradientTransformation else state


def with_complex_state(plan: Plan, state: State, change: Callable[[Tensor], Tensor]) -> State:
    """The state, with `change` applied to the tensors that are stored as complex numbers."""
    state = {key: dict(held) if key in plan.state_shapes else held for key, held in state.items()}
    for leaf in plan.complex_leaves:
        for key in plan.complex_keys(leaf):
            state[key][plan.leaves.names[leaf]] = change(state[key][plan.leaves.names[leaf]])
    return state


def checked_state(
    tx: GradientTransformation, plan: Plan, state: State, unchecked: Sequence[str] = ()
) -> State:
    """The state as a dict, once it is seen to be what `init` gives, up to its values.

    The leaves called `unchecked` may have any state, because their shapes are not known.
    """
    state = inner_state(tx, plan, state)
    if not isinstance(state, dict):
        raise ValueError(f"The state is a {type(state).__name__}, not a dict. {_FIX}")
    if plan.leaves.numbered:
        state = {**state, **_by_field_name(plan, state)}
    shapes = plan.state_shapes
    if unchecked:
        shapes = {key: _without(own, unchecked) for key, own in shapes.items()}
    expected = [key for key in shapes if shapes[key]] + [*plan.tree_scalars, *plan.rate_metrics]
    allowed = {*expected, *[stage.plain_key for stage in plan.plain]}
    missing = [key for key in expected if key not in state]
    extra = [key for key in state if key not in allowed and _without(state[key], unchecked) != {}]
    if missing or extra:
        raise ValueError(
            f"This is another chain's state: {difference(missing, extra, 'it')}. {_FIX}"
        )
    for key, wanted in shapes.items():
        _check_leaves(key, wanted, _without(state.get(key, {}), unchecked))
    return state


def _without(held: Any, names: Sequence[str]) -> Any:
    if not (names and isinstance(held, dict)):
        return held if isinstance(held, dict) else None
    return {name: value for name, value in held.items() if name not in names}


def _by_field_name(plan: Plan, state: dict[str, Any]) -> dict[str, Any]:
    """The leaves' state by name. A pickled state may have a namedtuple's under their positions."""
    names = dict(zip(plan.leaves.numbered, plan.leaves.names, strict=True))
    folders = {key: state[key] for key in plan.state_shapes if isinstance(state.get(key), dict)}
    return {key: {names.get(n, n): t for n, t in held.items()} for key, held in folders.items()}


def _check_leaves(key: str, wanted: Mapping[str, Any], found: Mapping[str, Tensor] | None) -> None:
    found = {} if found is None else found
    if found.keys() != wanted.keys():
        missing = [name for name in wanted if name not in found]
        extra = [name for name in found if name not in wanted]
        problem = difference(missing, extra, f"state[{key!r}]")
        raise ValueError(f"The state and the params do not match: {problem}. {_FIX}")
    for name, shape in wanted.items():
        if found[name].shape != shape:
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
    | `linesearch/step_size` | a line search | the factor that it accepted |
    | `linesearch/evaluations` | a line search | the number of its trials |
    | `plateau_scale` | `reduce_on_plateau` | the factor of the updates |
    | `<label>/<name>` | `track_norms` | each leaf's norm at that point of the chain |
    | `grad/<name>`, `update/<name>` and more | `monitor` | each leaf's norms |

    Args:
        state: The state that the step returned.

    Examples:
        >>> tx, params = fo.clip_by_global_norm(1.0), torch.zeros(2)
        >>> _, state = tx.update(torch.tensor([3.0, 4.0]), tx.init(params))
        >>> float(fo.metrics(state)["grad_norm"])
        5.0
    """
    found: dict[str, Tensor] = {}
    entries = dict(state) if isinstance(state, dict) else {}
    for key, held in list(entries.items()):  # a `TreeRule` has its own among its state
        own = held.items() if isinstance(held, dict) else ()
        entries |= {f"{key}/{name}": x for name, x in own if str(name).startswith(METRICS)}
    for key, held in entries.items():
        if isinstance(key, str) and METRICS in key:
            label = key.replace(METRICS, "", 1)
            by_leaf = held if isinstance(held, dict) else {"": held}
            # Copies, because an in-place step would change values that a logger still holds.
            found |= {
                f"{label}/{name}" if name else label: x.clone() for name, x in by_leaf.items()
            }
    return found
