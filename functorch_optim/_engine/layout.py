"""Dividing the leaves into blocks. The sizes that tune the engine are all here."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._plan.plan import Plan
from .._rule.numerics import working_dtype
from .._tracing.formula import Formula, Way
from .._trees.shards import Sharding, first_position, sharding_of
from .backends.torch_fused import Counts, FusedStages, TorchFused, fused_stages
from .blocks import ROW, Block, Pack, Signature, Single, Slicing
from .bundles import Bundle
from .compiler import loops_a_launch
from .distributed.owners import Dealer, Ranks
from .kernel import SCRATCH_PREFIX, KernelStage
from .leaf_sums import gathers
from .strides import is_dense

# Below these sizes, copying a leaf into a pack and back costs less than a call of its own.
PACK_BELOW = 1 << 15
PACK_BELOW_ON_GPU = 1 << 17
# A fused kernel of torch's takes many leaves in a call, so a CPU packs them only if there are more.
FEW_SMALL_LEAVES = 8
# Without compilation each operation makes a temporary, which should stay in the CPU's cache.
EAGER_SLICE = 1 << 18
TORCH_FUSED_SLICE = 1 << 20  # The stages before such a kernel mostly make only one.
STACK_ON_CPU = 1 << 20  # The most values in a stack of whole leaves.
# On a GPU a batch only bounds the temporaries. The tree makes so many, within these limits.
BATCHES_ON_GPU = 16
SMALLEST_BATCH, LARGEST_BATCH = 1 << 21, 1 << 27
# A compiled kernel makes no temporaries. This keeps its indices within 32 bits.
COMPILED_SLICE = 1 << 30
# One that writes int8 state does make some, because a block's scale needs all of its new values.
INT8_SLICE_A_THREAD = 1 << 17
COMPILED_PACK = 1 << 22
# How many large leaves a compiled call takes. The time to compile it grows with this.
LEAVES_A_CALL = 8
LEAVES_A_LAUNCH = 12
SLOWER_WITH_DRAWS = 4  # Code that rounds at random is about so many times longer.
# In rows of this length, Triton knows that 16-byte accesses stay within a leaf.
GPU_ROW = 128
# A flat leaf is summed by only 16 thread blocks. From this size on, other rows are worth a kernel.
OTHER_ROWS_FROM = 1 << 20
_OTHER_ROWS = 32, 16, *range(GPU_ROW - 1, 16, -1)
# A tree this small is compiled into one graph, because calls would cost more than the work.
ONE_GRAPH_BLOCKS = 6
ONE_GRAPH_VALUES = 1 << 21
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
    fits_one_graph: bool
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
    by_signature = _by_signature(plan, formulas, ranks.replicas is not None)
    total = sum(shards[i].numel() for leaves in by_signature.values() for i in leaves)
    on_gpu = min(max(total // BATCHES_ON_GPU, SMALLEST_BATCH), LARGEST_BATCH)
    bundles, torch_fused, counts, dealer = [], {}, Counts(), Dealer(plan, ranks)
    for signature, leaves in by_signature.items():
        fused = None if compiled else fused_stages(plan, formulas, signature, leaves[0])
        size = _batch_size(signature, compiled, fused) if signature.on_cpu else on_gpu
        blocks = _blocks(
            plan, signature, leaves, shards, _Sizing(compiled, size, fused is not None)
        )
        for own in _bundled(plan, blocks, shards, compiled, fused is not None):
            bundles.append(bundle := _bundle(own, shards, size, dealer))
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
    is_alone = shardings == [None] and ranks.replicas is None and ranks.pipeline is None
    fits_one_graph = compiled and is_alone and total <= ONE_GRAPH_VALUES and not plan.plain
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
        fits_one_graph and _are_few(blocks),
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


def _by_signature(
    plan: Plan, formulas: Sequence[Sequence[Formula]], has_replicas: bool
) -> dict[Signature, list[int]]:
    """The leaves of each signature, in the order of the first ones."""
    by_signature: dict[Signature, list[int]] = {}
    by_form: dict[Hashable, list[int]] = {}
    for i, param in enumerate(plan.leaves.tensors):
        if not plan.frozen[i]:
            route = plan.route(i)
            variants = [(s.position, s.variant.get(i, 0), plan.kept(s, i).format) for s in route]
            form = tuple(variants), param.shape, param.dtype, param.device, sharding_of(param)
            if form not in by_form:
                signature = _signature(plan, formulas, i, has_replicas)
                by_form[form] = by_signature.setdefault(signature, [])
            by_form[form].append(i)
    return by_signature


def _signature(
    plan: Plan, formulas: Sequence[Sequence[Formula]], leaf: int, has_replicas: bool
) -> Signature:
    param, route = plan.leaves.tensors[leaf], plan.route(leaf)
    sharding, stages, dtypes = sharding_of(param), list[KernelStage](), dict[str, torch.dtype]()
    fits_packs = []  # For each stage that needs whole leaves: whether views of a pack will do.
    for stage in route:
        seen, stored, stored_as = plan.kept(stage, leaf)
        of_rule = formulas[stage.position][stage.variant.get(leaf, 0)]
        formula = of_rule.for_leaf(param, seen)
        held = seen if stored_as is None else stored  # Complex state is held as pairs of reals.
        state = {name: stage.prefix + name for name in held}
        dtypes |= {state[name]: spec.dtype for name, spec in held.items()}
        for name in stage.rule.scratch_keys:
            state[name] = SCRATCH_PREFIX + name
            dtypes[state[name]] = working_dtype(param.dtype)
        own = KernelStage(
            formula,
            tuple(state.items()),
            stored_as,
            plan.residual_key(stage, leaf, param.dtype) if formula.reads_param else None,
            plan.anchor_keys(stage, leaf, param.dtype),
            stage.remembers,
            stage.recalls,
            not formula.is_elementwise if sharding else has_replicas and formula.way is Way.WHOLE,
        )
        # After an earlier gather, the first half would run on whole leaves too.
        is_first = own.needs_gather and not any(earlier.needs_gather for earlier in stages)
        if is_first and formula.way is Way.WHOLE and not own.anchors:
            halves = of_rule.halves(param, seen)
            if halves and (stored_as is None or halves.first_keys.issuperset(stored_as.keys)):
                own = own._replace(halves=halves)
        stages.append(own)
        if not formula.is_elementwise:
            by_itself = formula.way is Way.IN_ORDER or formula.is_stacked or own.needs_gather
            alike = param.numel() > 0 and all(spec.shape == param.shape for spec in seen.values())
            fits_packs.append(alike and not (by_itself or own.draws))
    packable = not fits_packs or (all(fits_packs) and len(fits_packs) < len(stages))
    positions, state_dtypes = tuple([stage.position for stage in route]), tuple(dtypes.items())
    return Signature(
        positions, tuple(stages), state_dtypes, packable, param.dtype, param.device, sharding
    )


def _batch_size(signature: Signature, compiled: bool, fused: FusedStages | None) -> int:
    """The most elements for a call on a CPU that makes temporaries."""
    if signature.goes_by_shape:
        return STACK_ON_CPU
    if compiled and signature.scales:
        return INT8_SLICE_A_THREAD * torch.get_num_threads()
    return EAGER_SLICE if fused is None else TORCH_FUSED_SLICE


class _Sizing(NamedTuple):
    """What decides the size of a signature's pieces."""

    compiled: bool
    batch_size: int
    ends_fused: bool  # Whether one of torch's kernels may take the last stages.


