"""Building an optimizer together with the other ranks, so that all refuse what one of them must."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._engine.distributed.owners import Ranks
from .._plan.plan import Plan
from .._plan.stage import Stage
from .._rule.promise import missing_promise
from .._rule.roles import Ascent
from .._rule.rule import options_only
from .._tracing.formula import formula_of
from .._trees.names import Layers, aliases_in, layers_in
from .._trees.shards import first_position, local
from .groups.params import UNNAMED, Names, ParamGroup, params_of, with_shapes
from .ranks import spans_the_tree

_SAME_WEIGHTS = "replicas= needs the same chain and the same weights or shards"
_SAME_SUMS = "pipeline= needs the same sums in the same order"


class Elsewhere(NamedTuple):
    """What a pipeline's other ranks hold, so that patterns and layer decay see the whole model."""

    names: Names  # The keys are stand-ins, which have only the parameters' shapes.
    layers: Layers


def held_elsewhere(
    pipeline: Any, module: nn.Module | None, groups: Sequence[ParamGroup]
) -> Elsewhere:
    named = {}
    for group in groups:
        for name, param in zip(group.get("param_names", ()), group["params"], strict=False):
            if not name.startswith(UNNAMED):
                named[param] = [name]
    named |= aliases_in(module)
    mine = {}
    for names, param in zip(named.values(), with_shapes(list(named)), strict=True):
        mine[names[0]] = names, param.shape
    layers = Layers() if module is None else layers_in(module)
    everyones = {}
    for theirs, their_layers in _gathered((mine, layers), pipeline):
        everyones.update(theirs)
        layers = layers.union(their_layers)
    stand_ins = {}
    for key, (names, shape) in everyones.items():
        if mine and key not in mine:
            stand_ins[torch.empty(shape, device="meta")] = names
    return Elsewhere(stand_ins, layers)


def planned_together(
    optimizer: torch.optim.Optimizer, ranks: Ranks, make_plan: Callable[[], Plan]
) -> Plan:
    """The plan, once all ranks of both groups have made theirs, and these fit one another."""
    if ranks.replicas is None and ranks.pipeline is None:
        return make_plan()
    problem = None
    holdings: list[str] = []
    sums: list[str] = []
    try:
        plan = make_plan()
        params = params_of(optimizer.param_groups)
        if ranks.pipeline is not None:
            _check_pipeline(plan.stages, params)
        holdings = _holdings(plan, with_shapes(params))
        sums = [s.title for s in plan.stages if spans_the_tree(s) or isinstance(s.rule, Ascent)]
    except ValueError as error:
        problem = f"On rank {dist.get_rank()}: {error}"
    if ranks.replicas is not None:
        problem = _shared_problem(ranks.replicas, problem, holdings, _SAME_WEIGHTS)
    if ranks.pipeline is not None:
        problem = _shared_problem(ranks.pipeline, problem, sums, _SAME_SUMS)
    if problem is not None:
        raise ValueError(problem)
    return plan


def why_leaves_mix(stage: Stage) -> str | None:
    """Why a stage might not give the same result on some leaves at a time."""
    rule = stage.rule
    has_values_by_leaf = rule.sums or rule.leaf_scalars or not rule.needs_grad
    if not (has_values_by_leaf and formula_of(options_only(rule)).mixes_leaves()):
        return None
    reason = "may work out its scalars from those of several leaves"
    missing = missing_promise(options_only(rule))
    return f"{reason} (to show that it does not, it {missing})" if missing else reason


def _check_pipeline(stages: Sequence[Stage], params: Sequence[Tensor]) -> None:
    if not any(param.requires_grad for param in params):
        raise ValueError(
            "no parameter requires a gradient. Build no optimizer on this rank, and give the "
            "others a pipeline= group without it."
        )
    for stage in stages:
        if reason := _why_not_in_a_pipeline(stage):
            raise ValueError(
                f"pipeline= adds up the sums of rules, but {stage.title} {reason}. Drop it."
            )


def _why_not_in_a_pipeline(stage: Stage) -> str | None:
    if stage.plain is not None:
        return f"is a {stage.plain.description}, which would see only this rank's parameters"
    if stage.rule.needs_value:
        return "reads the loss, which only the last rank has"
    return why_leaves_mix(stage)


def _holdings(plan: Plan, params: Sequence[Tensor]) -> list[str]:
    facts = [stage.title for stage in plan.stages]
    for name, param, is_frozen in zip(plan.leaves.names, params, plan.frozen, strict=False):
        if not is_frozen:
            shape = tuple(local(param).shape)
            first = first_position(param)
            facts.append(f"{name!r} as {param.dtype} of shape {shape}, from element {first} on")
    return facts


def _shared_problem(group: Any, problem: str | None, facts: list[str], needed: str) -> str | None:
    """The first rank's problem that has one, or else the first difference in the ranks' facts."""
    problems, everyones_facts = zip(*_gathered((problem, facts), group), strict=True)
    if any(problems):
        return str(next(filter(None, problems)))
    ranks = dist.get_process_group_ranks(group)
    for rank, theirs in zip(ranks, everyones_facts, strict=True):
        for first, other in itertools.zip_longest(everyones_facts[0], theirs, fillvalue="no more"):
            if first != other:
                return (
                    f"{needed} on all its ranks, but rank {ranks[0]} has {first} where rank {rank} "
                    f"has {other}. Check the group, and build the optimizer alike on each rank."
                )
    return None


def on_device_of(groups: Sequence[ParamGroup]) -> contextlib.AbstractContextManager[None]:
    """NCCL sends objects through the current device, which a script need not have set."""
    devices = [param.device for param in params_of(groups) if param.device.type != "cpu"]
    return torch.accelerator.device_index(devices[0].index if devices else None)


def _gathered(mine: Any, group: Any) -> list[Any]:
    found: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(found, mine, group)
    return found
