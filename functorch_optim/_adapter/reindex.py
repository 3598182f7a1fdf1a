"""Handing a parameter's state to another one whose rows are a selection of its rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._engine.engine import for_lasting_tensors
from .._plan.plan import Plan
from .._precision.formats import CODES, SCALES, expanded
from .._precision.int8_blocks import fills_rows
from .._tracing.formula import formula_of
from .._trees.leaves import is_dtensor
from .._trees.pairs import as_pairs
from .._trees.shards import distributed_like, joined
from .groups.params import params_of
from .state.adapter import AdapterState
from .state.plain_state import PlainStates
from .state.unlisted import leaf_forms, listed, scalars_in

FRESH = -1


def reindex(
    optimizer: torch.optim.Optimizer,
    adapter: AdapterState,
    old: Tensor,
    new: Tensor,
    rows: Tensor | Sequence[int],
) -> None:
    """Nothing changes until the new state is complete."""
    groups = optimizer.param_groups
    leaf = _place_of(old, new, params_of(groups))
    records = adapter.unlisted.records(groups, optimizer.state)
    held = listed(optimizer.state.get(old))
    # A parameter that was resized in place has only its state to show its former shape.
    old_shape = _shape_in(held, new) if new is old else old.shape
    selection = _checked_rows(rows, old_shape, new)

    new_groups = []
    for group in groups:
        params = [new if param is old else param for param in group["params"]]
        new_groups.append({**group, "params": params})
    reader = adapter.read(new_groups, {**optimizer.state, new: held})
    plan = reader.plan_over(params_of(new_groups))
    with for_lasting_tensors([new]):
        entry = _reindexed(plan, leaf, held, old_shape, selection) if held else {}
    anchors = leaf_forms(plan)[leaf].anchors
    scalars = scalars_in(records[leaf])
    records[leaf] = {key: (scalar, anchors.get(key)) for key, scalar in scalars.items()}

    adapter.views.clear()
    for group, new_group in zip(groups, new_groups, strict=True):
        group["params"][:] = new_group["params"]
    if optimizer.state.pop(old, None) is not None:
        optimizer.state[new] = adapter.unlisted.new_entry(entry, records[leaf])
    adapter.unlisted.store(groups, optimizer.state, records)
    adapter.originals.follow(groups)


def _place_of(old: Tensor, new: Tensor, params: Sequence[Tensor]) -> int:
    places = {id(param): place for place, param in enumerate(params)}
    if id(old) not in places:
        raise ValueError(
            "reindex: `old` is not among the optimizer's parameters. Pass the very tensor that its "
            "param groups hold."
        )
    if not isinstance(new, Tensor) or not new.is_leaf:
        raise ValueError("reindex: `new` must be a leaf tensor. Wrap it in torch.nn.Parameter.")
    if new is not old and id(new) in places:
        raise ValueError("reindex: `new` is already one of the optimizer's parameters.")
    return places[id(old)]


def _shape_in(held: Mapping[str, Any], param: Tensor) -> torch.Size | None:
    shapes = [value.shape for value in held.values() if isinstance(value, Tensor) and value.ndim]
    return next((shape for shape in shapes if shape[1:] == param.shape[1:]), None)


def _checked_rows(rows: Any, old_shape: torch.Size | None, new: Tensor) -> Tensor:
    """Without `old_shape`, the parameter has no state that a row could be missing from."""
    are_alike = old_shape is None or (len(old_shape) > 0 and old_shape[1:] == new.shape[1:])
    if not (new.ndim and are_alike):
        raise ValueError(
            f"reindex: `old` has shape {tuple(old_shape or ())} and `new` {tuple(new.shape)}. "
            "They must have rows, and may differ only in their number."
        )
    selection = torch.as_tensor(rows, device=new.device)
    is_integer = not (selection.is_floating_point() or selection.dtype is torch.bool)
    if selection.shape != new.shape[:1] or not (is_integer or not len(new)):
        raise ValueError(
            f"reindex: `rows` must hold one integer for each of the {len(new)} rows of `new`, but "
            f"has shape {tuple(selection.shape)} and dtype {selection.dtype}. For a mask of the "
            "rows to keep, pass mask.nonzero()[:, 0]."
        )
    selection = selection.long()
    if old_shape is not None and ((selection < FRESH) | (selection >= old_shape[0])).any():
        raise ValueError(
            f"reindex: `rows` must be from 0 to {old_shape[0] - 1}, or {FRESH} for a fresh row, "
            f"but goes from {int(selection.min())} to {int(selection.max())}."
        )
    return selection


def _reindexed(
    plan: Plan, leaf: int, held: Mapping[str, Any], old_shape: torch.Size | None, rows: Tensor
) -> dict[str, Any]:
    """The leaf's entry for the new parameter, which the plan already holds."""
    param = plan.leaves.tensors[leaf]
    _check_rules(plan, leaf)
    first = plan.first_leaf_states({leaf: param.detach()})[leaf]
    if plan.plain:
        _, of_functions = PlainStates.first(plan)
        first |= {key: value for (owner, key), value in of_functions.items() if owner == leaf}

    # If no block of codes spans two rows, the codes and scales move as they are, and stay exact.
    if not (fills_rows(param.shape) and _compressed_keys(held) == _compressed_keys(first)):
        held = _expanded(held)
        first = _expanded(first)
    scales = {key + SCALES for key in _compressed_keys(held)}
    entry = dict(held)
    for key, value in held.items():
        if not (isinstance(value, Tensor) and value.ndim):
            continue
        if value.shape != old_shape and key not in scales:
            raise _of_another_shape(f"The state {key!r}", plan, leaf)
        entry[key] = distributed_like(_selected(value, first.get(key), rows), param)
    return plan.in_own_formats(leaf, entry)


