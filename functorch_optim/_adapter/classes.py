"""Optimizer classes, for the tools that want a class and keywords instead of a chain."""

import copyreg
import functools
import inspect
from collections.abc import Callable
from typing import Any

from .._rule.transformation import GradientTransformation
from .groups.params import Params
from .optimizer import Optimizer

Factory = Callable[..., GradientTransformation]
_RESERVED = ("params", "compile", "module", "step_in_backward")
_UNLESS_TAKEN = ("replicas", "pipeline")  # A function's argument of the same name wins.


class _FromFactory(type):
    """The type of the classes that `optimizer_class` makes. pickle cannot find them by name."""

    def _reduced(cls: Any) -> Any:
        is_users_subclass = "_factory" not in vars(cls)
        return cls.__qualname__ if is_users_subclass else (optimizer_class, (cls._factory,))


copyreg.pickle(_FromFactory, _FromFactory._reduced)


def _with_adapter_arguments(signature: inspect.Signature) -> inspect.Signature:
    """The signature of an `__init__`: `params`, these arguments, and those of `Optimizer`."""
    of_adapter = inspect.signature(Optimizer.__init__).parameters
    named = []
    catch_all = []
    for parameter in signature.parameters.values():
        if parameter.kind == parameter.VAR_KEYWORD:
            catch_all.append(parameter)
        elif parameter.name not in ("self", *_RESERVED):
            named.append(parameter)
    named += [of_adapter[name] for name in _adapter_names(signature) if name != "params"]
    return inspect.Signature([of_adapter["self"], of_adapter["params"], *named, *catch_all])


def _pop_adapter_keywords(kwargs: dict[str, Any], signature: inspect.Signature) -> dict[str, Any]:
    """Take those of `Optimizer` out of a call's keywords."""
    return {name: kwargs.pop(name) for name in _adapter_names(signature) if name in kwargs}


def _adapter_names(signature: inspect.Signature) -> list[str]:
    return [*_RESERVED, *[name for name in _UNLESS_TAKEN if name not in signature.parameters]]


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
    if taken := [name for name in _RESERVED if name in signature.parameters]:
        raise ValueError(
            f"The class has an argument {taken[0]!r} of its own. Rename the function's."
        )

    def __init__(self: Optimizer, params: Params, *args: Any, **kwargs: Any) -> None:
        keywords = _pop_adapter_keywords(kwargs, signature)
        Optimizer.__init__(self, params, factory(*args, **kwargs), **keywords)

    __init__.__signature__ = _with_adapter_arguments(signature)  # type: ignore[attr-defined]
    words = getattr(factory, "__name__", "chain").strip("<>").split("_")
    namespace = {
        "__init__": __init__,
        "__doc__": factory.__doc__,
        "__module__": getattr(factory, "__module__", __name__),
        "_factory": staticmethod(factory),
    }
    return _FromFactory("".join(map(str.capitalize, words)), (Optimizer,), namespace)
