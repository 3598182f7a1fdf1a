"""Optimizer classes, for the tools that want a class and keywords instead of a chain."""

import copyreg
import functools
import inspect
from collections.abc import Callable
from typing import Any

from .._rule.transformation import GradientTransformation
from .optimizer import Optimizer, Params

Factory = Callable[..., GradientTransformation]
_OWN = ("params", "compile", "module", "step_in_backward")
_GROUPS = ("replicas", "pipeline")  # These came later, so a function's own arguments win.


class _FromFactory(type):
    """The type of the classes that `optimizer_class` makes. pickle cannot find them by name."""

    def _reduced(cls: Any) -> Any:
        made = "_factory" in vars(cls)  # and not a user's subclass
        return (optimizer_class, (cls._factory,)) if made else cls.__qualname__


copyreg.pickle(_FromFactory, _FromFactory._reduced)


def with_own_arguments(signature: inspect.Signature) -> inspect.Signature:
    """The signature of an `__init__`: `params`, these arguments, and those of `Optimizer`."""
    own, given = inspect.signature(Optimizer.__init__).parameters, signature.parameters.values()
    named = [p for p in given if p.kind != p.VAR_KEYWORD and p.name not in ("self", *_OWN)]
    rest = [p for p in given if p.kind == p.VAR_KEYWORD]
    keywords = [own[name] for name in _own_names(signature)[1:]]
    return inspect.Signature([own["self"], own["params"], *named, *keywords, *rest])


def _own_names(signature: inspect.Signature) -> list[str]:
    return [*_OWN, *[name for name in _GROUPS if name not in signature.parameters]]


def own_keywords(kwargs: dict[str, Any], signature: inspect.Signature) -> dict[str, Any]:
    """Take those of `Optimizer` out of a call's keywords."""
    return {name: kwargs.pop(name) for name in _own_names(signature) if name in kwargs}


@functools.cache
def optimizer_class(factory: Factory) -> Callable[..., Optimizer]:
    """Make a subclass of `fo.Optimizer` from a function that returns a chain.

    It is called as `cls(params, *args, **kwargs)`. It takes the keywords of `fo.Optimizer`, such as
    `compile`, and hands the rest to the function. The class and its instances can be pickled if the
    function can.

    Args:
        factory: The function, such as `fo.lion`.

    Examples:
        >>> def clipped_lion(lr=1e-4, max_norm=1.0):
        ...     return fo.chain(fo.clip_by_global_norm(max_norm), fo.lion(lr))
        >>> ClippedLion = fo.optimizer_class(clipped_lion)
        >>> optimizer = ClippedLion(torch.nn.Linear(2, 1).parameters(), lr=3e-4)
        >>> optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["max_norm"]
        (0.0003, 1.0)
    """
    if not callable(factory):
        raise ValueError(
            f"optimizer_class takes a function that returns a chain, but got {factory!r}. "
            "Pass fo.adamw itself, and not fo.adamw()."
        )
    signature = inspect.signature(factory)
    if taken := [name for name in _OWN if name in signature.parameters]:
        raise ValueError(
            f"The class has an argument {taken[0]!r} of its own. Rename the function's."
        )

    def __init__(self: Optimizer, params: Params, *args: Any, **kwargs: Any) -> None:
        own = own_keywords(kwargs, signature)
        Optimizer.__init__(self, params, factory(*args, **kwargs), **own)

    __init__.__signature__ = with_own_arguments(signature)  # type: ignore[attr-defined]
    words = getattr(factory, "__name__", "chain").strip("<>").split("_")
    namespace = {
        "__init__": __init__,
        "__doc__": factory.__doc__,
        "__module__": getattr(factory, "__module__", __name__),
        "_factory": staticmethod(factory),
    }
    return _FromFactory("".join(map(str.capitalize, words)), (Optimizer,), namespace)
