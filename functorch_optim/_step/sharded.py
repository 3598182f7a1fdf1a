"""The pure update of DTensors. Elementwise hooks get this rank's shards, and others whole leaves.

Between the hooks, every tensor is a DTensor again, and all conversions have derivatives.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._plan.stage import Stage
from .._precision.random_bits import as_int32, positions_in
from .._rule.rule import LeafState, Rule, Stepped
from .._rule.scalars import Scalars
from .._tracing.formula import formula_of
from .._tracing.specs import Specs
from .._trees.leaves import Leaves, is_dtensor
from .._trees.shards import (
    Sharding,
    as_shard_of,
    first_position,
    joined,
    local,
    placements_for,
    sharding_of,
)
from .objective import Grads
from .pure_executor import ByLeaf, PureExecutor


def placed_like_params(leaves: Leaves, grads: Grads) -> Grads:
    """A gradient may come as each rank's share of a sum, or in another layout."""
    placed: list[Any] = list(grads)
    for i, (name, param) in enumerate(zip(leaves.names, leaves.tensors, strict=True)):
        own: Any = param
        if placed[i] is not None and is_dtensor(placed[i]) != is_dtensor(own):
            raise ValueError(
                f"Only one of {name!r} and its gradient is a DTensor. Make both alike, with "
                "distribute_tensor or DTensor.from_local."
            )
        if placed[i] is not None and is_dtensor(own):
            if any(placement.is_partial() for placement in own.placements):
                raise ValueError(
                    f"{name!r} is Partial. Pass params that are sharded or replicated."
                )
            placed[i] = placed[i].redistribute(own.device_mesh, own.placements)
    return placed


def _placements(sharding: Sharding, as_shares: bool) -> list[Any]:
    """Those of a value that all ranks have, or of which each shard has a share."""
    from torch.distributed.tensor import Partial, Replicate

    axes = sharding.axes if as_shares else ()
    return [Partial() if axis in axes else Replicate() for axis in range(sharding.mesh.ndim)]


class _OnShards(Scalars):
    """Scalars whose derivatives are added up over the shards."""

    def __init__(self, others: Scalars, sharding: Sharding) -> None:
        self._others, self._sharding = others, sharding

    def __getattr__(self, name: str) -> Any:
        return self._shared(getattr(self._others, name))

    def _shared(self, value: Any) -> Any:
        from torch.distributed.tensor import DTensor

        if isinstance(value, tuple):
            return tuple(map(self._shared, value))
        if not value.requires_grad:
            return value
        same = DTensor.from_local(value, self._sharding.mesh, _placements(self._sharding, False))
        return same.to_local(grad_placements=_placements(self._sharding, True))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_elementwise(rule: Rule, param: Tensor, specs: Specs) -> bool:
    return formula_of(rule).for_leaf(param, specs).is_elementwise


class ShardedExecutor(PureExecutor):
    """Each rank does all the work on whole leaves, one leaf at a time."""

    def _sharding(self, stage: Stage, leaf: int) -> Sharding | None:
        """`None` if the stage's hooks get this leaf whole."""
        param, seen = self._params[leaf], self._plan.kept(stage, leaf).seen
        sharding = sharding_of(param)
        return sharding if sharding and _is_elementwise(stage.rule_for(leaf), param, seen) else None

    def _arguments(
        self, given: ByLeaf, leaf: int, grad: Tensor
    ) -> tuple[Tensor, LeafState, Any, Scalars]:
        grad, state, param, s = super()._arguments(given, leaf, grad)
        sharding = self._sharding(given.stage, leaf)

        def plain(x: Any) -> Any:
            if not is_dtensor(x):
                return x
            return joined(x) if sharding is None else local(x, self._params[leaf])

        s = s if sharding is None else _OnShards(s, sharding)
        return plain(grad), {key: plain(x) for key, x in state.items()}, plain(param), s

    def _positions(self, stage: Stage, leaf: int, grad: Tensor) -> Tensor:
        first = 0 if self._sharding(stage, leaf) is None else first_position(self._params[leaf])
        return positions_in(grad) + as_int32(first)

    def _updated(self, given: ByLeaf, leaf: int, grad: Tensor, on: Tensor | None) -> Stepped:
        from torch.distributed.tensor import DTensor, Replicate

        (update, changed), param = super()._updated(given, leaf, grad, on), self._params[leaf]
        if not is_dtensor(param):
            return update, changed
        specs, mesh = self._plan.state_specs(given.stage, leaf), param.device_mesh
        on_shards = self._sharding(given.stage, leaf) is not None

        def distributed(x: Tensor, shape: torch.Size) -> Tensor:
            if on_shards:
                return as_shard_of(x.contiguous(), param, shape)
            whole = DTensor.from_local(x.contiguous(), mesh, [Replicate()] * mesh.ndim)
            return whole.redistribute(mesh, placements_for(shape, param))

        shapes = {key: specs[key].shape if key in specs else param.shape for key in changed}
        changed = {key: distributed(x, shapes[key]) for key, x in changed.items()}
        return distributed(update, param.shape), changed

    def _add_totals(
        self, by_leaf: ByLeaf, leaves: Iterable[int], table: list[dict[int, Tensor]]
    ) -> None:
        from torch.distributed.tensor import DTensor

        super()._add_totals(by_leaf, leaves, table)
        by_sharding: dict[Sharding, list[int]] = {}
        for i in table[0]:
            if (sharding := self._sharding(by_leaf.stage, i)) is not None:
                by_sharding.setdefault(sharding, []).append(i)
        for sharding, own in by_sharding.items():
            shares = torch.stack([row[i] for row in table for i in own])
            totals = DTensor.from_local(shares, sharding.mesh, _placements(sharding, True))
            sums = totals.full_tensor().to(shares.device).view(len(table), -1)
            for row, found in zip(table, sums, strict=True):
                row.update(zip(own, found.unbind(), strict=True))
