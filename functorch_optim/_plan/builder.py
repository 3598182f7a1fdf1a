"""Turning a nested transformation into a flat list of stages."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch

from .._rule.fields import MASK, Traits
from .._rule.rule import Rule
from .._rule.transformation import GradientTransformation
from .._tracing.identity import Identity
from .._trees.leaves import Leaves, Members
from .._trees.pairs import is_inexact
from .._trees.selectors import Mask, Selector, both, select, without
from .._trees.structure import is_tree
from .stage import Stage
from .values import PerLeaf, as_option, can_be_saved, flags, per_leaf

_NO_RULE, _UNLISTED = Rule(), Traits(listed=False)


class Composite(GradientTransformation, ABC):
    """A transformation that is no stage itself, but yields those of others, edited."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        tx = object.__new__(cls)
        if not torch.compiler.is_compiling():
            object.__setattr__(tx, "_identity", Identity(tx))
        return tx

    @abstractmethod
    def _stages(self, builder: "PlanBuilder", within: Members) -> list[Stage]:
        """The stages over the leaves in `within`, in order."""


class PlanBuilder:
    """Lays a transformation over leaves, and collects what its wrappers note about them.

    One builder serves one transformation once. `Plan` takes over what it has collected.
    """

    def __init__(self, leaves: Leaves) -> None:
        self.leaves = leaves
        self.frozen = {i for i, x in enumerate(leaves.tensors) if not is_inexact(x)}
        # Each leaf's groups and parts, outermost first, as (rank, name).
        self.labels: list[tuple[tuple[int, str], ...]] = [()] * len(leaves.names)
        # For each set of groups or parts: the values that each name sets.
        self.declared: list[dict[str, dict[str, Any]]] = []
        self.unclaimed: list[int] = []  # leaves that no part takes, which must end up frozen
        self.tells_leaves_apart = False  # It is true once a mask or a tree of values is used.
        self._serial = 0
        self._selected: dict[Selector, Members] = {}

    def stages(self, tx: GradientTransformation, within: Members | None = None) -> list[Stage]:
        """`tx` over the leaves in `within`, or over all."""
        stages = self._stages_of(tx, self.leaves.everyone() if within is None else within)
        if tx._defaulted is None:
            return stages
        return [s._replace(defaulted=tx._defaulted.union(s.defaulted or ())) for s in stages]

    def _stages_of(self, tx: GradientTransformation, within: Members) -> list[Stage]:
        if isinstance(tx, Composite):
            return tx._stages(self, within)
        if isinstance(tx, Rule):
            return [self._stage(tx, within)]
        return [Stage(_NO_RULE, "GradientTransformation", within, within, {}, tx._plain)]

    def _stage(self, rule: Rule, within: Members) -> Stage:
        name, leaves = type(rule).__name__, self.leaves
        values: dict[str, PerLeaf] = {}
        for key, field in rule._fields.items():
            given, where = getattr(rule, key), f"{name}: {key}"
            if field.is_hyperparameter:
                items = given if field.items else [given]
                self.tells_leaves_apart |= any([is_tree(item) for item in items])
            if field.is_hyperparameter and field.items:
                for i, item in enumerate(field.items):
                    values[f"{key}.{i}"] = per_leaf(where, given[i], item, leaves)
            elif field.kind is not MASK:
                if field.is_option and key not in rule.leaf_options and not can_be_saved(given):
                    field = field._replace(traits=_UNLISTED)
                values[key] = per_leaf(where, given, field, leaves)
            elif key in rule.leaf_options:
                if isinstance(given, Selector):
                    given._refuse_doubts(leaves, within)
                if chosen := both(within, self.select(given)):
                    values[key] = as_option(chosen, len(leaves.names))
            elif key != "mask":
                values[key] = flags(both(within, self.select(given)), len(leaves.names))
        members, mask = within, getattr(rule, "mask", None)
        if mask is not None:
            chosen = self.select(mask)
            zeroed = [key for key, own in values.items() if own.field.traits.zeroed_by_mask]
            for key in zeroed:
                values[key] = values[key].rescaled({i: 0.0 for i in without(within, chosen)})
            members = within if zeroed else both(within, chosen)
        return Stage(rule, name, members, within, values)

    def serial(self) -> int:
        """A number that tells one wrapper from all others."""
        self._serial += 1
        return self._serial

    def reserve(self, count: int) -> int:
        """Skip so many serial numbers, and return the one before them."""
        self._serial += count
        return self._serial - count

    def select(self, mask: Mask | None) -> Members:
        """The leaves in a mask. Every part of a partition may have the same one."""
        self.tells_leaves_apart |= mask is not None
        if torch.compiler.is_compiling() or not isinstance(mask, Selector):
            return select(mask, self.leaves)
        if mask not in self._selected:
            self._selected[mask] = select(mask, self.leaves)
        return self._selected[mask]

    def freeze(self, chosen: Iterable[int]) -> None:
        self.frozen.update(chosen)

    def add_labels(self, taken: Sequence[Members], declared: dict[str, dict[str, Any]]) -> None:
        """Note each leaf's group or part, in front of those that wrappers further in have noted."""
        for place, (name, members) in enumerate(zip(declared, taken, strict=True)):
            for i in members:
                self.labels[i] = ((place, name), *self.labels[i])
        self.declared.append(declared)
        self.tells_leaves_apart = True

    def label(self, leaf: int) -> str:
        return "/".join([name for _, name in self.labels[leaf]])


def stages_without_leaves(tx: GradientTransformation) -> list[Stage]:
    """What can be known of a transformation before there are parameters."""
    return PlanBuilder(Leaves((), [], ())).stages(tx)
