"""Bundles: the blocks that one kernel takes together."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from .._rule.numerics import working_dtype
from .blocks import ROW, Grads
from .distributed.owners import Deal
from .packs import Pack
from .pieces import Piece
from .singles import Single

Block: TypeAlias = Pack | Single


class Bundle:
    """The packs of one signature, or those of its other leaves that can share a call.

    Its pieces keep their places from step to step.
    """

    def __init__(
        self,
        blocks: list[Block],
        batch_size: int,
        side_by_side: int,
        is_plain: bool,
        is_flat: bool,
        deal: Deal | None,
    ) -> None:
        """
        Args:
            blocks: They are all packs, or all sliced alike.
            batch_size: How many elements an uncompiled call may take.
            side_by_side: How many pieces a compiled call takes, if the table has a row for each.
            is_plain: Whether no parameter is of a subclass of `Tensor`, or a negated view.
            is_flat: Whether generated code can go through each piece's memory from end to end.
            deal: How the ranks divide the leaves, if a stage needs them whole.
        """
        self.blocks = blocks
        self.batch_size = batch_size
        self.side_by_side = side_by_side
        self.is_plain = is_plain
        self.is_flat = is_flat
        self.deal = deal
        self.signature = signature = blocks[0].signature
        self.stages = dict(zip(signature.positions, signature.stages, strict=True))
        self.packed = isinstance(blocks[0], Pack)
        self.slicing = slicing = blocks[0].slicing if isinstance(blocks[0], Single) else None
        self.sums_by_row = self.packed or (slicing is not None and slicing.sums_by_row)
        self.has_short_rows = slicing is not None and slicing.width == ROW
        self.leaves = [leaf for block in blocks for leaf in block.leaves]
        self.partials = [count for block in blocks for count in block.partials]  # For each piece.
        self.table_rows: Tensor | None = None
        if side_by_side:
            leaves = [block.leaves[0] for block in blocks for _ in block.partials]
            rows = leaves + leaves[:1] * (-len(leaves) % side_by_side)
            self.table_rows = torch.tensor(rows, dtype=torch.int64, device=signature.device)
            places = itertools.accumulate((len(block.partials) for block in blocks), initial=0)
            for block, place in zip(blocks, places, strict=False):
                assert isinstance(block, Single)
                block.place = place

    def pieces(
        self, grads: Grads, stepped: Sequence[bool] | None, anew: bool = False
    ) -> list[Piece | None]:
        """`None` stands for a piece without a gradient. `stepped` has a flag for each leaf."""
        pieces = [piece for block in self.blocks for piece in block.pieces(grads, stepped, anew)]
        if not self.packed and len({piece.grad.dtype for piece in pieces if piece is not None}) > 1:
            dtype = working_dtype(self.signature.dtype)
            return [p if p is None else p._replace(grad=p.grad.to(dtype)) for p in pieces]
        return pieces

    def no_partials(self, sums: int) -> Tensor:
        """Zeros in the place of all partial sums."""
        dtype = working_dtype(self.signature.dtype)
        device = self.signature.device
        return torch.zeros(sums * sum(self.partials), dtype=dtype, device=device)

    def unpack(self, updates: Sequence[Tensor | None]) -> Iterator[tuple[int, Tensor]]:
        """From each piece's update, each leaf with its update."""
        rest = iter(updates)
        for block in self.blocks:
            present = [x for x in itertools.islice(rest, len(block.partials)) if x is not None]
            yield from zip(block.leaves, block.unpack(present), strict=True)
