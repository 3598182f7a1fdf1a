"""Recording the tensor operations of a function once, to repeat them without its Python.

Only code that never branches on a value may be recorded, so it is for built-in rules alone.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.torch_private import TorchDispatchMode, writes_to_an_operand


class Op(NamedTuple):
    """One call. Operands and the result are slots: places in a list of values."""

    func: Callable[..., Any]
    slots: tuple[int, ...]
    out: int
    keywords: tuple[str, ...] = ()  # the names of the last operands


aten: Any = torch.ops.aten
WITH_OUT: dict[Any, Callable[..., Tensor]] = {
    **{getattr(aten, n).Tensor: getattr(torch, n) for n in ("add", "sub", "mul", "div", "lerp")},
    **{
        getattr(aten, name).default: getattr(torch, name)
        for name in ("addcmul", "sqrt", "neg", "abs", "sign", "maximum", "minimum", "clamp")
    },
    aten.where.self: torch.where,
}
_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    **WITH_OUT,
    aten.add_.Tensor: Tensor.add_,
    aten.cat.default: torch.cat,
    aten.copy_.default: Tensor.copy_,
    aten.expand.default: Tensor.expand,
    aten.pow.Tensor_Tensor: torch.pow,
    aten.rsub.Scalar: torch.rsub,
    aten.select.int: torch.select,
    aten.stack.default: torch.stack,
    aten.sum.dim_IntList: torch.sum,
    aten.view.default: Tensor.view,
}


def quick(op: Op) -> Op:
    """The same call through torch's function, if it has one, which halves the overhead."""
    return op._replace(func=Tensor.to if is_cast(op) else _FUNCTIONS.get(op.func, op.func))


def is_cast(op: Op) -> bool:
    return op.func is aten._to_copy.default and op.keywords == ("dtype",)


def _listed(*items: Any) -> list[Any]:
    return list(items)


class Tape(TorchDispatchMode):
    """Notes the operations that run inside it. A tensor that is no input is a constant."""

    def __init__(self, expansions: Mapping[Any, Callable[..., Tensor]] | None = None) -> None:
        """`expansions` spell some operations as others, unless they return `NotImplemented`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[Op] = []
        self.examples: list[Any] = []  # each slot's value while recording
        self.constants: dict[int, Any] = {}
        # The slots that depend on a marked input.
        self.marked: set[int] = set()
        self._slots: dict[int, int] = {}
        self._inputs: set[int] = set()
        self._expansions: dict[Any, Callable[..., Any]] = {
            aten.unbind.int: _unbind,
            **(expansions or {}),
        }

    def _new_slot(self, value: Any) -> int:
        if isinstance(value, Tensor):
            self._slots[id(value)] = len(self.examples)
        self.examples.append(value)
        return len(self.examples) - 1

    def input(self, tensor: Tensor, marked: bool = False) -> int:
        slot = self._new_slot(tensor)
        self._inputs.add(slot)
        self.marked.update([slot] * marked)
        return slot

    def slot(self, value: Any) -> int:
        if isinstance(value, Tensor) and id(value) in self._slots:
            return self._slots[id(value)]
        if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
            return self._note(_listed, value, {}, value)
        slot = self._new_slot(value)
        self.constants[slot] = value
        return slot

    def _note(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
        slots = tuple(map(self.slot, [*args, *kwargs.values()]))
        written_in_place = bool(args) and result is args[0]
        out = self._new_slot(None if written_in_place else result)
        self.ops.append(Op(func, slots, out, tuple(kwargs)))
        if not self.marked.isdisjoint(slots):
            self.marked.add(out)
        return out

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        assert torch.Tag.data_dependent_output not in func.tags, func
        if func in self._expansions:
            with self:
                result = self._expansions[func](*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        if writes_to_an_operand(func) and self.slot(args[0]) not in self._inputs:
            raise NotImplementedError(f"The tape cannot replay {func} on a temporary.")
        result = func(*args, **(kwargs or {}))
        if func is aten.detach.default:
            self._slots[id(result)] = self.slot(args[0])
            self.examples.append(result)  # which keeps its id taken
        elif writes_to_an_operand(func) or not (args and result is args[0]):
            assert isinstance(result, Tensor), func
            self._note(func, args, kwargs or {}, result)
        return result


def _unbind(tensor: Tensor, dim: int = 0) -> list[Tensor]:
    """A slot holds one tensor."""
    return [tensor.select(dim, i) for i in range(tensor.shape[dim])]


def needed_for(makers: dict[int, Op], outputs: Iterable[int]) -> list[Op]:
    """Take out of `makers`, which has each operation by its result, those behind `outputs`."""
    found, pending = [], list(outputs)
    while pending:
        if (op := makers.pop(pending.pop(), None)) is not None:
            found.append(op)
            pending += op.slots
    return sorted(found, key=operator.attrgetter("out"))


def replay(ops: Iterable[Op], values: list[Any]) -> None:
    for func, slots, out, keywords in ops:
        operands = [values[slot] for slot in slots]
        if keywords:
            named = dict(zip(keywords, operands[-len(keywords) :], strict=True))
            values[out] = func(*operands[: -len(keywords)], **named)
        else:
            values[out] = func(*operands)


def as_module(
    ops: Sequence[Op], literals: Mapping[int, Any], inputs: Sequence[int], outputs: Sequence[int]
) -> torch.fx.GraphModule:
    """The operations as straight code, which the compiler reads quickly."""
    graph = torch.fx.Graph()
    values: dict[int, Any] = {slot: graph.placeholder(f"x{i}") for i, slot in enumerate(inputs)}
    for func, slots, out, keywords in ops:
        operands = [values[slot] if slot in values else literals[slot] for slot in slots]
        cut = len(operands) - len(keywords)
        named = dict(zip(keywords, operands[cut:], strict=True))
        is_list = func is _listed
        values[out] = operands if is_list else graph.call_function(func, (*operands[:cut],), named)
    graph.output([values[slot] for slot in outputs])
    return torch.fx.GraphModule(torch.nn.Module(), graph)
