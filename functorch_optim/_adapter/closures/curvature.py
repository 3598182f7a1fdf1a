"""Products with the Hessian of the loss that a closure computes."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._engine.distributed.sharding import mean_across_ranks
from ..._step.asking import twice_differentiable
from ..._step.objective import Grads
from ..._trees.pairs import as_pairs
from ..._trees.sparse import made_dense
from ..ranks import ddp_in
from ..state.adapter import AdapterState
from .bystanders import graph_of
from .replay import unsynced


class _KeepingGraphs(TorchFunctionMode):
    """Gives each `backward()` inside it `create_graph=True`.

    So a closure need not pay for that on the steps that take no product, and a framework's serves.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (Tensor.backward, torch.autograd.backward):
            return func(*args, **(kwargs or {}))
        _refuse_reentrant_checkpoints(args[0])
        with warnings.catch_warnings():  # The caller drops these gradients, which ends the cycle.
            warnings.filterwarnings("ignore", "Using backward.. with create_graph=True")
            return func(*args, **{**(kwargs or {}), "create_graph": True, "retain_graph": True})


def _refuse_reentrant_checkpoints(losses: Tensor | Sequence[Tensor]) -> None:
    """torch, DeepSpeed and Megatron all call that node so. It runs a backward pass of its own."""
    for loss in [losses] if isinstance(losses, Tensor) else losses:
        if any("CheckpointFunction" in node.name() for node in graph_of(loss)):
            raise ValueError(
                "The Hessian would lack the curvature inside a reentrant checkpoint, which has no "
                "second derivative. Pass use_reentrant=False to torch.utils.checkpoint."
            )


def hessian_products(
    closure: Callable[[], Any], params: Sequence[Tensor], vectors: Grads, adapter: AdapterState
) -> Grads:
    """Call the closure, and differentiate its gradients along the vectors, which are real."""
    ddp = ddp_in(adapter.module)
    if ddp is None and not adapter.peers.is_alone:
        raise ValueError(
            "Each rank would multiply by the Hessian of its own batch, so the replicas would part. "
            "Give fo.Optimizer the DistributedDataParallel model, as params or as module=."
        )
    # DDP would overwrite the gradients with their mean, which has no graph.
    with unsynced(ddp, True), twice_differentiable(), _KeepingGraphs():
        closure()
    leaves = [i for i, x in enumerate(vectors) if x is not None and params[i].requires_grad]
    terms = []
    for i in leaves:
        grad = made_dense(as_pairs(params[i].grad))
        if grad is not None and grad.requires_grad:
            terms.append((grad * vectors[i]).sum())
    if not terms:
        raise ValueError(
            "The closure's gradients have no graph, so their product with the Hessian would be 0. "
            "It must call backward() on the loss, and must not detach or replace the gradients."
        )
    found = torch.autograd.grad(terms, [params[i] for i in leaves], materialize_grads=True)
    groups = [] if ddp is None else [ddp.process_group]
    products: list[Tensor | None] = [None] * len(vectors)
    for i, product in zip(leaves, found, strict=True):
        products[i] = mean_across_ranks(made_dense(as_pairs(product.detach())), groups)
    return products


def differentiable(
    at: Callable[[Grads, bool], tuple[Tensor, Grads]],
    hvp: Callable[[Grads, Grads], Grads],
    point: Grads,
) -> tuple[Tensor, Grads]:
    """`at(point)` with its derivative, which copying the point into the model would cut off."""
    value, *grads = _Evaluation.apply(at, hvp, *point)  # type: ignore[no-untyped-call]
    return value, grads


class _Evaluation(torch.autograd.Function):
    """The loss and its gradient, whose derivatives are that gradient and the Hessian."""

    @staticmethod
    def forward(ctx: Any, at: Any, hvp: Any, *point: Tensor | None) -> tuple[Tensor | None, ...]:
        value, found = at([None if x is None else x.detach() for x in point], True)
        # The point also has a place for each of the module's parameters that no group lists.
        grads = [*map(made_dense, found), *[None] * (len(point) - len(found))]
        ctx.hvp = hvp
        ctx.save_for_backward(*point, *grads)
        return value, *grads

    @staticmethod
    def backward(ctx: Any, of_value: Tensor, *of_grads: Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("In fo.Optimizer, an Objective has no third derivatives.")
        point = ctx.saved_tensors[: len(of_grads)]
        grads = ctx.saved_tensors[len(of_grads) :]
        of_point = []
        for weights, grad, product in zip(point, grads, ctx.hvp(of_grads, point), strict=True):
            is_unused = weights is None or product is None
            of_point.append(None if is_unused else product + of_value * grad)
        return None, None, *of_point
