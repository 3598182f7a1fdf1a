"""The value of a rule's field for each leaf."""

import enum
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._rule.fields import MASK, Field, Traits, checked_hyper, is_number
from .._rule.numerics import as_scalar
from .._trees.leaves import Leaves, Members, spread
from .._trees.structure import is_tree

_FLAG = Field(MASK, traits=Traits(listed=False))


class Product:
    """A factor that holds tensors. They may change in place, so each step multiplies them anew."""

    def __init__(self, *powers: tuple[Any, int]) -> None:
        """Each is a number or a tensor, with its exponent."""
        self._powers = powers

    def __mul__(self, other: "float | Product") -> "Product":
        others = other._powers if isinstance(other, Product) else ((other, 1),)
        return Product(*self._powers, *others)

    def __rmul__(self, other: float) -> "Product":
        return Product((other, 1), *self._powers)

    def now(self) -> Any:
        product: Any = 1.0
        for base, exponent in self._powers:
            base = base.reshape(()) if isinstance(base, Tensor) else base
            product = product * (base if exponent == 1 else base**exponent)
        return product


def as_factor(base: float | Tensor, exponent: int = 1) -> float | Product:
    return Product((base, exponent)) if isinstance(base, Tensor) else base**exponent


def evaluated(factor: Any) -> Any:
    return factor.now() if isinstance(factor, Product) else factor


class Value(NamedTuple):
    """One value of a hyperparameter or an option. At a step it is `given * factor * leaf_scale`."""

    given: Any  # for a hyperparameter: a number, a tensor or a schedule
    factor: Any = 1.0  # from `times`, where it cannot be multiplied into `given` at once
    leaf_scale: Any = 1.0  # from layer decay or a mask, which param groups do not show
    ahead: int = 0  # added to the count that a schedule reads
    source: Any = None  # the place in the adapter's param groups that stands for it

    @property
    def scheduled(self) -> bool:
        return callable(self.given)

    @property
    def has_plain_factors(self) -> bool:
        return is_number(self.factor) and is_number(self.leaf_scale)

    @property
    def rank(self) -> float:
        """The `leaf_scale` for sorting. A tensor from layer decay counts as below the head's 1."""
        return self.leaf_scale if is_number(self.leaf_scale) else 0.5

    @property
    def is_zero(self) -> bool:
        """Whether it is a plain 0 or False, which no step can change."""
        return isinstance(self.given, int | float) and not self.given

    def unscaled(self, count: Tensor | None, device: torch.device) -> Tensor:
        """`given` as a 0-d tensor. Only a schedule needs the count."""
        if not self.scheduled:
            return as_scalar(self.given, device)
        assert count is not None
        # The sum is a copy, which the schedule may overwrite.
        return as_scalar(self.given(count + self.ahead), device)

    def scaled(self, unscaled: Any, for_groups: bool = False) -> Any:
        """The value that a leaf gets, or the one that its param group shows."""
        factor = self.factor if for_groups else self.factor * self.leaf_scale
        return unscaled if is_number(factor) and factor == 1 else unscaled * evaluated(factor)


class PerLeaf(NamedTuple):
    """A field's value for each leaf, stored as the distinct values and each leaf's choice.

    Its size does not grow with the leaves that have the first value.
    """

    distinct: tuple[Value, ...]
    choice: Mapping[int, int]  # 0 for a leaf that it lacks
    field: Field
    leaves: int

    def of(self, leaf: int) -> Value:
        return self.distinct[self.choice.get(leaf, 0)]

    def refined(
        self, keys: Mapping[int, Hashable], change: Callable[[Value, Any], Value]
    ) -> "PerLeaf":
        """A copy in which each leaf that has a key has `change(value, key)`."""
        distinct, choice = list(self.distinct), dict(self.choice)
        places: dict[tuple[int, Hashable], int] = {}
        for leaf, key in keys.items():
            old = choice.get(leaf, 0)
            if (old, key) not in places:
                places[old, key] = len(distinct)
                distinct.append(change(distinct[old], key))
            choice[leaf] = places[old, key]
        used = set(choice.values())
        if len(choice) < self.leaves or not choice:
            used.add(0)
        if len(used) < len(distinct):
            kept = {old: new for new, old in enumerate(sorted(used))}
            distinct, choice = [distinct[i] for i in kept], {i: kept[c] for i, c in choice.items()}
        return PerLeaf(tuple(distinct), choice, self.field, self.leaves)

    def rescaled(self, factors: Mapping[int, float]) -> "PerLeaf":
        """A copy with each leaf's `leaf_scale` multiplied by its factor, if it has one."""
        return self.refined(factors, lambda v, by: v._replace(leaf_scale=v.leaf_scale * by))


def per_leaf(where: str, given: Any, field: Field, leaves: Leaves) -> PerLeaf:
    count = len(leaves.names)
    if not (count and field.is_hyperparameter and is_tree(given)):
        return PerLeaf((Value(given),), {}, field, count)
    own = [Value(checked_hyper(where, leaf, field.bounds)) for leaf in spread(leaves, given, where)]
    return PerLeaf(tuple(own), {i: i for i in range(count)}, field, count)


def can_be_saved(option: Any) -> bool:
    """Whether a copy of the value equals it. That of a module or of a function would not."""
    if isinstance(option, (int, float, str, type(None), torch.dtype, enum.Enum)):
        return True
    if isinstance(option, (list, tuple, dict)):
        items = option.values() if isinstance(option, dict) else option
        return all([can_be_saved(item) for item in items])
    has_equality = any(["__eq__" in vars(cls) for cls in type(option).__mro__[:-1]])
    return has_equality and not callable(option)


def flags(chosen: Members, leaves: int) -> PerLeaf:
    """A scalar that is 1 for the chosen leaves and 0 for the rest."""
    return PerLeaf((Value(0.0), Value(1.0)), {i: 1 for i in chosen}, _FLAG, leaves)


def as_option(chosen: Members, leaves: int) -> PerLeaf:
    """An option that is True for the chosen leaves and False for the rest."""
    field = Field(bool, traits=_FLAG.traits)
    return PerLeaf((Value(False), Value(True)), {i: 1 for i in chosen}, field, leaves)


def split_name(name: str) -> tuple[str, int | None]:
    """The field that a value belongs to, and its place if the field is a tuple such as `betas`."""
    field, _, place = name.partition(".")
    return field, int(place) if place else None
