"""Where the values of the caller's tensors lie, and whether a kernel may write there."""

import bisect
import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat.torch_private import is_efficient_zero
from .._plan.plan import Plan
from .._trees.leaves import is_dtensor
from .._trees.pairs import as_pairs
from .._trees.shards import local
from .strides import require_memory


def check_writable(plan: Plan, shards: Sequence[Tensor]) -> None:
    seen: dict[tuple[torch.device, int], str] = {}
    for name, shard, frozen in zip(plan.leaves.names, shards, plan.frozen, strict=True):
        if not frozen and type(shard) is Tensor:
            require_memory(shard, repr(name))
        if frozen or not (shard.numel() and shard.data_ptr()):  # A meta tensor has no memory.
            continue
        if _is_expanded(shard):
            raise ValueError(f"{name!r} is an expanded view, which cannot be written to. Clone it.")
        twin = seen.setdefault((shard.device, shard.data_ptr()), name)
        if twin != name:
            raise ValueError(
                f"{twin!r} and {name!r} share memory, so an in-place step would update it twice. "
                "List a tied weight once, as named_parameters() does."
            )


def _is_expanded(tensor: Tensor) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size > 1 and not stride for size, stride in axes)


def in_memory(tensor: Tensor) -> Tensor:
    """The tensor with its values at its address. Autograd's zeros and negations are lazy."""
    if is_efficient_zero(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


class Extents:
    """The memory behind some tensors, to tell whether another tensor lies in it."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        storages = [tensor.untyped_storage() for tensor in tensors if tensor.data_ptr()]
        spans = sorted({(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages})
        self._starts = [start for start, _ in spans]
        # At each place, this is where the spans end that begin before it.
        self._ends = list(itertools.accumulate((end for _, end in spans), max, initial=0))
        self._outside: list[int] = []  # Gradients mostly come back to the same addresses.

    def __contains__(self, tensor: Tensor) -> bool:
        return self._holds_any([tensor.data_ptr()])

    def holds_any(self, tensors: Sequence[Tensor]) -> bool:
        pointers = list(map(Tensor.data_ptr, tensors))
        if pointers == self._outside:
            return False
        if self._holds_any(pointers):
            return True
        self._outside = pointers
        return False

    def _holds_any(self, pointers: Sequence[int]) -> bool:
        places = map(bisect.bisect_right, itertools.repeat(self._starts), pointers)
        return any(map(operator.lt, pointers, map(self._ends.__getitem__, places)))


def shards_of(plan: Plan, params: Sequence[Tensor]) -> list[Tensor]:
    """This rank's shard of each leaf. A frozen leaf is never looked at, and has an empty one."""
    shards = [torch.empty(0, device="meta")] * len(plan.frozen)
    for i, is_frozen in enumerate(plan.frozen):
        if not is_frozen:
            shards[i] = local(params[i]).detach()
    for i in plan.complex_leaves:
        if plan.frozen[i]:
            continue
        if params[i].is_conj() or is_dtensor(params[i]):
            raise ValueError(
                f"The complex {plan.leaves.names[i]!r} is a conjugated view or a DTensor, which "
                "cannot be stepped in place. Use .resolve_conj(), or torch.view_as_real."
            )
        shards[i] = as_pairs(shards[i]).detach()
    return shards
