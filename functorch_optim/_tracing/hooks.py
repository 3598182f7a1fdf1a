"""Tracing a rule's hooks on stand-in tensors.

A graph calls its inputs what the hook calls them: `grad`, `param`, `state.<key>` and `s.<name>`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.torch_private import outside_transforms
from .._rule.numerics import working_dtype
from .._rule.rule import LeafState, Rule, given_keys, run_update
from .._rule.scalars import Extended, Scalars
from .specs import Specs
from .tracer import Traced, Tracer, Untraceable, trace


def stand_in(
    tracer: Tracer, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    with outside_transforms():
        ones = torch.ones(shape, dtype=dtype, device=device)
    return tracer.input(ones, name)


class _AnyScalars(Scalars):
    """Has every scalar that a hook asks for. `make` gives the tensor for a name."""

    def __init__(self, rule: Rule, make: Callable[[str], Tensor]) -> None:
        self._rule, self._make = rule, make

    def __getattr__(self, name: str) -> Any:
        field = self._rule._fields.get(name)
        items = range(len(field.items) if field is not None else 0)
        value = tuple([self._make(f"{name}.{i}") for i in items]) if items else self._make(name)
        setattr(self, name, value)
        return value


def trace_init(
    rule: Rule,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    lenient: bool = False,
) -> Traced:
    def function(tracer: Tracer) -> Any:
        return dict(rule.init_leaf(stand_in(tracer, "param", shape, working_dtype(dtype), device)))

    return trace(function, device, lenient)


def trace_leaf_hook(
    rule: Rule,
    hook: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    specs: Specs,
    lenient: bool = False,
) -> Traced:
    """`measure` or `update_leaf`, for a parameter of this shape, dtype and device."""
    working = working_dtype(dtype)

    def function(tracer: Tracer) -> Any:
        def scalar(name: str) -> Tensor:
            own = shape if name == "uniform" and rule.needs_uniform else ()
            return stand_in(tracer, f"s.{name}", own, working, device)

        grad = stand_in(tracer, "grad", shape, working, device)
        param = stand_in(tracer, "param", shape, dtype if rule.raw_param else working, device)
        forms: dict[str, Any] = {**specs, **dict.fromkeys(given_keys(rule), (shape, working))}
        state = {
            k: stand_in(tracer, f"state.{k}", size, own, device) for k, (size, own) in forms.items()
        }
        s = _AnyScalars(rule, scalar)
        if hook == "measure":
            return tuple(map(_tensor, rule.measure(grad, state, param, s)))
        update, new = run_update(rule, grad, state, param, s)
        return _tensor(update), {k: _tensor(x) for k, x in new.items() if x is not state.get(k)}

    return trace(function, device, lenient)


def _tensor(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise Untraceable(f"returns a {type(value).__name__} in the place of a tensor")
    return value


def call_leaf_graph(
    graph: Traced, grad: Tensor, state: LeafState, param: Tensor, s: Scalars
) -> Any:
    """Call the graph of a leaf hook with that hook's arguments."""
    given = {"grad": grad, "param": param, **{f"state.{key}": x for key, x in state.items()}}
    return graph(*[given[name] if name in given else getattr(s, name[2:]) for name in graph.inputs])


def trace_scalar_hooks(rule: Rule, lenient: bool) -> Traced:
    """`prepare` and then `scalars`, with a vector for each value that belongs to a leaf."""
    of_leaves = {*rule.leaf_scalars, *(rule.sums if rule.sums_per_leaf else ()), "has_grad"}
    cpu = torch.device("cpu")

    def function(tracer: Tracer) -> Mapping[str, Tensor]:
        def scalar(name: str) -> Tensor:
            shape = [3] if name in of_leaves else []
            return stand_in(tracer, name, shape, torch.float64, cpu).clone()

        s = _AnyScalars(rule, scalar)
        prepared = rule.prepare(s)
        return {**prepared, **rule.scalars(Extended(s, prepared))}

    return trace(function, cpu, lenient)
