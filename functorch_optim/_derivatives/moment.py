"""Evaluating a user's function again as it was evaluated before."""

import contextlib
from collections.abc import Iterator

from .._adapter.closures.replay import RandomState
from .._compat.autocast import autocast_as_now
from .tensors import Tensors


class Moment:
    """The random generators and the autocast of now, for an evaluation that is repeated later."""

    def __init__(self, tensors: Tensors) -> None:
        self._draws = RandomState([x.device for x in tensors])
        self._autocast = autocast_as_now(tensors)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        with self._draws.replayed(), self._autocast():
            yield
