"""The layout: where each leaf lives during a step, and which kernels it needs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from .._plan.plan import Plan
from .._tracing.formula import Formula, Way
from .._trees.shards import Sharding
from .backends.torch_fused import Counts, TorchFused, fused_stages
from .bundles import Block, Bundle
from .distributed.owners import Dealer, Ranks
from .leaf_sums import gathers
from .packs import Pack
from .signatures import leaves_by_signature
from .sizing import Sizing, batch_size_for, bundles_of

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
    bundles = []
    torch_fused = {}
    counts = Counts()
    dealer = Dealer(plan, ranks)
    for signature, leaves in by_signature.items():
        fused = None if compiled else fused_stages(plan, formulas, signature, leaves[0])
        batch_size = batch_size_for(signature, total, fused is not None)
        sizing = Sizing(compiled and not signature.native, batch_size, fused)
        for bundle in bundles_of(plan, signature, leaves, shards, sizing, dealer):
            bundles.append(bundle)
            if fused is not None and _suits_fused_kernels(bundle, shards):
                torch_fused[bundle] = TorchFused(plan, fused, bundle, counts)

    turn = {leaf: place for place, leaf in enumerate(plan.leaves.pure_order())}
    bundles.sort(key=lambda bundle: (bundle.packed, turn[bundle.leaves[0]]))
    bundles_at: dict[int, list[Bundle]] = {stage.position: [] for stage in plan.stages}
    for bundle in bundles:
        for position in bundle.stages:
            bundles_at[position].append(bundle)
    # Ranks may pack their shards differently, but must make their collectives in one order.
    shardings = list(dict.fromkeys(signature.sharding for signature in by_signature)) or [None]
    blocks = [block for bundle in bundles for block in bundle.blocks]
    return Layout(
        plan=plan.without_tensors(),
        compiled=compiled,
        bundles=bundles,
        bundles_at=bundles_at,
        blocks=blocks,
        packs=[block for block in blocks if isinstance(block, Pack)],
        singles=[leaf for bundle in bundles if not bundle.packed for leaf in bundle.leaves],
        torch_fused=torch_fused,
        fused_counts=counts,
        shardings=shardings,
        by_leaf=_gathers_by_stage(plan, bundles_at, shardings),
        in_order=any(signature.in_order for signature in by_signature),
        trial=_trial(plan, bundles),
        is_elementwise=all(signature.is_elementwise for signature in by_signature),
        is_all_native=all(signature.is_all_native for signature in by_signature),
        pipeline=ranks.pipeline,
    )


def _suits_fused_kernels(bundle: Bundle, shards: Sequence[Tensor]) -> bool:
    """torch's kernels go through the memory of all their operands in one order."""
    if bundle.packed or not bundle.is_plain:
        return False
    return bundle.slicing is not None or all(shards[i].is_contiguous() for i in bundle.leaves)


def _gathers_by_stage(
    plan: Plan, bundles_at: Mapping[int, list[Bundle]], shardings: Sequence[Sharding | None]
) -> dict[tuple[int, Sharding | None], list[Tensor]]:
    by_stage = {}
    for stage in plan.stages:
        for sharding in shardings if stage.rule.sums_per_leaf else ():
            runs = []
            for bundle in bundles_at[stage.position]:
                if bundle.signature.sharding == sharding:
                    runs += [run for block in bundle.blocks for run in block.runs]
            by_stage[stage.position, sharding] = gathers(runs, len(plan.frozen), plan.device)
    return by_stage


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
