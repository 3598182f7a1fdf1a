"""Copying bytes between CPU tensors without torch.

torch needs ten times as long to set up a small copy as to make it, which on a model of a thousand
small tensors is most of the step.
"""

import collections
import ctypes
import itertools
import operator
from collections.abc import Sequence

from torch import Tensor


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a dense CPU tensor. The caller must keep the tensor alive."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def copy_bytes(targets: Sequence[memoryview], sources: Sequence[memoryview]) -> None:
    everything = itertools.repeat(slice(None))
    collections.deque(map(operator.setitem, targets, everything, sources), maxlen=0)  # type: ignore[arg-type]
