"""Checking `replicas=` and `pipeline=`, so that all ranks refuse what one of them must."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._engine.distributed.owners import Ranks, sharded_again
from .._plan.plan import Plan
from .._plan.stage import Stage
from .._rule.roles import Ascent
from .._rule.rule import options_only
from .._tracing.formula import formula_of
from .._trees.names import aliases_in
from .._trees.shards import first_position, in_process_group, local
from .ungrouped import UNNAMED, Names, ParamGroup, params_of, with_shapes


def ranks_of(replicas: Any, pipeline: Any) -> Ranks:
    ranks = Ranks(_group("replicas", replicas), _group("pipeline", pipeline), True)
    if ranks.replicas is not None and ranks.pipeline is not None:
        first, second = (set(dist.get_process_group_ranks(group)) for group in ranks[:2])
        if len(first & second) > 1:
            raise ValueError(
                f"The ranks {sorted(first & second)} are in both replicas= and pipeline=, but "
                "cannot hold both the same and other parameters. Pass two axes of one mesh."
            )
    return ranks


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


def held_elsewhere(group: Any, module: nn.Module | None, groups: Sequence[ParamGroup]) -> Names:
    """The other ranks' named parameters, so that patterns and layer decay see the whole model."""
    named = {
        param: [name]
        for own in groups
        for name, param in zip(own.get("param_names", ()), own["params"], strict=False)
        if not name.startswith(UNNAMED)
    } | aliases_in(module)
    mine = {names[0]: (names, with_shapes([param])[0].shape) for param, names in named.items()}
    found: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(found, mine, group)
    others = {key: own for theirs in found for key, own in theirs.items() if key not in mine}
    return {torch.empty(shape, device="meta"): names for names, shape in others.values() if mine}


def planned_together(
    optimizer: torch.optim.Optimizer, ranks: Ranks, make_plan: Callable[[], Plan]
) -> Plan:
    """The plan, once all ranks of both groups have made theirs, and these fit one another."""
    if ranks.replicas is None and ranks.pipeline is None:
        return make_plan()
    plan, problem = None, None
    try:
        plan = make_plan()
        if ranks.pipeline is not None:
            _check_pipeline(plan.stages, params_of(optimizer.param_groups))
    except ValueError as error:
        problem = f"On rank {dist.get_rank()}: {error}"
    holdings = plan and _holdings(plan, with_shapes(params_of(optimizer.param_groups)))
    for group, facts, mismatch in (
        (ranks.replicas, holdings, "replicas= needs the same chain and the same weights or shards"),
        (ranks.pipeline, plan and _sums(plan), "pipeline= needs the same sums in the same order"),
    ):
        if group is not None:
            found: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(found, (problem, facts), group)
            problem = next((own for own, _ in found if own), None)
            problem = problem or _difference(mismatch, [own for _, own in found], group)
    if problem is not None:
        raise ValueError(problem)
    assert plan is not None
    return plan


def _check_pipeline(stages: Sequence[Stage], params: Sequence[Tensor]) -> None:
    if not any(param.requires_grad for param in params):
        raise ValueError(
            "no parameter requires a gradient. Build no optimizer on this rank, and give the "
            "others a pipeline= group without it."
        )
    for stage in stages:
        if stage.plain is not None:
            reason = f"is a {stage.plain.description}, which would see only this rank's parameters"
        elif stage.rule.needs_value:
            reason = "reads the loss, which only the last rank has"
        elif mixes_leaves(stage):
            reason = "may work out its scalars from those of several leaves, and not from `sums`"
        else:
            continue
        raise ValueError(
            f"pipeline= adds up the sums of rules, but {stage.title} {reason}. Drop it."
        )


def mixes_leaves(stage: Stage) -> bool:
    rule = stage.rule
    has_values_by_leaf = rule.sums or rule.leaf_scalars or not rule.needs_grad
    return bool(has_values_by_leaf) and formula_of(options_only(rule)).mixes_leaves()


def _holdings(plan: Plan, params: Sequence[Tensor]) -> list[str]:
    facts = [stage.title for stage in plan.stages]
    for name, param, frozen in zip(plan.leaves.names, params, plan.frozen, strict=False):
        if not frozen:
            shape, first = tuple(local(param).shape), first_position(param)
            facts.append(f"{name!r} as {param.dtype} of shape {shape}, from element {first} on")
    return facts


def _sums(plan: Plan) -> list[str]:
    return [
        stage.title
        for stage in plan.stages
        if (stage.rule.sums and not stage.rule.sums_per_leaf) or isinstance(stage.rule, Ascent)
    ]


def _difference(needed: str, facts: list[list[str]], group: Any) -> str | None:
    ranks = dist.get_process_group_ranks(group)
    for rank, own in zip(ranks, facts, strict=True):
        for first, other in zip([*facts[0], "no more"], [*own, "no more"], strict=False):
            if first != other:
                return (
                    f"{needed} on all its ranks, but rank {ranks[0]} has {first} where rank {rank} "
                    f"has {other}. Check the group, and build the optimizer alike on each rank."
                )
    return None


def shard_owned_state(optimizer: torch.optim.Optimizer) -> None:
    """Fetch the state that stays with its owners. The next step takes it back to them."""
    for param in params_of(optimizer.param_groups) if in_process_group() else ():
        entry = optimizer.state.get(param, {})
        for key, value in list(dict.items(entry)):
            if (sharded := sharded_again(value, param)) is not value:
                entry[key] = sharded
