"""What the graph of a hook shows about it."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .tracer import Traced, aten, descendants, nodes_in

# These read only the shape of their first operand.
_FILLS = {"zeros_like", "ones_like", "full_like", "empty_like"}
# These treat each element by itself, though torch does not tag them as pointwise.
_ALSO_POINTWISE = {*_FILLS, "_to_copy", "clone", "copy", "fill", "zero", "floor_divide"}
# A pack's padding is zero, and an integer division by zero raises.
_DIVISIONS = {"floor_divide", "remainder", "fmod", "div"}


def name_of(node: Node) -> str:
    """The operation's name without its overload, such as `mul`."""
    return str(getattr(node.target, "overloadpacket", node.target).__name__)  # type: ignore[union-attr]


def is_pointwise(node: Node) -> bool:
    """Whether each element of the result depends only on the same element of each operand."""
    name, result = name_of(node), node.meta["val"]
    if not isinstance(result, Tensor):
        return False
    if not node.all_input_nodes:
        return result.ndim == 0
    if node.target is aten.view.dtype:
        return bool(result.element_size() == node.all_input_nodes[0].meta["val"].element_size())
    if name in _DIVISIONS and isinstance(node.args[1], Node) and not result.is_floating_point():
        return False
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or name in _ALSO_POINTWISE


def why_not_elementwise(traced: Traced) -> str | None:
    """Why the graph would not give the same values on a slice or on a pack of its operands."""
    if traced.questions:
        return f"reads a tensor's {traced.questions[0]}"
    for node in traced.operations:
        if not is_pointwise(node):
            return f"calls {name_of(node)}, which is not elementwise"
    has_axes = any(constant.ndim for constant in traced.constants)
    return "holds a constant that is not a scalar" if has_axes else None


def _is_narrow(node: Node) -> bool:
    """Whether the node is a tensor of floats with less precision than float32, or complex."""
    dtype = getattr(node.meta["val"], "dtype", torch.int64)
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return is_inexact and dtype not in (torch.float32, torch.float64)


def why_not_compiled(traced: Traced, passed_on: Any) -> str | None:
    """The compiler skips a rounding to half precision, unless the result is stored at once.

    So a graph may read half precision only from an argument, and cast to it only for new state.
    `passed_on` are the outputs that go into further arithmetic.
    """
    rounded = list(filter(_is_narrow, nodes_in(passed_on)))
    for node in traced.operations:
        widens = name_of(node) == "_to_copy" or not _is_narrow(node)
        narrow = [] if name_of(node) in _FILLS else filter(_is_narrow, node.all_input_nodes)
        rounded += [operand for operand in narrow if operand.op != "placeholder" or not widens]
    return f"computes in {rounded[0].meta['val'].dtype}" if rounded else None


def square_root_of(node: Node) -> Node | None:
    """`x`, if the node is `x * x` or `x ** 2`."""
    is_power = node.target is aten.pow.Tensor_Scalar and node.args[1] == 2
    is_product = node.target is aten.mul.Tensor and node.args[0] is node.args[1]
    return node.all_input_nodes[0] if is_power or is_product else None


def made_from(traced: Traced, names: set[Any], outputs: Mapping[Any, Any]) -> set[Hashable]:
    """The keys of the outputs that depend on the values of the inputs with these names.

    A product with `s.weight_decay` does not count: it is a gradient, and no copy of the weights.
    """
    decay = traced.inputs.get("s.weight_decay")

    def stops(node: Node) -> bool:
        name = name_of(node) if node.op == "call_function" else ""
        return name in _FILLS or name.startswith("new_") or (name == "mul" and decay in node.args)

    sources = [node for name, node in traced.inputs.items() if name in names]
    found = descendants(traced.graph, sources, stops)
    return {key for key, node in outputs.items() if isinstance(node, Node) and node in found}


def made_from_weights(init: Traced, update: Traced, new_state: Mapping[Any, Any]) -> set[Hashable]:
    """The keys of the state that holds a copy or an average of the weights, at some step.

    Rules subtract the weights from such state, so it would not survive being rounded. The graphs
    call the weights `param`, and the old state `state.<key>`.
    """
    found, before = made_from(init, {"param"}, init.outputs), None
    while found != before:  # One entry may be made from another.
        names = {"param", *[f"state.{key}" for key in found]}
        before, found = found, found | made_from(update, names, new_state)
    return found
