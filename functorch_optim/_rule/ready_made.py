"""The decorator of the functions that build a chain from hyperparameters."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec

import torch

from .._compat.optax_keywords import refuse_optax_keywords
from .transformation import GradientTransformation

Arguments = ParamSpec("Arguments")


def ready_made(
    build: Callable[Arguments, GradientTransformation],
) -> Callable[Arguments, GradientTransformation]:
    """Name our keyword for Optax's, and note which arguments were left at their defaults.

    A framework's own settings may replace such a default, but no value that the user has chosen.
    """
    names = tuple(inspect.signature(build).parameters)

    @functools.wraps(build)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> GradientTransformation:
        refuse_optax_keywords(build, kwargs, names)
        tx = build(*args, **kwargs)
        if not torch.compiler.is_compiling():
            object.__setattr__(tx, "_defaulted", frozenset(names[len(args) :]).difference(kwargs))
        return tx

    return checked
