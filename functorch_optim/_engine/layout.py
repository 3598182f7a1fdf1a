"""Dividing the leaves into blocks. The sizes that tune the engine are all here."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.plan import Plan
from .blocks import Block, Kind, Pack, Single, is_dense
from .sharding import Sharding, sharding_of

# Below these sizes, copying a leaf into a pack and back costs less than a call of its own.
PACK_BELOW = 1 << 15
PACK_BELOW_ON_GPU = 1 << 17
# Without compilation each operation makes a temporary, which should stay in the CPU's cache.
EAGER_SLICE = 3 << 17
# Elsewhere slices only bound the temporaries, and the rounding error of a float32 sum.
LARGE_SLICE = 1 << 22
# A tree this small is compiled into one graph, because calls would cost more than the work.
ONE_GRAPH_BLOCKS = 6
ONE_GRAPH_VALUES = 1 << 21


class Layout(NamedTuple):
    """What stays the same from step to step."""

    plan: Plan
    blocks: list[Block]
    kinds: list[Kind]
    kind_of: list[int]  # for each block, its place in `kinds`
    state_names: list[dict[int, tuple[str, ...]]]  # for each kind and stage
    shardings: list[Sharding | None]
    sharding_of: list[int]  # for each block, its place in `shardings`
    by_leaf: Tensor  # for each leaf, its place among the blocks' leaves; one past them if frozen


def make_layout(plan: Plan, parts: Sequence[Tensor], compiled: bool) -> Layout:
    """`parts` are the parameters, or this rank's shards of them."""
    blocks = _blocks(plan, parts, compiled)
    # A whole-leaf rule may keep other tensors at another rank, so rank tells kinds apart too.
    keys = [(block.kind, _state_names(plan, block)) for block in blocks]
    distinct = list(dict.fromkeys(keys))
    shardings = list(dict.fromkeys(block.kind.sharding for block in blocks)) or [None]
    # Ranks may block their shards differently, but must make their collectives in one order.
    first_leaf = {
        s: min((min(b.leaves) for b in blocks if b.kind.sharding == s), default=0)
        for s in shardings
    }
    shardings.sort(key=first_leaf.__getitem__)
    places = {leaf: place for place, leaf in enumerate(i for b in blocks for i in b.leaves)}
    by_leaf = [places.get(i, len(places)) for i in range(len(plan.leaves.names))]
    return Layout(
        plan,
        blocks,
        [kind for kind, _ in distinct],
        [distinct.index(key) for key in keys],
        [dict(names) for _, names in distinct],
        shardings,
        [shardings.index(block.kind.sharding) for block in blocks],
        torch.tensor(by_leaf, dtype=torch.int64, device=plan.device),
    )


def _state_names(plan: Plan, block: Block) -> tuple[tuple[int, tuple[str, ...]], ...]:
    stages = [plan.stages[index] for index, _ in block.kind.route]
    leaf = block.leaves[0]
    return tuple((s.index, (*plan.probe(s, leaf), *s.formula._scratch)) for s in stages)


def _blocks(plan: Plan, parts: Sequence[Tensor], compiled: bool) -> list[Block]:
    blocks: list[Block] = []
    small: dict[Kind, list[list[int]]] = {}
    filled: dict[Kind, int] = {}
    for i, part in enumerate(parts):
        if plan.site.frozen[i]:
            continue
        stages = [plan.stages[index] for index in plan.route(i)]
        route = tuple((stage.index, stage.variant[i]) for stage in stages)
        kind = Kind(route, part.dtype, part.device, sharding_of(plan.leaves.tensors[i]))
        on_cpu = part.device.type == "cpu"
        slice_size = EAGER_SLICE if on_cpu and not compiled else LARGE_SLICE
        whole = [s for s in stages if not s.formula.elementwise]
        if whole and kind.sharding is not None:
            raise ValueError(
                f"{whole[0].title} needs each parameter whole, but {plan.leaves.names[i]!r} is "
                "sharded across ranks. Use an elementwise rule for it, or replicate it (DDP)."
            )
        if whole:
            blocks.append(Single(kind, i, part, None))
        elif part.numel() >= (PACK_BELOW if on_cpu else PACK_BELOW_ON_GPU) and is_dense(part):
            blocks.append(Single(kind, i, part, slice_size))
        else:
            if kind not in small or filled[kind] >= slice_size:
                small.setdefault(kind, []).append([])
                filled[kind] = 0
            small[kind][-1].append(i)
            filled[kind] += part.numel()
    return blocks + [Pack(kind, leaves, parts) for kind, packs in small.items() for leaves in packs]


def fits_one_graph(plan: Plan, blocks: Sequence[Block], parts: Sequence[Tensor]) -> bool:
    values = sum(parts[i].numel() for block in blocks for i in block.leaves)
    local = not plan.plain and all(block.kind.sharding is None for block in blocks)
    flat = all(stage.formula.elementwise for stage in plan.stages)
    return local and flat and len(blocks) <= ONE_GRAPH_BLOCKS and values <= ONE_GRAPH_VALUES
