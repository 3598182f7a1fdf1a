"""Gauss and Newton's model of a sum of squares: `|r + J s|^2` after a step `s`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..implicit.iterations import System, conjugate_gradients
from ..space import length_of
from .problem import Point
from .signs import scrambled_signs

VectorFunction: TypeAlias = Callable[[Tensor], Tensor]

_VALUES_AT_ONCE = 2**17
_DIAGONAL_PROBES = 4
_INNER_TOL = 1e-3
_MOST_INNER_STEPS = 500


class Linearized(NamedTuple):
    """The residuals at a point, and the products of vectors with their Jacobian `J`."""

    point: Point
    residuals: Tensor
    times: VectorFunction
    transposed_times: VectorFunction


def linearized(function: VectorFunction, x: Tensor) -> Linearized:
    """`J v` is the backward pass of the backward pass, so no operation needs a forward mode."""
    residuals, pullback = torch.func.vjp(function, x)[:2]
    residuals = residuals.detach()
    (half_gradient,), pushforward = torch.func.vjp(_with_graph(pullback), residuals)[:2]
    point = Point(x, residuals @ residuals, 2 * half_gradient.detach())
    return Linearized(
        point,
        residuals,
        lambda vector: pushforward((vector,))[0].detach(),
        lambda vector: pullback(vector)[0].detach(),
    )


def _with_graph(pullback: Callable[..., tuple[Tensor]]) -> Callable[[Tensor], tuple[Tensor]]:
    return lambda vector: pullback(vector, create_graph=True)


class Model(ABC):
    """A way to hold `J'J`. What it keeps of a point is one tensor, which a member can select."""

    def __init__(self, residuals: VectorFunction) -> None:
        self._residuals = residuals

    @abstractmethod
    def at(self, x: Tensor) -> tuple[Point, Tensor]:
        """The point, and the curvature: what is kept of `J'J` there."""

    @abstractmethod
    def diagonal(self, curvature: Tensor) -> Tensor:
        """The squared norms of the columns of `J`."""

    @abstractmethod
    def response(self, curvature: Tensor, changes: Tensor) -> Tensor:
        """How far the gradient can move, if each weight changes by so much."""

    @abstractmethod
    def step(
        self, point: Point, curvature: Tensor, damping: Tensor, is_free: Tensor
    ) -> tuple[Tensor, VectorFunction]:
        """The `s` of `(J'J + diag(damping)) s = -J'r` among the free weights, and `|J s|^2`.

        The second is a function, because bounds and rounding may yet change the step.
        """


class Dense(Model):
    """It forms `J'J`, in float64 where the device has that, since forming it halves the digits."""

    def at(self, x: Tensor) -> tuple[Point, Tensor]:
        found = linearized(self._residuals, x)
        identity = torch.eye(len(x), dtype=x.dtype, device=x.device)
        # Columns go in groups whose temporaries, over all members of a `vmap`, stay in the cache.
        values = torch.func.debug_unwrap(found.residuals).numel()
        at_once = max(1, _VALUES_AT_ONCE // max(values, 1)) if x.is_cpu else None
        columns = torch.func.vmap(found.times, chunk_size=at_once)(identity)
        columns = columns if x.is_mps else columns.double()
        return found.point, columns @ columns.T

    def diagonal(self, curvature: Tensor) -> Tensor:
        return curvature.diagonal()

    def response(self, curvature: Tensor, changes: Tensor) -> Tensor:
        return 2 * (curvature.abs() * changes).sum(1)

    def step(
        self, point: Point, curvature: Tensor, damping: Tensor, is_free: Tensor
    ) -> tuple[Tensor, VectorFunction]:
        matrix = torch.where(is_free[:, None] & is_free, curvature, 0.0) + torch.diag(damping)
        right = torch.where(is_free, point.gradient / -2, 0.0).to(matrix.dtype)
        factor, failure = torch.linalg.cholesky_ex(matrix)
        halfway = torch.linalg.solve_triangular(factor, right[:, None], upper=False)
        step = torch.linalg.solve_triangular(factor.T, halfway, upper=True)[:, 0]

        def energy(step: Tensor) -> Tensor:
            step = step.to(curvature.dtype)
            return (curvature * step * step[:, None]).sum()

        return torch.where(failure == 0, step, torch.nan).to(point.x.dtype), energy


class MatrixFree(Model):
    """It keeps an estimate of the diagonal, and finds each step by conjugate gradients."""

    def at(self, x: Tensor) -> tuple[Point, Tensor]:
        found = linearized(self._residuals, x)
        squares = torch.zeros_like(x)
        for probe in range(_DIAGONAL_PROBES):
            signs = scrambled_signs(2 * probe, found.residuals)
            squares = squares + found.transposed_times(signs).square()
        return found.point, squares / _DIAGONAL_PROBES

    def diagonal(self, curvature: Tensor) -> Tensor:
        return curvature

    def response(self, curvature: Tensor, changes: Tensor) -> Tensor:
        return 2 * curvature * changes

    def step(
        self, point: Point, curvature: Tensor, damping: Tensor, is_free: Tensor
    ) -> tuple[Tensor, VectorFunction]:
        found = linearized(self._residuals, point.x)
        units = torch.where(is_free, (curvature + damping).rsqrt(), 0.0)

        def product(vector: Tensor) -> Tensor:
            step = units * vector
            return units * (found.transposed_times(found.times(step)) + damping * step)

        right = units * point.gradient / -2
        length = length_of(right)
        right = torch.where(length > 0, right / length, 0.0)
        solution, _ = conjugate_gradients(
            System(product, right, None, _INNER_TOL, _MOST_INNER_STEPS)
        )
        return units * solution * length, lambda step: found.times(step).square().sum()
