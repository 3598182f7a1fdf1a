"""Running rules that need a leaf whole, on the rank that owns the leaf."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..._rule.numerics import working_dtype
from ..compose import written
from ..distributed.owners import Deal
from ..kernel import Batch, Kernel
from ..pieces import START, KernelSpec, Piece, Result

# In one exchange a rank takes about so many leaves, and several only within so many values.
LEAVES_A_RANK, VALUES_A_RANK = 4, 1 << 25
_GRAD, _PARAM = "grad/", "param/"  # No state has these keys.


class GatheredKernel(Kernel):
    """Joins the shards of its operands, runs `inner` on this rank's leaves, and shares the results.

    The weights travel only if a hook reads them, and state only if it does not stay with the owner.
    """

    def __init__(self, spec: KernelSpec, inner: Kernel, deal: Deal) -> None:
        """`inner` runs the same stages, and writes nothing."""
        super().__init__(spec)
        self._inner, self._deal = inner, deal
        self._owned = [key for key in inner.spec.keys if key in deal.owned_keys]
        self._sent = [_GRAD, *[_PARAM] * any(stage.formula.reads_param for stage in spec.stages)]
        self._sent += [key for key in inner.spec.keys if key not in (START, *self._owned)]
        stages = spec.stages if "state" in inner.spec.returns else ()
        keys = dict.fromkeys(key for own in stages for key in own.written_keys)
        self._returned = [key for key in keys if key not in self._owned]

    def batches(self, pieces: Sequence[Piece]) -> Sequence[Batch]:
        """The layout has put the largest leaves first, so a batch's leaves cost about the same."""
        batches, start = [], 0
        while start < len(pieces):
            fit = VALUES_A_RANK // max(self._deal.leaves[pieces[start].row].shape.numel(), 1)
            end = start + self._deal.exchange.takers * min(max(fit, 1), LEAVES_A_RANK)
            batches.append(pieces[start:end])
            start = end
        return batches

    def _run(self, table: Tensor, batch: Batch) -> Sequence[Result]:
        pieces = {piece.row: piece for piece in batch}
        mine = self._gathered(pieces)
        results = dict(zip(mine, self._inner.results(table, list(mine.values())), strict=True))
        if "sums" in self.spec.returns:
            return self._sums(table, pieces, results)
        keys, outgoing, parcels = [*self._returned, *self.spec.passed_on], {}, {}
        for i, (update, state, remembered, _) in results.items():
            assert update is not None
            outgoing[i] = [update, *map({**mine[i].state, **state, **remembered}.__getitem__, keys)]
        for i, piece in pieces.items():
            like_grad = piece.grad.shape, working_dtype(piece.param.dtype)
            forms = {
                key: (piece.state[key].shape, piece.state[key].dtype) for key in self._returned
            }
            passed_on = dict.fromkeys(self.spec.passed_on, like_grad)
            parcels[i] = self._deal.leaves[i].parcel({_GRAD: like_grad, **forms, **passed_on})
        shards = self._deal.exchange.scatter(outgoing, parcels, table.device)
        return [
            self._written(own, shards[i], results.get(i, Result())) for i, own in pieces.items()
        ]

    def _gathered(self, pieces: Mapping[int, Piece]) -> dict[int, Piece]:
        shards, parcels, (exchange, leaves, *_) = {}, {}, self._deal
        for i, piece in pieces.items():
            operands = {_GRAD: piece.grad, _PARAM: piece.param, **piece.state}
            shards[i] = [operands[key] for key in self._sent]
            forms = {key: (operands[key].shape, operands[key].dtype) for key in self._sent}
            parcels[i] = leaves[i].parcel(forms)
        mine = {}
        for i, wholes in exchange.gather(shards, parcels).items():
            state, shard = dict(zip(self._sent, wholes, strict=True)), pieces[i]
            param = state.pop(_PARAM) if _PARAM in state else shard.param.new_empty(leaves[i].shape)
            state |= {key: shard.state[key] for key in self._owned}
            state |= (
                {START: torch.zeros_like(shard.state[START])} if START in self.spec.keys else {}
            )
            mine[i] = Piece(state.pop(_GRAD), param, state, i)
        return mine

    def _sums(
        self, table: Tensor, pieces: Mapping[int, Piece], results: Mapping[int, Result]
    ) -> Sequence[Result]:
        exchange, zeros = self._deal.exchange, table.new_zeros(self.spec.sum_count)
        counted = results if exchange.counts else {}
        rows = [torch.stack([*counted[i].sums]) if i in counted else zeros for i in pieces]
        return [Result(sums=row.unbind()) for row in exchange.share_sums(torch.stack(rows))]

    def _written(self, piece: Piece, shards: Sequence[Tensor], on_owner: Result) -> Result:
        rest = iter(shards[1:])
        state, remembered = (
            dict(zip(keys, rest, strict=False)) for keys in (self._returned, self.spec.passed_on)
        )
        state |= {key: new for key, new in on_owner.state.items() if key in self._owned}
        return written(self.spec, piece, Result(shards[0], state, remembered))
