"""Hypothesis strategies for trees and chains. They need the extra `testing`."""

import collections
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import functorch_optim as fo

from .._compat.extras import require
from .._engine.layout import PACK_BELOW

if not TYPE_CHECKING:
    require("testing", "hypothesis")

from hypothesis import strategies as st

__all__ = ["chains", "trees"]

_Pair = collections.namedtuple("_Pair", "weight bias")
_Draw = Callable[..., Tensor]
_LEAVES: dict[str, Callable[[_Draw], Tensor]] = {
    "vector": lambda draw: draw(70),
    "matrix": lambda draw: draw(3, 5),
    "scalar": lambda draw: draw(),
    "empty": lambda draw: draw(0, 3),
    "transposed": lambda draw: draw(3, 5).T,
    "sliced": lambda draw: draw(4, 6)[:, ::2],
    "channels_last": lambda draw: draw(2, 3, 2, 2).to(memory_format=torch.channels_last),
    "large": lambda draw: draw(PACK_BELOW // 128 + 1, 128).T,
}
_SCHEDULE = fo.linear_schedule(0.05, 0.01, 6)
_STAGES = (
    fo.clip(0.7),
    fo.clip_by_global_norm(1.0),
    fo.clip_by_block_rms(0.5),
    fo.centralize(),
    fo.trace(0.5),
    fo.ema(0.5),
    fo.scale(fo.linear_schedule(1.0, 0.5, 6)),
    fo.add_decayed_weights(0.1),
    fo.add_noise(0.01, 0.5),
    fo.scale_by_adam(eps=1e-3),
    fo.scale_by_trust_ratio(eps=1e-3),
)
_ENDINGS = (
    fo.sgd(_SCHEDULE),
    fo.sgd(0.05, momentum=0.5, weight_decay=0.1, mask=fo.min_ndim(2)),
    fo.adamw(_SCHEDULE, eps=1e-3),
    fo.lookahead(fo.sgd(0.05), 2),
    fo.chain(fo.sgd(0.05), fo.average_weights(0.5)),
)
_MASKS = (fo.min_ndim(1), fo.min_ndim(2), ~fo.min_ndim(2), fo.regex("[0a]", optional=True))


def trees(dtypes: Sequence[torch.dtype] = (torch.float64,)) -> st.SearchStrategy[Any]:
    """Parameters in nested dicts, lists, tuples and namedtuples, with at least two leaves.

    A leaf may be 0-d, empty, transposed, sliced, channels-last, or too large to be packed.

    Args:
        dtypes: Each leaf has one of these.

    Examples:
        >>> from hypothesis import given, settings
        >>> from functorch_optim.testing import check_transformation, strategies
        >>> @settings(max_examples=3, deadline=None, database=None)
        ... @given(strategies.trees(), strategies.chains([fo.zero_nans()]))
        ... def test_my_stage(params, tx):
        ...     check_transformation(tx, params)
        >>> test_my_stage()
    """

    def leaf(kind: str, dtype: torch.dtype, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return _LEAVES[kind](lambda *shape: torch.randn(shape, generator=generator).to(dtype))

    def containers(inner: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
        items = st.lists(inner, min_size=1, max_size=3)
        dicts = st.dictionaries(st.sampled_from("zay"), inner, min_size=1)
        return items | items.map(tuple) | dicts | st.builds(_Pair, inner, inner)

    leaves = st.builds(
        leaf, st.sampled_from(list(_LEAVES)), st.sampled_from(dtypes), st.integers(0, 99)
    )
    blocks = st.lists(st.recursive(leaves, containers, max_leaves=4), min_size=1, max_size=2)
    return st.fixed_dictionaries({"blocks": blocks, "last": leaves})


def chains(
    stages: Sequence[fo.GradientTransformation] = (),
) -> st.SearchStrategy[fo.GradientTransformation]:
    """Valid chains that descend, nested in masks, parts, gates and groups, with or without SAM.

    See `trees` for an example.

    Args:
        stages: Your own transformations, to be mixed with built-in ones. They stand before the
            learning rate, so they must not negate.
    """

    @st.composite
    def build(draw: st.DrawFn) -> fo.GradientTransformation:
        return _ChainMaker(draw, stages).whole()

    return build()


class _ChainMaker:
    """Draws one chain. Each stage and gate gets its own name, so that no two share a key."""

    def __init__(self, draw: st.DrawFn, own: Sequence[fo.GradientTransformation]) -> None:
        self._draw, self._own, self._count = draw, own, 0

    def _pick(self, *choices: Any) -> Any:
        return choices[self._draw(st.integers(0, len(choices) - 1))]

    def _named(self, tx: fo.GradientTransformation) -> fo.GradientTransformation:
        self._count += 1
        return fo.named(f"n{self._count}", tx)

    def _stage(self) -> fo.GradientTransformation:
        return self._named(self._pick(*self._pick(self._own or _STAGES, _STAGES)))

    def _direction(self, depth: int) -> fo.GradientTransformation:
        if not depth or self._pick(True, False):
            return self._stage()
        inner = fo.chain(*[self._direction(depth - 1) for _ in range(self._pick(1, 2))])
        kind, mask = self._pick("chain", "masked", "partition", "gate"), self._pick(*_MASKS)
        if kind == "partition":
            return fo.partition({"in": (mask, inner), "out": (None, self._direction(depth - 1))})
        if kind == "gate":
            return self._gated(inner)
        return fo.masked(inner, mask) if kind == "masked" else inner

    def _gated(self, tx: fo.GradientTransformation) -> fo.GradientTransformation:
        every_k = self._pick(None, 2, 3)
        return self._named(fo.multi_steps(tx, every_k) if every_k else fo.apply_if_finite(tx))

    def _ending(self) -> fo.GradientTransformation:
        kind, tx, mask = (
            self._pick("bare", "groups", "partition", "gate"),
            self._pick(*_ENDINGS),
            self._pick(*_MASKS),
        )
        if kind == "groups":
            return fo.with_groups(tx, {"own": fo.Group(mask, lr=fo.times(self._pick(0.5, 0.0)))})
        if kind == "partition":
            return fo.partition({"own": (mask, tx), "rest": (None, self._pick(*_ENDINGS))})
        return self._gated(tx) if kind == "gate" else tx

    def whole(self) -> fo.GradientTransformation:
        ascent = self._pick(
            None, None, fo.sam(0.1), fo.sam(0.1, every=2), fo.gsam(0.1), fo.asam(0.1)
        )
        first = (
            [] if ascent is None else [self._stage() for _ in range(self._pick(0, 1))] + [ascent]
        )
        middle = [self._direction(2) for _ in range(self._pick(1, 2, 3))]
        frozen = [fo.freeze(fo.glob("last", optional=True))] * self._pick(0, 0, 0, 1)
        tx = fo.chain(*frozen, *first, *middle, self._ending())
        return fo.apply_if_finite(tx) if self._pick(False, False, True) else tx
