"""`unroll`: a loop whose derivative needs memory for only a few of its steps."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._rule.fields import Count, checked, field_of
from ..._trees.structure import Tree, flatten, map_tensors
from ..arguments import require_arguments
from ..tensors import Slots, Tensors, is_tracked, tensors_in
from .forward import Storage, forward
from .loop import Loop
from .recomputation import keeps_no_graph, with_pullback
from .reversal import Reversal

Carry = TypeVar("Carry")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def unroll(
    step: Callable[..., tuple[Carry, Tree]],
    carry: Carry,
    xs: Tree = None,
    args: Sequence[Any] = (),
    *,
    length: int | None = None,
    reverse: bool = False,
    checkpoints: int | None = None,
    compile: bool = False,
    progress: bool = False,
) -> tuple[Carry, Tree]:
    """Run `carry, y = step(carry, x, *args)` for each `x`. Return the last carry and all `y`.

    It is JAX's `scan`, but its backward pass recomputes the steps from stored carries, with
    the same random draws. Derivatives reach `carry`, `xs` and `args`, under `backward()` and
    `torch.func`'s transforms. A second derivative is right, but keeps the graphs of all steps.

    Args:
        step: A pure function. It must get each tensor that requires a gradient as an argument.
        carry: A tree, such as `(params, state)`.
        xs: A tree of tensors with one row for each step. With `None`, each `x` is `None`.
        args: What every step gets, such as a learning rate.
        length: The number of steps, if there are no `xs`.
        reverse: Whether to go from the last row of `xs` to the first. Each `y` keeps its `x`'s row.
        checkpoints: How many carries it may store. More of them save time. The default is as many
            as fit into 256 MiB, but at least 7 for 1,000 steps, which grows with their logarithm.
        compile: Whether to run the step and its backward pass through `torch.compile`. Under
            `vmap`, in forward mode and for a second derivative, the step runs as it is.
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
    checkpoints = checked("unroll: checkpoints", checkpoints, field_of(Count | None))
    reverse = checked("unroll: reverse", reverse, field_of(bool))
    compile = checked("unroll: compile", compile, field_of(bool))
    if not length:
        return carry, None
    trees = (carry, _flipped(xs) if reverse else xs, args)
    loop = Loop(step, trees, length, progress, compile)
    inputs = tensors_in(trees)
    if keeps_no_graph(inputs):
        carry, ys = _with_reversal(loop, inputs, Storage(length, checkpoints))
    else:
        with loop.where_compiled() as taken_along:
            carry, ys = forward(loop, list(map(taken_along, inputs)), None)
    return carry, _flipped(ys) if reverse else ys


def _with_reversal(loop: Loop, inputs: Tensors, storage: Storage) -> Tree:
    with loop.where_compiled() as taken_along:
        carry, ys = forward(loop, [taken_along(x).detach() for x in inputs], storage)
    records = [x for checkpoint in storage.kept for x in checkpoint.carry] + tensors_in(ys)
    reversal = Reversal(loop, storage, list(map(is_tracked, inputs)))
    outputs = with_pullback(tensors_in((carry, ys)), inputs, records, reversal)
    return Slots((carry, ys)).filled(outputs)


def _flipped(tree: Tree) -> Tree:
    return map_tensors(lambda x: x.flip(0), tree)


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
