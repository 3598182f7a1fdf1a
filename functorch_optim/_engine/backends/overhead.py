"""Making the operations of a graph cheaper to call, which matters on small tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..._compat.torch_private import outside_transforms
from ..._rule.fields import is_number
from ..._rule.tracing import aten

COPY, ADD_TO = aten.copy_.default, aten.add_.Tensor
# torch's function for an operator has half of its overhead. These also take `out=`.
_OF_TENSORS = "add sub mul div lerp"
_OTHERS = "addcmul addcdiv sqrt rsqrt reciprocal exp tanh neg abs sign maximum minimum clamp"
WITH_OUT: dict[Any, Callable[..., Tensor]] = {
    **{getattr(aten, name).Tensor: getattr(torch, name) for name in _OF_TENSORS.split()},
    **{getattr(aten, name).default: getattr(torch, name) for name in _OTHERS.split()},
    aten.where.self: torch.where,
}
_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    **WITH_OUT,
    aten.cat.default: torch.cat,
    aten.pow.Tensor_Tensor: torch.pow,
    aten.rsub.Scalar: torch.rsub,
    aten.rsub.Tensor: torch.rsub,
    aten.select.int: torch.select,
    aten.stack.default: torch.stack,
    aten.sum.dim_IntList: torch.sum,
}
_METHODS = {ADD_TO: "add_", COPY: "copy_", aten.expand.default: "expand", aten.view.default: "view"}


@functools.lru_cache(maxsize=1024)
def _as_tensor(number: str) -> Tensor:
    """It goes by the number's text, which tells 0.0 from -0.0."""
    with outside_transforms():
        return torch.tensor(float(number), dtype=torch.float64, device="cpu")


def _with_a_tensor(operator: Any, x: Any, number: Any, **options: Any) -> Any:
    """torch would make a tensor of the Python number at each call, which triples its cost."""
    if not (isinstance(x, Tensor) and x.dtype == torch.float64 and is_number(number)):
        return NotImplemented
    return operator(x, _as_tensor(repr(number)), **options)


# The decompositions for scalar work that stays uncompiled.
WITHOUT_NUMBERS = {
    operator: functools.partial(_with_a_tensor, operator)
    for operator in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
} | {aten.rsub.Scalar: functools.partial(_with_a_tensor, aten.rsub.Tensor)}


def is_cast(node: Node) -> bool:
    return node.target is aten._to_copy.default and list(node.kwargs) == ["dtype"]


def with_torch_functions(graph: Graph) -> Graph:
    """Have the graph call torch's functions and methods in the place of the common operators."""
    for node in graph.nodes:
        if is_cast(node) or node.target in _METHODS:
            node.op, node.target = "call_method", _METHODS.get(node.target, "to")
        node.target = _FUNCTIONS.get(node.target, node.target)
    return graph
