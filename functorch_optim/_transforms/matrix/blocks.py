"""Cutting a leaf into the blocks that a preconditioner treats one by one."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from ..._rule.fields import PositiveCount, Traits
from ..._rule.rule import LeafState, Stepped
from .stacks import check_stack, update_each

# Param groups do not show these, because older distributed checkpoints have no such keys.
BlockSize = Annotated[PositiveCount | None, Traits(listed=False)]
MergeDims = Annotated[bool, Traits(listed=False)]


class Blocks(NamedTuple):
    """How the leaves of one shape are cut.

    A long axis gives blocks of `size`, and a shorter one for the rest. So a leaf has up to two
    regions along each axis. A region's blocks have one shape, and pass through a rule as a stack.
    Their own state is stacked too, and from the second region on its keys end in the region's
    number. A leaf that is a single block has neither that axis nor that ending.
    """

    shape: tuple[int, ...]  # The number of experts, or 1, and then the merged axes.
    size: int
    is_stack: bool

    def first_state(self, init: Callable[[Tensor], LeafState], leaf: Tensor) -> LeafState:
        """The state that is not like the leaf. `init` makes one block's, whatever its values."""
        state = {}
        for i, stack in enumerate(self._cut(torch.zeros_like(leaf))):
            for key, x in init(stack.new_zeros(stack.shape[1:])).items():
                stacked = x if self._is_single else x.expand(len(stack), *x.shape).contiguous()
                state[_in_region(key, i)] = stacked
        return state

    def update(
        self,
        update: Callable[[Tensor, LeafState], Stepped],
        grad: Tensor,
        state: LeafState,
        like_leaf: Sequence[str],
    ) -> Stepped:
        """Call `update` on each block. `like_leaf` names the state that is cut as the leaf is."""
        if self._is_single:
            cut = {key: state[key].reshape(self.shape[1:]) for key in like_leaf}
            result, new = update(grad.reshape(self.shape[1:]), {**state, **cut})
            whole = {key: new[key].reshape(grad.shape) for key in like_leaf if key in new}
            return result.reshape(grad.shape), {**new, **whole}
        regions, results, changed = {key: self._cut(state[key]) for key in like_leaf}, [], {}
        for i, grads in enumerate(self._cut(grad)):
            own = {_own_key(key): x for key, x in state.items() if _region_of(key) == i}
            cut = {key: regions[key][i] for key in like_leaf}
            results.append(update_each(update, grads, {**own, **cut}))
            changed.update({_in_region(k, i): x for k, x in results[i][1].items() if k not in cut})
        for key in [key for key in like_leaf if key in results[0][1]]:
            changed[key] = self._joined([new[key] for _, new in results]).reshape(grad.shape)
        return self._joined([own for own, _ in results]).reshape(grad.shape), changed

    @property
    def _is_single(self) -> bool:
        return not self.is_stack and all([length <= self.size for length in self.shape])

    def _spans(self) -> list[list[tuple[int, int]]]:
        """For each axis and each region along it: the number of blocks, and their length."""
        size, spans = self.size, []
        for length in self.shape[1:]:
            rest = [(1, length % size)] if length % size else []
            spans.append([(1, length)] if length <= size else [(length // size, size), *rest])
        return spans

    def _cut(self, leaf: Tensor) -> list[Tensor]:
        regions, spans, stacks = [leaf.reshape(self.shape)], self._spans(), []
        for axis, own in enumerate(spans, start=1):
            lengths = [count * length for count, length in own]
            regions = [part for x in regions for part in x.split_with_sizes(lengths, axis)]
        for x, span in zip(regions, itertools.product(*spans), strict=True):
            x = x.reshape(len(x), *itertools.chain(*span))
            counts_first = [0, *range(1, x.ndim, 2), *range(2, x.ndim, 2)]
            stacks.append(x.permute(counts_first).flatten(0, len(span)))
        return stacks

    def _joined(self, stacks: Sequence[Tensor]) -> Tensor:
        regions, spans, ndim = [], self._spans(), len(self.shape) - 1
        in_pairs = [0, *[axis + offset for axis in range(1, ndim + 1) for offset in (0, ndim)]]
        for x, own in zip(stacks, itertools.product(*spans), strict=True):
            x = x.reshape(self.shape[0], *[count for count, _ in own], *x.shape[1:])
            regions.append(x.permute(in_pairs).reshape(len(x), *[n * size for n, size in own]))
        for axis in [axis for axis in range(ndim, 0, -1) if len(spans[axis - 1]) == 2]:
            regions = [torch.cat(regions[i : i + 2], axis) for i in range(0, len(regions), 2)]
        return regions[0]


def blocks_of(leaf: Tensor, is_stack: bool, size: int | None, merge_up_to: int | None) -> Blocks:
    """Without a `size` no axis is cut. Axes merge from the last on, until a matrix is left."""
    if is_stack:
        check_stack(leaf)
    count, *axes = leaf.shape if is_stack else (1, *leaf.shape)
    for i in range(len(axes) - 1, 0, -1) if merge_up_to is not None else ():
        pair = axes[i - 1 : i + 1]
        if len(axes) > 2 and (1 in pair or math.prod(pair) <= (merge_up_to or 0)):
            axes[i - 1 : i + 1] = [math.prod(pair)]
    return Blocks((count, *axes), size or max([1, *axes]), is_stack)


def _in_region(key: str, region: int) -> str:
    return f"{key}_region_{region}" if region else key


def _own_key(key: str) -> str:
    return key.partition("_region_")[0]


def _region_of(key: str) -> int:
    return int(key.partition("_region_")[2] or 0)
