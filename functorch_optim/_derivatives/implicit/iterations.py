"""The iterations of the linear solvers, on one real vector and from a start at zero.

They select and do not branch, so that each member of a `vmap` stops by its own residual. Each
returns its solution, and the norm of the residual as far as it knows that.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat.any_member import in_any_member
from ..._rule.numerics import safe_divide
from .jacobian import VectorFunction


class System(NamedTuple):
    """`product(x) = b`. The norm of `b` is about 1, so that no square overflows or vanishes."""

    product: VectorFunction
    b: Tensor
    precondition: VectorFunction | None
    tol: float
    max_steps: int

    def preconditioned(self, vector: Tensor) -> Tensor:
        return vector if self.precondition is None else self.precondition(vector)


def conjugate_gradients(system: System) -> tuple[Tensor, Tensor]:
    x = torch.zeros_like(system.b)
    r = system.b
    p = system.preconditioned(r)
    squares = r @ r
    energy = r @ p
    for _ in range(system.max_steps):
        goes_on = squares > system.tol**2
        if not in_any_member(goes_on):
            break
        ap = system.product(p)
        alpha = torch.where(goes_on, energy / (p @ ap), 0.0)
        x = torch.addcmul(x, alpha, p)
        r = torch.addcmul(r, alpha, ap, value=-1)
        z = system.preconditioned(r)
        squares = r @ r
        last_energy = energy
        energy = squares if z is r else r @ z
        p = torch.addcmul(z, torch.where(goes_on, energy / last_energy, 0.0), p)
    return x, squares.sqrt()


def neumann_series(scale: float, system: System) -> tuple[Tensor, Tensor]:
    x = torch.zeros_like(system.b)
    residual = system.b
    for _ in range(system.max_steps):
        goes_on = residual.norm() > system.tol
        if not in_any_member(goes_on):
            break
        term = torch.where(goes_on, system.preconditioned(residual) * scale, 0.0)
        x = x + term
        residual = residual - system.product(term)
    return x, residual.norm()


def restarted_gmres(restart: int, system: System) -> tuple[Tensor, Tensor]:
    x = torch.zeros_like(system.b)
    residual = system.b.norm()
    for done in range(0, system.max_steps, restart):
        goes_on = residual > system.tol
        if not in_any_member(goes_on):
            break
        rest = torch.where(goes_on, system.b - system.product(x), 0.0) if done else system.b
        steps = min(restart, system.max_steps - done)
        correction, residual = _gmres(system._replace(b=rest, max_steps=steps))
        x = x + correction
    return x, residual


def _gmres(system: System) -> tuple[Tensor, Tensor]:
    """One cycle. Arnoldi's process gives `A M V = V' H`, and `x = M V y` for the best `y`."""
    length = system.b.norm()
    residual = length
    basis = safe_divide(system.b, length)[None]
    columns = []
    # This vector is orthogonal to the columns of `H`, so the residual is `|b|` over its norm.
    normal = torch.ones_like(length)[None]
    for _ in range(system.max_steps):
        goes_on = residual > system.tol
        if not in_any_member(goes_on):
            break
        v = system.product(system.preconditioned(basis[-1]))
        first = basis @ v
        v = v - first @ basis
        second = basis @ v  # One pass of Gram and Schmidt would lose the orthogonality.
        v = v - second @ basis
        # A member that has finished gets a unit column, which leaves its solution as it is.
        column = torch.where(goes_on, first + second, 0.0)
        below = torch.where(goes_on, v.norm().clamp(min=torch.finfo(v.dtype).tiny), 1.0)
        columns.append(torch.cat([column, below[None]]))
        basis = torch.cat([basis, (v / below)[None]])
        normal = torch.cat([normal, (-(normal @ column) / below)[None]])
        residual = torch.where(goes_on, length / normal.norm(), residual)
    if not columns:
        return torch.zeros_like(system.b), residual
    padded = [torch.nn.functional.pad(column, (0, len(basis) - len(column))) for column in columns]
    q, r = torch.linalg.qr(torch.stack(padded, 1))
    y = torch.linalg.solve_triangular(r, length * q[0, :, None], upper=True)
    return system.preconditioned(y[:, 0] @ basis[:-1]), residual
