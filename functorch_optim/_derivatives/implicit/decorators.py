"""`custom_root` and `custom_fixed_point`: implicit derivatives for a user's own solver."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeAlias

import torch
from torch import Tensor, nn

from ..._rule.fields import Range, checked, field_of
from ..._trees.leaves import leaves_of
from ..._trees.mapping import map_leaves
from ..._trees.pairs import as_pairs, is_inexact
from ..._trees.structure import Tree
from ..space import Space, length_of
from ..tensors import is_tracked, tensors_in
from .linear import solve_gmres
from .root import (
    LinearSolver,
    Root,
    doubt_unless,
    is_differentiated,
    may_be_differentiated,
    over_vectors,
)
from .solvers import solved

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

_TOLERANCE = field_of(Annotated[float, Range(at_least=0, at_most=math.inf)] | None)
_REFUSAL = (
    "The solver's result is no root of its equation, so an implicit derivative there would be "
    "wrong. Let the solver run longer, and check that both describe the same problem. To accept "
    "a rough solution, give the decorator tol=, the largest norm of the equation's result."
)


def custom_root(
    optimality: Callable[..., Tree],
    *,
    solve: LinearSolver = solve_gmres,
    has_aux: bool = False,
    tol: float | None = None,
) -> Decorator:
    """Give any `solver(start, *args)` the derivatives of the root that it finds.

    They come from one linear solve, whatever the solver does and however long it takes. They reach
    `args` and all that `optimality` closes over, under `backward()`, `grad`, `vmap` and `jvp`.
    Second derivatives work too. The backward pass never calls `optimality`.

    A derivative at a point that is no root raises an error. Under `vmap`, that member's is NaN.

    Keywords of the decorated function go to the solver alone.

    Args:
        optimality: `optimality(solution, *args)` is a tree like the solution, and is zero at a
            root. For a minimum, it is the loss's gradient.
        solve: `solve(matvec, b)` solves the linear system. Set the options of `fo.solve_gmres`,
            `fo.solve_cg` or `fo.solve_neumann` with `functools.partial`.
        has_aux: Whether the solver returns a pair, of which only the first is the solution.
        tol: The largest norm of `optimality` that counts as a root. By default, the estimated
            distance to the root must be under 1% of the solution's norm. `math.inf` accepts any.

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
    return _decorator(optimality, optimality, solve, has_aux, tol)


def custom_fixed_point(
    fn: Callable[..., Tree],
    *,
    solve: LinearSolver = solve_gmres,
    has_aux: bool = False,
    tol: float | None = None,
) -> Decorator:
    """Give any `solver(start, *args)` the derivatives of the fixed point that it finds.

    It is `custom_root` of `x - fn(x, *args)`.

    Args:
        fn: `fn(solution, *args)` is the solution again.
        solve: As in `custom_root`.
        has_aux: As in `custom_root`.
        tol: As in `custom_root`.

    Examples:
        >>> @fo.custom_fixed_point(lambda x, a: x / 2 + a)
        ... def limit(x, a):
        ...     return 2 * a
        >>> torch.func.grad(limit, argnums=1)(torch.tensor(0.0), torch.tensor(1.0))
        tensor(2.)
    """

    def optimality(x: Tree, *args: Any) -> Tree:
        return map_leaves(torch.sub, x, fn(x, *args))

    return _decorator(optimality, fn, solve, has_aux, tol)


def _decorator(
    optimality: Callable[..., Tree],
    as_given: Callable[..., Tree],
    solve: LinearSolver,
    has_aux: bool,
    tol: float | None,
) -> Decorator:
    if not (callable(as_given) and callable(solve)):
        raise ValueError("The equation and solve must be functions, as in solve=fo.solve_cg.")
    tol = checked("The decorator's tol", tol, _TOLERANCE)

    def decorate(solver: Callable[..., Any]) -> Callable[..., Any]:
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        @functools.wraps(solver)
        def differentiable(start: Tree, *args: Any, **options: Any) -> Any:
            _refuse_method(differentiable, start)
            _refuse_keywords_of(as_given, options)
            result = solved(functools.partial(solver, **options), start, args)
            if has_aux and not (isinstance(result, tuple) and len(result) == 2):
                raise ValueError("With has_aux=True, the solver must return (solution, aux).")
            solution = result[0] if has_aux else result
            root = _as_root(optimality, solution, start, args, solve, tol)
            return (root, result[1]) if has_aux else root

        decorated: Callable[..., Any] = differentiable
        return decorated

    return decorate


def _refuse_method(decorated: Callable[..., Any], start: Any) -> None:
    """Nothing says whether the equation would want `self` too."""
    if getattr(type(start), decorated.__name__, None) is decorated:
        raise TypeError(
            f"{decorated.__name__} is a method, so its first argument is not the start. Decorate "
            "the bound methods instead: fo.custom_fixed_point(self.cell)(self.iterate)(start, x)."
        )


def _refuse_keywords_of(equation: Callable[..., Tree], options: Mapping[str, Any]) -> None:
    if not options:
        return
    if any(map(is_tracked, tensors_in(dict(options)))):
        raise ValueError(
            "A keyword of the solver requires a gradient, but only positional arguments "
            "reach the equation that gives the derivatives. Pass it by position."
        )
    function = equation.forward if isinstance(equation, nn.Module) else equation
    names = () if inspect.isbuiltin(function) else inspect.signature(function).parameters
    for name in options:
        if name in names:
            raise ValueError(
                f"The equation takes {name!r} too, but keywords go to the solver alone. Pass it by "
                "position if it is for both, and otherwise rename it in one of them."
            )


def _as_root(
    optimality: Callable[..., Tree],
    solution: Tree,
    start: Tree,
    args: Sequence[Any],
    solve: LinearSolver,
    tol: float | None,
) -> Tree:
    """A detached solution, with the derivatives that follow from its equation."""
    leaves = leaves_of(solution, "The solution")
    if not all(map(is_inexact, leaves.tensors)):
        raise ValueError("The solution holds integers. Return those as aux, with has_aux=True.")
    if not (any(x.numel() for x in leaves.tensors) and may_be_differentiated()):
        return solution
    space = Space(leaves)

    def equation(offset: Tensor) -> Tensor:
        result = optimality(space.moved(leaves.tensors, offset), *args)
        return space.ravel(result, "the equation's result")

    point = space.vector(leaves.tensors)
    root = Root(equation, point, "the equation")
    if not is_differentiated(root.residual):
        return solution
    residual = root.residual.detach()
    if tol is None:
        doubt = residual / _allowed_error(point, start, space.eps)
    else:
        doubt = doubt_unless(length_of(residual) <= tol)
    return space.moved(leaves.tensors, root.offset(over_vectors(solve, space), doubt, _REFUSAL))


def _allowed_error(point: Tensor, start: Tree, eps: float) -> Tensor:
    """A root at zero has no size of its own, so the start's size counts a little too."""
    allowed = max(1e-2, 4 * eps) * length_of(point)
    for leaf in tensors_in(start):
        if is_inexact(leaf) and leaf.numel():
            allowed = allowed + 1e-5 * length_of(as_pairs(leaf.detach()).flatten().to(point))
    return allowed.clamp(min=torch.finfo(point.dtype).tiny)
