"""Small leaves side by side in one buffer, where a launch for each would cost more than a copy."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.torch_private import copy_all, non_owning
from .._rule.numerics import working_dtype
from .blocks import ROW, Grads, Signature, positions_on
from .pieces import FILL, OWNER, START, PackedLeaves, Piece
from .strides import shaped_like, standalone


class Pack:
    """Small leaves in rows of 64 elements, each row owned by one leaf.

    State lives in the pack for good. Gradients and parameters are copied in and out at each step.
    """

    def __init__(
        self,
        signature: Signature,
        leaves: list[int],
        params: Sequence[Tensor],
        firsts: Mapping[int, int],
    ) -> None:
        """`firsts` are the positions at which the shards begin, if a stage draws."""
        leaves = sorted(leaves, key=lambda i: params[i].shape)  # Like shapes can be stacked.
        self.signature = signature
        self.leaves = leaves
        self._places = {leaf: place for place, leaf in enumerate(leaves)}
        sizes = [params[i].numel() for i in leaves]
        lengths = [-(-size // ROW) for size in sizes]
        self._starts = [ROW * row for row in itertools.accumulate(lengths, initial=0)]
        self._dtype = working_dtype(signature.dtype)
        owner = []  # For each row, its leaf.
        fill = []  # For each row, the number of its elements that are no padding.
        for leaf, size in zip(leaves, sizes, strict=True):
            for done in range(0, size, ROW):
                owner.append(leaf)
                fill.append(min(ROW, size - done))
        self._extra = {
            OWNER: torch.tensor(owner, dtype=torch.int64, device=signature.device),
            FILL: torch.tensor(fill, dtype=self._dtype, device=signature.device).view(-1, 1),
        }
        self._flattened = signature.draws
        self._takes_leaves = not signature.is_elementwise
        if signature.draws:
            spans = [(firsts[i], size) for i, size in zip(leaves, sizes, strict=True)]
            starts = [first + n for first, size in spans for n in range(0, size, ROW)]
            self._extra[START] = positions_on(starts, signature.device).view(-1, 1)
        # The number of partial sums of each leaf, and of each piece.
        self.runs = list(zip(leaves, lengths, strict=True))
        self.partials = [len(owner)] if owner else []
        self.release()

    def release(self) -> None:
        """Drop all memory until the next `bind`."""
        self._params: list[Tensor] = []
        self._grad = torch.empty(0)
        self._weights = torch.empty(0)
        self._piece = Piece(self._grad, self._weights, {})
        self._grad_views: list[Tensor] = []
        self._weight_views: list[Tensor] = []
        self.state: dict[str, Tensor] = {}

    def _buffer(self, dtype: torch.dtype, width: int = ROW) -> Tensor:
        return torch.zeros(
            self._starts[-1] // ROW, width, dtype=dtype, device=self.signature.device
        )

    def split(self, packed: Tensor, chosen: Sequence[int] | None = None) -> list[Tensor]:
        """In a tensor like the pack, the views of all leaves, or of those at some places."""
        # One `split_with_sizes` would scatter the state's Python objects over the heap, which
        # slows the check that each step makes of them.
        flat = packed.view(-1)
        views = []
        for place in range(len(self.leaves)) if chosen is None else chosen:
            start = self._starts[place]
            param = self._params[place]
            memory = flat[start : start + param.numel()]
            views.append(
                memory.view(param.shape) if self._flattened else shaped_like(memory, param)
            )
        return views

    def bind(
        self, params: Sequence[Tensor], state: Mapping[str, list[Tensor]]
    ) -> dict[str, list[Tensor]]:
        """Move state into new memory, so that whoever holds the old keeps it as it is."""
        self._params = [params[i] for i in self.leaves]
        self._grad = self._buffer(self._dtype)
        self._weights = self._buffer(self.signature.dtype)
        self._grad_views = self.split(self._grad)
        self._weight_views = self.split(self._weights)
        self.state = {}
        buffers = {}
        scales = self.signature.scales
        for key, tensors in state.items():
            self.state[key] = buffer = self._buffer(tensors[0].dtype, 1 if key in scales else ROW)
            if key in scales:
                runs = buffer.view(-1).split_with_sizes([rows for _, rows in self.runs])
                views = [run.view(like.shape) for run, like in zip(runs, tensors, strict=True)]
            else:
                views = self.split(buffer)
            buffers[key] = list(map(standalone, views))
            copy_all(buffers[key], tensors)
        return buffers

    def disown_state(self) -> None:
        """From here on, only the tensors that `bind` has returned keep the state alive."""
        self.state = {key: non_owning(buffer) for key, buffer in self.state.items()}
        self._piece = Piece(self._grad, self._weights, {**self.state, **self._extra})

    def load(self, grads: Grads, complete: bool) -> None:
        """Copy in the gradients and the weights. A missing gradient becomes zeros."""
        given: list[Any] = list(map(grads.__getitem__, self.leaves))
        if complete:
            copy_all(self._grad_views, given)
        else:
            self._grad.zero_()
            copy_present(self._grad_views, given)
        copy_all(self._weight_views, self._params)

    def state_of(self, leaf: int, key: str) -> Tensor:
        return self.split(self.state[key], [self._places[leaf]])[0]

    def weights(self) -> list[Tensor]:
        return [self._weights]

    def store_params(self, stepped: Sequence[bool] | None) -> None:
        if stepped is None:
            copy_all(self._params, self._weight_views)
        else:
            pairs = zip(self.leaves, self._weight_views, strict=True)
            copy_present(self._params, [view if stepped[i] else None for i, view in pairs])

    def pieces(
        self, grads: Grads, stepped: Sequence[bool] | None, anew: bool
    ) -> list[Piece | None]:
        """`anew` packs `grads` in new memory, because the loaded gradients may still be needed."""
        piece = self._piece
        if anew:
            piece = piece._replace(grad=self._buffer(self._dtype))
            copy_present(self.split(piece.grad), [grads[i] for i in self.leaves])
        if self._takes_leaves:
            chosen = [n for n, i in enumerate(self.leaves) if stepped is None or stepped[i]]
            leaves = [self.leaves[n] for n in chosen]
            rows = [self._starts[n] // ROW for n in chosen]
            split = functools.partial(self.split, chosen=chosen)
            piece = piece._replace(packed=PackedLeaves(leaves, split, rows))
        return [piece] if self.partials else []

    def unpack(self, updates: Sequence[Tensor]) -> list[Tensor]:
        return self.split(updates[0] if updates else self._grad)


def copy_present(targets: Sequence[Tensor], sources: Sequence[Any]) -> None:
    present = [source is not None for source in sources]
    copy_all(list(itertools.compress(targets, present)), list(itertools.compress(sources, present)))
