"""A test for a minimum that has no unit: is the gradient within the weights' own uncertainty?"""

import torch
from torch import Tensor

from ..._compat.any_member import in_any_member
from .problem import Point, Problem
from .signs import scrambled_signs

# A probe goes this much farther than the tolerance. It then sees the curvature and not the
# rounding, and takes no kink for a minimum.
_FARTHER = 100
_MOST_PROBES = 8


class Probes:
    """The gradients around a point, at a distance that is relative to each weight's size."""

    def __init__(self, problem: Problem, point: Point, tolerance: float) -> None:
        self._problem = problem
        self._point = point
        self._distance = _FARTHER * tolerance

    def explain_gradient(self, sizes: Tensor, is_asked: Tensor) -> Tensor:
        """Whether a change within the tolerance moves each entry of the gradient by its size."""
        needed = _FARTHER * self._problem.free_gradient(self._point).abs()
        is_explained = needed == 0
        for probe in range(_MOST_PROBES):
            if not in_any_member(is_asked & ~is_explained.all()):
                break
            if probe == 1:
                sizes = self._widened(sizes)
            response = self._response(sizes * scrambled_signs(probe, sizes))
            is_explained = is_explained | ((needed <= response) & response.isfinite())
        return is_explained.all()

    def _response(self, direction: Tensor) -> Tensor:
        moved = self._problem.nearest(self._point.x + self._distance * direction)
        return (self._problem.at(moved).gradient - self._point.gradient).abs()

    def _widened(self, sizes: Tensor) -> Tensor:
        """The sizes for a minimum at which all weights happen to be near zero.

        They grow to the distance over which the loss changes by its own value, but not beyond 1.
        """
        largest = sizes.max()
        widest = torch.where(largest > 0, sizes / largest.clamp(max=1), 1.0)
        curvature = widest @ self._response(widest) / self._distance
        share = (self._point.value.abs() / curvature).sqrt().clamp(max=1).nan_to_num(0.0)
        return torch.maximum(sizes, share.to(sizes.dtype) * widest)
