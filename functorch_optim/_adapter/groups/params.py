"""The parameters in param groups, and their names."""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..._trees.leaves import by_name
from ..._trees.names import Layers

Params = (
    nn.Module
    | Mapping[str, Any]
    | Iterable[Tensor]
    | Iterable[tuple[str, Tensor]]
    | Iterable[dict[str, Any]]
)
ParamGroup: TypeAlias = dict[str, Any]
Names: TypeAlias = Mapping[Tensor, list[str]]  # These are each parameter's names in the module.
# Which parameters some groups show: the size of each group, and the `id` of each parameter.
Selection: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]

# These two are in each group, because torch.distributed.checkpoint drops other top-level keys.
VERSION = "format_version"
CHAIN = "chain"
PER_PARAM_KEYS = ("params", "param_names")
UNNAMED = "#"  # This begins the name that a nameless parameter gets among named ones.
_PARAMS = operator.itemgetter("params")


class ModelFacts(NamedTuple):
    """What selectors may know of the model, beyond what the param groups say."""

    names: Names
    layers: Callable[[], Layers] | None  # Few selectors need it, and it walks the whole module.


def params_of(groups: Sequence[ParamGroup]) -> list[Tensor]:
    return list(itertools.chain.from_iterable(map(_PARAMS, groups)))


def selection_of(groups: Sequence[ParamGroup]) -> Selection:
    lists = list(map(_PARAMS, groups))
    sizes = tuple(map(len, lists))
    ids = tuple(map(id, itertools.chain.from_iterable(lists)))
    return sizes, ids


def with_shapes(params: Sequence[Tensor], shape: Sequence[int] = ()) -> list[Tensor]:
    """The parameters, with a stand-in for each of a lazy module's, which has no shape yet."""
    return [torch.empty(shape, device="meta") if is_lazy(param) else param for param in params]


def as_groups(params: Any) -> list[ParamGroup]:
    """The constructor's first argument as a list of groups."""
    if isinstance(params, nn.Module):
        params = params.parameters()
    elif isinstance(params, Mapping):  # A TensorDict is one too.
        params = by_name(params, "params").items()
    if isinstance(params, Tensor | set):
        raise TypeError(
            f"params must be a module or an ordered iterable, not a {type(params).__name__}."
        )
    items = list(params)
    if not items:
        raise ValueError("The optimizer got no parameters. Was the iterator already used up?")
    return items if isinstance(items[0], dict) else [{"params": items}]


def module_of(params: Any, module: nn.Module | None) -> nn.Module | None:
    """The model, from the constructor's `module` or else from its first argument."""
    return params if module is None and isinstance(params, nn.Module) else module


def with_lists(groups: Sequence[ParamGroup]) -> list[ParamGroup]:
    """Copies of the groups that can be read twice, which an iterator of parameters cannot."""
    return [with_names(group, {}, ()) for group in groups]


def with_names(group: ParamGroup, aliases: Names, earlier: Sequence[ParamGroup]) -> ParamGroup:
    """A copy of the group, with its parameters in a list, and named if the earlier groups' are."""
    names = _given_names(group)
    for param in names:
        if param in aliases:
            names[param] = aliases[param][0]
    copy = {key: value for key, value in group.items() if key != "param_names"}
    copy["params"] = list(names)
    others_are_named = bool(earlier) and "param_names" in earlier[0]
    if aliases or others_are_named or any(names.values()):
        prefix = f"{UNNAMED}{len(earlier)}."
        copy["param_names"] = [name or f"{prefix}{i}" for i, name in enumerate(names.values())]
    return copy


def _given_names(group: ParamGroup) -> dict[Tensor, str | None]:
    """The group's parameters with their names. A tied weight is listed once, and has one state."""
    if not isinstance(group, dict):
        raise TypeError(f"A param group must be a dict, not a {type(group).__name__}.")
    given = group["params"]
    if isinstance(given, set):
        raise TypeError("A group's params must be ordered: use a list instead of a set.")
    items = [given] if isinstance(given, Tensor) else list(given)
    listed_names = dict(enumerate(group.get("param_names", ())))
    names: dict[Tensor, str | None] = {}
    for i, item in enumerate(items):
        name, param = item if isinstance(item, tuple) else (None, item)
        if not isinstance(param, Tensor):
            raise TypeError(f"An optimizer takes tensors, but got a {type(param).__name__}.")
        names.setdefault(param, name or listed_names.get(i))
    return names
