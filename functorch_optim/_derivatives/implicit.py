"""Derivatives of a solution from the equation that it solves, and not from the solver's steps.

If `F(x, args) = 0` holds for all `args`, then `dx = -A^-1 dF`. Here `A` is the Jacobian of `F` in
`x`, and `dF` is the change of `F` at a fixed `x`, which autograd finds in the ordinary way.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._compat.torch_private import forward_levels
from .._step.updates import global_norm
from .._trees.leaves import leaves_of, pair
from .._trees.mapping import Vectors, map_leaves
from .._trees.pairs import is_inexact
from .._trees.structure import Tree
from .first_order import to_first_order
from .linear import solve_gmres
from .recomputation import Moment, require_repeated
from .solvers import solved
from .tensors import Slots, Tensors, is_tracked, tensors_in, with_transpose

LinearSolver: TypeAlias = Callable[[Callable[[Tree], Tree], Tree], Tree]
Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


def custom_root(
    optimality: Callable[..., Tree], *, solve: LinearSolver = solve_gmres, has_aux: bool = False
) -> Decorator:
    """Give any `solver(start, *args)` the derivatives of the root that it finds.

    They come from one linear solve, whatever the solver does and however long it takes. They reach
    `args` and all that `optimality` closes over, under `backward()`, `grad`, `vmap` and `jvp`. They
    are only as exact as the root. A second derivative raises an error.

    Keywords of the decorated function go to the solver alone.

    Args:
        optimality: `optimality(solution, *args)` is a tree like the solution, and is zero at a
            root. For a minimum, it is the loss's gradient.
        solve: `solve(matvec, b)` solves the linear system. Set the options of `fo.solve_gmres`,
            `fo.solve_cg` or `fo.solve_neumann` with `functools.partial`.
        has_aux: Whether the solver returns a pair, of which only the first is the solution.

    Examples:
        >>> @fo.custom_root(lambda x, a: x * x - a)
        ... def root(x, a):
        ...     for _ in range(20):
        ...         x = (x + a / x) / 2
        ...     return x
        >>> torch.func.grad(root, argnums=1)(torch.tensor(1.0), torch.tensor(4.0))
        tensor(0.2500)

    See Blondel et al., "Efficient and Modular Implicit Differentiation", arXiv 2105.15183.
    """
    if not (callable(optimality) and callable(solve)):
        raise ValueError("The equation and solve must be functions, as in solve=fo.solve_cg.")

    def decorate(solver: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(solver)
        def differentiable(start: Tree, *args: Any, **options: Any) -> Any:
            if any(map(is_tracked, tensors_in(options))):
                raise ValueError(
                    "A keyword of the solver requires a gradient, but only positional arguments "
                    "reach the equation that gives the derivatives. Pass it by position."
                )
            result = solved(functools.partial(solver, **options), start, args)
            if has_aux and not (isinstance(result, tuple) and len(result) == 2):
                raise ValueError("With has_aux=True, the solver must return (solution, aux).")
            root = as_root(optimality, result[0] if has_aux else result, args, solve)
            return (root, result[1]) if has_aux else root

        uncompiled: Callable[..., Any] = torch.compiler.disable(differentiable)  # type: ignore[no-untyped-call]
        return uncompiled

    return decorate


def custom_fixed_point(
    fn: Callable[..., Tree], *, solve: LinearSolver = solve_gmres, has_aux: bool = False
) -> Decorator:
    """Give any `solver(start, *args)` the derivatives of the fixed point that it finds.

    It is `custom_root` of `x - fn(x, *args)`.

    Args:
        fn: `fn(solution, *args)` is the solution again.
        solve: As in `custom_root`.
        has_aux: As in `custom_root`.

    Examples:
        >>> @fo.custom_fixed_point(lambda x, a: x / 2 + a)
        ... def limit(x, a):
        ...     return 2 * a
        >>> torch.func.grad(limit, argnums=1)(torch.tensor(0.0), torch.tensor(1.0))
        tensor(2.)
    """

    def optimality(x: Tree, *args: Any) -> Tree:
        return map_leaves(torch.sub, x, fn(x, *args))

    return custom_root(optimality if callable(fn) else fn, solve=solve, has_aux=has_aux)


def as_root(
    optimality: Callable[..., Tree], solution: Tree, args: Sequence[Any], solve: LinearSolver
) -> Tree:
    """A detached solution, with the derivatives that follow from its equation."""
    leaves, slots, constants = leaves_of(solution, "The solution"), Slots(args), tensors_in(args)
    if not all(map(is_inexact, leaves.tensors)):
        raise ValueError("The solution holds integers. Return those as aux, with has_aux=True.")
    if not (leaves.tensors and (torch.is_grad_enabled() or forward_levels())):
        return solution
    count, moment, form = len(leaves.names), Moment(leaves.tensors), leaves._replace(tensors=[])

    def in_order(like: Tensors, tree: Tree, what: str) -> list[Tensor]:
        found = pair(form._replace(tensors=list(like)), tree, what)
        return [
            torch.zeros_like(x) if y is None else y.to(x.dtype)
            for x, y in zip(like, found, strict=True)
        ]

    def residuals(x: Tensors, others: Tensors) -> list[Tensor]:
        return in_order(x, optimality(form.tree(x), *slots.filled(others)), "the equation's result")

    def derivative(saved: Tensors, vectors: Tensors, is_transposed: bool) -> Tensors:
        x, before, others = list(saved[:count]), list(saved[count : 2 * count]), saved[2 * count :]
        with moment.again():
            again, product = with_transpose(lambda x: residuals(x, others), x)
        first, second = map(Vectors(x).ravel, (before, again))
        require_repeated("the equation", first, second, lambda: global_norm([first, product(x)]))
        if not is_transposed:  # Forward mode cannot be nested, so this transposes the transpose.
            product = with_transpose(product, x)[1]

        def matvec(tree: Tree) -> Tree:
            return form.tree(product(in_order(x, tree, "the argument of matvec")))

        return in_order(x, solve(matvec, form.tree([-v for v in vectors])), "the result of solve")

    causes = residuals(leaves.tensors, constants)
    return form.tree(to_first_order(leaves.tensors, causes, constants, derivative))
