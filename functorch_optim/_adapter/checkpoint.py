"""Checking a checkpoint, ours or torch's, and turning it into groups and state.

Nothing here changes the optimizer, so a refused checkpoint leaves it as it was.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.chain import signature
from .._core.checkpoint import FORMAT_VERSION, check_origin, check_shape
from .._core.names import unwrapped
from .._core.numerics import initial_scalar
from .._core.plan import Plan
from .._core.stage import probe
from .._core.trees import difference, listing
from .._engine.sharding import distributed_like
from .evaluation import TRAIN_MODE, TRAIN_PARAMS
from .layout import UNNAMED, ParamGroup
from .live import LivePlan
from .plain_state import PlainStates
from .runner import Runner

# These two live in each group, because torch.distributed.checkpoint drops other top-level keys.
VERSION, CHAIN = "format_version", "chain"
Entry = dict[str, Any]


class Loaded(NamedTuple):
    groups: list[ParamGroup]
    state: dict[Tensor, Entry]


def read_checkpoint(
    checkpoint: Mapping[str, Any], groups: Sequence[ParamGroup], runner: Runner
) -> Loaded:
    if not {"state", "param_groups"} <= checkpoint.keys():
        raise ValueError(
            "An optimizer's checkpoint has the keys 'state' and 'param_groups', but this has "
            f"{listing(list(checkpoint))}."
        )
    saved_groups, chain = checkpoint["param_groups"], signature(runner.tx)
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
    live = runner.plan_for(merged, state)
    if not ours:
        _check_torch_groups(live, [saved for saved, _ in pairs])
        _complete_torch_state(live, state)
    if (
        state
        and not merged[0].get(TRAIN_MODE, True)
        and not any(TRAIN_PARAMS in e for e in state.values())
    ):
        raise ValueError(
            "The checkpoint was saved in eval mode, but lacks the training weights. With "
            "torch.distributed.checkpoint, call optimizer.train() before saving."
        )
    return Loaded(merged, _checked_copies(live, state))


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


def _foreign(problem: str) -> ValueError:
    return ValueError(
        f"The checkpoint is of another algorithm: {problem}. Build the matching chain."
    )


def _check_torch_groups(live: LivePlan, saved_groups: Sequence[Mapping[str, Any]]) -> None:
    """torch's groups name no algorithm, but their keys give it away."""
    plan = live.plan
    for leaf, g in enumerate(live.layout.group_of):
        saved, readers = saved_groups[g], live.layout.readers(leaf)
        route = [plan.stages[index] for index in plan.route(leaf)]
        for key in ("weight_decay", "momentum", "betas"):
            if saved.get(key) and key not in readers:
                raise _foreign(f"it sets {key}={saved[key]}, which no stage reads")
        for stage in route:
            live_keys = [stage.group_key(n) for n in stage.shown() if stage.columns[n].field.live]
            lacking = [key for key in live_keys if key not in saved]
            if stage.formula.role == "optimizer" and lacking:
                raise _foreign(f"it lacks the {listing(lacking[:1])} of {stage.title}")
        roles = [stage.formula.role for stage in route]
        if "decay" in roles and "optimizer" in roles and "decoupled_weight_decay" in saved:
            decoupled = roles.index("decay") > roles.index("optimizer")
            if saved["decoupled_weight_decay"] != decoupled:
                raise _foreign(f"its weight decay is {'coupled' if decoupled else 'decoupled'}")


def _complete_torch_state(live: LivePlan, state: dict[Tensor, Entry]) -> None:
    """Add the counts that torch does not keep."""
    plan = live.plan
    steps = [int(entry["step"]) for entry in state.values() if "step" in entry]
    clocks = {stage.clock for stage in plan.stages} & plan.tree_scalars.keys()
    if state and not steps and live.next_values({}):
        raise ValueError(
            "The checkpoint holds no step count, so the chain's schedule cannot continue. "
            "Give the chain a plain rate, and keep torch's scheduler."
        )
    for leaf, param in enumerate(live.params):
        entry = state.get(param, {})
        known = set(plan.tree_scalars)
        for stage in plan.stages:
            tensors = [stage.prefix + name for name in plan.probe(stage, leaf)]
            scalars = {stage.prefix + n: v for n, v in stage.formula.leaf_scalars.items()}
            known.update(tensors, scalars)
            if any(key in entry for key in tensors):
                for key in [key for key, first in scalars.items() if isinstance(first, int)]:
                    entry.setdefault(key, entry.get("step", 1))
        unknown = [key for key in entry if key not in known]
        if unknown:
            raise _foreign(f"no stage keeps the state {listing(unknown)}")
        for clock in clocks if entry else ():
            entry.setdefault(clock, max(steps, default=0))


def _checked_copies(live: LivePlan, state: dict[Tensor, Entry]) -> dict[Tensor, Entry]:
    """Copies on the parameters' devices, in the dtypes that the chain keeps."""
    plan = live.plan
    shared = {key: initial_scalar(value, plan.device) for key, value in plan.tree_scalars.items()}
    plain = PlainStates(plan).firsts if plan.plain and state else {}
    shared.update({key: first for (leaf, key), first in plain.items() if leaf is None})
    own: dict[int | None, dict[str, Tensor]] = {}
    for (leaf, key), first in plain.items():
        own.setdefault(leaf, {})[key] = first
    copies: dict[Tensor, Entry] = {}
    mirrored: dict[str, Tensor] = {}
    for leaf, param in enumerate(live.params):
        if param not in state:
            continue
        name, entry = plan.leaves.names[leaf], state[param]
        _check_complete(plan, leaf, entry)
        firsts = {**shared, **plan.first_leaf_state(leaf, param.detach()), **own.get(leaf, {})}
        firsts[TRAIN_PARAMS] = param
        copies[param] = {}
        for key, value in entry.items():
            if key in mirrored:
                value = mirrored[key]
            elif key in firsts:
                value = (
                    torch.as_tensor(value, dtype=firsts[key].dtype)
                    if isinstance(value, int | float)
                    else value
                )
                check_shape(f"The checkpoint's {key!r} for {name!r}", value, firsts[key])
                dtype = (
                    value.dtype
                    if (None, key) in plain or (leaf, key) in plain
                    else firsts[key].dtype
                )
                value = distributed_like(
                    value.detach().to(firsts[key].device, dtype, copy=True), firsts[key]
                )
            else:
                value = copy.deepcopy(value)  # of a stage that is switched off for now
            copies[param][key] = value
            if key in shared:
                mirrored[key] = value
    return copies


def _check_complete(plan: Plan, leaf: int, entry: Entry) -> None:
    """A stage that has not met the leaf yet has no state for it, but part of a state is damage."""
    for stage in [plan.stages[index] for index in plan.route(leaf)]:
        # What only a group's option adds may have been switched on after the last step.
        always = probe(stage.formula, plan.leaves.tensors[leaf].ndim).keys() & plan.probe(
            stage, leaf
        )
        keys = [stage.prefix + name for name in (*sorted(always), *stage.formula.leaf_scalars)]
        missing = [key for key in keys if key not in entry]
        if 0 < len(missing) < len(keys):
            raise _foreign(f"the state of {plan.leaves.names[leaf]!r} lacks {listing(missing)}")
