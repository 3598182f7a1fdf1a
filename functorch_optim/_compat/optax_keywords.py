"""Naming our keyword to those who pass Optax's, where Python would only call theirs unknown."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

# For each keyword of Optax, ours that may stand for it. The last that a function has counts.
_OURS = {
    "learning_rate": ("lr",),
    "b1": ("momentum", "betas"),
    "b2": ("betas",),
    "b3": ("betas",),
    "beta": ("momentum",),
    "decay": ("momentum", "alpha"),
    "key": ("seed",),
    "weight_decay_mask": ("mask",),
    "weight_decay_rate": ("weight_decay",),
}


def naming_our_keywords(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """The function, with a check in front if Optax has another name for one of its arguments."""
    own = inspect.signature(function).parameters
    fixes = {
        theirs: f"{ours}={_example(own[ours])}"
        for theirs, choices in _OURS.items()
        for ours in choices
        if ours in own and theirs not in own
    }

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for keyword in kwargs:
            if keyword in fixes:
                raise TypeError(f"{name} takes {fixes[keyword]} in place of Optax's {keyword}=.")
        return function(*args, **kwargs)

    return checked if fixes else function


def _example(parameter: inspect.Parameter) -> str:
    if parameter.name != "betas":
        return ""
    return "(b1, b2, b3)" if str(parameter.annotation) == "ThreeBetas" else "(b1, b2)"


def check_keywords_in(namespace: dict[str, Any], transformation: type) -> None:
    """Do that for a module's public transformations, and for the functions that build one."""
    for name in namespace["__all__"]:
        value: Any = namespace[name]
        if inspect.isfunction(value) and value.__annotations__.get("return") is transformation:
            namespace[name] = naming_our_keywords(value, name)
        elif transformation in getattr(value, "__mro__", ())[1:] and "__init__" in vars(value):
            value.__init__ = naming_our_keywords(value.__init__, name)