def _blocks(
    plan: Plan, signature: Signature, leaves: list[int], shards: Sequence[Tensor], sizing: _Sizing
) -> list[Block]:
    params = plan.leaves.tensors
    if signature.goes_by_shape:  # The largest come first, in one order on all ranks.
        leaves = sorted(leaves, key=lambda i: (-params[i].numel(), params[i].shape))
    firsts: Mapping[int, int] = {i: first_position(params[i]) for i in leaves if signature.draws}
    below = PACK_BELOW if signature.on_cpu else PACK_BELOW_ON_GPU
    few = sum(shards[i].numel() < below for i in leaves) <= FEW_SMALL_LEAVES
    if not signature.packable or (sizing.ends_fused and (few or not signature.on_cpu)):
        below = 0
    singles: list[Block] = []
    packs: list[list[int]] = []
    pack_size = EAGER_SLICE if signature.on_cpu else sizing.batch_size
    filled = pack_size = COMPILED_PACK if sizing.compiled else pack_size
    is_elementwise = signature.is_elementwise
    for i in leaves:
        size = shards[i].numel()
        if size >= below and (is_dense(shards[i]) or not is_elementwise):
            slicing = _slicing(signature, shards[i], sizing) if is_elementwise else None
            singles.append(Single(signature, i, shards[i], slicing, firsts.get(i, 0)))
            continue
        if filled >= pack_size:
            packs, filled = [*packs, []], 0
        packs[-1].append(i)
        filled += size
    return singles + [Pack(signature, own, shards, firsts) for own in packs]