def _check_rules(plan: Plan, leaf: int) -> None:
    """A square parameter has the shape of its own statistics, so a taller one is tried too."""
    param = as_pairs(plan.leaves.tensors[leaf])
    for stage in plan.route(leaf):
        for count in (len(param), 2 * len(param)) if plan.state_specs(stage, leaf) else ():
            probe = torch.empty(count, *param.shape[1:], dtype=param.dtype, device="meta")
            for key, spec in formula_of(stage.rule_for(leaf)).state_specs(probe).items():
                if spec.shape and spec.shape != probe.shape:
                    raise _of_another_shape(f"The state {key!r} of {stage.title}", plan, leaf)


def _of_another_shape(what: str, plan: Plan, leaf: int) -> ValueError:
    return ValueError(
        f"{what} does not have the shape of {plan.leaves.names[leaf]!r}, so it has no row for each "
        "of its rows. Delete optimizer.state[old] first to begin that parameter's state anew, or "
        "give the parameter an elementwise optimizer with fo.partition."
    )


def _compressed_keys(entry: Mapping[str, Any]) -> set[str]:
    stems = {key.removesuffix(CODES) for key in entry if key.endswith(CODES)}
    return {stem for stem in stems if stem + SCALES in entry}


def _expanded(entry: Mapping[str, Any]) -> dict[str, Any]:
    exact = dict(entry)
    for key in _compressed_keys(entry):
        exact[key] = expanded(exact.pop(key + CODES), exact.pop(key + SCALES))
    return exact


def _selected(old: Tensor, first: Tensor | None, rows: Tensor) -> Tensor:
    """The old rows in their new places, and the first state in the fresh ones. It joins shards."""
    old = joined(old) if is_dtensor(old) else old
    if first is None:
        new = old.new_zeros(len(rows), *old.shape[1:], device=rows.device)
    else:
        new = joined(first) if is_dtensor(first) else first.clone()
    is_kept = rows != FRESH
    new[is_kept] = old[rows[is_kept].to(old.device)].to(new)
    return new
