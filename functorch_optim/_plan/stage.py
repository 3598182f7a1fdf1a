"""A stage: a rule in its place in a chain."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._rule.plain import PlainFunctions
from .._rule.roles import Gate
from .._rule.rule import Rule
from .._trees.leaves import Members
from .values import PerLeaf, split_name

COUNT = "count"
METRICS = "metrics/"


class Stage(NamedTuple):
    """A rule, the leaves that it acts on, and the values of its fields for each of them.

    The builder makes it, and it never changes: a wrapper or the plan makes an edited copy.
    """

    rule: Rule  # for plain functions, one that does nothing
    name: str  # in checkpoints, so it must stay the same from release to release
    members: Members
    reach: Members  # the members before masks: the leaves whose param groups show the values
    values: Mapping[str, PerLeaf]  # by field, with `betas.0` and `betas.1` for a tuple
    plain: PlainFunctions | None = None
    # From the wrappers around it, each of which has a serial number.
    prefix: str = ""  # from `named`
    suffix: str = ""  # the parts around it, which keep tree scalars apart
    path: tuple[int, ...] = ()  # the masks and parts around it
    waivers: tuple[int, ...] = ()  # the `check=False` chains around it
    inside: int | None = None  # the innermost gate around it
    opens: int | None = None  # for a gate, the number that the stages inside it have
    remembers: str | None = None  # the key under which a later stage finds this one's input
    recalls: str | None = None  # for a comparison, that key
    is_aside: bool = False  # whether only a comparison reads its branch's update
    stored_as: Mapping[int, torch.dtype] = {}  # from `compress_state`, for the leaves that it takes
    partial_derivative: bool = False  # whether a derivative may treat its int8 state as constant
    defaulted: frozenset[str] | None = None  # the arguments that a ready-made chain was not given
    # From the plan.
    position: int = 0
    clock: str = COUNT  # the tree scalar that its schedules read
    variants: tuple[Rule, ...] = ()  # the rule with each set of options that some group asks for
    variant: Mapping[int, int] = {}  # for each leaf that does not have the first

    @property
    def title(self) -> str:
        return self.prefix + self.name

    @property
    def as_written(self) -> Any:
        """The `Rule` or the `TreeRule` that the stage was made from."""
        return self.rule if self.plain is None or self.plain.rule is None else self.plain.rule

    def member_leaves(self) -> list[int]:
        return sorted(self.members)

    def rule_for(self, leaf: int) -> Rule:
        return self.variants[self.variant.get(leaf, 0)]

    def with_values(self, name: str, values: PerLeaf) -> "Stage":
        return self._replace(values={**self.values, name: values})

    def listed(self) -> list[str]:
        """The names of the values that param groups show and can set."""
        return [name for name, values in self.values.items() if values.field.traits.listed]

    def group_key(self, name: str) -> str:
        return self.prefix + (self.values[name].field.traits.group_key or split_name(name)[0])

    def group_keys(self) -> list[str]:
        return list(dict.fromkeys([self.group_key(name) for name in self.listed()]))

    def was_given(self, field: str) -> bool:
        """Whether the user has chosen a field's value, and has not left it at a default."""
        if self.defaulted is not None:
            return field not in self.defaulted
        return getattr(self.as_written, field) is not getattr(type(self.as_written), field, None)

    def schedules(self) -> list[str]:
        """The names of the hyperparameters that follow a schedule, for any leaf."""
        names = []
        for name, values in self.values.items():
            if values.field.is_hyperparameter and any(value.scheduled for value in values.distinct):
                names.append(name)
        return names

    @property
    def has_rate(self) -> bool:
        return "lr" in self.values and self.values["lr"].field.is_hyperparameter

    @property
    def switch(self) -> str | None:
        """The field that takes a leaf out of the stage while it is 0."""
        names = [name for name, values in self.values.items() if values.field.traits.off_at_zero]
        return names[0] if names else None

    @property
    def disabled(self) -> bool:
        switch = self.switch
        return switch is not None and all(value.is_zero for value in self.values[switch].distinct)

    def tree_scalars(self) -> Mapping[str, float | torch.Tensor]:
        """The names and first values of the stage's scalar state for the whole tree."""
        own = self.rule.init_tree_scalars()
        return {**own, self.rule.gate_clock: 0} if isinstance(self.rule, Gate) else own

    def tree_key(self, name: str) -> str:
        folder = METRICS if name in self.rule.metrics else ""
        return folder + self.prefix + name + self.suffix

    def vector_key(self, name: str) -> str:
        """The key of one leaf scalar of all leaves, while a step runs."""
        return f"{self.position}:{name}"

    @property
    def plain_key(self) -> str:
        """Where plain functions keep their state."""
        assert self.plain is not None
        return self.plain.key(self.prefix) + self.suffix

    @property
    def needs(self) -> str | None:
        """What a `TreeRule` takes besides its trees."""
        return None if self.plain is None else self.plain.needs

    @property
    def is_opaque(self) -> bool:
        """Whether it is made of functions that may do anything, the step itself included."""
        return self.plain is not None and self.rule.role is None and self.needs is None


class Meetings:
    """Which stages of a list act on the same leaves, as far as the wrappers alone show it."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._at: dict[tuple[int, ...], list[int]] = {}
        self._inside: dict[tuple[int, ...], list[int]] = {}
        for i, stage in enumerate(stages):
            self._at.setdefault(stage.path, []).append(i)
            for length in range(len(stage.path)):
                self._inside.setdefault(stage.path[:length], []).append(i)

    def around(self, path: tuple[int, ...]) -> list[int]:
        """The places of the stages that act on all the leaves at this path."""
        return sorted([i for n in range(len(path) + 1) for i in self._at.get(path[:n], ())])

    def of(self, stage: Stage) -> list[int]:
        return self.around(stage.path) + self._inside.get(stage.path, [])


def by_leaf(stages: Sequence[Stage], count: int, reach: bool = False) -> list[list[int]]:
    """For each leaf, the places of the stages of which it is a member, or that reach it."""
    places: list[list[int]] = [[] for _ in range(count)]
    for place, stage in enumerate(stages):
        for leaf in stage.reach if reach else stage.members:
            places[leaf].append(place)
    return places
