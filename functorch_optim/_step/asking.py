"""What a step asks of the caller's functions and keywords: gradients, the loss, and examples."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._compat.autocast import present_autocast
from .._plan.plan import Plan
from .._rule.numerics import as_scalar, promote
from .._rule.objective import EXAMPLES, LOSS, OBJECTIVE, Objective
from .._trees.leaves import Leaves, by_name, check_tensor, pair
from .._trees.messages import difference
from .._trees.pairs import as_pairs, in_kind_of
from .._trees.structure import Tree
from .objective import Grads


def value_and_grads(
    value_fn: Callable[[Tree], Tensor], leaves: Leaves, trained: Sequence[int]
) -> tuple[Tensor, list[Tensor | None]]:
    """The loss at `leaves`, and the gradient of those that are trained."""

    def of_trained(own: list[Tensor]) -> Tensor:
        given = dict(zip(trained, own, strict=True))
        tensors = [given.get(i, w) for i, w in enumerate(leaves.tensors)]
        value: Tensor = one_number(value_fn(leaves.tree(tensors)), "The result of value_fn")
        return value

    found, value = torch.func.grad_and_value(of_trained)([leaves.tensors[i] for i in trained])
    by_leaf = dict(zip(trained, found, strict=True))
    return value, [by_leaf.get(i) for i in range(len(leaves.names))]


@contextlib.contextmanager
def twice_differentiable() -> Iterator[None]:
    """For a forward pass. Fused attention and cuDNN's RNNs have no second derivative."""
    has_cudnn = not torch.compiler.is_compiling() and torch.backends.cudnn.is_available()  # type: ignore[no-untyped-call]
    cudnn = torch.backends.cudnn.flags(enabled=False) if has_cudnn else contextlib.nullcontext()
    with cudnn, sdpa_kernel(SDPBackend.MATH):
        yield


def one_number(value: Any, what: str) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return value.reshape(())
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    shown = f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else value
    raise ValueError(f"{what} must be the loss, as one real number, but is {shown}.")


def as_loss(plan: Plan, value: Any, what: str) -> Tensor:
    return as_scalar(one_number(value, what), plan.device)


def _trained(plan: Plan) -> list[int]:
    return [i for i, still in enumerate(plan.frozen) if not still]


def gradient_function(
    plan: Plan, leaves: Leaves, extras: Mapping[str, Any]
) -> Callable[[Sequence[Tensor]], Grads] | None:
    """SAM's second gradient: from `grad_fn`, or else from `value_fn`."""
    grad_fn, value_fn = extras.get("grad_fn"), extras.get("value_fn")
    if grad_fn is not None:
        return lambda point: pair(leaves, grad_fn(leaves.tree(point)), "the result of grad_fn")
    if value_fn is not None:
        return lambda point: value_and_grads(
            value_fn, leaves._replace(tensors=list(point)), _trained(plan)
        )[1]
    return None


def with_loss(
    plan: Plan, leaves: Leaves | None, grads: Grads, extras: Mapping[str, Any]
) -> Mapping[str, Any]:
    """The keywords, with the loss and the objective that the plan needs. `leaves` are params."""
    if plan.reads_loss is None:
        return extras
    value, value_fn = extras.get("value"), extras.get("value_fn")
    if plan.search is not None and (leaves is None or value_fn is None):
        raise ValueError(
            f"{plan.search.title} evaluates the loss at other weights. Pass the params, value=loss "
            "and value_fn=, a function from params to the loss."
        )
    if value is None and leaves is not None and value_fn is not None:
        value = value_fn(leaves.tree(leaves.tensors))
    if value is None:
        raise ValueError(f"{plan.reads_loss.title} needs the loss. Pass value=loss.")
    loss = as_loss(plan, value, "value")
    if plan.search is None or leaves is None or value_fn is None:
        return {**extras, LOSS: loss}
    autocast = present_autocast(plan.autocast_types)

    def at(point: Grads, with_grads: bool) -> tuple[Tensor, Any]:
        pairs = zip(leaves.tensors, point, strict=True)
        moved = [w if x is None else in_kind_of(w, x).to(w.dtype) for w, x in pairs]
        with autocast():
            if not with_grads:
                return as_loss(plan, value_fn(leaves.tree(moved)), "The result of value_fn"), None
            value, grads = value_and_grads(value_fn, leaves._replace(tensors=moved), _trained(plan))
        return value, list(map(as_pairs, grads))

    def hvp(vectors: Grads) -> Grads:
        weights = {i: as_pairs(leaves.tensors[i]) for i, x in enumerate(vectors) if x is not None}

        def gradient(point: dict[int, Tensor]) -> dict[int, Tensor]:
            found = at([point.get(i) for i in range(len(vectors))], True)[1]
            return {i: found[i] for i in point}

        with twice_differentiable():
            pullback = torch.func.vjp(gradient, weights)[1]
        (products,) = pullback(
            {i: x.to(weights[i]) for i, x in enumerate(vectors) if x is not None}
        )
        return [products.get(i) for i in range(len(vectors))]

    grads = grads if extras.get("grad") is None else pair(leaves, extras["grad"], "grad")
    return {**extras, LOSS: loss, OBJECTIVE: Objective(loss, list(map(as_pairs, grads)), at, hvp)}


def with_examples(
    plan: Plan, params: Sequence[Tensor], tree: Tree, extras: Mapping[str, Any]
) -> tuple[Grads, Mapping[str, Any]]:
    """Zeros in the place of per-example gradients, and the keywords with those gradients."""
    names, given = plan.leaves.names, by_name(tree, "the per-example gradients")
    missing = [names[i] for i in _trained(plan) if names[i] not in given]
    extra = [name for name in given.keys() - set(names) if given[name] is not None]
    if missing or extra:
        problem = difference(missing, sorted(extra), "the tree of per-example gradients")
        raise ValueError(f"The names do not match: {problem}. Give it those of the params.")
    present = {i: given[names[i]] for i in _trained(plan) if given[names[i]] is not None}
    for i, grads in present.items():
        check_tensor(names[i], grads, "The per-example gradients")
    batch = next(iter(present.values())).shape[:1] if present else (0,)
    for i, grads in present.items():
        if not batch or grads.shape != (*batch, *params[i].shape):
            raise ValueError(
                f"The per-example gradients of {names[i]!r} have shape {tuple(grads.shape)}, for a "
                f"parameter of shape {tuple(params[i].shape)}. Each needs the same batch as its "
                "first axis, as torch.func.vmap(torch.func.grad(loss)) gives it."
            )
    examples: list[Tensor | None] = [None] * len(names)
    for i in _trained(plan):
        own = present[i] if i in present else params[i].new_zeros((*batch, *params[i].shape))
        examples[i] = promote(as_pairs(own))
    # A leaf without gradients is stepped too: without noise, it would reveal that fact.
    zeros = [None if own is None else torch.zeros_like(params[i]) for i, own in enumerate(examples)]
    return zeros, {**extras, EXAMPLES: examples}
