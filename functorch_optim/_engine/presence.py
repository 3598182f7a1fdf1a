"""What one step prepares for all later steps in which the same leaves have gradients."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._compat.devices import as_device_tensor
from .._compat.torch_private import form_check
from .blocks import Grads
from .bundles import Bundle
from .layout import Layout
from .pieces import TARGET, Piece

Place: TypeAlias = tuple[Any, ...]  # The fields of a `Piece` after its gradient.
Places: TypeAlias = Mapping[Bundle, Sequence[Place | None]]  # `None` is a piece that is left out.


class Presence:
    """Which leaves have a gradient, and all that follows from that. It keeps no gradient.

    The flags are by leaf. The pieces and the calls also rest on the forms of the large gradients.
    """

    def __init__(
        self,
        layout: Layout,
        trainable: list[bool],
        present: list[bool],
        only: Sequence[bool] | None,
        sparse: Collection[int],
    ) -> None:
        """`only` flags the leaves that this call takes, if other calls take the rest."""
        plan = layout.plan
        taken = trainable if only is None else only
        self._layout = layout
        self.complete = present == trainable
        self.stepped = taken if plan.runs_without_grads else present
        self.zeroed: list[int] = []
        if not self.complete and plan.runs_without_grads:
            # A pack zeroes its rows by itself, but plain functions need a tensor for each leaf.
            leaves = range(len(present)) if plan.plain else layout.singles
            lacking = [i for i in leaves if not present[i] and i not in sparse]
            self.zeroed = [i for i in lacking if taken[i]]
        zeroed = set(self.zeroed)
        self.large = [i for i in layout.singles if present[i] or i in zeroed]
        self.packs = layout.packs  # Those that take part.
        if only is not None:
            self.packs = [pack for pack in layout.packs if any(only[i] for i in pack.leaves)]

        def uploaded(flags: Sequence[bool]) -> Tensor:
            return as_device_tensor(flags, plan.device, torch.bool)

        # These are the flags of `StepInputs`. A compiled kernel always selects on the first, so a
        # missing gradient compiles nothing new.
        self.has_grad: Tensor | None = None
        self.only: Tensor | None = None
        self.is_dense: Tensor | None = None
        if layout.compiled or not self.complete:
            self.has_grad = uploaded([present[i] or i in sparse for i in range(len(present))])
        if only is not None and plan.runs_without_grads:
            self.only = uploaded(only)
        if sparse:
            self.is_dense = uploaded([i not in sparse for i in range(len(present))])

        self.has_same_forms: Callable[..., bool] = lambda *large: False
        # These calls are ready but for the table and the gradients. Their callers choose the keys.
        self.prepared: dict[Hashable, Any] = {}
        self._places: dict[bool, Places] = {}
        self._slicers: dict[Bundle, Callable[[Grads], Sequence[Tensor]]] = {}

    def adopt_forms(self, large: Sequence[Tensor]) -> None:
        """Forget what was prepared, unless it was for gradients of these forms."""
        if not self.has_same_forms(*large):
            self.has_same_forms = lambda *large: False  # An interrupt may hit the next line.
            self.prepared = {}
            self._places = {}
            self._slicers = {}
            self.has_same_forms = form_check(large)

    def sliced(
        self, grads: Grads, saved: Mapping[Tensor, Tensor] | None
    ) -> tuple[Places, dict[Bundle, Sequence[Tensor]]]:
        """Each bundle's pieces, and the gradients of those that are not left out.

        With `saved`, large leaves still hold SAM's offset, and are to be stepped from those copies.
        """
        places = self._places.get(saved is None)
        if places is not None:
            return places, {bundle: slicer(grads) for bundle, slicer in self._slicers.items()}
        new_places: dict[Bundle, Sequence[Place | None]] = {}
        slices: dict[Bundle, Sequence[Tensor]] = {}
        for bundle in self._layout.bundles:
            pieces = self._pieces(bundle, grads)
            present = list(filter(None, pieces))
            self._slicers[bundle] = self._slicer(bundle, grads, present)
            slices[bundle] = [piece.grad for piece in present]
            if saved is not None and not bundle.packed and bundle in self._layout.perturbed():
                pieces = [_from_copy(piece, saved) for piece in present]
            new_places[bundle] = [None if piece is None else piece[1:] for piece in pieces]
        self._places[saved is None] = new_places
        return new_places, slices

    def _pieces(self, bundle: Bundle, grads: Grads) -> list[Piece | None]:
        pieces = bundle.pieces(grads, None if self.complete else self.stepped)
        if not bundle.packed:
            return pieces
        pairs = zip([pack for pack in bundle.blocks if pack.partials], pieces, strict=True)
        return [piece if pack in self.packs else None for pack, piece in pairs]

    def _slicer(
        self, bundle: Bundle, grads: Grads, pieces: list[Piece]
    ) -> Callable[[Grads], Sequence[Tensor]]:
        """A function that slices other gradients as these pieces have them."""
        slices = [piece.grad for piece in pieces]
        if bundle.packed:
            return lambda grads: slices
        leaves = [leaf for leaf in bundle.leaves if grads[leaf] is not None]
        whole: list[Any] = [grads[leaf] for leaf in leaves]
        if len(whole) != len(slices) or not all(map(_is_reshaped, whole, slices)):
            return functools.partial(_slices, bundle)
        if [x.shape for x in slices] == [x.shape for x in whole]:
            return lambda grads: list(map(grads.__getitem__, leaves))  # type: ignore[arg-type]
        like = [piece.param for piece in pieces]  # `view` takes four times as long to read a shape.
        return lambda grads: list(map(Tensor.view_as, map(grads.__getitem__, leaves), like))  # type: ignore[arg-type]


def _from_copy(piece: Piece, saved: Mapping[Tensor, Tensor]) -> Piece:
    """The kernel reads SAM's copy of the weights, and writes the parameter."""
    state = {**piece.state, TARGET: piece.param}
    return Piece(piece.grad, saved[piece.param], state, piece.row)


def _slices(bundle: Bundle, grads: Grads) -> list[Tensor]:
    return [piece.grad for piece in filter(None, bundle.pieces(grads, None))]


def _is_reshaped(grad: Tensor, piece: Tensor) -> bool:
    """Whether the piece has all of the gradient's elements in their order, in the same memory."""
    if piece is grad:
        return True
    is_view = piece.untyped_storage() is grad.untyped_storage() and piece.numel() == grad.numel()
    return is_view and grad.is_contiguous() and piece.is_contiguous()
