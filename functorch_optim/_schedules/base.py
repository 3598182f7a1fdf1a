"""What all built-in schedules share."""

from abc import ABC, abstractmethod
from typing import Annotated, Any

import torch
from torch import Tensor
from typing_extensions import TypeAliasType

from .._rule.fields import Checked, Range
from .._rule.numerics import as_scalar, is_differentiated, safe_divide, scalar_dtype

# Each number of a schedule may be a tensor, which is learned or swept.
Exponent = TypeAliasType("Exponent", Annotated[float | Tensor, Range(above=0)])
Steps = TypeAliasType("Steps", Annotated[int | Tensor, Range(at_least=0)])
SomeSteps = TypeAliasType("SomeSteps", Annotated[int | Tensor, Range(at_least=1)])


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


def are_numbers(*fields: Any) -> bool:
    """Whether these can be checked. Reading a tensor would break `vmap`, and stall a GPU."""
    return not any([isinstance(field, Tensor) for field in fields])


def raised(base: Tensor, exponent: Any) -> Tensor:
    """`base ** exponent`, with a derivative of 0 at a base of 0, where a schedule has ended."""
    if not is_differentiated(base):
        power: Tensor = base**exponent
        return power
    return torch.where(base == 0, 0.0, torch.where(base == 0, 1.0, base) ** exponent)


def line(start: Any, end: Any, progress: Tensor) -> Tensor:
    value: Tensor = start + (end - start) * progress
    return value


def half_cosine(progress: Tensor) -> Tensor:
    """From 1 at progress 0 to 0 at progress 1."""
    return (1 + torch.cos(torch.pi * progress)) / 2


def progress(t: Tensor, begin: float | Tensor, length: float | Tensor) -> Tensor:
    """From 0 at `begin` to 1 after `length` steps. A phase without length is over at once."""
    if isinstance(length, Tensor):
        return torch.where(length > 0, safe_divide(t - begin, length).clamp(0, 1), t >= begin)
    return ((t - begin) / length).clamp(0, 1) if length > 0 else (t >= begin).to(t.dtype)
