"""`unroll`: a loop whose derivative needs memory for only a few of its steps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._rule.fields import Count, checked, field_of
from .._trees.structure import Tree, flatten
from .loop import Loop
from .recomputation import keeps_no_graph, with_pullback
from .reversal import Reversal
from .tensors import Slots, tensors_in

Carry = TypeVar("Carry")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def unroll(
    step: Callable[..., tuple[Carry, Tree]],
    carry: Carry,
    xs: Tree = None,
    args: Sequence[Any] = (),
    *,
    length: int | None = None,
    checkpoints: int | None = None,
    progress: bool = False,
) -> tuple[Carry, Tree]:
    """Run `carry, y = step(carry, x, *args)` for each `x`. Return the last carry and all `y`.

    It is JAX's `scan`, but its backward pass recomputes the steps from a few stored carries, with
    the same random draws. Derivatives reach `carry`, `xs` and `args`, under `backward()` and
    `torch.func`'s transforms. A second derivative is right, but keeps the graphs of all steps.

    Args:
        step: A pure function. It must get each tensor that requires a gradient as an argument.
        carry: A tree, such as `(params, state)`.
        xs: A tree of tensors with one row for each step. With `None`, each `x` is `None`.
        args: What every step gets, such as a learning rate.
        length: The number of steps, if there are no `xs`.
        checkpoints: How many carries the backward pass may store. More of them save time. The
            default grows with the logarithm of the length, and is 7 for 1,000 steps.
        progress: Whether to count the steps of each pass on standard error.

    Returns:
        The last carry, and the `y`s stacked along a first axis. Without steps, those are `None`.

    Examples:
        >>> def step(w, _, lr):
        ...     return w - lr * w, None
        >>> def final(lr):
        ...     return fo.unroll(step, torch.tensor(1.0), args=(lr,), length=3)[0]
        >>> torch.func.grad(final)(torch.tensor(0.5))
        tensor(-0.7500)
    """
    require_arguments("unroll", args)
    length = _length(xs, length)
    spare = checked("unroll: checkpoints", checkpoints, field_of(Count | None))
    if not length:
        return carry, None
    loop, inputs = Loop(step, (carry, xs, args), length, progress), tensors_in((carry, xs, args))
    if not keeps_no_graph(inputs):
        return loop.forward(inputs, is_replayed=False)[0]
    reversal = Reversal(loop, inputs, 1 + 2 * length.bit_length() // 3 if spare is None else spare)
    result, sample = loop.forward([x.detach() for x in inputs], is_replayed=True)
    pullback = functools.partial(reversal, len(tensors_in(result[0])))
    carry, ys = Slots(result).filled(with_pullback(tensors_in(result), [*inputs, sample], pullback))
    return carry, ys


def require_arguments(where: str, args: Any) -> None:
    if not isinstance(args, tuple | list):
        raise ValueError(
            f"{where}: args must be a tuple of arguments, but is a {type(args).__name__}. "
            "For one argument, write args=(x,)."
        )


def _length(xs: Tree, length: int | None) -> int:
    lengths = set() if length is None else {checked("unroll: length", length, field_of(Count))}
    for x in flatten(xs).values:
        if not (isinstance(x, Tensor) and x.ndim):
            raise ValueError(
                f"unroll: xs must hold tensors with one row for each step, but holds {x!r}. "
                "Stack the batches, or pass torch.arange(n) and look each batch up in the step."
            )
        lengths.add(len(x))
    if len(lengths) != 1:
        problem = f"they give {sorted(lengths)}" if lengths else "both are missing"
        raise ValueError(f"unroll needs one number of steps from xs or length, but {problem}.")
    return int(lengths.pop())
