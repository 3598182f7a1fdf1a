"""Dividing the leaves into blocks. The sizes that tune the engine are all here."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._plan.plan import Plan
from .._plan.stage import Stage
from .._rule.numerics import working_dtype
from .._rule.ways import Judge, Way
from .blocks import Block, Kind, Pack, Single, Use, is_dense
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
SCRATCH = "scratch/"  # begins a block's key for scratch, which all stages share


class Layout(NamedTuple):
    """Where each leaf lives during a step, and which kernels it needs. `make_layout` makes it."""

    plan: Plan
    blocks: list[Block]
    kinds: list[Kind]
    kind_of: list[int]  # for each block, its place in `kinds`
    uses: list[dict[int, Use]]  # for each kind, its route by the stages' positions
    in_order: bool  # whether some rule's result depends on the order of its calls
    shardings: list[Sharding | None]
    sharding_of: list[int]  # for each block, its place in `shardings`
    blocks_of: list[list[int]]  # for each kind
    kinds_at: dict[int, list[int]]  # by a stage's position, the kinds that pass through it
    # For a stage with sums for each leaf: each leaf's place among its blocks' leaves, or one past.
    by_leaf: dict[int, Tensor]


def make_layout(
    plan: Plan, judges: Sequence[Sequence[Judge]], shards: Sequence[Tensor], compiled: bool
) -> Layout:
    """`shards` are the parameters, or this rank's shards of them. Each variant has a judge."""
    kinds, leaves_of_kind = _kinds(plan, judges)
    blocks: list[Block] = []
    for kind, leaves in zip(kinds, leaves_of_kind, strict=True):
        blocks += _blocks(kind, leaves, shards, compiled)
    rank = {leaf: place for place, leaf in enumerate(plan.leaves.pure_order())}
    in_order = any(Way.EAGER in kind.ways for kind in kinds)
    blocks.sort(key=lambda b: (isinstance(b, Pack), rank[b.leaves[0]] if in_order else b.leaves[0]))
    # Ranks may block their shards differently, but must make their collectives in one order.
    shardings = list(dict.fromkeys(kind.sharding for kind in kinds)) or [None]
    kind_places = {id(kind): place for place, kind in enumerate(kinds)}
    kind_of = [kind_places[id(block.kind)] for block in blocks]
    blocks_of: list[list[int]] = [[] for _ in kinds]
    for b, k in enumerate(kind_of):
        blocks_of[k].append(b)
    kinds_at: dict[int, list[int]] = {stage.position: [] for stage in plan.stages}
    for k, kind in enumerate(kinds):
        for use in kind.route:
            kinds_at[use.position].append(k)
    by_leaf = {}
    for stage in [stage for stage in plan.stages if stage.rule.sums_per_leaf]:
        own = sorted(b for k in kinds_at[stage.position] for b in blocks_of[k])
        leaves = [i for b in own for i in blocks[b].leaves]
        places = torch.full((len(shards),), len(leaves), dtype=torch.int64, device="cpu")
        places[leaves] = torch.arange(len(leaves), device="cpu")
        by_leaf[stage.position] = places.to(plan.device)
    return Layout(
        plan.without_tensors(),
        blocks,
        kinds,
        kind_of,
        [{use.position: use for use in kind.route} for kind in kinds],
        in_order,
        shardings,
        [shardings.index(block.kind.sharding) for block in blocks],
        blocks_of,
        kinds_at,
        by_leaf,
    )


def _kinds(plan: Plan, judges: Sequence[Sequence[Judge]]) -> tuple[list[Kind], list[list[int]]]:
    """The distinct kinds in the order of their first leaves, and the leaves of each."""
    leaves_of_kind: dict[Kind, list[int]] = {}
    by_form: dict[Hashable, list[int]] = {}
    for i, param in enumerate(plan.leaves.tensors):
        if not plan.frozen[i]:
            route, sharding = plan.route(i), sharding_of(param)
            variants = tuple([(stage.position, stage.variant.get(i, 0)) for stage in route])
            form = variants, param.shape, param.dtype, param.device, sharding
            if form not in by_form:
                uses = [_use(plan, s, judges[s.position][s.variant.get(i, 0)], i) for s in route]
                kind = Kind(tuple(uses), param.dtype, param.device, sharding)
                by_form[form] = leaves_of_kind.setdefault(kind, [])
            by_form[form].append(i)
    return list(leaves_of_kind), list(leaves_of_kind.values())


def _use(plan: Plan, stage: Stage, judge: Judge, leaf: int) -> Use:
    param, specs = plan.leaves.tensors[leaf], plan.state_specs(stage, leaf)
    reason = None if sharding_of(param) is None else judge.why_not_on_shards(param, specs)
    if reason is not None:
        raise ValueError(
            f"{stage.title} needs each parameter whole, because it {reason}. But "
            f"{plan.leaves.names[leaf]!r} is sharded across ranks. Use an elementwise rule for it, "
            "or replicate it (DDP)."
        )
    state = [(key, stage.prefix + key, spec.dtype) for key, spec in specs.items()]
    state += [(key, SCRATCH + key, working_dtype(param.dtype)) for key in stage.rule.scratch_keys]
    return Use(stage.position, judge.verdict(param, specs), tuple(state))


def _blocks(kind: Kind, leaves: list[int], shards: Sequence[Tensor], compiled: bool) -> list[Block]:
    if kind.ways - {Way.FUSED}:
        return [Single(kind, i, shards[i], None) for i in leaves]
    on_cpu = kind.device.type == "cpu"
    slice_size = EAGER_SLICE if on_cpu and not compiled else LARGE_SLICE
    singles: list[Block] = []
    packs: list[list[int]] = []
    filled = slice_size
    for i in leaves:
        size = shards[i].numel()
        if size >= (PACK_BELOW if on_cpu else PACK_BELOW_ON_GPU) and is_dense(shards[i]):
            singles.append(Single(kind, i, shards[i], slice_size))
            continue
        if filled >= slice_size:
            packs, filled = [*packs, []], 0
        packs[-1].append(i)
        filled += size
    return singles + [Pack(kind, own, shards) for own in packs]


def fits_one_graph(layout: Layout, shards: Sequence[Tensor]) -> bool:
    """The graph holds the scalar hooks too, which are verified for no rule of a user's."""
    plan, blocks = layout.plan, layout.blocks
    size = sum(shards[i].numel() for block in blocks for i in block.leaves)
    local = not plan.plain and all(kind.sharding is None for kind in layout.kinds)
    known = all(stage.rule._is_builtin and stage.rule.elementwise for stage in plan.stages)
    return local and known and len(blocks) <= ONE_GRAPH_BLOCKS and size <= ONE_GRAPH_VALUES
