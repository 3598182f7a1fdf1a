"""Where leaves live during a step: small ones side by side in a pack, large ones where they are."""

import functools
import itertools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._compat.torch_private import copy_all, non_owning
from .._precision.int8_blocks import BLOCK
from .._precision.random_bits import as_int32
from .._rule.numerics import working_dtype
from .._tracing.formula import Way
from .._trees.shards import Sharding
from .copying import Gatherer, Mirror
from .kernel import FILL, OWNER, START, KernelStage, PackedLeaves, Piece
from .strides import is_dense, memory_order, shaped_like, standalone

ROW = BLOCK  # So a row of a pack has one scale for each int8 state.
SLICE_UNIT = 1024
Grads: TypeAlias = Sequence[Tensor | None]


def is_cpu(device: torch.device) -> bool:
    """Whether a device takes the CPU's path. Tests send a CPU down the other, too."""
    return device.type == "cpu"


class Signature(NamedTuple):
    """What the leaves of one block have in common."""

    positions: tuple[int, ...]  # Those of the stages that the leaves pass through.
    stages: tuple[KernelStage, ...]
    state: tuple[tuple[str, torch.dtype], ...]  # The key of each state or scratch tensor.
    packable: bool
    dtype: torch.dtype
    device: torch.device
    sharding: Sharding | None

    @property
    def on_cpu(self) -> bool:
        return is_cpu(self.device)

    @property
    def is_elementwise(self) -> bool:
        return all(stage.formula.is_elementwise for stage in self.stages)

    @property
    def in_order(self) -> bool:
        return any(stage.formula.way is Way.IN_ORDER for stage in self.stages)

    @property
    def draws(self) -> bool:
        """Whether an element's position matters, so that pieces must keep the flattened order."""
        return any(stage.draws for stage in self.stages)

    @property
    def goes_by_shape(self) -> bool:
        """Whether leaves of one shape should be neighbours, to be stacked or dealt out evenly."""
        return any(stage.needs_gather or stage.formula.is_stacked for stage in self.stages)

    @property
    def scales(self) -> set[str]:
        """The keys of the state that has one value a row."""
        return {key for stage in self.stages for key in stage.scales}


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
        # `Gatherer` copies a run of leaves of one shape in one call.
        leaves = sorted(leaves, key=lambda i: params[i].shape)
        self.signature, self.leaves = signature, leaves
        self._places = {leaf: place for place, leaf in enumerate(leaves)}
        sizes = [params[i].numel() for i in leaves]
        lengths = [-(-size // ROW) for size in sizes]
        self._starts = [ROW * row for row in itertools.accumulate(lengths, initial=0)]
        self._dtype = working_dtype(signature.dtype)
        owner = [i for i, length in zip(leaves, lengths, strict=True) for _ in range(length)]
        fill = [[min(ROW, size - done)] for size in sizes for done in range(0, size, ROW)]
        self._extra = {
            OWNER: torch.tensor(owner, dtype=torch.int64, device=signature.device),
            FILL: torch.tensor(fill, dtype=self._dtype, device=signature.device).view(-1, 1),
        }
        self._flattened, self._takes_leaves = signature.draws, not signature.is_elementwise
        if signature.draws:
            spans = [(firsts[i], size) for i, size in zip(leaves, sizes, strict=True)]
            starts = [first + n for first, size in spans for n in range(0, size, ROW)]
            self._extra[START] = _positions(starts, signature.device).view(-1, 1)
        # The number of partial sums of each leaf, and of each piece.
        self.runs = list(zip(leaves, lengths, strict=True))
        self.partials = [len(owner)] if owner else []
        self.release()

    def release(self) -> None:
        """Drop all memory until the next `bind`."""
        self._params: list[Tensor] = []
        self._grad = self._weights = torch.empty(0)
        self._piece = Piece(self._grad, self._weights, {})
        self._grad_views: list[Tensor] = []
        self._gatherer, self._mirror = Gatherer([], False), Mirror([], [], False)
        self.state: dict[str, Tensor] = {}

    def _buffer(self, dtype: torch.dtype, width: int = ROW) -> Tensor:
        return torch.zeros(
            self._starts[-1] // ROW, width, dtype=dtype, device=self.signature.device
        )

    def split(self, packed: Tensor, chosen: Sequence[int] | None = None) -> list[Tensor]:
        """In a tensor like the pack, the views of all leaves, or of those at some places."""
        # One `split_with_sizes` would scatter the state's Python objects over the heap, which
        # slows the check that each step makes of them.
        flat, views = packed.view(-1), []
        for place in range(len(self.leaves)) if chosen is None else chosen:
            start, param = self._starts[place], self._params[place]
            own = flat[start : start + param.numel()]
            views.append(own.view(param.shape) if self._flattened else shaped_like(own, param))
        return views

    def bind(
        self, params: Sequence[Tensor], state: Mapping[str, list[Tensor]]
    ) -> dict[str, list[Tensor]]:
        """Move state into new memory, so that whoever holds the old keeps it as it is."""
        self._params = [params[i] for i in self.leaves]
        self._grad, self._weights = self._buffer(self._dtype), self._buffer(self.signature.dtype)
        self._grad_views = self.split(self._grad)
        self._gatherer = Gatherer(self._grad_views, self.signature.on_cpu)
        self._mirror = Mirror(self._params, self.split(self._weights), self.signature.on_cpu)
        self.state, buffers, scales = {}, {}, self.signature.scales
        for key, tensors in state.items():
            self.state[key] = buffer = self._buffer(tensors[0].dtype, 1 if key in scales else ROW)
            if key in scales:
                own = buffer.view(-1).split_with_sizes([rows for _, rows in self.runs])
                views = [view.view(like.shape) for view, like in zip(own, tensors, strict=True)]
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
            self._gatherer.load(given)
        else:
            self._grad.zero_()
            _copy_present(self._grad_views, given)
        self._mirror.load()

    def state_of(self, leaf: int, key: str) -> Tensor:
        return self.split(self.state[key], [self._places[leaf]])[0]

    def weights(self) -> list[Tensor]:
        return [self._weights]

    def store_params(self, stepped: Sequence[bool] | None) -> None:
        self._mirror.store(None if stepped is None else [stepped[i] for i in self.leaves])

    def pieces(
        self, grads: Grads, stepped: Sequence[bool] | None, anew: bool
    ) -> list[Piece | None]:
        """`anew` packs `grads` in new memory, because the loaded gradients may still be needed."""
        piece = self._piece
        if anew:
            piece = piece._replace(grad=self._buffer(self._dtype))
            _copy_present(self.split(piece.grad), [grads[i] for i in self.leaves])
        if self._takes_leaves:
            chosen = [n for n, i in enumerate(self.leaves) if stepped is None or stepped[i]]
            leaves = [self.leaves[n] for n in chosen]
            rows = [self._starts[n] // ROW for n in chosen]
            split = functools.partial(self.split, chosen=chosen)
            piece = piece._replace(packed=PackedLeaves(leaves, split, rows))
        return [piece] if self.partials else []

    def unpack(self, updates: Sequence[Tensor]) -> list[Tensor]:
        return self.split(updates[0] if updates else self._grad)


def _positions(numbers: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(list(map(as_int32, numbers)), dtype=torch.int32, device=device)


_shared_starts = weakref.WeakValueDictionary[tuple[int, int, torch.device], Tensor]()


def _row_starts(first: int, rows: int, device: torch.device) -> Tensor:
    """A column with the position of each row. All leaves that are sliced alike share it."""
    starts = _shared_starts.get((first, rows, device))
    if starts is None:
        numbers = torch.arange(first, first + rows * ROW, ROW, device=device)
        starts = _shared_starts[first, rows, device] = numbers.to(torch.int32).view(-1, 1)
    return starts


def _copy_present(targets: Sequence[Tensor], sources: Sequence[Any]) -> None:
    present = [source is not None for source in sources]
    copy_all(*[list(itertools.compress(side, present)) for side in (targets, sources)])


class Slicing(NamedTuple):
    """How a leaf under elementwise stages is divided into pieces."""

    size: int  # The most elements in one piece.
    width: int | None  # Of their rows. With 1 they are flat, and with `None` of any shape.
    side_by_side: bool  # Whether a piece's row in the table is its place in the bundle.

    @property
    def sums_by_row(self) -> bool:
        return self.width not in (None, 1, ROW)


class Single:
    """One leaf, worked on where it lies: in slices if its stages are elementwise, or else whole."""

    def __init__(
        self, signature: Signature, leaf: int, param: Tensor, slicing: Slicing | None, first: int
    ) -> None:
        self.signature, self.leaves, self.slicing, self.place = signature, [leaf], slicing, 0
        self._order = None if param.is_contiguous() else memory_order(param)
        size, width = param.numel(), 1 if slicing is None else slicing.width or 1
        slices = 1 if slicing is None else math.ceil(size / slicing.size)
        most = max(SLICE_UNIT * math.ceil(size / max(slices, 1) / SLICE_UNIT), 1)
        self._sizes = (
            [size] if slicing is None else [min(most, size - n) for n in range(0, size, most)]
        )
        if size % width and self._sizes[-1] > width:  # What fills no row is a flat piece.
            self._sizes[-1:] = [self._sizes[-1] - size % width, size % width]
        starts = list(itertools.accumulate(self._sizes, initial=first))[:-1]
        self._starts = [
            _row_starts(start, n // ROW, signature.device)
            if width == ROW and n >= ROW
            else _positions([start], signature.device)
            for start, n in zip(starts, self._sizes, strict=True)
            if signature.draws
        ]
        self._as_it_is = slicing is not None and not (slicing.width or self._order or slices > 1)
        self.partials = [n // width if slicing and slicing.sums_by_row else 1 for n in self._sizes]
        self.runs = [(leaf, sum(self.partials))]
        self.release()

    def release(self) -> None:
        self._param = torch.empty(0)
        self._pieces: list[tuple[Tensor, dict[str, Tensor], int]] = []
        self.state: dict[str, Tensor] = {}

    def _sliced(self, tensor: Tensor) -> Sequence[Tensor]:
        if self.slicing is None or not self._sizes:
            return [tensor] * len(self._sizes)
        if self._as_it_is:
            return [tensor if tensor.is_contiguous() else tensor.contiguous()]
        tensor = tensor if self._order is None else tensor.permute(self._order)
        flat = (tensor if tensor.is_contiguous() else tensor.contiguous()).view(-1)
        slices = flat.split_with_sizes(self._sizes) if self._sizes[1:] else [flat]
        width = self.slicing.width
        if width is None:
            return slices
        return [
            each if width == 1 or len(each) < width else each.view(-1, width) for each in slices
        ]

    def _sliced_scales(self, scales: Tensor) -> Sequence[Tensor]:
        if self.slicing is None:
            return [scales]
        return scales.view(-1, 1).split_with_sizes([-(-size // ROW) for size in self._sizes])

    def _fits(self, tensor: Tensor) -> bool:
        if tensor.shape != self._param.shape or not is_dense(self._param):
            return is_dense(tensor)
        return (tensor if self._order is None else tensor.permute(self._order)).is_contiguous()

    def bind(
        self, params: Sequence[Tensor], state: Mapping[str, list[Tensor]]
    ) -> dict[str, list[Tensor]]:
        """Adopt state where it lies, unless its strides differ from the parameter's."""
        self._param = param = params[self.leaves[0]]
        buffers = {}
        for key, (tensor,) in state.items():
            if key in self.signature.scales:
                tensor = tensor.contiguous()
            elif not self._fits(tensor):
                like = param if tensor.shape == param.shape else tensor.contiguous()
                tensor = torch.empty_like(like, dtype=tensor.dtype).copy_(tensor)
            buffers[key] = [tensor]
        self.state = {key: tensor for key, (tensor,) in buffers.items()}
        return buffers

    def disown_state(self) -> None:
        self.state = {key: non_owning(tensor) for key, tensor in self.state.items()}
        scales = self.signature.scales
        sliced = {
            key: self._sliced_scales(tensor) if key in scales else self._sliced(tensor)
            for key, tensor in self.state.items()
        }
        sliced |= {START: self._starts} if self._starts else {}
        by_place = self.slicing is not None and self.slicing.side_by_side
        self._pieces = [
            (
                piece,
                {key: own[i] for key, own in sliced.items()},
                self.place + i if by_place else self.leaves[0],
            )
            for i, piece in enumerate(self._sliced(self._param))
        ]

    def state_of(self, leaf: int, key: str) -> Tensor:
        return self.state[key]

    def weights(self) -> list[Tensor]:
        return [param for param, _, _ in self._pieces]

    def pieces(
        self, grads: Grads, stepped: Sequence[bool] | None, anew: bool
    ) -> list[Piece | None]:
        grad = grads[self.leaves[0]]
        if grad is None:
            return [None] * len(self._pieces)
        if self._as_it_is and self._pieces:
            return [Piece(grad.contiguous(), *self._pieces[0])]
        return [Piece(g, *rest) for g, rest in zip(self._sliced(grad), self._pieces, strict=True)]

    def unpack(self, updates: Sequence[Tensor]) -> list[Tensor]:
        if not updates:
            return [torch.zeros_like(self._param, dtype=working_dtype(self.signature.dtype))]
        if self.slicing is None or self._as_it_is:
            return [updates[0]]
        return [shaped_like(torch.cat([update.view(-1) for update in updates]), self._param)]


Block: TypeAlias = Pack | Single
