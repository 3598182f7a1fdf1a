"""Naming our keyword to those who pass Optax's, where Python would only call theirs unknown."""

import inspect
from collections.abc import Iterable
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


def refuse_optax_keywords(called: Any, given: Iterable[str], accepted: Iterable[str]) -> None:
    """Raise if a function or a class was given Optax's name for one of its arguments."""
    for keyword in given:
        if keyword in _OURS and keyword not in accepted:
            for ours in reversed(_OURS[keyword]):
                if ours in accepted:
                    raise TypeError(
                        f"{called.__name__} takes {ours}={_example(called, ours)} in place of "
                        f"Optax's {keyword}=."
                    )


def _example(called: Any, name: str) -> str:
    if name != "betas":
        return ""
    has_three = "ThreeBetas" in str(inspect.signature(called))
    return "(b1, b2, b3)" if has_three else "(b1, b2)"
