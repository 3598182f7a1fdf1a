"""Running rules that need a leaf whole, on the rank that owns the leaf."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..._rule.numerics import working_dtype
from ..compose import written
from ..distributed.exchange import Parcel
from ..distributed.owners import Deal
from ..kernel import Batch, Kernel
from ..pieces import START, KernelSpec, Piece, Result

# In one exchange a rank takes about so many leaves, and several only within so many values.
LEAVES_A_RANK = 4
VALUES_A_RANK = 1 << 25
# No state has these keys.
_GRAD = "grad/"
_PARAM = "param/"


class GatheredKernel(Kernel):
    """Joins the shards of its operands, runs `inner` on this rank's leaves, and shares the results.

    The weights travel only if a hook reads them, and state only if it does not stay with the owner.
    """

    def __init__(self, spec: KernelSpec, inner: Kernel, deal: Deal) -> None:
        """`inner` runs the same stages, and writes nothing."""
        super().__init__(spec)
        self._inner = inner
        self._deal = deal
        self._owned = [key for key in inner.spec.keys if key in deal.owned_keys]
        self._sent = [_GRAD]
        if any(stage.formula.reads_param for stage in spec.stages):
            self._sent.append(_PARAM)
        self._sent += [key for key in inner.spec.keys if key not in (START, *self._owned)]
        stages = spec.stages if "state" in inner.spec.returns else ()
        keys = dict.fromkeys(key for stage in stages for key in stage.written_keys)
        self._returned = [key for key in keys if key not in self._owned]

    def batches(self, pieces: Sequence[Piece]) -> Sequence[Batch]:
        """The layout has put the largest leaves first, so a batch's leaves cost about the same."""
        batches = []
        start = 0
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
        outgoing = {i: self._outgoing(mine[i], result) for i, result in results.items()}
        parcels = {i: self._parcel_back(piece) for i, piece in pieces.items()}
        shards = self._deal.exchange.scatter(outgoing, parcels, table.device)
        return [self._written(pieces[i], shards[i], results.get(i, Result())) for i in pieces]

    def _outgoing(self, whole: Piece, result: Result) -> list[Tensor]:
        """The tensors of a leaf that its owner sends back, in the order of `_parcel_back`."""
        assert result.update is not None
        state = [result.state.get(key, whole.state[key]) for key in self._returned]
        remembered = [result.remembered[key] for key in self.spec.passed_on]
        return [result.update, *state, *remembered]

    def _parcel_back(self, shard: Piece) -> Parcel:
        like_grad = shard.grad.shape, working_dtype(shard.param.dtype)
        forms = {_GRAD: like_grad}
        for key in self._returned:
            forms[key] = shard.state[key].shape, shard.state[key].dtype
        for key in self.spec.passed_on:
            forms[key] = like_grad
        return self._deal.leaves[shard.row].parcel(forms)

    def _gathered(self, pieces: Mapping[int, Piece]) -> dict[int, Piece]:
        shards = {}
        parcels = {}
        exchange, leaves, *_ = self._deal
        for i, piece in pieces.items():
            operands = {_GRAD: piece.grad, _PARAM: piece.param, **piece.state}
            shards[i] = [operands[key] for key in self._sent]
            forms = {key: (operands[key].shape, operands[key].dtype) for key in self._sent}
            parcels[i] = leaves[i].parcel(forms)
        mine = {}
        for i, wholes in exchange.gather(shards, parcels).items():
            state = dict(zip(self._sent, wholes, strict=True))
            shard = pieces[i]
            param = state.pop(_PARAM) if _PARAM in state else shard.param.new_empty(leaves[i].shape)
            state |= {key: shard.state[key] for key in self._owned}
            if START in self.spec.keys:
                state[START] = torch.zeros_like(shard.state[START])
            mine[i] = Piece(state.pop(_GRAD), param, state, i)
        return mine

    def _sums(
        self, table: Tensor, pieces: Mapping[int, Piece], results: Mapping[int, Result]
    ) -> Sequence[Result]:
        exchange = self._deal.exchange
        zeros = table.new_zeros(self.spec.sum_count)
        counted = results if exchange.counts else {}
        rows = [torch.stack([*counted[i].sums]) if i in counted else zeros for i in pieces]
        return [Result(sums=row.unbind()) for row in exchange.share_sums(torch.stack(rows))]

    def _written(self, piece: Piece, shards: Sequence[Tensor], on_owner: Result) -> Result:
        rest = iter(shards[1:])
        state = {key: next(rest) for key in self._returned}
        remembered = {key: next(rest) for key in self.spec.passed_on}
        state |= {key: new for key, new in on_owner.state.items() if key in self._owned}
        return written(self.spec, piece, Result(shards[0], state, remembered))
