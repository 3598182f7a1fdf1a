"""Dividing the leaves into blocks and bundles. The sizes that tune torch's operations are here."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from .._plan.plan import Plan
from .._trees.shards import first_position
from .backends.foreach import needs_launch_a_leaf
from .backends.torch_fused import FusedStages
from .blocks import ROW, Signature
from .bundles import Block, Bundle
from .compiler import loops_a_launch
from .distributed.owners import Dealer
from .packs import Pack
from .singles import Single, Slicing
from .strides import is_dense

# Below this size, copying a leaf into a pack and back costs less than a launch of its own.
PACK_BELOW = 1 << 17
# On a CPU, torch's kernels loop over their leaves, so from this number of small ones a pack wins.
MANY_SMALL_LEAVES = 32
# Each of torch's operations makes a temporary, which should stay in a CPU's cache.
EAGER_SLICE = 1 << 18
FUSED_SLICE = 1 << 20  # The stages before a fused kernel mostly make only one temporary.
STACK_ON_CPU = 1 << 20  # The most values in a stack of whole leaves.
# On a GPU a batch only bounds the temporaries. The tree makes so many, within these limits.
BATCHES_ON_GPU = 16
SMALLEST_BATCH = 1 << 21
LARGEST_BATCH = 1 << 27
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


class Sizing(NamedTuple):
    """What decides the size of a signature's pieces."""

    compiled: bool
    batch_size: int
    fused: FusedStages | None  # The last stages, if one of torch's kernels may take them.


def batch_size_for(signature: Signature, total: int, ends_fused: bool) -> int:
    """The most elements for an uncompiled call, in a tree with `total` elements."""
    if not signature.on_cpu:
        return min(max(total // BATCHES_ON_GPU, SMALLEST_BATCH), LARGEST_BATCH)
    if ends_fused:
        return FUSED_SLICE
    return STACK_ON_CPU if signature.goes_by_shape else EAGER_SLICE


def bundles_of(
    plan: Plan,
    signature: Signature,
    leaves: list[int],
    shards: Sequence[Tensor],
    sizing: Sizing,
    dealer: Dealer,
) -> list[Bundle]:
    """The bundles for the leaves of one signature."""
    blocks = _blocks(plan, signature, leaves, shards, sizing)
    groups = _bundled(plan, blocks, shards, sizing)
    return [_bundle(alike, shards, sizing.batch_size, dealer) for alike in groups]


def _blocks(
    plan: Plan, signature: Signature, leaves: list[int], shards: Sequence[Tensor], sizing: Sizing
) -> list[Block]:
    params = plan.leaves.tensors
    if signature.goes_by_shape:  # The largest come first, in one order on all ranks.
        leaves = sorted(leaves, key=lambda i: (-params[i].numel(), params[i].shape))
    firsts: Mapping[int, int] = {i: first_position(params[i]) for i in leaves if signature.draws}
    small = sum(shards[i].numel() < PACK_BELOW for i in leaves)
    below = PACK_BELOW if _gains_by_packs(plan, signature, sizing.fused, small) else 0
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
            packs.append([])
            filled = 0
        packs[-1].append(i)
        filled += size
    return singles + [Pack(signature, pack, shards, firsts) for pack in packs]


def _gains_by_packs(
    plan: Plan, signature: Signature, fused: FusedStages | None, small: int
) -> bool:
    """A fused kernel takes many leaves in one launch, but the stages before it may not."""
    if not signature.packable:
        return False
    if fused is None or (signature.on_cpu and small >= MANY_SMALL_LEAVES):
        return True
    for position, stage in zip(signature.positions, signature.stages, strict=True):
        if position in fused.positions or not stage.formula.is_elementwise:
            continue
        selects_state = stage.state and plan.stages[position].inside is not None
        if selects_state or needs_launch_a_leaf(stage.formula):
            return True
    return False


def _slicing(signature: Signature, shard: Tensor, sizing: Sizing) -> Slicing | None:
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
    plan: Plan, blocks: Sequence[Block], shards: Sequence[Tensor], sizing: Sizing
) -> list[list[Block]]:
    """One signature's blocks, divided into bundles."""
    bundles: dict[Hashable, list[Block]] = {}
    in_order = blocks[0].signature.in_order
    goes_by_shape = blocks[0].signature.goes_by_shape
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
    first = blocks[0]
    leaves = [leaf for block in blocks for leaf in block.leaves]
    signature = first.signature
    width = 0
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
