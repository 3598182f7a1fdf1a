"""Making sure that a function which is called again gets the batch that it had the first time."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.torch_private import version


def require_a_batch(function: Callable[..., Any], args: Sequence[Any]) -> None:
    """The variables that a function reads from the loop hold the last micro-batch by the step."""
    is_bound = isinstance(function, functools.partial) and bool(function.args or function.keywords)
    if not (args or is_bound):
        raise ValueError(
            "This step calls the function again after the loop has moved on, so it must get its "
            "micro-batch as arguments: updater.apply(loss_fn, x, y, accumulate=True)."
        )


class BatchWatch:
    """Notices that the arguments of a call were changed after this was made."""

    def __init__(self, call: functools.partial[Any], outlasts_the_call: bool) -> None:
        """`outlasts_the_call` says that the loop runs on, and may refill its buffers."""
        self._call = call
        self._values = list(_values_in(call))
        self._versions = list(map(_version, self._values))
        self._copies = []
        for value in self._values:
            if outlasts_the_call and _may_change_unseen(value):
                self._copies.append((value, _bytes_of(value).clone()))

    def check(self) -> None:
        values = list(_values_in(self._call))
        are_same = list(map(id, values)) == list(map(id, self._values))
        if not are_same or list(map(_version, values)) != self._versions or self._copies_differ():
            raise ValueError(
                "An argument of updater.apply was overwritten before the step could compute its "
                "loss again. Pass a copy of each reused buffer or dict, as in x.clone(), and let "
                "the function write to no argument."
            )

    def _copies_differ(self) -> bool:
        return not all(torch.equal(_bytes_of(value), copy) for value, copy in self._copies)


def _values_in(value: Any) -> Iterator[Any]:
    """What a batch is made of. A tokenizer's or a collator's container is no pytree."""
    items: list[Any]
    if isinstance(value, functools.partial):
        items = [value.args, value.keywords]
    elif isinstance(value, dict | collections.UserDict):
        items = list(value.values())
    elif isinstance(value, list | tuple):
        items = list(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module):
        items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        yield value
        return
    for item in items:
        yield from _values_in(item)


def _version(value: Any) -> int | None:
    return version(value) if isinstance(value, Tensor) and not value.is_inference() else None


def _may_change_unseen(value: Any) -> bool:
    """Inference tensors count no writes, and NumPy counts none, even to a tensor's memory."""
    if type(value) is Tensor and value.layout is torch.strided:
        return value.is_inference() or not value.untyped_storage().resizable()
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray) and not value.dtype.hasobject


def _bytes_of(value: Any) -> Tensor:
    """Bytes compare equal where NaN does not."""
    if isinstance(value, Tensor):
        return value.detach().contiguous().reshape(-1).view(torch.uint8)
    return torch.from_numpy(value.flatten().view("uint8"))
