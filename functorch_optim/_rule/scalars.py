"""The numbers that a rule's hooks read, and the stand-in for what they must not read."""

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import Tensor


class Scalars:
    """The numbers that a rule's hooks read as attributes: `s.lr`, `s.betas`, `s.step`.

    It holds the rule's hyperparameters, its scalar state, its sums and what its earlier hooks
    returned. Each is a tensor that broadcasts, so write formulas without Python branches. In
    `prepare` and `scalars`, a number that differs between leaves is a vector with one entry a leaf.

    Args:
        values: The tensors by name. `betas.0` and `betas.1` are read as the tuple `s.betas`.
    """

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        self._values = values

    def __getattr__(self, name: str) -> Any:
        if name in self._values:
            return self._get(name)
        if name + ".0" not in self._values:
            raise AttributeError(f"No scalar {name!r}. This hook has: {', '.join(self._values)}.")
        prefix = name + "."
        return tuple([self._get(key) for key in self._values if key.startswith(prefix)])

    def _get(self, name: str) -> Any:
        return self._values[name]


class Extended(Scalars):
    """A stage's scalars, with some values that are added or replaced for one call of a hook."""

    def __init__(self, others: Scalars, own: Mapping[str, Any]) -> None:
        self._others = others
        self._values: Mapping[str, Any] = own

    def __getattr__(self, name: str) -> Any:
        return self._values[name] if name in self._values else getattr(self._others, name)


class Deferred(Extended):
    """With values that a function computes once a hook reads them, as it may on few steps."""

    def __getattr__(self, name: str) -> Any:
        if name not in self._values:
            return getattr(self._others, name)
        value = self._values[name]()
        setattr(self, name, value)
        return value


class Copies(Scalars):
    """Hands out a copy of each value, so that a hook's `count += 1` changes no state."""

    def _get(self, name: str) -> Any:
        copy = vars(self)[name] = self._values[name].clone()
        return copy


class Unavailable:
    """Stands in for a value that a hook must not use, and says why if it does."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def _refuse(self, *args: Any) -> NoReturn:
        raise ValueError(self.reason)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __lt__ = __gt__ = __iter__ = _refuse
    __bool__ = __float__ = __getitem__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = [arg for arg in (*args, *(kwargs or {}).values()) if isinstance(arg, cls)]
        return found[0]._refuse() if found else NotImplemented
