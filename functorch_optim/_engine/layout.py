"""Dividing the leaves into blocks. The sizes that tune the engine are all here."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from .._plan.plan import Plan
from .._tracing.formula import Formula, Way
from .._trees.shards import Sharding, first_position
from .backends.foreach import needs_launch_a_leaf
from .backends.torch_fused import Counts, FusedStages, TorchFused, fused_stages
from .blocks import ROW, Signature
from .bundles import Block, Bundle
from .compiler import loops_a_launch
from .distributed.owners import Dealer, Ranks
from .leaf_sums import gathers
from .packs import Pack
from .signatures import leaves_by_signature
from .singles import Single, Slicing
from .strides import is_dense

# Below this size, copying a leaf into a pack and back costs less than a launch of its own.
PACK_BELOW = 1 << 17
# Each of torch's operations makes a temporary, which should stay in a CPU's cache.
EAGER_SLICE = 1 << 18
STACK_ON_CPU = 1 << 20  # The most values in a stack of whole leaves.
# On a GPU a batch only bounds the temporaries. The tree makes so many, within these limits.
BATCHES_ON_GPU = 16
SMALLEST_BATCH, LARGEST_BATCH = 1 << 21, 1 << 27
# A compiled kernel makes no temporaries. This keeps its indices within 32 bits.
COMPILED_SLICE = 1 << 30
COMPILED_PACK = 1 << 22
# How many large leaves a compiled call takes. The time to compile it grows with this.
LEAVES_A_LAUNCH = 12
SLOWER_WITH_DRAWS = 4  # Code that rounds at random is about so many times longer.
# In rows of this length, Triton knows that 16-byte accesses stay within a leaf.
GPU_ROW = 128
# A flat leaf is summed by only 16 thread blocks. From this size on, other rows are worth a kernel.
OTHER_ROWS_FROM = 1 << 20
_OTHER_ROWS = 32, 16, *range(GPU_ROW - 1, 16, -1)
# A trial keeps its updates and its new state until the step ends, so it takes only so many values.
TRIAL_VALUES = 1 << 22


class Trial(NamedTuple):
    """The first leaves of the hooks without a graph, which run before anything is written.

    No trace has checked what such a hook returns. If it is wrong, the step should change nothing.
    """

    position: int | None  # This is the last stage that has such a hook.
    bundles: list[Bundle]


class Layout(NamedTuple):
    """Where each leaf lives during a step, and which kernels it needs. `make_layout` makes it."""

    plan: Plan
    compiled: bool
    bundles: list[Bundle]  # Large leaves come first, and in the order of the pure update.
    bundles_at: dict[int, list[Bundle]]  # By a stage's position, those that pass through it.
    blocks: list[Block]
    packs: list[Pack]
    singles: list[int]  # The leaves that are in no pack.
    torch_fused: dict[Bundle, TorchFused]  # Where torch has a fused kernel for the last stages.
    fused_counts: Counts  # Those kernels read each leaf's new count here, as a float32.
    shardings: list[Sharding | None]
    # By the position of a stage with sums for each leaf, and by sharding: what `leaf_sums` needs.
    by_leaf: dict[tuple[int, Sharding | None], list[Tensor]]
    in_order: bool  # Whether some rule's result depends on the order of its calls.
    trial: Trial
    is_elementwise: bool
    is_all_native: bool
    pipeline: object  # The process group over which each sum of the whole tree is added up.

    @property
    def sharded(self) -> bool:
        return self.shardings != [None]

    def perturbed(self) -> list[Bundle]:
        return [] if self.plan.ascent is None else self.bundles_at[self.plan.ascent.position]


def make_layout(
    plan: Plan,
    formulas: Sequence[Sequence[Formula]],
    shards: Sequence[Tensor],
    compiled: bool,
    ranks: Ranks,
) -> Layout:
    """`shards` are the parameters, or this rank's shards. Each stage's variant has a formula."""
    by_signature = leaves_by_signature(plan, formulas, ranks.replicas is not None, compiled)
    compiled = compiled and not all(signature.native for signature in by_signature)
    total = sum(shards[i].numel() for leaves in by_signature.values() for i in leaves)
    on_gpu = min(max(total // BATCHES_ON_GPU, SMALLEST_BATCH), LARGEST_BATCH)
    bundles, torch_fused, counts, dealer = [], {}, Counts(), Dealer(plan, ranks)
    for signature, leaves in by_signature.items():
        fused = None if compiled else fused_stages(plan, formulas, signature, leaves[0])
        on_cpu = STACK_ON_CPU if signature.goes_by_shape else EAGER_SLICE
        size = on_cpu if signature.on_cpu else on_gpu
        sizing = _Sizing(compiled and not signature.native, size, fused)
        blocks = _blocks(plan, signature, leaves, shards, sizing)
        for alike in _bundled(plan, blocks, shards, sizing):
            bundles.append(bundle := _bundle(alike, shards, size, dealer))
            # torch's kernels go through the memory of all their operands in one order.
            in_one_order = bundle.slicing or all(shards[i].is_contiguous() for i in bundle.leaves)
            if fused is not None and in_one_order and bundle.is_plain and not bundle.packed:
                torch_fused[bundle] = TorchFused(plan, fused, bundle, counts)
    rank = {leaf: place for place, leaf in enumerate(plan.leaves.pure_order())}
    bundles.sort(key=lambda bundle: (bundle.packed, rank[bundle.leaves[0]]))
    bundles_at: dict[int, list[Bundle]] = {stage.position: [] for stage in plan.stages}
    for bundle in bundles:
        for position in bundle.stages:
            bundles_at[position].append(bundle)
    # Ranks may pack their shards differently, but must make their collectives in one order.
    shardings = list(dict.fromkeys(signature.sharding for signature in by_signature)) or [None]
    by_leaf = {}
    for position in [stage.position for stage in plan.stages if stage.rule.sums_per_leaf]:
        for sharding in shardings:
            measured = [b for b in bundles_at[position] if b.signature.sharding == sharding]
            runs = [run for bundle in measured for block in bundle.blocks for run in block.runs]
            by_leaf[position, sharding] = gathers(runs, len(shards), plan.device)
    blocks = [block for bundle in bundles for block in bundle.blocks]
    return Layout(
        plan.without_tensors(),
        compiled,
        bundles,
        bundles_at,
        blocks,
        [block for block in blocks if isinstance(block, Pack)],
        [leaf for bundle in bundles if not bundle.packed for leaf in bundle.leaves],
        torch_fused,
        counts,
        shardings,
        by_leaf,
        any(signature.in_order for signature in by_signature),
        _trial(plan, bundles),
        all(signature.is_elementwise for signature in by_signature),
        all(signature.is_all_native for signature in by_signature),
        ranks.pipeline,
    )


def _trial(plan: Plan, bundles: Sequence[Bundle]) -> Trial:
    positions = []
    chosen = []
    values = 0
    for bundle in bundles:
        if not bundle.signature.in_order:
            continue
        for position, stage in bundle.stages.items():
            if stage.formula.way is Way.IN_ORDER:
                positions.append(position)
        if values < TRIAL_VALUES:
            chosen.append(bundle)
            values += plan.leaves.tensors[bundle.leaves[0]].numel()
    return Trial(max(positions, default=None), chosen)


class _Sizing(NamedTuple):
    """What decides the size of a signature's pieces."""

    compiled: bool
    batch_size: int
    fused: FusedStages | None  # The last stages, if one of torch's kernels may take them.


