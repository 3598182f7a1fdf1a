"""Checking a checkpoint, ours or torch's, and turning it into groups and state.

Nothing here changes the optimizer, so a refused checkpoint leaves it as it was.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine.sharding import distributed_like
from .._plan.plan import Plan
from .._rule.numerics import initial_dtype
from .._rule.rule import options_only
from .._rule.specs import StateSpec
from .._step.checkpoint import FORMAT_VERSION, check_origin, check_shape, signature
from .._trees.messages import difference, listing
from .._trees.names import unwrapped
from .draft import UNNAMED, ParamGroup
from .evaluation import TRAIN_MODE, TRAIN_PARAMS
from .plain_state import PlainStates
from .reader import GroupReader
from .state import AdapterState
from .torch_checkpoint import check_torch_groups, complete_torch_state, foreign

# These two are in each group, because torch.distributed.checkpoint drops other top-level keys.
VERSION, CHAIN = "format_version", "chain"
Entry = dict[str, Any]


class Loaded(NamedTuple):
    """A checkpoint that has been seen to fit, as copies that the optimizer can take over."""

    groups: list[ParamGroup]
    state: dict[Tensor, Entry]


def read_checkpoint(
    checkpoint: Mapping[str, Any], groups: Sequence[ParamGroup], adapter: AdapterState
) -> Loaded:
    if not {"state", "param_groups"} <= checkpoint.keys():
        raise ValueError(
            "An optimizer's checkpoint has the keys 'state' and 'param_groups', but this has "
            f"{listing(list(checkpoint))}."
        )
    saved_groups, chain = checkpoint["param_groups"], signature(adapter.tx)
    ours = any(CHAIN in group for group in saved_groups)
    check_origin(checkpoint.get(VERSION, FORMAT_VERSION), chain, chain)
    for saved in saved_groups if ours else ():
        check_origin(saved.get(VERSION), saved.get(CHAIN), chain)
    pairs = _pair_groups(groups, saved_groups)
    merged, state = [], {}
    for group, (saved, ids) in zip(groups, pairs, strict=True):
        values = {
            key: value for key, value in saved.items() if key not in ("params", "param_names")
        }
        merged.append({**group, **copy.deepcopy(values), VERSION: FORMAT_VERSION})
        for param, saved_id in zip(group["params"], ids, strict=True):
            entry = {
                k: v for k, v in checkpoint["state"].get(saved_id, {}).items() if v is not None
            }
            if entry:
                state[param] = entry
    reader = adapter.read(merged, state)
    if not ours:
        check_torch_groups(reader, [saved for saved, _ in pairs])
        complete_torch_state(reader, state)
    if (
        state
        and not merged[0].get(TRAIN_MODE, True)
        and not any(TRAIN_PARAMS in e for e in state.values())
    ):
        raise ValueError(
            "The checkpoint was saved in eval mode, but lacks the training weights. With "
            "torch.distributed.checkpoint, call optimizer.train() before saving."
        )
    return Loaded(merged, _checked_copies(reader, state))


def _names(groups: Sequence[Mapping[str, Any]]) -> list[list[str]] | None:
    """Each group's names, if they tell all parameters apart."""
    flat = unwrapped([name for group in groups for name in group.get("param_names", ())])
    complete = len(set(flat)) == sum(len(group["params"]) for group in groups)
    if not complete or any(name.startswith(UNNAMED) for name in flat):
        return None
    names = iter(flat)
    return [[next(names) for _ in group["params"]] for group in groups]


