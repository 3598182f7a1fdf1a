"""Running rules that need a leaf whole, on leaves that are sharded across ranks."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..._rule.formula import Way
from ..._rule.numerics import working_dtype
from ..exchange import ByOwners, Everyone, ShardedLeaf, can_have_owners
from ..kernel import START, Batch, Kernel, KernelSpec, Piece, Result, piece_of, written

# In one exchange a rank takes up to so many leaves, and several only within so many values.
LEAVES_A_RANK, VALUES_A_RANK = 4, 1 << 25


class GatheredKernel(Kernel):
    """Joins the shards of its operands, runs `inner` on the whole leaves, and splits the results.

    Each leaf has one rank as its owner for the time of the call. Every rank runs every leaf instead
    if the order of a rule's calls matters, or if the leaf is not simply split along one axis.
    """

    def __init__(self, spec: KernelSpec, inner: Kernel, leaves: Mapping[int, ShardedLeaf]) -> None:
        """`inner` runs the same stages, and writes nothing."""
        super().__init__(spec)
        self._inner, self._leaves = inner, leaves
        in_order = any(stage.formula.way is Way.IN_ORDER for stage in spec.stages)
        sharding = next(iter(leaves.values())).sharding
        has_owners = not in_order and all(map(can_have_owners, leaves.values()))
        self._ranks = ByOwners(sharding) if has_owners else Everyone(sharding)
        self._sent = [key for key in inner.spec.keys if key != START]
        stages = spec.stages if "state" in inner.spec.returns else ()
        self._returned = list(dict.fromkeys(key for own in stages for key in own.written_keys))

    def batches(self, pieces: Sequence[Piece]) -> Sequence[Batch]:
        """The layout has put the largest leaves first, so a batch's leaves cost about the same."""
        batches, start = [], 0
        while start < len(pieces):
            fit = VALUES_A_RANK // max(self._leaves[pieces[start].row].shape.numel(), 1)
            end = start + self._ranks.takers * min(max(fit, 1), LEAVES_A_RANK)
            batches.append(pieces[start:end])
            start = end
        return batches

    def _run(self, table: Tensor, batch: Batch) -> Sequence[Result]:
        spec, leaves = self.spec, [self._leaves[piece.row] for piece in batch]
        gathered = self._ranks.gather(
            [piece.operands(self._sent) for piece in batch],
            [leaf.tensors(["", "", *self._sent]) for leaf in leaves],
        )
        mine = {i: self._whole(batch[i], operands) for i, operands in gathered.items()}
        results = dict(zip(mine, self._inner.results(table, list(mine.values())), strict=True))
        if "sums" in spec.returns:  # The ranks add up their sums later.
            zeros = Result(sums=[table.new_zeros(())] * spec.sum_count)
            return [
                results.get(i, zeros) if self._ranks.counts else zeros for i in range(len(batch))
            ]
        keys, outgoing = [*self._returned, *spec.passed_on], {}
        for i, (update, state, remembered, _) in results.items():
            assert update is not None
            outgoing[i] = [update, *map({**mine[i].state, **state, **remembered}.__getitem__, keys)]
        dtype, old = working_dtype(batch[0].param.dtype), batch[0].state
        dtypes = [dtype, *[old[key].dtype if key in self._returned else dtype for key in keys]]
        forms = [leaf.tensors(["", *keys]) for leaf in leaves]
        shards = self._ranks.scatter(outgoing, forms, dtypes, table.device)
        return list(map(self._written, batch, shards))

    def _whole(self, shard: Piece, operands: Sequence[Tensor]) -> Piece:
        piece = piece_of(operands, self._sent, shard.row)
        start = {START: torch.zeros_like(shard.state[START])} if START in self.spec.keys else {}
        return piece._replace(state={**piece.state, **start})

    def _written(self, piece: Piece, shards: Sequence[Tensor]) -> Result:
        rest = iter(shards[1:])
        new = [
            dict(zip(keys, rest, strict=False)) for keys in (self._returned, self.spec.passed_on)
        ]
        return written(self.spec, piece, Result(shards[0], new[0], new[1]))
