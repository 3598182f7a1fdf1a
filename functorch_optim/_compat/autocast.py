"""Rules run without autocast, but a model that a step evaluates must run with the caller's."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available

_AS_IT_IS = contextlib.nullcontext()


def autocast_types(tensors: Iterable[Tensor]) -> list[str]:
    """The types of these tensors' devices that autocast can be turned on for."""
    names = dict.fromkeys([device.type for device in dict.fromkeys([x.device for x in tensors])])
    # Dynamo 2.11 cannot trace the question, so it is not asked of the usual types.
    return [name for name in names if name in ("cpu", "cuda") or is_autocast_available(name)]


@contextlib.contextmanager
def _autocast(dtypes: Mapping[str, torch.dtype | None]) -> Iterator[None]:
    """Set autocast for each device type. `None` turns it off."""
    (name, dtype), *others = dtypes.items()
    with torch.autocast(name, dtype, enabled=dtype is not None), _entered(dict(others)):
        yield


def _entered(dtypes: Mapping[str, torch.dtype | None]) -> contextlib.AbstractContextManager[Any]:
    return _autocast(dtypes) if dtypes else _AS_IT_IS


def without_autocast(types: Iterable[str]) -> contextlib.AbstractContextManager[Any]:
    enabled = dict.fromkeys(filter(torch.is_autocast_enabled, types))
    return _autocast(enabled) if enabled else _AS_IT_IS


def present_autocast(types: Iterable[str]) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """A function that brings back the autocast of this moment, as a context."""
    dtypes = {t: torch.get_autocast_dtype(t) for t in types if torch.is_autocast_enabled(t)}
    return lambda: _entered(dtypes)


def autocast_as_now(
    tensors: Iterable[Tensor],
) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Like `present_autocast` for these tensors' devices, but it also turns off what is off now."""
    dtypes = {
        name: torch.get_autocast_dtype(name) if torch.is_autocast_enabled(name) else None
        for name in autocast_types(tensors)
    }
    return lambda: _entered(dtypes)
