"""A chain laid over an optimizer's parameters, before the param groups have their say."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor, nn

from .._compat.torch_private import is_fsdp1_piece
from .._plan.builder import PlanBuilder
from .._plan.stage import Stage
from .._rule.fields import NonNegative
from .._rule.rule import LeafState, Rule, Stepped
from .._rule.scalars import Scalars
from .._rule.transformation import GradientTransformation
from .._trees.leaves import Leaves, check_tensor
from .._trees.names import aliases_in
from .._trees.selectors import Members

ParamGroup: TypeAlias = dict[str, Any]
UNNAMED = "#"  # begins the name that a nameless parameter gets among named ones


@dataclass(frozen=True)
class lr_multiplier(Rule):
    """Gives a chain without a rate stage the `lr` that torch's schedulers need."""

    lr: NonNegative = 1.0

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad * s.lr, {}


def params_of(groups: Sequence[ParamGroup]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def _given_names(groups: Sequence[ParamGroup]) -> Iterator[str | None]:
    for group in groups:
        names = group.get("param_names", ())
        yield from names if len(names) == len(group["params"]) else [None] * len(group["params"])


def _leaves(groups: Sequence[ParamGroup], module: nn.Module | None) -> Leaves:
    """The groups' parameters, then the module's others, which patterns may match too."""
    in_module = aliases_in(module)
    params = params_of(groups)
    names: list[str] = []
    aliases: list[tuple[str, ...]] = []
    for i, (param, given) in enumerate(zip(params, _given_names(groups), strict=True)):
        own = [given] if given is not None and not given.startswith(UNNAMED) else []
        aliases.append(tuple(in_module.pop(param, own)))
        names.append(aliases[-1][0] if aliases[-1] else given or str(i))
        check_tensor(names[-1], param, "The optimizer")
        if is_fsdp1_piece(param):
            raise ValueError(
                "FSDP1 hands over flat pieces of parameters, on which norms and shape-based masks "
                "are wrong. Use torch.distributed.fsdp.fully_shard (FSDP2)."
            )
    taken = set(names)
    others = {param: own for param, own in in_module.items() if own[0] not in taken}
    # Two modules in one optimizer may both have a "weight".
    if len(taken) < len(names):
        names = [f"{i}:{name}" for i, name in enumerate(names)]
    return Leaves(
        (*names, *[own[0] for own in others.values()]),
        [*params, *others],
        (*aliases, *map(tuple, others.values())),
    )


class Draft:
    """The chain's stages over the groups' parameters, with the chain's own values.

    New param groups are made from it, and `GroupReader` turns it into a plan.
    """

    def __init__(
        self, tx: GradientTransformation, groups: Sequence[ParamGroup], module: nn.Module | None
    ) -> None:
        self.group_of = [g for g, group in enumerate(groups) for _ in group["params"]]
        self.builder = PlanBuilder(_leaves(groups, module))
        within = tuple([i < len(self.group_of) for i in range(len(self.builder.leaves.names))])
        self.stages = self.builder.stages(tx, within)
        self.builder.freeze([not own for own in within])
        self._add_multiplier(within)
        self._owners: dict[tuple[Any, ...], dict[str, Stage]] = {}

    def _add_multiplier(self, within: Members) -> None:
        rated = [stage for stage in self.stages if "lr" in stage.group_keys()]
        unrated = tuple(
            [own and not any(s.reach[i] for s in rated) for i, own in enumerate(within)]
        )
        if any(unrated) or not rated:
            roles = [stage.rule.role for stage in self.stages]
            place = roles.index("weights") if "weights" in roles else len(roles)
            self.stages[place:place] = self.builder.stages(lr_multiplier(), unrated)

    def owners(self, leaf: int) -> dict[str, Stage]:
        """For each key that the leaf's group shows, the stage whose value it is."""
        pattern = tuple([(stage.members[leaf], stage.reach[leaf]) for stage in self.stages])
        if pattern not in self._owners:
            owners: dict[str, Stage] = {}
            members = [stage for stage in self.stages if stage.members[leaf]]
            for stage in (*members, *[stage for stage in self.stages if stage.reach[leaf]]):
                for key in stage.group_keys():
                    owners.setdefault(key, stage)
            self._owners[pattern] = owners
        return self._owners[pattern]
