"""A chain laid over an optimizer's parameters, before the param groups set its values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn.parameter import is_lazy

from ..._compat.torch_private import is_fsdp1_piece
from ..._plan.builder import PlanBuilder
from ..._plan.stage import Stage, by_leaf
from ..._rule.fields import NonNegative
from ..._rule.promise import traceable
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.leaves import Leaves, Members, check_tensor
from .params import UNNAMED, ModelFacts, Names, ParamGroup, params_of, with_shapes


@traceable
@dataclass(frozen=True)
class lr_multiplier(Rule):
    """Gives a chain without a rate stage the `lr` that torch's schedulers need."""

    lr: NonNegative = 1.0

    on_sparse = "rows"

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad * s.lr, {}


class UngroupedPlan:
    """The chain's stages over the groups' parameters, with the chain's own values.

    New param groups are made from it, and `GroupReader` turns it into a plan.
    """

    def __init__(
        self,
        tx: GradientTransformation,
        groups: Sequence[ParamGroup],
        model: ModelFacts,
        lazy_shape: Sequence[int] = (),
        partial: bool = False,
    ) -> None:
        """With `partial`, the groups are only some of the optimizer's."""
        self.group_of: list[int] = []  # This has the index of each leaf's group.
        for index, group in enumerate(groups):
            self.group_of += [index] * len(group["params"])
        count = len(self.group_of)
        leaves = _leaves(groups, model.names, lazy_shape)
        self.builder = PlanBuilder(leaves._replace(partial=partial, layers=model.layers))
        in_groups = frozenset(range(count))
        self.stages = self._with_multiplier(self.builder.stages(tx, in_groups), in_groups)
        self.builder.freeze(range(count, len(leaves.names)))
        self.routes = by_leaf(self.stages, count)
        self._owners = self._owners_by_leaf()

    def owners(self, leaf: int) -> dict[str, Stage]:
        """For each key that the leaf's group shows, the stage whose value it is."""
        return self._owners[leaf]

    def one_leaf_a_group(self) -> dict[int, int]:
        """For the index of each group that has parameters, one of its leaves."""
        return {index: leaf for leaf, index in enumerate(self.group_of)}

    def _with_multiplier(self, stages: Sequence[Stage], in_groups: Members) -> list[Stage]:
        """The stages, with an `lr_multiplier` for the leaves that no stage gives a rate."""
        rated = [stage.reach for stage in stages if "lr" in stage.group_keys()]
        unrated = in_groups.difference(*rated)
        has_a_rate = bool(rated)
        completed = []
        for stage in stages:
            # A stage that reads the new weights must see the multiplier's effect.
            reads_weights = stage.rule.role in ("weights", "constraint", "rounding")
            if reads_weights and (reached := unrated & stage.reach):
                completed += self.builder.stages(lr_multiplier(), reached)
                unrated -= reached
                has_a_rate = True
            completed.append(stage)
        if unrated or not has_a_rate:
            completed += self.builder.stages(lr_multiplier(), unrated)
        return completed

    def _owners_by_leaf(self) -> list[dict[str, Stage]]:
        """Leaves that meet the same stages share one dict."""
        reaching = by_leaf(self.stages, len(self.group_of), reach=True)
        known: dict[tuple[int, ...], dict[str, Stage]] = {}
        by_leaves = []
        for acting, masked in zip(self.routes, reaching, strict=True):
            places = (*acting, *masked)
            if places not in known:
                known[places] = self._owners_among(places)
            by_leaves.append(known[places])
        return by_leaves

    def _owners_among(self, places: Sequence[int]) -> dict[str, Stage]:
        owners: dict[str, Stage] = {}
        for place in places:
            stage = self.stages[place]
            for key in stage.group_keys():
                owners.setdefault(key, stage)
        return owners


def _leaves(
    groups: Sequence[ParamGroup], names_in_module: Names, lazy_shape: Sequence[int]
) -> Leaves:
    """The groups' parameters, then the module's others, which patterns may match too."""
    others = dict(names_in_module)
    params = params_of(groups)
    names: list[str] = []
    aliases: list[tuple[str, ...]] = []
    for i, (param, given) in enumerate(zip(params, _given_names(groups), strict=True)):
        real_names = [] if given is None or given.startswith(UNNAMED) else [given]
        if others:
            real_names = others.pop(param, real_names)
        name = real_names[0] if real_names else given or str(i)
        _check_param(name, param)
        names.append(name)
        aliases.append(tuple(real_names))
    taken = set(names)
    if len(taken) < len(names):  # Two modules in one optimizer may both have a "weight".
        names = [f"{i}:{name}" for i, name in enumerate(names)]
    for param, real_names in others.items():
        if real_names[0] not in taken:
            params.append(param)
            names.append(real_names[0])
            aliases.append(tuple(real_names))
    return Leaves(tuple(names), with_shapes(params, lazy_shape), tuple(aliases))


def _given_names(groups: Sequence[ParamGroup]) -> Iterator[str | None]:
    """A framework that swaps a group's parameters leaves the old names behind."""
    for group in groups:
        names = group.get("param_names", ())
        count = len(group["params"])
        yield from names if len(names) == count else [None] * count


def _check_param(name: str, param: Tensor) -> None:
    if not is_lazy(param):
        check_tensor(name, param, "The optimizer")
    if is_fsdp1_piece(param):
        raise ValueError(
            "FSDP1 hands over flat pieces of parameters, on which norms and shape-based masks "
            "are wrong. Use torch.distributed.fsdp.fully_shard (FSDP2)."
        )
