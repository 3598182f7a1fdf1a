"""Choosing parameters by name, rank or owner."""

import fnmatch
import functools
import itertools
import numbers
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from typing_extensions import TypeAliasType

from .leaves import Leaves, Members, spread
from .messages import listing, nearest
from .names import names_owned_by
from .structure import is_tree

Aliases: TypeAlias = tuple[tuple[str, ...], ...]


class Selector(ABC):
    """A choice of parameters. Combine selectors with `~`, `|` and `&`.

    Examples:
        >>> fo.min_ndim(2) & ~fo.glob("*embed*")
        (min_ndim(2) & ~glob('*embed*'))
    """

    @abstractmethod
    def _select(self, leaves: Leaves) -> Members: ...

    def _refuse_doubts(self, leaves: Leaves, among: Members) -> None:  # noqa: B027
        """A selector that goes by custom raises here if it cannot decide on one of these leaves."""

    def __invert__(self) -> "Selector":
        return _Not(self)

    def __or__(self, other: "Selector") -> "Selector":
        return _Either(self, other) if isinstance(other, Selector) else NotImplemented

    def __and__(self, other: "Selector") -> "Selector":
        return _Both(self, other) if isinstance(other, Selector) else NotImplemented

    def __bool__(self) -> bool:
        raise ValueError("Combine selectors with ~, | and &, not with `not`, `or` and `and`.")


Mask = TypeAliasType(
    "Mask", Selector | Callable[[Any], Any] | Mapping[Any, Any] | Sequence[Any] | bool
)
"""A selector, a tree of bools, or a function from params to such a tree. True means "apply"."""


@dataclass(frozen=True)
class _Not(Selector):
    """What `~` makes."""

    inner: Selector

    def _select(self, leaves: Leaves) -> Members:
        return without(leaves.everyone(), self.inner._select(leaves))

    def __repr__(self) -> str:
        return f"~{self.inner!r}"

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.invert, (self.inner,)


@dataclass(frozen=True)
class _Either(Selector):
    """What `|` makes."""

    left: Selector
    right: Selector

    def _select(self, leaves: Leaves) -> Members:
        return frozenset([*self.left._select(leaves), *self.right._select(leaves)])

    def __repr__(self) -> str:
        return f"({self.left!r} | {self.right!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.or_, (self.left, self.right)


@dataclass(frozen=True)
class _Both(Selector):
    """What `&` makes."""

    left: Selector
    right: Selector

    def _select(self, leaves: Leaves) -> Members:
        return both(self.left._select(leaves), self.right._select(leaves))

    def __repr__(self) -> str:
        return f"({self.left!r} & {self.right!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.and_, (self.left, self.right)


@dataclass(frozen=True, init=False)
class _Patterns(Selector):
    """The base of `glob` and `regex`."""

    patterns: tuple[str, ...]
    optional: bool

    def __init__(self, *patterns: str, optional: bool = False) -> None:
        kind = type(self).__name__
        if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
            raise ValueError(f"{kind} takes one or more strings, as in {kind}(*patterns).")
        object.__setattr__(self, "patterns", patterns)
        object.__setattr__(self, "optional", optional)
        _match(kind, patterns, True, ())

    def _select(self, leaves: Leaves) -> Members:
        require_names(leaves, self)
        optional = self.optional or leaves.partial
        return frozenset(_match(type(self).__name__, self.patterns, optional, leaves.all_names()))

    def __repr__(self) -> str:
        optional = ", optional=True" if self.optional else ""
        return f"{type(self).__name__}({', '.join(map(repr, self.patterns))}{optional})"


class glob(_Patterns):
    """Select the parameters whose whole name matches a shell pattern.

    `*` crosses dots, and letter case counts.

    Args:
        *patterns: Any of them may match. Each must match some parameter.
        optional: Accept a pattern that matches nothing.

    Examples:
        >>> no_decay = fo.glob("*.bias", "*norm*")
    """


class regex(_Patterns):
    """Select the parameters in whose name a regular expression is found.

    Args:
        *patterns: Any of them may match. Each must match some parameter.
        optional: Accept a pattern that matches nothing.

    Examples:
        >>> first_blocks = fo.regex(r"^blocks[.][0-3][.]")
    """


@dataclass(frozen=True)
class min_ndim(Selector):
    """Select the parameters that have enough axes.

    Args:
        ndim: The fewest axes that a selected parameter has.

    Examples:
        >>> matrices_and_kernels = fo.min_ndim(2)
    """

    ndim: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "ndim", _whole_number("min_ndim: ndim", self.ndim))

    def _select(self, leaves: Leaves) -> Members:
        return frozenset([i for i, tensor in enumerate(leaves.tensors) if tensor.ndim >= self.ndim])

    def __repr__(self) -> str:
        return f"min_ndim({self.ndim})"


@dataclass(frozen=True)
class min_size(Selector):
    """Select the parameters that have enough elements, on all ranks together.

    Args:
        size: The fewest elements that a selected parameter has.

    Examples:
        >>> tx = fo.compress_state(fo.adamw(), torch.int8, mask=fo.min_size(4096))
    """

    size: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", _whole_number("min_size: size", self.size))

    def _select(self, leaves: Leaves) -> Members:
        return frozenset([i for i, x in enumerate(leaves.tensors) if x.numel() >= self.size])

    def __repr__(self) -> str:
        return f"min_size({self.size})"