def _slicing(signature: Signature, shard: Tensor, sizing: _Sizing) -> Slicing | None:
    if signature.draws and not shard.is_contiguous():  # Its memory is not in the flattened order.
        return None
    if signature.scales or (signature.draws and signature.on_cpu and not sizing.compiled):
        return Slicing(sizing.batch_size, ROW, False)
    if not sizing.compiled:
        return Slicing(sizing.batch_size, None, False)
    return Slicing(COMPILED_SLICE, 1 if signature.on_cpu else _row_on_gpu(shard.numel()), True)


def _row_on_gpu(size: int) -> int:
    """The length of a leaf's rows, or 1 if it stays flat."""
    others = _OTHER_ROWS if OTHER_ROWS_FROM <= size <= COMPILED_SLICE else ()
    return next((width for width in (GPU_ROW, *others) if not size % width), 1)


def _bundled(
    plan: Plan, blocks: Sequence[Block], shards: Sequence[Tensor], compiled: bool, ends_fused: bool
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
            key = plan.table.rows_of(plan.route(leaf), leaf) if ends_fused else None
        elif isinstance(block, Single):  # Uncompiled, a call's leaves have equal hyperparameters.
            rows = None if compiled else plan.table.rows_of(plan.route(leaf), leaf)
            key = block.slicing or shards[leaf].is_contiguous(), rows
        bundles.setdefault(key, []).append(block)
    return list(bundles.values())


def _bundle(
    blocks: list[Block], shards: Sequence[Tensor], batch_size: int, dealer: Dealer
) -> Bundle:
    first, leaves = blocks[0], [leaf for block in blocks for leaf in block.leaves]
    signature, width = first.signature, 0
    if isinstance(first, Single) and first.slicing is not None and first.slicing.side_by_side:
        width = LEAVES_A_CALL if signature.on_cpu else min(LEAVES_A_LAUNCH, loops_a_launch())
        width = max(width // SLOWER_WITH_DRAWS, 1) if signature.draws else width
    plain = (type(shards[i]) is Tensor and not shards[i].is_neg() for i in leaves)
    is_dealt = any(stage.needs_gather for stage in signature.stages)
    deal = dealer.deal(signature, leaves) if is_dealt else None
    return Bundle(blocks, batch_size, width, isinstance(first, Pack) or all(plain), deal)


def _are_few(blocks: Sequence[Block]) -> bool:
    """Whether these blocks make a graph that compiles quickly, which one that draws does not."""
    formulas = [stage.formula for block in blocks for stage in block.signature.stages]
    if any(formula.needs_python or formula.is_stacked for formula in formulas):
        return False
    count = sum(1 if block.signature.is_elementwise else len(block.leaves) for block in blocks)
    return count <= ONE_GRAPH_BLOCKS and not any(block.signature.draws for block in blocks)