def _pair_groups(groups: Sequence[ParamGroup], saved: Sequence[Any]) -> list[tuple[Any, list[Any]]]:
    """For each group: its saved twin, and the saved id of each of its parameters."""
    names, saved_names = _names(groups), _names(saved)
    by_name = names is not None and saved_names is not None
    if names is not None and saved_names is not None:
        ours, theirs = ([n for group in side for n in group] for side in (names, saved_names))
        missing, extra = sorted(set(ours) - set(theirs)), sorted(set(theirs) - set(ours))
        if missing or extra:
            raise ValueError(
                f"The checkpoint is of another model: {difference(missing, extra, 'it')}."
            )
    sizes, saved_sizes = ([len(group["params"]) for group in side] for side in (groups, saved))
    if (sorted(sizes) != sorted(saved_sizes)) if by_name else (sizes != saved_sizes):
        raise ValueError(
            f"The checkpoint has param groups of sizes {saved_sizes}, and this optimizer of "
            f"{sizes}. Build the optimizer with the model and the groups that saved it."
        )
    if names is None or saved_names is None:
        return [(group, list(group["params"])) for group in saved]
    twins: dict[frozenset[str], list[int]] = {}
    for i, own in enumerate(saved_names):
        twins.setdefault(frozenset(own), []).append(i)
    pairs = []
    for own in names:
        if not twins.get(frozenset(own)):
            raise ValueError(
                f"The checkpoint has no param group of exactly {listing(own)}. "
                "Build the optimizer with the groups that saved it."
            )
        i = twins[frozenset(own)].pop(0)
        ids = dict(zip(saved_names[i], saved[i]["params"], strict=True))
        pairs.append((saved[i], [ids[name] for name in own]))
    return pairs


def _checked_copies(reader: GroupReader, state: dict[Tensor, Entry]) -> dict[Tensor, Entry]:
    """Copies on the parameters' devices, in the dtypes that the chain keeps."""
    plan = reader.plan
    plain: dict[int | None, dict[str, Tensor]] = {}
    for (owner, key), first in (PlainStates(plan).firsts if plan.plain and state else {}).items():
        plain.setdefault(owner, {})[key] = first
    shared = {
        key: StateSpec(torch.Size(), initial_dtype(first, plan.device))
        for key, first in plan.tree_scalars.items()
    }
    copies: dict[Tensor, Entry] = {}
    mirrored: dict[str, Tensor] = {}
    for leaf, param in enumerate(reader.params):
        if param not in state:
            continue
        _check_complete(plan, leaf, state[param])
        specs = {
            **shared,
            **plan.leaf_specs(leaf),
            TRAIN_PARAMS: StateSpec(param.shape, param.dtype),
        }
        scalars = {s.prefix + name for s in plan.route(leaf) for name in s.rule.leaf_scalars}
        firsts = {**plain.get(None, {}), **plain.get(leaf, {})}
        copies[param] = {}
        for key, value in state[param].items():
            what = f"The checkpoint's {key!r} for {plan.leaves.names[leaf]!r}"
            if key in mirrored:
                value = mirrored[key]
            elif key in firsts:  # a plain function's number may have changed its type
                first = firsts[key]
                spec = StateSpec(first.shape, getattr(value, "dtype", first.dtype))
                value = distributed_like(_copied(what, value, spec, first.device), first)
            elif key in shared or key in scalars:
                value = _copied(what, value, specs[key], plan.device)
            elif key in specs:
                value = distributed_like(_copied(what, value, specs[key], param.device), param)
            else:
                value = copy.deepcopy(value)  # of a stage that is disabled for now
            copies[param][key] = value
            if key in shared or key in plain.get(None, ()):
                mirrored[key] = value
    return copies


def _copied(what: str, value: Any, spec: StateSpec, device: torch.device) -> Tensor:
    if isinstance(value, int | float):
        value = torch.as_tensor(value, dtype=spec.dtype)
    check_shape(what, value, spec.shape)
    copied: Tensor = value.detach().to(device, spec.dtype, copy=True)
    return copied


def _check_complete(plan: Plan, leaf: int, entry: Entry) -> None:
    """A stage that has not met the leaf yet has no state for it, but half a state is damage."""
    for stage in plan.route(leaf):
        tensors = list(plan.state_specs(stage, leaf))
        if any(stage.prefix + key not in entry for key in tensors):
            # What only a group's option adds may have been switched on after the last step.
            always = plan.ask_for_specs(stage, options_only(stage.rule), leaf)
            tensors = [key for key in tensors if key in always]
        keys = [stage.prefix + name for name in (*sorted(tensors), *stage.rule.leaf_scalars)]
        missing = [key for key in keys if key not in entry]
        if 0 < len(missing) < len(keys):
            raise foreign(f"the state of {plan.leaves.names[leaf]!r} lacks {listing(missing)}")
