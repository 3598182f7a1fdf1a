"""Making the operations of a graph cheaper to call, which matters on small tensors."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .._compat.torch_private import outside_transforms
from .._rule.fields import is_number
from .tracer import aten

COPY, ADD_TO = aten.copy_.default, aten.add_.Tensor
# torch's function for an operator has half of its overhead.
_OF_TENSORS = "add sub mul div lerp"
_OTHERS = "addcmul addcdiv sqrt rsqrt reciprocal exp tanh neg abs sign maximum minimum clamp floor"
_ON_BITS = {
    aten.bitwise_and: torch.bitwise_and,
    aten.bitwise_or: torch.bitwise_or,
    aten.bitwise_xor: torch.bitwise_xor,
    aten.__lshift__: torch.bitwise_left_shift,
    aten.__rshift__: torch.bitwise_right_shift,
}
_COMPARED = "eq ne gt ge lt le"
COMPARISONS = {getattr(aten, name): getattr(torch, name) for name in _COMPARED.split()}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, name).Tensor: getattr(torch, name) for name in _OF_TENSORS.split()},
    **{getattr(aten, name).default: getattr(torch, name) for name in _OTHERS.split()},
    **{operator.Tensor: function for operator, function in _ON_BITS.items()},
    aten.where.self: torch.where,
    **{operator.Tensor: function for operator, function in COMPARISONS.items()},
    aten.amax.default: torch.amax,
    aten.amin.default: torch.amin,
    aten.bitwise_not.default: torch.bitwise_not,
    aten.cat.default: torch.cat,
    aten.pow.Tensor_Tensor: torch.pow,
    aten.rsub.Scalar: torch.rsub,
    aten.rsub.Tensor: torch.rsub,
    aten.select.int: torch.select,
    aten.stack.default: torch.stack,
    aten.sum.default: torch.sum,
    aten.sum.dim_IntList: torch.sum,
    aten.unbind.int: torch.unbind,
}
_METHODS = {
    ADD_TO: "add_",
    COPY: "copy_",
    aten.expand.default: "expand",
    aten.view.default: "view",
    aten.view.dtype: "view",
}
# Beside a tensor of one of these dtypes, a number gives the same result as a tensor of that dtype.
_EXACT_DTYPES = torch.float32, torch.float64, torch.int32, torch.int64


@functools.lru_cache(maxsize=1024)
def _as_tensor(number: float, sign: float, dtype: torch.dtype) -> Tensor:
    """The sign is there to tell 0.0 from -0.0."""
    with outside_transforms(), torch.inference_mode(False):
        return torch.tensor(number, dtype=dtype, device="cpu")


def _with_a_tensor(operator: Any, x: Any, number: Any, **options: Any) -> Any:
    """torch would make a tensor of the Python number at each call, which triples its cost."""
    if not (isinstance(x, Tensor) and x.dtype in _EXACT_DTYPES and is_number(number)):
        return NotImplemented
    if not x.is_floating_point() and not (type(number) is int and -(2**31) <= number < 2**31):
        return NotImplemented
    return operator(x, _as_tensor(number, math.copysign(1, number), x.dtype), **options)


# The decompositions for graphs that stay uncompiled.
WITHOUT_NUMBERS = {
    **{
        operator.Tensor: functools.partial(_with_a_tensor, operator.Tensor)
        for operator in (aten.add, aten.sub, aten.mul, aten.div)
    },
    **{
        operator.Scalar: functools.partial(_with_a_tensor, operator.Tensor)
        for operator in (aten.rsub, *_ON_BITS, *COMPARISONS)
    },
}


def is_cast(node: Node) -> bool:
    return node.target is aten._to_copy.default and list(node.kwargs) == ["dtype"]


def with_torch_functions(graph: Graph) -> Graph:
    """Have the graph call torch's functions and methods in the place of the common operators."""
    for node in graph.nodes:
        is_move = node.target is aten._to_copy.default and set(node.kwargs) == {"dtype", "device"}
        if is_move or is_cast(node) or node.target in _METHODS:
            node.op, node.target = "call_method", _METHODS.get(node.target, "to")
        node.target = _FUNCTIONS.get(node.target, node.target)
    return graph
