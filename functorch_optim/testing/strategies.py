"""Hypothesis strategies for trees, gradients and chains. They need the extra `testing`."""

import collections
import inspect
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import functorch_optim as fo

from .._compat.extras import require
from .._rule.fields import Field, field_of
from .._trees.leaves import leaves_of
from .._trees.pairs import is_inexact
from .._trees.structure import Tree

if not TYPE_CHECKING:
    require("testing", "hypothesis")

from hypothesis import strategies as st

__all__ = ["chains", "gradients", "hyperparameters", "trees"]

_Pair = collections.namedtuple("_Pair", "weight bias")
_Draw = Callable[..., Tensor]
_LEAVES: dict[str, Callable[[_Draw], Tensor]] = {
    "vector": lambda draw: draw(70),
    "matrix": lambda draw: draw(3, 5),
    "square": lambda draw: draw(4, 4),
    "one row": lambda draw: draw(1, 6),
    "stack": lambda draw: draw(2, 3, 4),
    "scalar": lambda draw: draw(),
    "empty": lambda draw: draw(0, 3),
    "transposed": lambda draw: draw(3, 5).T,
    "sliced": lambda draw: draw(4, 6)[:, ::2],
    "channels_last": lambda draw: draw(2, 3, 2, 2).to(memory_format=torch.channels_last),
    "large": lambda draw: draw(257, 128).T,
}
_GRADIENTS: dict[str, Callable[[Tensor], Tensor]] = {
    "ordinary": lambda g: g,
    "zero": torch.zeros_like,
    "mostly zero": lambda g: g * (g.abs() > 1),
    "of rank one": lambda g: g[:1].expand_as(g).clone() if g.ndim and len(g) else g,
    "constant": torch.ones_like,
    # The squares of these two are just within the dtype's range.
    "tiny": lambda g: g * torch.finfo(g.dtype).tiny ** 0.45,
    "huge": lambda g: g * torch.finfo(g.dtype).max ** 0.4,
}
_WIDEST = 10.0  # An unbounded hyperparameter is drawn from within this distance of its bound.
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

    A leaf may be 0-d, empty, square, one row, 3-d, transposed, sliced, channels-last, or too large
    to be packed.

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


def gradients(params: Tree) -> st.SearchStrategy[Any]:
    """Gradients whose leaves are ordinary, zero, mostly zero, constant, of rank one, tiny or huge.

    Args:
        params: The tree that they are like. A leaf of integers gets `None`.

    Examples:
        >>> from hypothesis import given, settings
        >>> from functorch_optim.testing import strategies
        >>> params = {"w": torch.ones(2, 3)}
        >>> @settings(max_examples=3, deadline=None, database=None)
        ... @given(strategies.gradients(params), strategies.hyperparameters(fo.trace))
        ... def test_it_stays_finite(grads, options):
        ...     tx = fo.trace(**options)
        ...     assert tx.update(grads, tx.init(params))[0]["w"].isfinite().all()
        >>> test_it_stays_finite()
    """
    leaves = leaves_of(params)

    def made(kinds: Sequence[str], seed: int) -> Tree:
        generator = torch.Generator().manual_seed(seed)
        return leaves.tree(
            [
                _GRADIENTS[kind](fo.tree.random_like(generator, w)) if is_inexact(w) else None
                for kind, w in zip(kinds, leaves.tensors, strict=True)
            ]
        )

    kinds = st.tuples(*[st.sampled_from(list(_GRADIENTS))] * len(leaves.names))
    return st.builds(made, kinds, st.integers(0, 99))


def hyperparameters(factory: Callable[..., Any]) -> st.SearchStrategy[dict[str, Any]]:
    """Keywords for each argument that is annotated `fo.Hyper`, from all over its `fo.Range`.

    A closed bound is drawn too. Other values stay 1e-6 away from each bound. See `gradients` for
    an example.

    Args:
        factory: The class of a rule, or a function that builds a transformation.
    """
    parameters = inspect.signature(factory, eval_str=True).parameters
    fields = {name: field_of(own.annotation) for name, own in parameters.items()}
    return st.fixed_dictionaries({n: _within(f) for n, f in fields.items() if f.is_hyperparameter})


def _within(field: Field) -> st.SearchStrategy[Any]:
    if field.items:
        return st.tuples(*map(_within, field.items))
    bounds = field.bounds
    low = bounds.above if bounds.at_least is None else bounds.at_least
    high = bounds.below if bounds.at_most is None else bounds.at_most
    closed = [float(x) for x in (bounds.at_least, bounds.at_most) if x is not None]
    low = low if math.isfinite(low) else min(high, 0.0) - _WIDEST
    high = high if math.isfinite(high) else max(low, 0.0) + _WIDEST
    margin = 1e-6 * min(high - low, 1.0)
    return st.one_of(st.floats(low + margin, high - margin), *map(st.just, closed))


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
