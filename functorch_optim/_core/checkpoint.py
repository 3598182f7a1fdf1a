"""Checkpoints of functional state, and the checks that all checkpoints share."""

from collections.abc import Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from .chain import signature
from .state import State
from .transformation import GradientTransformation
from .trees import Tree, difference

FORMAT_VERSION = 1


def check_origin(version: Any, saved_chain: Any, chain: str) -> None:
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format version {version!r}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade functorch_optim."
        )
    if saved_chain != chain:
        raise ValueError(
            f"The checkpoint is of another chain: [{saved_chain}], not [{chain}]. "
            "Build the chain that saved it."
        )


def check_shape(what: str, saved: Any, wanted: Tensor) -> None:
    if not isinstance(saved, Tensor) or saved.shape != wanted.shape:
        found = f"shape {tuple(saved.shape)}" if isinstance(saved, Tensor) else repr(saved)
        raise ValueError(
            f"{what} has {found}, where shape {tuple(wanted.shape)} is needed. "
            "It belongs to another model."
        )


def _flatten(state: State) -> tuple[list[str], list[Any], Any]:
    paths, leaves, spec = optree.tree_flatten_with_path(state)
    return ["/".join(map(str, path)) for path in paths], leaves, spec


def state_dict(tx: GradientTransformation, state: State) -> dict[str, Any]:
    """A copy of functional state that `torch.load(..., weights_only=True)` can read back.

    Examples:
        >>> tx, params = fo.adam(), {"w": torch.zeros(2)}
        >>> checkpoint = fo.state_dict(tx, tx.init(params))
        >>> state = fo.load_state_dict(tx, checkpoint, params)
    """
    keys, leaves, _ = _flatten(state)
    copies = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    flat = dict(zip(keys, copies, strict=True))
    return {"format_version": FORMAT_VERSION, "chain": signature(tx), "state": flat}


def load_state_dict(
    tx: GradientTransformation, checkpoint: Mapping[str, Any], params: Tree
) -> State:
    """The state that `fo.state_dict` saved, as a copy on the devices of `params`.

    A checkpoint of another chain, another model or a newer format raises `ValueError`.
    See `fo.state_dict` for an example.
    """
    if not (isinstance(checkpoint, Mapping) and {"chain", "state"} <= checkpoint.keys()):
        raise ValueError(
            "This is not what fo.state_dict returns. "
            "An optimizer's checkpoint loads through fo.Optimizer.load_state_dict."
        )
    check_origin(checkpoint.get("format_version"), checkpoint["chain"], signature(tx))
    keys, firsts, spec = _flatten(tx.init(params))
    saved = checkpoint["state"]
    if saved.keys() != set(keys):
        missing, extra = [k for k in keys if k not in saved], sorted(saved.keys() - set(keys))
        raise ValueError(
            f"The checkpoint is of another model or chain: {difference(missing, extra, 'it')}."
        )
    leaves = [saved[key] for key in keys]
    for i, (key, first) in enumerate(zip(keys, firsts, strict=True)):
        if isinstance(first, Tensor):
            check_shape(f"The checkpoint's {key!r}", leaves[i], first)
            leaves[i] = torch.empty_like(first).copy_(leaves[i].detach())
    return optree.tree_unflatten(spec, leaves)
