"""When a solver stops, and whether it has converged then.

By default no test has a unit. A run has converged if it has stopped making progress, and if a tiny
relative change of the weights would account for all that is left of its gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat.any_member import in_any_member
from ..._rule.numerics import safe_divide
from ..space import length_of
from .probes import Probes
from .problem import Point, Problem, is_finite

# A weight that ends near zero is measured against this share of the largest value that it has had.
_SHARE_OF_REACH = 1e-3
# After so many steps without a new low, a solver that only descends has nothing left to gain.
_HOPELESS = 30


def change_of_loss(here: Point, there: Point) -> Tensor:
    """How much higher the loss is there. Where rounding hides that, the two gradients tell.

    Values alone find a minimum to half of the digits, and gradients to all of them. Hager and Zhang
    use the same idea, in "A new conjugate gradient method with guaranteed descent", 2005.
    """
    step = there.x - here.x
    measured = (there.value - here.value).to(step.dtype)
    integrated = (here.gradient + there.gradient) @ step / 2
    # A loss near zero may be a difference of large terms, which are as large as `x'Hx`.
    bend = (there.gradient - here.gradient).abs()
    along_weights = bend @ here.x.abs()
    terms = safe_divide(along_weights, bend @ step.abs()) * along_weights
    rounding = torch.finfo(here.value.dtype).eps * (32 * here.value.abs() + 4 * terms)
    is_hidden = (measured.abs() <= rounding) & (integrated.abs() <= rounding)
    return torch.where(is_hidden, integrated, measured)


class Precision(NamedTuple):
    """Relative changes of the weights that count as none."""

    step: float  # A shorter step is no progress.
    good: float  # The gradient may be as large as this change would make it.
    best: float  # The same, for a solver that can go on to the limit of the dtype.

    @classmethod
    def of(cls, eps: float) -> "Precision":
        if eps < 1e-10:
            return cls(step=1e-9, good=1e-7, best=1e-11)
        return cls(step=1e-6, good=max(1e-4, eps), best=max(4e-6, eps))


class Convergence:
    """The verdict on one run, or on each member of a `vmap` apart from the others."""

    def __init__(
        self, problem: Problem, first: Point, tol: float | None, patience: int, is_strict: bool
    ) -> None:
        """It looks for a verdict after each `patience` steps in a row without progress.

        In a narrow valley, L-BFGS takes many short steps at points that are good enough by any
        local test. A strict run therefore accepts such a point only when it can go no farther.
        """
        self._problem = problem
        self._tol = tol
        self._patience = patience
        self._precision = Precision.of(problem.space.eps)
        self._early_tolerance = self._precision.best if is_strict else self._precision.good
        self._reach = first.x.abs()
        self._least_value = first.value
        self._least_norm = length_of(problem.free_gradient(first))
        self.steps = torch.zeros((), dtype=torch.int64, device=first.x.device)
        self._idle_steps = self.steps
        self._steps_since_low = self.steps
        self.converged = is_finite(first) & (self._least_norm <= (tol or 0.0))
        self.goes_on = is_finite(first) & ~self.converged

    @property
    def is_hopeless(self) -> Tensor:
        return self._steps_since_low >= _HOPELESS

    def record(self, point: Point, step: Tensor, is_taken: Tensor) -> None:
        """Count a step that was proposed. `point` is where the run stands after it."""
        norm = length_of(self._problem.free_gradient(point))
        self._reach = torch.maximum(self._reach, point.x.abs())
        is_low = (point.value < self._least_value) | (norm < self._least_norm)
        is_short = length_of(step) <= self._precision.step * length_of(self._sizes(point))
        is_idle = is_short | (is_taken & ~is_low)
        self._idle_steps = torch.where(is_low & ~is_short, 0, self._idle_steps + is_idle)
        self._steps_since_low = torch.where(is_low, 0, self._steps_since_low + 1)
        self._least_value = torch.minimum(self._least_value, point.value)
        self._least_norm = torch.minimum(self._least_norm, norm)
        self.steps = self.steps + self.goes_on
        self._accept(self.goes_on & (norm <= (self._tol or 0.0)))

    def accept_by_model(self, point: Point, response: Callable[[Tensor], Tensor]) -> None:
        """Spare the probes, where a solver knows how much given changes move the gradient."""
        is_due = self.goes_on & (self._idle_steps > 0)
        if self._tol is None and in_any_member(is_due):
            allowed = response(self._precision.step * self._sizes(point))
            self._accept(is_due & (self._problem.free_gradient(point).abs() <= allowed).all())

    def judge(self, point: Point, is_stuck: Tensor) -> None:
        """End the runs that have converged, and those that can get no farther."""
        has_idled = (self._idle_steps > 0) & (self._idle_steps % self._patience == 0)
        self._accept_if_stationary(point, has_idled & ~is_stuck, self._early_tolerance)
        self._accept_if_stationary(point, is_stuck, self._precision.good)
        self.goes_on = self.goes_on & ~is_stuck

    def finish(self, point: Point) -> None:
        """Judge the runs that are out of steps."""
        has_idled = self._idle_steps >= self._patience
        self._accept_if_stationary(point, has_idled, self._precision.good)

    def _accept_if_stationary(self, point: Point, is_due: Tensor, tolerance: float) -> None:
        is_due = is_due & self.goes_on
        if self._tol is None and in_any_member(is_due):
            probes = Probes(self._problem, point, tolerance)
            self._accept(is_due & probes.explain_gradient(self._sizes(point), is_due))

    def _accept(self, has_converged: Tensor) -> None:
        self.converged = self.converged | has_converged
        self.goes_on = self.goes_on & ~has_converged

    def _sizes(self, point: Point) -> Tensor:
        return point.x.abs() + _SHARE_OF_REACH * self._reach
