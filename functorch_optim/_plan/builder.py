"""Turning a nested transformation into a flat list of stages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from .._rule.fields import MASK
from .._rule.rule import Rule
from .._rule.transformation import GradientTransformation
from .._trees.leaves import Leaves
from .._trees.selectors import Members, both, select
from .stage import Stage
from .values import PerLeaf, flags, per_leaf

_NO_RULE = Rule()


class Composite(GradientTransformation, ABC):
    """A transformation that is no stage itself, but yields those of others, edited."""

    @abstractmethod
    def _stages(self, builder: "PlanBuilder", within: Members) -> list[Stage]:
        """The stages over the leaves in `within`, in order."""


class PlanBuilder:
    """Lays a transformation over leaves, and collects what its wrappers note about them.

    One builder serves one transformation once. `Plan` takes over what it has collected.
    """

    def __init__(self, leaves: Leaves) -> None:
        self.leaves = leaves
        self.frozen = tuple([not tensor.is_floating_point() for tensor in leaves.tensors])
        # Each leaf's groups and parts, outermost first, as (rank, name).
        self.labels: list[tuple[tuple[int, str], ...]] = [()] * len(leaves.names)
        # For each set of groups or parts: the values that each name sets.
        self.declared: list[dict[str, dict[str, Any]]] = []
        self.unclaimed: list[int] = []  # leaves that no part takes, which must end up frozen
        self._serial = 0

    def stages(self, tx: GradientTransformation, within: Members | None = None) -> list[Stage]:
        """`tx` over the leaves in `within`, or over all."""
        within = (True,) * len(self.leaves.names) if within is None else within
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
            if field.is_hyperparameter and field.items:
                for i, item in enumerate(field.items):
                    values[f"{key}.{i}"] = per_leaf(where, given[i], item, leaves)
            elif field.kind is not MASK:
                values[key] = per_leaf(where, given, field, leaves)
            elif key != "mask":
                values[key] = flags(select(given, leaves))
        members, mask = within, getattr(rule, "mask", None)
        if mask is not None:
            chosen = select(mask, leaves)
            zeroed = [key for key, own in values.items() if own.field.traits.zeroed_by_mask]
            for key in zeroed:
                values[key] = values[key].rescaled([None if taken else 0.0 for taken in chosen])
            members = within if zeroed else both(within, chosen)
        return Stage(rule, name, members, within, values)

    def serial(self) -> int:
        """A number that tells one wrapper from all others."""
        self._serial += 1
        return self._serial

    def freeze(self, chosen: Sequence[bool]) -> None:
        self.frozen = tuple([a or b for a, b in zip(self.frozen, chosen, strict=True)])

    def add_labels(self, places: Sequence[int | None], declared: dict[str, dict[str, Any]]) -> None:
        """Note each leaf's group or part, in front of those that wrappers further in have noted."""
        names = list(declared)
        for i, place in enumerate(places):
            if place is not None:
                self.labels[i] = ((place, names[place]), *self.labels[i])
        self.declared.append(declared)

    def label(self, leaf: int) -> str:
        return "/".join([name for _, name in self.labels[leaf]])


def stages_without_leaves(tx: GradientTransformation) -> list[Stage]:
    """What can be known of a transformation before there are parameters."""
    return PlanBuilder(Leaves((), [], ())).stages(tx)
