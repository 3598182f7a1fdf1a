"""What an optimizer knows of the other ranks, and what it must be told."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._engine.distributed.owners import Ranks, sharded_again
from .._engine.distributed.sharding import mean_across_ranks
from .._plan.plan import Plan
from .._plan.stage import Stage
from .._trees.leaves import is_dtensor
from .._trees.shards import has_other_ranks, in_process_group
from .groups.params import params_of

_REPLICAS = (
    "replicas=, the process group whose ranks hold these same parameters. That is "
    "torch.distributed.group.WORLD under DDP, or a group of one if this rank trains by itself."
)


class Peers(NamedTuple):
    """The other ranks, as the arguments `replicas=` and `pipeline=` describe them."""

    ranks: Ranks = Ranks(takes_owned_state=True)
    are_declared: bool = False  # It is true with either argument, even for a group of one rank.

    def check(self, plan: Plan, params: Sequence[Tensor], module: nn.Module | None) -> None:
        """Raise if a stage's result depends on what the other ranks hold, and nothing says."""
        stage = plan.reads_loss or next(filter(spans_the_tree, plan.stages), None)
        if stage is None or self.are_declared or not has_other_ranks():
            return
        are_sharded = [is_dtensor(param) for param in params if param.requires_grad]
        if all(are_sharded):
            return
        if plan.reads_loss and not any(are_sharded) and ddp_in(module) is None:
            raise ValueError(
                f"{stage.title} reads the loss, and each rank has its own, so replicas would part. "
                "Give the optimizer the DistributedDataParallel model, as params or as module=. "
                f"Or pass {_REPLICAS}"
            )
        problem = f"{stage.title} works on all parameters together, and there are several ranks."
        if module is None:
            raise ValueError(
                f"{problem} To show that this rank has them all, give the optimizer the model, as "
                f"params or as module=. Or pass {_REPLICAS} ZeroRedundancyOptimizer shows each "
                "rank only some parameters: use DDP or FSDP2 in its place."
            )
        shown = set(params)
        for name, param in module.named_parameters():
            if param.requires_grad and param not in shown:
                raise ValueError(
                    f"{problem} This rank's optimizer lacks {name!r}. Under "
                    "ZeroRedundancyOptimizer the result would be wrong: use DDP or FSDP2. If the "
                    f"optimizer is meant for a part of the model, pass {_REPLICAS}"
                )

    def refuse_private_replicas(self, plan: Plan) -> None:
        if plan.takes_examples is not None and not self.is_alone:
            raise ValueError(
                f"{plan.takes_examples.title} does not work with DDP: nothing averages per-example "
                "gradients across ranks, so the replicas would part. Use one process. If the ranks "
                "are independent, or you gather the examples yourself, pass a group of one rank as "
                "replicas=."
            )

    def mean(self, loss: Tensor, params: Sequence[Tensor], module: nn.Module | None) -> Tensor:
        """Ranks that average their gradients must decide by one loss."""
        if not has_other_ranks():
            return loss
        if (ddp := ddp_in(module)) is not None:
            return mean_across_ranks(loss, [ddp.process_group])
        groups = [] if self.ranks.replicas is None else [self.ranks.replicas]
        sharded: Any = next(filter(is_dtensor, params), None)
        if sharded is None:
            return mean_across_ranks(loss, groups)
        mesh = sharded.device_mesh
        groups += mesh.get_all_groups()
        return mean_across_ranks(loss.to(mesh.device_type), groups).to(loss.device)

    @property
    def is_alone(self) -> bool:
        """Whether no other rank has a share in this one's training."""
        names_no_others = self.ranks.replicas is None and self.ranks.pipeline is None
        return not has_other_ranks() or (self.are_declared and names_no_others)


def spans_the_tree(stage: Stage) -> bool:
    """Plain functions take whole trees, so they may sum over them."""
    return stage.plain is not None or bool(stage.rule.sums and not stage.rule.sums_per_leaf)


def ddp_in(module: nn.Module | None) -> DistributedDataParallel | None:
    """`torch.compile` may have wrapped it."""
    children = () if module is None else module.modules()
    return next((child for child in children if isinstance(child, DistributedDataParallel)), None)


def peers_of(replicas: Any, pipeline: Any) -> Peers:
    ranks = Ranks(_group("replicas", replicas), _group("pipeline", pipeline), True)
    if ranks.replicas is not None and ranks.pipeline is not None:
        in_both = set(dist.get_process_group_ranks(ranks.replicas))
        in_both &= set(dist.get_process_group_ranks(ranks.pipeline))
        if len(in_both) > 1:
            raise ValueError(
                f"The ranks {sorted(in_both)} are in both replicas= and pipeline=, but "
                "cannot hold both the same and other parameters. Pass two axes of one mesh."
            )
    return Peers(ranks, are_declared=replicas is not None or pipeline is not None)


def _group(name: str, given: Any) -> Any:
    """A group of one rank has nobody to share with."""
    if given is None:
        return None
    if isinstance(given, dist.device_mesh.DeviceMesh) and given.ndim == 1:
        given = given.get_group()
    if not (in_process_group() and isinstance(given, dist.ProcessGroup)):
        raise ValueError(
            f"{name} must be a process group that holds this rank, or a device mesh with one axis, "
            f"but is {given!r}. For all ranks, pass torch.distributed.group.WORLD."
        )
    return given if dist.get_world_size(given) > 1 else None


def shard_owned_state(optimizer: torch.optim.Optimizer) -> None:
    """Fetch the state that stays with its owners. The next step takes it back to them."""
    if not in_process_group():
        return
    for param in params_of(optimizer.param_groups):
        entry = optimizer.state.get(param, {})
        for key, value in list(entry.items()):
            if (sharded := sharded_again(value, param)) is not value:
                entry[key] = sharded