def _blocks(
    plan: Plan, signature: Signature, leaves: list[int], shards: Sequence[Tensor], sizing: _Sizing
) -> list[Block]:
    params = plan.leaves.tensors
    if signature.goes_by_shape:  # The largest come first, in one order on all ranks.
        leaves = sorted(leaves, key=lambda i: (-params[i].numel(), params[i].shape))
    firsts: Mapping[int, int] = {i: first_position(params[i]) for i in leaves if signature.draws}
    below = PACK_BELOW if _gains_by_packs(plan, signature, sizing.fused) else 0
    singles: list[Block] = []
    packs: list[list[int]] = []
    pack_size = COMPILED_PACK if sizing.compiled else sizing.batch_size
    filled = pack_size
    is_elementwise = signature.is_elementwise
    for i in leaves:
        size = shards[i].numel()
        may_be_sliced = is_elementwise and is_dense(shards[i])
        if size >= below and (may_be_sliced or signature.native or not is_elementwise):
            slicing = _slicing(signature, shards[i], sizing) if may_be_sliced else None
            singles.append(Single(signature, i, shards[i], slicing, firsts.get(i, 0)))
            continue
        if filled >= pack_size:
            packs, filled = [*packs, []], 0
        packs[-1].append(i)
        filled += size
    return singles + [Pack(signature, own, shards, firsts) for own in packs]


