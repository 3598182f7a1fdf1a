"""Getting the gradients of one step ready for the kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._plan.stage import Stage
from .._step.sparse import SparseRows, has_sparse, split_sparse
from .._trees.leaves import check_tensor
from .._trees.pairs import as_pairs
from .._trees.shards import local
from .blocks import Grads
from .layout import Layout
from .memory import in_memory
from .presence import Presence
from .sparse_step import SparseStep
from .storage import Storage
from .strides import require_memory

# Steps in the backward pass go through many presences in turn, and a mixture of experts has a new
# one at each step. Together they may have flags for so many leaves.
_MOST_FLAGS = 1 << 16
_MOST_PRESENCES = 256


class Loaded(NamedTuple):
    """The gradients of a step. Those of small leaves have been copied into their packs."""

    grads: Grads  # They are dense, real, and this rank's shards.
    sparse: SparseStep | None  # The gradients that stay sparse.
    presence: Presence


def load_gradients(
    layout: Layout,
    storage: Storage,
    params: Sequence[Tensor],
    given: Grads,
    stages: Sequence[Stage],
    only: Sequence[bool] | None,
) -> Loaded:
    """`only` flags the trained leaves that this call takes, if other calls take the rest."""
    plan = layout.plan
    rows: dict[int, SparseRows] = {}
    if only is not None:
        given = [grad if is_taken else None for grad, is_taken in zip(given, only, strict=True)]
    grads: list[Any] = list(map(as_pairs, given)) if plan.complex_leaves else list(given)
    # One loop serves the usual step, in which all gradients are there and dense.
    present = [grad is not None and not grad.is_sparse for grad in grads]
    if present != storage.trainable and has_sparse(grads):
        grads, rows = split_sparse(plan, stages, grads)  # type: ignore[assignment]
        present = [grad is not None for grad in grads]
    if storage.has_dtensors:
        grads = [g if g is None else local(g, params[i]) for i, g in enumerate(grads)]
    key = bytes(present), only and bytes(only), *rows
    presence = storage.presences.get(key)
    if presence is None:
        if len(storage.presences) >= min(_MOST_PRESENCES, _MOST_FLAGS // len(present) + 1):
            # Evict the newest, so that a repeating sequence longer than the cache mostly hits.
            storage.presences.popitem()
        presence = storage.presences[key] = Presence(layout, storage.trainable, present, only, rows)
    for i in presence.zeroed:
        grads[i] = torch.zeros_like(storage.shards[i])
    large = list(map(grads.__getitem__, presence.large))
    if not presence.has_same_forms(*large) or storage.written.holds_any(large):
        for i in presence.large:
            grads[i] = _readable(grads[i], plan.leaves.names[i], storage.shards[i], storage)
        presence.adopt_forms([grads[i] for i in presence.large])
    try:
        for pack in presence.packs:
            pack.load(grads, presence.complete)
    except RuntimeError:
        # Checking a thousand small gradients costs more than copying them, so only a failure does.
        for name, grad in zip(plan.leaves.names, grads, strict=True):
            if grad is not None:
                check_tensor(name, grad, "grads")
        raise
    return Loaded(grads, SparseStep(layout, storage.shards, rows) if rows else None, presence)


def _readable(grad: Tensor, name: str, param: Tensor, storage: Storage) -> Tensor:
    """A large leaf's gradient, in memory that a kernel can read and does not write to."""
    check_tensor(name, grad, "grads")
    if grad.shape != param.shape:  # A kernel would read past its end.
        raise ValueError(
            f"The gradient of {name!r} has shape {tuple(grad.shape)}, "
            "which is not the parameter's. Clear it after resizing a parameter."
        )
    grad = in_memory(grad.detach() if grad.requires_grad else grad)
    if type(grad) is Tensor:
        require_memory(grad, f"the gradient of {name!r}")
    return grad.clone() if grad in storage.written else grad
