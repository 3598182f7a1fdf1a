"""Checkpoints of functional state, and the checks that all checkpoints share."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._plan.builder import stages_without_leaves
from .._plan.plain_formats import in_format_of
from .._plan.plan import Plan, make_plan
from .._plan.stage import COUNT, Stage
from .._rule.roles import Gate, Rounding
from .._rule.transformation import GradientTransformation, State
from .._tracing.specs import has_leaf_state
from .._trees.leaves import leaves_of
from .._trees.messages import difference
from .._trees.structure import Path, Tree, flatten
from .matching import continued_clocks, matching_keys, orphaned_tree_keys
from .migrations.chains import former_signatures, naming_changed_defaults
from .migrations.states import saved_keys, saved_names

FORMAT_VERSION = 1
# The stages that a ready-made chain may hold disabled. The format does not say whether they were.
_SWITCHED_STAGES = ("negate_if", "add_decayed_weights", "trace")


def signature(tx: GradientTransformation) -> str:
    """The stages in order, by which a checkpoint recognises its chain."""
    return " > ".join(stage.title + stage.suffix for stage in _named_stages(tx))


def _named_stages(tx: GradientTransformation) -> list[Stage]:
    """A rounding without state may come or go, as it does when a model is cast."""
    return [
        stage
        for stage in stages_without_leaves(tx)
        if not isinstance(stage.rule, Rounding)
        or has_leaf_state(stage.rule)
        or stage.rule.leaf_scalars
        or stage.tree_scalars()
    ]


def check_origin(version: Any, saved_chain: Any, tx: GradientTransformation | None) -> None:
    """Without `tx`, only the version is checked."""
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format version {version!r}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade functorch_optim."
        )
    if tx is not None and not _is_same_chain(str(saved_chain), tx):
        raise ValueError(
            f"The checkpoint is of another chain: [{saved_chain}], not [{signature(tx)}]. "
            "Build the chain that saved it, or pass strict=False to keep what matches."
        )


def _is_same_chain(saved: str, tx: GradientTransformation) -> bool:
    """A ready-made chain holds stages that may be disabled, and that its spelled-out form lacks."""
    stages = _named_stages(tx)
    ours, theirs = [stage.title + stage.suffix for stage in stages], saved.split(" > ")
    chain = " > ".join(ours)
    if saved in (chain, *former_signatures(chain)):
        return True
    shared = set(ours) & set(theirs)
    needed = [
        name
        for name, stage in zip(ours, stages, strict=True)
        if name in shared or not stage.disabled
    ]
    return needed == [
        n for n in theirs if n in shared or not n.partition("/")[0].endswith(_SWITCHED_STAGES)
    ]


def check_may_be_saved(stages: Sequence[Stage], scalars: Mapping[str, Any]) -> None:
    for stage in stages:
        name = stage.rule.confidential_while if isinstance(stage.rule, Gate) else None
        if name is not None and torch.as_tensor(scalars.get(stage.tree_key(name), 0)).any():
            raise ValueError(
                f"{stage.title} holds a part of a private batch, which has only a part of the "
                "noise. Save after the batch's last step."
            )


def check_count(what: str, saved: Tensor) -> None:
    if not saved.is_meta and not (saved >= 0 and saved % 1 == 0):
        raise ValueError(
            f"{what} is {float(saved):g}, which is no count. The checkpoint is damaged."
        )


def check_shape(what: str, saved: Any, wanted: torch.Size) -> None:
    if not isinstance(saved, Tensor) or saved.shape != wanted:
        found = f"shape {tuple(saved.shape)}" if isinstance(saved, Tensor) else repr(saved)
        raise ValueError(
            f"{what} has {found}, where shape {tuple(wanted)} is needed. "
            "It belongs to another model, or to a chain with other arguments. Build those that "
            "saved it, or pass strict=False to keep what matches."
        )


def _key(path: Path) -> str:
    return "/".join(map(str, path))


def state_dict(tx: GradientTransformation, state: State) -> dict[str, Any]:
    """A copy of functional state that `torch.load(..., weights_only=True)` can read back.

    Args:
        tx: The transformation, whose stages the checkpoint names.
        state: Its state.

    Examples:
        >>> tx, params = fo.adam(), {"w": torch.zeros(2)}
        >>> checkpoint = fo.state_dict(tx, tx.init(params))
        >>> state = fo.load_state_dict(tx, checkpoint, params)
    """
    check_may_be_saved(stages_without_leaves(tx), state)
    flat = flatten(state)
    copies = {
        _key(path): leaf.detach().clone() if isinstance(leaf, Tensor) else leaf
        for path, leaf in zip(flat.numbered_paths, flat.values, strict=True)
    }
    return {"format_version": FORMAT_VERSION, "chain": signature(tx), "state": copies}


def load_state_dict(
    tx: GradientTransformation, checkpoint: Mapping[str, Any], params: Tree, strict: bool = True
) -> State:
    """The state that `fo.state_dict` saved, as a copy on the devices of `params`.

    A checkpoint of another chain, another model or a newer format raises `ValueError`.
    See `fo.state_dict` for an example.

    Args:
        tx: The transformation that saved the checkpoint.
        checkpoint: What `fo.state_dict` returned.
        params: The weights, which give the state's shapes, dtypes and devices.
        strict: False keeps what matches after a stage or a leaf was added, dropped or resized.
            The rest begins as in `tx.init`.
    """
    if not (isinstance(checkpoint, Mapping) and {"chain", "state"} <= checkpoint.keys()):
        raise ValueError(
            "This is not what fo.state_dict returns. "
            "An optimizer's checkpoint loads through fo.Optimizer.load_state_dict."
        )
    check_origin(checkpoint.get("format_version"), checkpoint["chain"], tx if strict else None)
    flat, named = flatten(tx.init(params)), leaves_of(params)
    keys, firsts = list(map(_key, flat.numbered_paths)), flat.values
    plan = make_plan(tx, named)
    saved = _in_own_formats(plan, checkpoint["state"])
    for key, first in zip(keys, firsts, strict=True) if plan.plain else ():
        if key in saved and isinstance(first, Tensor):
            saved[key] = in_format_of(saved[key], first)
    keys = saved_keys(named, flat.numbered_paths, saved)
    if not strict:
        saved = dict(zip(keys, firsts, strict=True)) | _matching(plan, saved, keys, firsts)
    with naming_changed_defaults(named):
        return flat.structure.unflatten(_copied(saved, keys, firsts))


def _copied(saved: Mapping[str, Any], keys: list[str], firsts: list[Any]) -> list[Any]:
    """The saved value of each key, in the form of its first value."""
    if saved.keys() != set(keys):
        missing = [key for key in keys if key not in saved]
        extra = sorted(saved.keys() - set(keys))
        raise ValueError(
            f"The checkpoint is of another model or chain: {difference(missing, extra, 'it')}. "
            "To keep what matches, pass strict=False."
        )
    leaves = [saved[key] for key in keys]
    for i, (key, first) in enumerate(zip(keys, firsts, strict=True)):
        if isinstance(first, Tensor):
            check_shape(f"The checkpoint's {key!r}", leaves[i], first.shape)
            if key == COUNT or (key.startswith("step/") and not first.is_floating_point()):
                check_count(f"The checkpoint's {key!r}", leaves[i])
            leaves[i] = torch.empty_like(first).copy_(leaves[i].detach())
    return leaves


def _by_leaf(saved: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    by_leaf: dict[str, dict[str, Any]] = {}  # a key and a name may both have slashes
    for key, value in saved.items():
        for cut in [i for i, character in enumerate(key) if character == "/"]:
            by_leaf.setdefault(key[cut + 1 :], {})[key[:cut]] = value
    return by_leaf


def _in_own_formats(plan: Plan, saved: Mapping[str, Any]) -> dict[str, Any]:
    by_leaf, saved = _by_leaf(saved), dict(saved)
    for i, name in enumerate(saved_names(plan.leaves, by_leaf)):
        own = by_leaf.get(name, {})
        for key in own:
            saved.pop(f"{key}/{name}", None)
        saved |= {f"{key}/{name}": value for key, value in plan.in_own_formats(i, own).items()}
    return saved


def _matching(
    plan: Plan, saved: Mapping[str, Any], keys: list[str], firsts: list[Any]
) -> dict[str, Any]:
    """The saved values that a changed chain or model can go on from."""
    of_leaves, kept, by_leaf, held = set[str](), dict[str, Any](), _by_leaf(saved), []
    for i, name in enumerate(saved_names(plan.leaves, by_leaf)):
        own = by_leaf.get(name, {})
        held.append({key: own[key] for key in matching_keys(plan, i, own)})
        kept |= {f"{key}/{name}": value for key, value in held[-1].items()}
        of_leaves |= {f"{key}/{name}" for key in plan.leaf_specs(i)}
    left_out = of_leaves | set(orphaned_tree_keys(plan, held))
    for key, first in zip(keys, firsts, strict=True):
        fits = getattr(saved.get(key), "shape", None) == getattr(first, "shape", None)
        if key in saved and key not in left_out and fits:
            kept[key] = saved[key]
    clocks = continued_clocks(plan, saved, by_leaf.values())
    return kept | {key: torch.tensor(count) for key, count in clocks.items()}
