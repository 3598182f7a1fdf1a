"""Getting the gradients of one step ready for the kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._plan.stage import Stage
from .._step.sparse import SparseRows, has_sparse, split_sparse
from .._trees.leaves import check_tensor
from .._trees.pairs import as_pairs
from .._trees.shards import local
from .blocks import Grads, Pack
from .layout import Layout
from .sparse_step import SparseStep
from .storage import Storage, in_memory


class Loaded(NamedTuple):
    """The gradients of a step, of which the packs hold theirs already. Flags are by leaf."""

    grads: Grads  # They are dense, real, and this rank's shards.
    sparse: SparseStep | None  # It has those that stay sparse.
    only: Sequence[bool] | None
    present: list[bool]
    stepped: Sequence[bool]  # Some rules also step a leaf without a gradient.
    complete: bool  # Whether every trained leaf has a dense gradient.
    packs: Sequence[Pack]  # Those that take part.
    one_graph: bool  # Whether all pieces are there, as the step needs to run as one graph.


def load_gradients(
    layout: Layout,
    storage: Storage,
    params: Sequence[Tensor],
    grads: Grads,
    stages: Sequence[Stage],
    only: Sequence[bool] | None,
) -> Loaded:
    """`only` flags the trained leaves that this call takes, if other calls take the rest."""
    plan, rows = layout.plan, dict[int, SparseRows]()
    if only is not None:
        grads = [grad if own else None for grad, own in zip(grads, only, strict=True)]
    grads = list(map(as_pairs, grads)) if plan.complex_leaves else list(grads)
    # One loop serves the usual step, in which all gradients are there and dense.
    present = [grad is not None and not grad.is_sparse for grad in grads]
    if present != storage.trainable and has_sparse(grads):
        grads, rows = split_sparse(plan, stages, grads)  # type: ignore[assignment]
        present = [grad is not None for grad in grads]
    if storage.has_dtensors:
        grads = [g if g is None else local(g, params[i]) for i, g in enumerate(grads)]
    complete, taken = present == storage.trainable, storage.trainable if only is None else only
    for i in layout.singles:
        if (grad := grads[i]) is not None:
            grads[i] = _readable(grad, plan.leaves.names[i], storage.shards[i], storage)
    # In one graph, a leaf without a gradient runs on zeros. A hook on whole leaves might refuse.
    one_graph = layout.fits_one_graph and not rows and (complete or layout.is_elementwise)
    if not complete and (one_graph or plan.runs_without_grads):
        # A pack zeroes its own rows, but plain functions go by this list.
        for i in range(len(grads)) if plan.plain else layout.singles:
            if grads[i] is None and i not in rows and (taken[i] or one_graph):
                grads[i] = torch.zeros_like(storage.shards[i])
    packs = layout.packs
    if only is not None and not one_graph:
        packs = [pack for pack in packs if any(only[i] for i in pack.leaves)]
    try:
        for pack in packs:
            pack.load(grads, complete)
    except RuntimeError:
        # Checking a thousand small gradients costs more than copying them, so it waits.
        for name, grad in zip(plan.leaves.names, grads, strict=True):
            if grad is not None:
                check_tensor(name, grad, "grads")
        raise
    sparse = SparseStep(layout, storage.shards, rows) if rows else None
    stepped = taken if plan.runs_without_grads else present
    return Loaded(grads, sparse, only, present, stepped, complete, packs, one_graph)


def _readable(grad: Tensor, name: str, param: Tensor, storage: Storage) -> Tensor:
    """A large leaf's gradient, in memory that a kernel can read and does not write to."""
    check_tensor(name, grad, "grads")
    if grad.shape != param.shape:  # A kernel would read past its end.
        raise ValueError(
            f"The gradient of {name!r} has shape {tuple(grad.shape)}, "
            "which is not the parameter's. Clear it after resizing a parameter."
        )
    grad = in_memory(grad.detach() if grad.requires_grad else grad)
    return grad.clone() if grad in storage.written else grad