def _whole_number(where: str, value: Any) -> int:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and value >= 0 and value % 1 == 0):
        raise ValueError(f"{where} must be a whole number from 0 on, but is {value!r}.")
    return int(value)


@dataclass(frozen=True, init=False)
class instance_of(Selector):
    """Select the parameters that a module of one of these types owns directly.

    A weight under a parametrization, such as spectral norm, counts as its layer's. The selector
    keeps the parameters' names, not the model.

    Args:
        model: The module from whose root the parameters are named.
        *types: Module classes.
        optional: Accept that nothing is selected.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
        >>> fo.instance_of(model, torch.nn.LayerNorm).names
        ('1.bias', '1.weight')
    """

    types: tuple[str, ...]
    optional: bool
    names: tuple[str, ...] = field(repr=False)

    def __init__(self, model: nn.Module, *types: type, optional: bool = False) -> None:
        if not (isinstance(model, nn.Module) and types and all(isinstance(t, type) for t in types)):
            raise ValueError(
                "instance_of takes a model and classes: instance_of(model, nn.Linear)."
            )
        object.__setattr__(self, "types", tuple(kind.__name__ for kind in types))
        object.__setattr__(self, "optional", optional)
        object.__setattr__(self, "names", tuple(sorted(names_owned_by(model, types))))

    def _select(self, leaves: Leaves) -> Members:
        require_names(leaves, self)
        names = set(self.names)
        chosen = [i for i, own in enumerate(leaves.aliases) if any(alias in names for alias in own)]
        if not (chosen or self.optional or leaves.partial):
            raise ValueError(
                f"{self!r} matches no parameter: it looks for {listing(self.names) or 'nothing'} "
                f"among {listing(leaves.names)}. Pass the model that names the parameters, or "
                "optional=True if that is expected."
            )
        return frozenset(chosen)


def require_names(leaves: Leaves, user: object) -> None:
    if not all(leaves.aliases):
        raise ValueError(
            f"{user!r} goes by name, but some parameters have no name. Give the optimizer the "
            "model, model.named_parameters(), or module=model."
        )


def matching(pattern: str, leaves: Leaves) -> Members:
    """The leaves in whose name a regular expression is found. Others need no name."""
    return frozenset(_match("regex", (pattern,), True, leaves.all_names()))


def compiled_regex(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"{pattern!r} is not a valid regular expression: {error}. "
            "A shell pattern such as '*.bias' is a glob."
        ) from None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]  # Dynamo cannot trace re
def _match(kind: str, patterns: tuple[str, ...], optional: bool, aliases: Aliases) -> Any:
    return _cached_match(kind, patterns, optional, aliases)


@functools.lru_cache(maxsize=8192)
def _cached_match(
    kind: str, patterns: tuple[str, ...], optional: bool, aliases: Aliases
) -> tuple[int, ...]:
    (every, owners), chosen = _flat(aliases), set()
    for pattern in patterns:
        hits = list(itertools.compress(owners, map(_matcher(kind, pattern), every)))
        if not (hits or optional):
            close = ", ".join(nearest(pattern.strip("*^$"), every, 3))
            raise ValueError(
                f"{kind}({pattern!r}) matches no parameter. Nearest names: {close}. "
                "Pass optional=True if that is expected."
            )
        chosen.update(hits)
    return tuple(chosen)


@functools.lru_cache(maxsize=8192)
def _matcher(kind: str, pattern: str) -> Callable[[str], object]:
    if kind == "glob":
        return re.compile(fnmatch.translate(pattern)).match
    return compiled_regex(pattern).search


@functools.lru_cache(maxsize=4)
def _flat(aliases: Aliases) -> tuple[list[str], list[int]]:
    """Every name, and the leaf of each."""
    return list(itertools.chain(*aliases)), [i for i, own in enumerate(aliases) for _ in own]


# These two are written out, because older versions of Dynamo cannot trace a set's operators.
def both(left: Members, right: Members) -> Members:
    fewer, more = (left, right) if len(left) < len(right) else (right, left)
    return frozenset([i for i in fewer if i in more])


def without(left: Members, right: Members) -> Members:
    return frozenset([i for i in left if i not in right])


def check_mask(where: str, mask: Any) -> None:
    if not (isinstance(mask, Selector | bool) or callable(mask) or is_tree(mask)):
        raise ValueError(
            f"{where} must be a selector, a tree of bools or a function, but is {mask!r}. "
            "Wrap a pattern in fo.glob(...) or fo.regex(...)."
        )


def select(mask: Mask | None, leaves: Leaves) -> Members:
    """The leaves that the mask takes. No mask takes them all."""
    if mask is None or not leaves.names:
        return leaves.everyone()
    if isinstance(mask, Selector):
        return mask._select(leaves)
    tree = mask(leaves.tree(leaves.tensors)) if callable(mask) and not leaves.partial else mask
    values = spread(leaves, tree, "the mask")
    for name, value in zip(leaves.names, values, strict=True):
        if not (isinstance(value, bool) or (isinstance(value, Tensor) and value.ndim == 0)):
            raise ValueError(
                f"A mask holds one bool a leaf, but has a {type(value).__name__} at {name!r}. "
                "To select by name, use fo.glob(...)."
            )
    return frozenset([i for i, value in enumerate(values) if value])
