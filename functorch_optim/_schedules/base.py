"""What all built-in schedules share."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from .._rule.fields import Checked
from .._rule.numerics import as_scalar, scalar_dtype


class BuiltinSchedule(Checked, ABC):
    """A schedule that is an immutable value: it can be compared, printed and pickled."""

    def __call__(self, count: int | Tensor) -> Tensor:
        """The value at step `count`, which starts at 0. A tensor of counts gives a curve."""
        if isinstance(count, Tensor):
            return self._at(count.to(scalar_dtype(count.device)))
        return self._at(as_scalar(count, torch.device("cpu")))

    @abstractmethod
    def _at(self, t: Tensor) -> Tensor: ...

    def _never_negative(self) -> bool:
        """Whether that shows from the fields. Every schedule stays between its levels and 0."""
        return all(map(_is_not_negative, vars(self).values()))


def _is_not_negative(field: Any) -> bool:
    if isinstance(field, BuiltinSchedule):
        return field._never_negative()
    if isinstance(field, tuple | dict):
        return all(map(_is_not_negative, field))
    return isinstance(field, str | None) or (isinstance(field, int | float) and field >= 0)


def line(start: Any, end: Any, progress: Tensor) -> Tensor:
    value: Tensor = start + (end - start) * progress
    return value


def half_cosine(progress: Tensor) -> Tensor:
    """From 1 at progress 0 to 0 at progress 1."""
    return (1 + torch.cos(torch.pi * progress)) / 2


def progress(t: Tensor, begin: float, length: float) -> Tensor:
    """From 0 at `begin` to 1 after `length` steps. A phase without length is over at once."""
    return ((t - begin) / length).clamp(0, 1) if length > 0 else (t >= begin).to(t.dtype)
