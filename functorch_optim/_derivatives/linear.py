"""Solving `A x = b` over trees, where `A` is only known by its products with vectors.

The solvers select and do not branch, so that each member of a `vmap` stops by its own residual.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import torch
from torch import Tensor

from .._compat.any_member import in_any_member
from .._compat.autocast import autocast_types, without_autocast
from .._rule.fields import PositiveCount, Range, Tolerance, checked, field_of
from .._rule.numerics import promote, safe_divide
from .._trees.leaves import leaves_of, pair
from .._trees.mapping import Vectors
from .._trees.pairs import as_pairs, in_kind_of
from .._trees.structure import SameTree

Product: TypeAlias = Callable[[Tensor], Tensor]
Method: TypeAlias = Callable[[Product, Tensor, float, int], tuple[Tensor, Tensor]]
"""From `A`, a `b` of norm 1 or 0, the tolerance and the most products, to `x` and its residual."""


def solve_gmres(
    matvec: Callable[[SameTree], Any],
    b: SameTree,
    *,
    tol: float | None = None,
    max_steps: int = 1000,
    restart: int = 50,
    check: bool = True,
) -> SameTree:
    """Solve `matvec(x) = b` for any invertible map, symmetric or not, by GMRES.

    Args:
        matvec: A linear function from a tree like `b` to another.
        b: A tree of tensors.
        tol: The residual's norm to reach, over that of `b`. The default is 2e-5 in float32, and
            4e-11 in float64.
        max_steps: The most calls of `matvec`, not counting those that check the residual.
        restart: How many copies of `b` it keeps. More make it converge sooner.
        check: Whether to raise `torch.linalg.LinAlgError` if it has not reached `tol`.

    Examples:
        >>> turn = torch.tensor([[0.0, -2.0], [2.0, 0.0]])
        >>> fo.solve_gmres(lambda x: turn @ x, torch.tensor([2.0, 4.0]))
        tensor([ 2., -1.])

    Saad and Schultz propose it in "GMRES: A generalized minimal residual algorithm", 1986.
    """
    size = checked("solve_gmres: restart", restart, field_of(PositiveCount))
    hint = "Raise restart or max_steps. If the system is singular, add a penalty to the problem"
    method = functools.partial(_restarted_gmres, size)
    return _solved("solve_gmres", method, hint, matvec, b, tol, max_steps, check)


def solve_cg(
    matvec: Callable[[SameTree], Any],
    b: SameTree,
    *,
    tol: float | None = None,
    max_steps: int = 1000,
    check: bool = True,
) -> SameTree:
    """Solve `matvec(x) = b` by conjugate gradients, for a symmetric and definite map.

    The Hessian at a minimum is such a map. It keeps four copies of `b`.

    Args:
        matvec: A linear function from a tree like `b` to another.
        b: A tree of tensors.
        tol: As in `solve_gmres`.
        max_steps: The most calls of `matvec`, not counting one that checks the residual.
        check: Whether to raise `torch.linalg.LinAlgError` if it has not reached `tol`.

    Examples:
        >>> fo.solve_cg(lambda x: {"w": 2 * x["w"]}, {"w": torch.ones(1)})
        {'w': tensor([0.5000])}
    """
    hint = (
        "Raise max_steps. If the system is not symmetric, use fo.solve_gmres. If it is singular, "
        "add a penalty to the problem"
    )
    return _solved("solve_cg", _conjugate_gradients, hint, matvec, b, tol, max_steps, check)


def solve_neumann(
    matvec: Callable[[SameTree], Any],
    b: SameTree,
    *,
    scale: float = 1.0,
    tol: float | None = None,
    max_steps: int = 1000,
    check: bool = True,
) -> SameTree:
    """Solve `A x = b` by the series `x = scale * sum_k (I - scale * A)^k b`.

    It converges if `I - scale * A` is a contraction. Cut short, with `check=False`, it stays
    bounded where a Hessian is singular.

    Args:
        matvec: `A`, a linear function from a tree like `b` to another.
        b: A tree of tensors.
        scale: For a Hessian, a learning rate at which gradient descent converges. 1 suits
            `custom_fixed_point`.
        tol: As in `solve_gmres`.
        max_steps: The most terms.
        check: Whether to raise `torch.linalg.LinAlgError` if it has not reached `tol`.

    Examples:
        >>> fo.solve_neumann(lambda x: x / 2, torch.ones(1), max_steps=3, check=False)
        tensor([1.7500])
    """
    factor = checked("solve_neumann: scale", scale, field_of(Annotated[float, Range()]))
    hint = "Raise max_steps, or lower scale if the series diverges"
    method = functools.partial(_neumann_series, factor)
    return _solved("solve_neumann", method, hint, matvec, b, tol, max_steps, check)


def _solved(
    name: str,
    method: Method,
    hint: str,
    matvec: Callable[[SameTree], Any],
    b: SameTree,
    tol: float | None,
    max_steps: int,
    check: bool,
) -> SameTree:
    """Run a method on one real vector of norm 1, so that no square overflows or vanishes."""
    tol = checked(f"{name}: tol", tol, field_of(Tolerance | None))
    max_steps = checked(f"{name}: max_steps", max_steps, field_of(PositiveCount))
    leaves = leaves_of(b, f"{name}: b")
    vectors = Vectors(list(map(as_pairs, leaves.tensors)))
    right = promote(vectors.ravel(list(map(as_pairs, leaves.tensors))))
    if not right.numel():
        return b
    tol = max(torch.finfo(own).eps for own in vectors.dtypes) ** (2 / 3) if tol is None else tol

    def as_tree(vector: Tensor) -> Any:
        parts = vectors.unravel(vector, in_own_dtypes=True)
        return leaves.tree(list(map(in_kind_of, leaves.tensors, parts)))

    def product(vector: Tensor) -> Tensor:
        parts = pair(leaves, matvec(as_tree(vector)), "the result of matvec")
        return vectors.ravel(list(map(as_pairs, parts))).to(vector.dtype)

    with without_autocast(autocast_types(leaves.tensors)):
        largest = right.abs().max()
        length = largest * safe_divide(right, largest).norm()
        right = safe_divide(right, length)
        x, residual = method(product, right, tol, max_steps)
        if check:
            # A method's own residual drifts from the true one, which rounding keeps above `tol`.
            true = (right - product(x)).norm()
            if in_any_member(~((residual <= tol) & (true <= max(tol, tol**0.5)))):
                worst = float(torch.func.debug_unwrap(residual.maximum(true)).detach().max())
                raise torch.linalg.LinAlgError(  # type: ignore[attr-defined]
                    f"{name} did not converge in {max_steps} steps: the relative residual is "
                    f"{worst:.1e}, and tol is {tol:.1e}. {hint}. check=False accepts the result."
                )
    solution: SameTree = as_tree(x * length)
    return solution


def _conjugate_gradients(
    product: Product, b: Tensor, tol: float, steps: int
) -> tuple[Tensor, Tensor]:
    x, r, p, squares = torch.zeros_like(b), b, b, b @ b
    for _ in range(steps):
        if not in_any_member(goes_on := squares > tol * tol):
            break
        ap = product(p)
        alpha = torch.where(goes_on, squares / (p @ ap), 0.0)
        x, r = torch.addcmul(x, alpha, p), torch.addcmul(r, alpha, ap, value=-1)
        squares, before = r @ r, squares
        p = torch.addcmul(r, torch.where(goes_on, squares / before, 0.0), p)
    return x, squares.sqrt()


def _neumann_series(
    scale: float, product: Product, b: Tensor, tol: float, steps: int
) -> tuple[Tensor, Tensor]:
    x, term = torch.zeros_like(b), b  # The next term is also the residual.
    for _ in range(steps):
        if not in_any_member(goes_on := term.norm() > tol):
            break
        added = torch.where(goes_on, term * scale, 0.0)
        x, term = x + added, term - product(added)
    return x, term.norm()


def _restarted_gmres(
    restart: int, product: Product, b: Tensor, tol: float, steps: int
) -> tuple[Tensor, Tensor]:
    x, residual = torch.zeros_like(b), b.norm()
    for done in range(0, steps, restart):
        if not in_any_member(goes_on := residual > tol):
            break
        r = torch.where(goes_on, b - product(x), 0.0) if done else b
        correction, residual = _gmres(product, r, tol, min(restart, steps - done))
        x = x + correction
    return x, residual


def _gmres(product: Product, b: Tensor, tol: float, steps: int) -> tuple[Tensor, Tensor]:
    """One cycle. Arnoldi's process gives `A V = V' H`, and `x = V y` for the least-squares `y`."""
    length = residual = b.norm()
    basis, columns = safe_divide(b, length)[None], []
    # This vector is orthogonal to the columns of `H`, so the residual is `|b|` over its norm.
    normal = torch.ones_like(length)[None]
    for _ in range(steps):
        if not in_any_member(goes_on := residual > tol):
            break
        v = product(basis[-1])
        first = basis @ v
        v = v - first @ basis
        second = basis @ v  # One pass of Gram and Schmidt would lose the orthogonality.
        v, column = v - second @ basis, first + second
        below = v.norm().clamp(min=torch.finfo(v.dtype).tiny)
        # A member that has finished gets a unit column, which leaves its solution as it is.
        column, below = torch.where(goes_on, column, 0.0), torch.where(goes_on, below, 1.0)
        columns.append(torch.cat([column, below[None]]))
        basis = torch.cat([basis, (v / below)[None]])
        normal = torch.cat([normal, (-(normal @ column) / below)[None]])
        residual = torch.where(goes_on, length / normal.norm(), residual)
    if not columns:
        return torch.zeros_like(b), residual
    padded = [torch.nn.functional.pad(own, (0, len(basis) - len(own))) for own in columns]
    q, r = torch.linalg.qr(torch.stack(padded, 1))
    y = torch.linalg.solve_triangular(r, length * q[0, :, None], upper=True)
    return y[:, 0] @ basis[:-1], residual
