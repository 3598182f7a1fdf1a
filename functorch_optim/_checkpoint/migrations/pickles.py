"""Completing the attributes that an earlier release has pickled."""

import functools
from collections.abc import Mapping
from typing import Any

from ..._plan.description import Description

# For each public class, the fields that it has gained, with the values that keep its old meaning.
# The optimizer that was pickled with it has state for that meaning, and not for today's default.
_ADDED_FIELDS = {
    "fused_experts": {"trust_names": True},
    "hidden_matrices": {"others": False, "trust_names": True},
    "scale_by_galore": {"stacks": False},
    "scale_by_soap": {"stacks": False},
}


def complete_when_unpickled(public: Mapping[str, Any]) -> None:
    """Give the classes that have gained a field a `__setstate__` that fills it in."""
    for name, added in _ADDED_FIELDS.items():
        public[name].__setstate__ = functools.partialmethod(_set_fields, added)
    Description.__setstate__ = _set_description  # type: ignore[attr-defined]


def _set_fields(instance: Any, added: Mapping[str, Any], pickled: Mapping[str, Any]) -> None:
    vars(instance).update({**added, **pickled})


def _set_description(description: Description, pickled: Mapping[str, Any]) -> None:
    no_paths = ((),) * len(pickled.get("ways", ()))
    _set_fields(description, {"ways": (), "states": (), "paths": no_paths}, pickled)


def optimizer_attributes(pickled: Mapping[str, Any]) -> dict[str, Any]:
    """An optimizer's attributes as they are pickled today.

    In the first release, each entry of the state listed all of its scalars.
    """
    attributes = dict(pickled)
    if "_runner" in attributes:
        del attributes["_passes"]
        attributes["tx, module, compile"] = attributes.pop("_runner")
        count = sum(len(group["params"]) for group in attributes["param_groups"])
        attributes["tree scalars, leaf scalars"] = {}, [{} for _ in range(count)]
    return attributes
