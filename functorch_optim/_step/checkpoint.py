"""Checkpoints of functional state, and the checks that all checkpoints share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._compat.old_names import old_signatures
from .._plan.builder import stages_without_leaves
from .._rule.transformation import GradientTransformation, State
from .._trees.leaves import leaves_of
from .._trees.messages import difference
from .._trees.structure import Path, Tree, flatten

FORMAT_VERSION = 1


def signature(tx: GradientTransformation) -> str:
    """The stages in order, by which a checkpoint recognises its chain."""
    return " > ".join(stage.title + stage.suffix for stage in stages_without_leaves(tx))


def check_origin(version: Any, saved_chain: Any, chain: str) -> None:
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format version {version!r}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade functorch_optim."
        )
    if saved_chain != chain and saved_chain not in old_signatures(chain):
        raise ValueError(
            f"The checkpoint is of another chain: [{saved_chain}], not [{chain}]. "
            "Build the chain that saved it."
        )


def check_shape(what: str, saved: Any, wanted: torch.Size) -> None:
    if not isinstance(saved, Tensor) or saved.shape != wanted:
        found = f"shape {tuple(saved.shape)}" if isinstance(saved, Tensor) else repr(saved)
        raise ValueError(
            f"{what} has {found}, where shape {tuple(wanted)} is needed. "
            "It belongs to another model."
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
    flat = flatten(state)
    copies = {
        _key(path): leaf.detach().clone() if isinstance(leaf, Tensor) else leaf
        for path, leaf in zip(flat.numbered_paths, flat.values, strict=True)
    }
    return {"format_version": FORMAT_VERSION, "chain": signature(tx), "state": copies}


def load_state_dict(
    tx: GradientTransformation, checkpoint: Mapping[str, Any], params: Tree
) -> State:
    """The state that `fo.state_dict` saved, as a copy on the devices of `params`.

    A checkpoint of another chain, another model or a newer format raises `ValueError`.
    See `fo.state_dict` for an example.

    Args:
        tx: The transformation that saved the checkpoint.
        checkpoint: What `fo.state_dict` returned.
        params: The weights, which give the state's shapes, dtypes and devices.
    """
    if not (isinstance(checkpoint, Mapping) and {"chain", "state"} <= checkpoint.keys()):
        raise ValueError(
            "This is not what fo.state_dict returns. "
            "An optimizer's checkpoint loads through fo.Optimizer.load_state_dict."
        )
    check_origin(checkpoint.get("format_version"), checkpoint["chain"], signature(tx))
    saved, flat, named = checkpoint["state"], flatten(tx.init(params)), leaves_of(params)
    keys, firsts = list(map(_key, flat.numbered_paths)), flat.values
    if named.numbered and saved.keys() != set(keys):  # saved with namedtuples' fields by position
        numbers = dict(zip(named.names, named.numbered, strict=True))
        old = [_key((*p[:-1], *[numbers.get(n, n) for n in p[-1:]])) for p in flat.numbered_paths]
        keys = old if saved.keys() == set(old) else keys
    if saved.keys() != set(keys):
        missing, extra = [k for k in keys if k not in saved], sorted(saved.keys() - set(keys))
        raise ValueError(
            f"The checkpoint is of another model or chain: {difference(missing, extra, 'it')}."
        )
    leaves = [saved[key] for key in keys]
    for i, (key, first) in enumerate(zip(keys, firsts, strict=True)):
        if isinstance(first, Tensor):
            check_shape(f"The checkpoint's {key!r}", leaves[i], first.shape)
            leaves[i] = torch.empty_like(first).copy_(leaves[i].detach())
    return flat.structure.unflatten(leaves)
