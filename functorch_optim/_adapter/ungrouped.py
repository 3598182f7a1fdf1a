"""A chain laid over an optimizer's parameters, before the param groups set its values."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._compat.torch_private import is_fsdp1_piece
from .._plan.builder import PlanBuilder
from .._plan.stage import Stage, by_leaf
from .._rule.fields import NonNegative
from .._rule.promise import traceable
from .._rule.rule import LeafState, Rule, Stepped
from .._rule.scalars import Scalars
from .._rule.transformation import GradientTransformation
from .._trees.leaves import Leaves, Members, check_tensor

ParamGroup: TypeAlias = dict[str, Any]
Names: TypeAlias = Mapping[Tensor, list[str]]  # These are each parameter's names in the module.
# These two are in each group, because torch.distributed.checkpoint drops other top-level keys.
VERSION, CHAIN = "format_version", "chain"
UNNAMED = "#"  # This begins the name that a nameless parameter gets among named ones.
_PARAMS = operator.itemgetter("params")


@traceable
@dataclass(frozen=True)
class lr_multiplier(Rule):
    """Gives a chain without a rate stage the `lr` that torch's schedulers need."""

    lr: NonNegative = 1.0

    on_sparse = "rows"

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad * s.lr, {}


def params_of(groups: Sequence[ParamGroup]) -> list[Tensor]:
    return list(itertools.chain.from_iterable(map(_PARAMS, groups)))


def with_shapes(params: Sequence[Tensor], shape: Sequence[int] = ()) -> list[Tensor]:
    """The parameters, with a stand-in for each of a lazy module's, which has no shape yet."""
    return [torch.empty(shape, device="meta") if is_lazy(param) else param for param in params]


def _given_names(groups: Sequence[ParamGroup]) -> Iterator[str | None]:
    for group in groups:
        names = group.get("param_names", ())
        yield from names if len(names) == len(group["params"]) else [None] * len(group["params"])


def _leaves(
    groups: Sequence[ParamGroup], names_in_module: Names, lazy_shape: Sequence[int]
) -> Leaves:
    """The groups' parameters, then the module's others, which patterns may match too."""
    in_module = dict(names_in_module)
    params = params_of(groups)
    names: list[str] = []
    aliases: list[tuple[str, ...]] = []
    for i, (param, given) in enumerate(zip(params, _given_names(groups), strict=True)):
        own = [given] if given is not None and not given.startswith(UNNAMED) else []
        aliases.append(tuple(in_module.pop(param, own) if in_module else own))
        names.append(aliases[-1][0] if aliases[-1] else given or str(i))
        if not is_lazy(param):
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
        with_shapes([*params, *others], lazy_shape),
        (*aliases, *map(tuple, others.values())),
    )


class UngroupedPlan:
    """The chain's stages over the groups' parameters, with the chain's own values.

    New param groups are made from it, and `GroupReader` turns it into a plan.
    """

    def __init__(
        self,
        tx: GradientTransformation,
        groups: Sequence[ParamGroup],
        names_in_module: Names,
        lazy_shape: Sequence[int] = (),
        partial: bool = False,
    ) -> None:
        self.group_of = [g for g, group in enumerate(groups) for _ in group["params"]]
        self.builder = PlanBuilder(
            _leaves(groups, names_in_module, lazy_shape)._replace(partial=partial)
        )
        within = frozenset(range(len(self.group_of)))
        self.stages = self.builder.stages(tx, within)
        self.builder.freeze(range(len(within), len(self.builder.leaves.names)))
        self._add_multiplier(within)
        self.routes = by_leaf(self.stages, len(within))
        reaching = by_leaf(self.stages, len(within), reach=True)
        patterns = [
            (*members, *others) for members, others in zip(self.routes, reaching, strict=True)
        ]
        known = {pattern: self._owners_among(pattern) for pattern in set(patterns)}
        self._owners = list(map(known.__getitem__, patterns))

    def _add_multiplier(self, within: Members) -> None:
        rated = [stage.reach for stage in self.stages if "lr" in stage.group_keys()]
        unrated = within.difference(*rated)
        stages, lacks_one = [], not rated
        for stage in self.stages:  # Stages that read the new weights must see its effect.
            reads_weights = stage.rule.role in ("weights", "constraint", "rounding")
            if reads_weights and (own := unrated & stage.reach):
                stages += self.builder.stages(lr_multiplier(), own)
                unrated, lacks_one = unrated - own, False
            stages.append(stage)
        if unrated or lacks_one:
            stages += self.builder.stages(lr_multiplier(), unrated)
        self.stages[:] = stages

    def _owners_among(self, places: Sequence[int]) -> dict[str, Stage]:
        owners: dict[str, Stage] = {}
        for stage in map(self.stages.__getitem__, dict.fromkeys(places)):
            for key in stage.group_keys():
                owners.setdefault(key, stage)
        return owners

    def one_leaf_a_group(self) -> dict[int, int]:
        return {g: leaf for leaf, g in enumerate(self.group_of)}

    def owners(self, leaf: int) -> dict[str, Stage]:
        """For each key that the leaf's group shows, the stage whose value it is."""
        return self._owners[leaf]
