"""A stage: one formula, with the leaves that it acts on and its settings for each of them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .fields import LIVE, Field, Range, checked_hyper, is_tree
from .formula import Formula, is_mask
from .selectors import both, select
from .trees import Leaves, spread

COUNT = "count"
METRICS = "metrics/"
_FLAG = Field(LIVE, Range())


class Setting(NamedTuple):
    """One value of a hyperparameter or an option."""

    value: Any
    factor: Any = 1.0  # from `times`, where it cannot be multiplied into the value at once
    hidden: float = 1.0  # from layer decay or a mask, which param groups do not show
    ahead: int = 0  # added to the count that a schedule reads
    source: Any = None  # where the adapter reads the value at each step

    @property
    def scheduled(self) -> bool:
        return callable(self.value)

    @property
    def off(self) -> bool:
        return isinstance(self.value, int | float) and not self.value


class Column:
    """A setting for each leaf, stored as the distinct settings and each leaf's choice."""

    def __init__(self, settings: list[Setting], choice: list[int], field: Field) -> None:
        self.settings, self.choice, self.field = settings, choice, field

    def __getitem__(self, leaf: int) -> Setting:
        return self.settings[self.choice[leaf]]

    def refined(
        self, keys: Sequence[Hashable], change: Callable[[Setting, Any], Setting]
    ) -> "Column":
        """A column in which each leaf whose key is not `None` has `change(setting, key)`."""
        if not keys:
            return self
        settings: list[Setting] = []
        places: dict[tuple[int, Hashable], int] = {}
        for old, key in zip(self.choice, keys, strict=True):
            if (old, key) not in places:
                places[old, key] = len(settings)
                setting = self.settings[old]
                settings.append(setting if key is None else change(setting, key))
        choice = [places[old, key] for old, key in zip(self.choice, keys, strict=True)]
        return Column(settings, choice, self.field)


def column_of(where: str, value: Any, field: Field, leaves: Leaves) -> Column:
    count = len(leaves.names)
    if not (field.live and is_tree(value) and count):
        return Column([Setting(value)], [0] * count, field)
    values = [checked_hyper(where, leaf, field.bounds) for leaf in spread(leaves, value, where)]
    return Column([Setting(leaf) for leaf in values], list(range(count)), field)


def split_name(column_name: str) -> tuple[str, int | None]:
    """A column's field, and its place if the field is a tuple such as `betas`."""
    name, _, place = column_name.partition(".")
    return name, int(place) if place else None


class Site:
    """The tree that a transformation is laid over, and what its wrappers note about the leaves."""

    def __init__(self, leaves: Leaves) -> None:
        self.leaves = leaves
        self.frozen = [not tensor.is_floating_point() for tensor in leaves.tensors]
        # Each leaf's groups and parts, outermost first, as (rank, name).
        self.labels: list[tuple[tuple[int, str], ...]] = [()] * len(leaves.names)
        # For each set of groups or parts: the values that each name sets.
        self.declared: list[dict[str, dict[str, Any]]] = []
        self.unclaimed: list[int] = []  # leaves that no part takes, which must end up frozen
        self._serial = 0

    def serial(self) -> int:
        self._serial += 1
        return self._serial

    def label(self, leaf: int) -> str:
        return "/".join([name for _, name in self.labels[leaf]])


def empty_site() -> Site:
    """A site without leaves, on which a transformation is checked when it is built."""
    return Site(Leaves((), [], ()))


class Stage:
    """A formula in its place in a chain. The wrappers around it fill in the attributes."""

    def __init__(self, formula: Formula, site: Site, within: list[bool]) -> None:
        self.formula = formula
        self.name = type(formula).__name__
        self.members = within
        self.reach = within  # the members before masks, whose param groups show the settings
        self.prefix = ""  # from `named`
        self.suffix = ""  # the parts around it, which keep tree scalars apart
        self.path: tuple[int, ...] = ()  # the masks and parts around it
        self.waivers: tuple[int, ...] = ()  # the `check=False` chains around it
        self.gate: Stage | None = None
        self.hidden = formula._unlisted  # columns that param groups do not show
        self.columns: dict[str, Column] = {}
        for name, field in formula._fields.items():
            value, where = getattr(formula, name), f"{self.name}: {name}"
            if field.live and field.parts:
                for i, part in enumerate(field.parts):
                    self.columns[f"{name}.{i}"] = column_of(where, value[i], part, site.leaves)
            elif not is_mask(name):
                self.columns[name] = column_of(where, value, field, site.leaves)
        mask = getattr(formula, "mask", None)
        if mask is not None:
            self._mask(select(mask, site.leaves))
        # Set by the plan.
        self.index = 0
        self.variants: list[Formula] = [formula]
        self.variant = [0] * len(within)

    def _mask(self, chosen: list[bool]) -> None:
        zeroed = self.formula._mask_zeroes
        if zeroed is None:
            self.members = both(self.members, chosen)
        else:
            self.scale_unseen(zeroed, [None if taken else 0.0 for taken in chosen])

    def scale_unseen(self, name: str, factors: Sequence[float | None]) -> None:
        self.columns[name] = self.columns[name].refined(
            factors, lambda setting, factor: setting._replace(hidden=setting.hidden * factor)
        )

    def add_flags(self, name: str, flags: Sequence[bool]) -> None:
        """Give the hooks a scalar that is 1 for some leaves and 0 for the rest."""
        choice = [int(flag) for flag in flags]
        self.columns[name] = Column([Setting(0.0), Setting(1.0)], choice, _FLAG)
        self.hidden += (name,)

    @property
    def title(self) -> str:
        return self.prefix + self.name

    def group_key(self, column_name: str) -> str:
        name = split_name(column_name)[0]
        return self.prefix + self.formula._keys.get(name, name)

    def shown(self) -> list[str]:
        """The columns that groups can see and set."""
        return [name for name in self.columns if name not in self.hidden]

    def tree_key(self, name: str) -> str:
        folder = METRICS if name in self.formula.metrics else ""
        return folder + self.prefix + name + self.suffix

    def vector_key(self, name: str) -> str:
        """The key of one leaf scalar of all leaves, while a step runs."""
        return f"{self.index}:{name}"

    @property
    def clock(self) -> str:
        """The tree scalar that this stage's schedules read."""
        return COUNT if self.gate is None else self.gate.tree_key(self.gate.formula._clock)

    @property
    def dormant(self) -> bool:
        switch = self.formula._switch
        return switch is not None and all(s.off for s in self.columns[switch].settings)

    def formula_for(self, leaf: int) -> Formula:
        return self.variants[self.variant[leaf]]

    def meets(self, other: "Stage") -> bool:
        """Whether the wrappers alone show that both stages act on the same leaves."""
        shared = min(len(self.path), len(other.path))
        return self.path[:shared] == other.path[:shared]


def probe(formula: Formula, ndim: int) -> dict[str, Tensor]:
    """A leaf's state for an empty parameter: the keys, at no cost in memory."""
    return formula.init_leaf(torch.zeros((0,) * ndim, device="cpu"))
