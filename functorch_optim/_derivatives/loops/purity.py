"""Checks that a step can be run again: its result is a function of its arguments alone."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._compat.torch_private import (
    TorchDispatchMode,
    forward_levels,
    is_efficient_zero,
    version,
    written_operands,
)
from ..._rule.fields import attributes_of
from ..._trees.structure import Flat
from ..tensors import Tensors, is_tracked


def refuse_closed_over(results: Tensors) -> None:
    """The step's arguments have no graph, so a result that has one got it from elsewhere."""
    if any(map(is_tracked, results)) and not forward_levels():
        raise ValueError(
            "unroll: step uses a tensor that requires a gradient, and that is none of its "
            "arguments, such as a rate in a chain that was built outside, or a module's parameter. "
            "Pass it in args, or detach it. Inside step, take gradients with torch.func.grad."
        )


def refuse_hidden_tensors(carry: Flat) -> None:
    for leaf in carry.values:
        if not isinstance(leaf, Tensor) and _holds_a_tensor(leaf, set()):
            raise ValueError(
                f"unroll: the carry has a {type(leaf).__name__} that holds tensors but is no tree, "
                "so their derivatives would be lost. Use a dict or a NamedTuple, or register the "
                "class, as with torch.export.register_dataclass."
            )


def _holds_a_tensor(value: Any, seen: set[int]) -> bool:
    if isinstance(value, Tensor):
        return True
    if id(value) in seen or isinstance(value, str | bytes | range | type):
        return False
    seen.add(id(value))
    parts: Iterable[Any] = attributes_of(value).values()
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, tuple | list | set | frozenset):
        parts = value
    slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    return any(_holds_a_tensor(part, seen) for part in [*parts, *slots])


@contextlib.contextmanager
def refusing_writes_to(arguments: Tensors) -> Iterator[None]:
    plain = [x for x in map(torch.func.debug_unwrap, arguments) if not x.is_inference()]
    versions = list(map(version, plain))
    yield
    if versions != list(map(version, plain)):
        raise ValueError(
            "unroll: step writes to a tensor of its arguments, so the backward pass could "
            "not repeat it. Compute new tensors, or clone that one first."
        )


class RefusingOtherWrites(TorchDispatchMode):
    """Raises before an operator writes to a tensor that was not made under this mode."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._made: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _addresses(written_operands(func, args, kwargs)) <= self._made:
            raise RuntimeError(
                "unroll: step writes to a tensor that it has not made, such as a buffer of a "
                "BatchNorm, and the backward pass would repeat that write. Put the buffers into "
                "the carry, and give clones of them to torch.func.functional_call."
            )
        # A tensor that is made from Python's numbers comes in through `lift_fresh`.
        given = set() if func is torch.ops.aten.lift_fresh.default else _addresses((args, kwargs))
        result = func(*args, **kwargs)
        self._made |= _addresses(result) - given
        return result


def _addresses(value: Any) -> set[int]:
    if isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return set().union(*map(_addresses, items))
    if type(value) not in (Tensor, torch.nn.Parameter):
        return set()
    plain = torch.func.debug_unwrap(value)
    return {plain.untyped_storage().data_ptr()} if _has_memory(plain) else set()


def _has_memory(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not is_efficient_zero(tensor) and tensor.numel() > 0
