"""Finding each parameter in a checkpoint."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._trees.messages import difference
from ..._trees.names import unwrapped
from ..groups.params import UNNAMED, ParamGroup, params_of
from .report import LOOSELY


class SavedParam(NamedTuple):
    """A parameter of the checkpoint."""

    group: int
    id: str
    name: str


class Matches(NamedTuple):
    """The saved parameter for each of the optimizer's, and the saved ones that are left over."""

    partners: list[SavedParam | None]
    others: list[SavedParam]


def match_params(
    groups: Sequence[ParamGroup], saved: Sequence[ParamGroup], strict: bool
) -> Matches:
    """Parameters match by name if both sides have names, and otherwise by position."""
    names = _names(groups)
    saved_names = _names(saved)
    by_name: dict[str, SavedParam] = {}
    for index, group in enumerate(saved):
        for saved_id in group["params"]:
            position = len(by_name)
            name = saved_names[position] if saved_names else str(position)
            by_name[name] = SavedParam(index, str(saved_id), name)
    if names is None or saved_names is None:
        _check_sizes(groups, saved)
        return Matches(list(by_name.values()), [])
    missing = sorted(set(names) - by_name.keys())
    extra = sorted(by_name.keys() - set(names))
    if strict and (missing or extra):
        problem = difference(missing, extra, "it")
        raise ValueError(f"The checkpoint is of another model: {problem}. {LOOSELY}")
    return Matches([by_name.get(name) for name in names], [by_name[name] for name in extra])


def _names(groups: Sequence[ParamGroup]) -> list[str] | None:
    """The parameters' names, if they tell all apart."""
    given: list[str] = []
    for group in groups:
        given += group.get("param_names", ())
    names = unwrapped(given)
    are_distinct = len(set(names)) == len(names) == len(params_of(groups))
    are_real = not any(name.startswith(UNNAMED) for name in names)
    return names if are_distinct and are_real else None


def _check_sizes(groups: Sequence[ParamGroup], saved: Sequence[ParamGroup]) -> None:
    sizes = [len(group["params"]) for group in groups]
    saved_sizes = [len(group["params"]) for group in saved]
    if sizes != saved_sizes:
        raise ValueError(
            f"The checkpoint has param groups of sizes {saved_sizes}, and this optimizer of "
            f"{sizes}. Without names on both sides, parameters match by position: build the "
            "optimizer with the model and the groups that saved it."
        )
