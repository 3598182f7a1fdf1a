"""The result of `minimize` and `least_squares`, with its implicit derivatives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.any_member import in_any_member
from ..._compat.torch_private import computes_tangents
from ..._step.asking import twice_differentiable
from ..._trees.structure import Tree, map_tensors
from ..implicit.inverse import Inverse
from ..implicit.linear_map import IDENTITY, LinearMap
from ..implicit.orders import zero_to_second_order
from ..implicit.root import (
    LinearSolver,
    Root,
    doubt_unless,
    is_differentiated,
    may_be_differentiated,
    over_vectors,
)
from ..space import flat_and_real
from ..tensors import is_tracked, tensors_in
from .convergence import Convergence
from .problem import Point, Problem


class Minimum(NamedTuple):
    """What `minimize` or `least_squares` has found."""

    params: Tree
    value: Tensor
    steps: Tensor
    converged: Tensor


def minimum_at(
    problem: Problem,
    end: Point,
    run: Convergence,
    solve: LinearSolver,
    units: Tensor | float = 1.0,
) -> Minimum:
    """The linear systems of the derivatives are solved for the weights over their `units`."""
    constant = Minimum(_copied(problem, end.x), end.value, run.steps, run.converged)
    if not may_be_differentiated():
        return constant
    inputs = problem.args, problem.leaves.tensors, problem.box
    (args, leaves, box), alarm = _shielded(inputs, run.converged)
    is_held = problem.is_held(end)
    x = end.x
    if box is not None:  # A weight that a bound holds back follows that bound.
        bound = torch.where(x <= box.lower, box.lower, box.upper)
        x = torch.where(is_held, bound, x)

    def weights(offset: Tensor) -> Tensor:
        return x + torch.where(is_held, 0.0, offset * units)

    def loss(x: Tensor) -> Tensor:
        return problem.value(problem.tree(x, leaves), args)

    def gradient(offset: Tensor) -> Tensor:
        point = weights(torch.where(run.converged, offset, 0.0))  # See `_shielded`.
        free = torch.func.grad(loss)(point) * units
        return torch.where(is_held, offset, free) + alarm

    refusal = (
        f"{problem.name} has not converged, so an implicit derivative of its result would be "
        "wrong. Raise max_steps, use float64, or bring the weights to a common scale. To accept a "
        "rough solution, pass tol=, the norm of the gradient at which to stop."
    )
    doubt = doubt_unless(run.converged)
    with twice_differentiable():
        value = loss(x)
        if not is_differentiated(value):
            return constant._replace(params=_copied(problem, x, leaves))
        root = Root(gradient, end.x, "the loss's gradient")
        offset = root.offset(over_vectors(solve, problem.space), doubt, refusal)
    # At a minimum the value does not change with the weights, so its first derivative needs no
    # solve. The weights' share in its second derivative is a product of two zeros.
    slope = torch.where(run.converged, root.residual - root.residual.detach(), 0.0)
    second_order = offset @ slope / 2
    change = _unless_doubted(value + alarm, doubt, refusal) + zero_to_second_order(value)
    change = change + second_order
    params = _copied(problem, weights(offset), leaves)
    return constant._replace(params=params, value=end.value + change.to(end.value.dtype))


def _copied(problem: Problem, x: Tensor, others: Sequence[Tensor] | None = None) -> Tree:
    """Params in which each leaf has memory of its own, so that an optimizer may overwrite it."""
    return map_tensors(torch.clone, problem.tree(x, others))


def _unless_doubted(value: Tensor, doubt: Tensor, refusal: str) -> Tensor:
    """A zero with the derivatives of `value`, which are refused as those of a root are."""
    unchanged = LinearMap(Inverse(IDENTITY, None, lambda _, b, __: b, refusal).product)
    vector = value.to(doubt.device, torch.promote_types(value.dtype, torch.float32))[None]
    return unchanged.of_change(vector, doubt[None])[0]


def _shielded(inputs: Any, converged: Tensor) -> tuple[Any, Tensor | float]:
    """The inputs, cut off from the members of a `vmap` that have failed, and a zero to add.

    A failed member's graph may hold NaN. That would reach an input that all members share, even
    if the outer loss leaves that member out. If it does not, the zero carries the NaN to them.
    """
    is_mixed = in_any_member(converged) and in_any_member(~converged)
    if not is_mixed or computes_tangents():
        return inputs, 0.0

    def shield(x: Tensor) -> Tensor:
        return torch.where(converged.to(x.device), x, x.detach()) if is_tracked(x) else x

    alarm = torch.zeros((), device=converged.device)
    for x in filter(is_tracked, tensors_in(inputs)):
        alarm = alarm + flat_and_real(x - x.detach()).sum().to(alarm)
    return map_tensors(shield, inputs), torch.where(converged, 0.0, alarm)
