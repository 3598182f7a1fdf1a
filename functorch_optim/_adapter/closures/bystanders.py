"""The tensors that a repeated backward pass reaches, and that are not the optimizer's."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from ..._compat.torch_private import parameters_of


def graph_of(result: Any) -> set[Node]:
    """The nodes of the backward pass that begins at a loss. They outlast that pass."""
    root = result.grad_fn if isinstance(result, Tensor) else None
    waiting = [] if root is None else [root]
    nodes = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in nodes:
                nodes.add(node)
                waiting.append(node)
    return nodes


def leaves_behind(result: Any) -> list[Tensor]:
    """The tensors in whose `.grad` the backward pass of a loss accumulates."""
    return [node.variable for node in graph_of(result) if hasattr(node, "variable")]


def bystanders(
    params: Sequence[Tensor], module: nn.Module | None, leaves: Iterable[Tensor] = ()
) -> list[Tensor]:
    """Those of the module's parameters and of a loss's `leaves` that are not among `params`."""
    # The leaves of FSDP2 are its gathered weights, which have no gradient between two passes.
    found = [leaf for leaf in leaves if leaf.grad is not None]
    for child in [] if module is None else module.modules():
        found += [x for x in parameters_of(child).values() if x is not None and x.requires_grad]
    ours = set(map(id, params))
    return list({id(x): x for x in found if id(x) not in ours}.values())


@contextlib.contextmanager
def gradients_kept(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Undo what the passes inside do to these gradients. DDP may overwrite their very memory."""
    kept = [None if tensor.grad is None else tensor.grad.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, grad in zip(tensors, kept, strict=True):
            tensor.grad = grad