def _gains_by_packs(plan: Plan, signature: Signature, fused: FusedStages | None) -> bool:
    """A fused kernel takes many leaves in a launch by itself, but the stages before it may not."""
    if not signature.packable:
        return False
    if fused is None:
        return True
    for position, stage in zip(signature.positions, signature.stages, strict=True):
        if position in fused.positions or not stage.formula.is_elementwise:
            continue
        selects_state = stage.state and plan.stages[position].inside is not None
        if selects_state or needs_launch_a_leaf(stage.formula):
            return True
    return False


def _slicing(signature: Signature, shard: Tensor, sizing: _Sizing) -> Slicing | None:
    if signature.draws and not shard.is_contiguous():  # Its memory is not in the flattened order.
        return None
    if signature.is_all_native:
        return None
    if signature.scales and not signature.native:
        return Slicing(sizing.batch_size, ROW, False)
    if not sizing.compiled:
        return Slicing(sizing.batch_size, None, False)
    return Slicing(COMPILED_SLICE, _row_on_gpu(shard.numel()), True)


def _row_on_gpu(size: int) -> int:
    """The length of a leaf's rows, or 1 if it stays flat."""
    others = _OTHER_ROWS if OTHER_ROWS_FROM <= size <= COMPILED_SLICE else ()
    return next((width for width in (GPU_ROW, *others) if not size % width), 1)


def _bundled(
    plan: Plan, blocks: Sequence[Block], shards: Sequence[Tensor], sizing: _Sizing
) -> list[list[Block]]:
    """One signature's blocks, divided into bundles."""
    bundles: dict[Hashable, list[Block]] = {}
    in_order, goes_by_shape = blocks[0].signature.in_order, blocks[0].signature.goes_by_shape
    for block in blocks:
        leaf = block.leaves[0]
        key: Hashable = None
        if in_order:  # Each leaf is alone, so that it can take its turn.
            key = leaf
        elif goes_by_shape:  # The key must not differ between ranks.
            key = plan.table.rows_of(plan.route(leaf), leaf) if sizing.fused else None
        elif block.signature.is_all_native:
            key = _is_flat(block, shards), _is_plain(shards[leaf])
        elif isinstance(block, Single):  # Uncompiled, a call's leaves have equal hyperparameters.
            rows = None if sizing.compiled else plan.table.rows_of(plan.route(leaf), leaf)
            key = block.slicing or shards[leaf].is_contiguous(), rows
        bundles.setdefault(key, []).append(block)
    return list(bundles.values())


def _bundle(
    blocks: list[Block], shards: Sequence[Tensor], batch_size: int, dealer: Dealer
) -> Bundle:
    first, leaves = blocks[0], [leaf for block in blocks for leaf in block.leaves]
    signature, width = first.signature, 0
    if isinstance(first, Single) and first.slicing is not None and first.slicing.side_by_side:
        width = min(LEAVES_A_LAUNCH, loops_a_launch())
        width = max(width // SLOWER_WITH_DRAWS, 1) if signature.draws else width
    is_plain = isinstance(first, Pack) or all(_is_plain(shards[i]) for i in leaves)
    is_flat = all(_is_flat(block, shards) for block in blocks)
    is_dealt = any(stage.needs_gather for stage in signature.stages)
    deal = dealer.deal(signature, leaves) if is_dealt else None
    return Bundle(blocks, batch_size, width, is_plain, is_flat, deal)


def _is_plain(shard: Tensor) -> bool:
    return type(shard) is Tensor and not shard.is_neg()


def _is_flat(block: Block, shards: Sequence[Tensor]) -> bool:
    """Random bits and int8 blocks go by the flattened order, so they need a contiguous leaf."""
    shard = shards[block.leaves[0]]
    return shard.is_contiguous() if block.signature.draws else is_dense(shard)
