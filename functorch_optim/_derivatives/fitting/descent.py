"""Running a chain on a problem until it converges."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from ..._compat.any_member import in_any_member
from ..._plan.plan import Plan
from ..._rule.numerics import safe_divide
from ..._rule.transformation import GradientTransformation
from ..._step.updates import apply_updates
from ..._transforms.objective.lbfgs import scale_by_lbfgs
from ..._transforms.objective.linesearch import LineSearch
from ..._trees.structure import Tree
from .convergence import Convergence, change_of_loss
from .problem import Point, Problem, either, is_finite

ValueFunction: TypeAlias = Callable[[Tree], Tensor]

_PATIENCE = 10
# After a failed search L-BFGS starts anew. If that fails too, every later step would.
_MOST_FAILED_SEARCHES = 2


def descend(
    problem: Problem, tx: GradientTransformation, plan: Plan, tol: float | None, max_steps: int
) -> tuple[Point, Convergence]:
    rules = [stage.rule if stage.plain is None else stage.plain.rule for stage in plan.stages]
    has_search = any(isinstance(rule, LineSearch) for rule in rules)
    needs_only_heights = has_search and not any(stage.rule.needs_value for stage in plan.stages)
    # Only the first step of L-BFGS depends on the unit of the loss, so that unit is ours to choose.
    chooses_unit = needs_only_heights and any(isinstance(rule, scale_by_lbfgs) for rule in rules)
    nothing = [None] * len(problem.leaves.names)

    here = problem.at(problem.start)
    run = Convergence(problem, here, tol, _PATIENCE, is_strict=has_search)
    state = tx.init(problem.tree(here.x))
    unit = torch.ones_like(here.x[0])
    begins = torch.ones_like(run.goes_on)
    failed_searches = torch.zeros_like(run.steps)
    for _ in range(max_steps):
        if not in_any_member(run.goes_on):
            break
        # A member that has stopped has no gradient, so it starts no search.
        gradient = torch.where(run.goes_on, problem.free_gradient(here), 0.0)
        if chooses_unit:
            new_unit = safe_divide(torch.ones_like(unit), gradient.abs().sum())
            unit = torch.where(begins, new_unit, unit)
        view = _View(problem, here, unit)
        value, value_fn = view.heights() if needs_only_heights else view.losses()
        params = problem.tree(here.x)
        grads = problem.tree(gradient * unit, nothing)
        updates, state = tx.update(grads, state, params, value=value, value_fn=value_fn)
        there = view.at(problem.vector(apply_updates(params, updates)).detach())

        step = there.x - here.x
        is_taken = run.goes_on & is_finite(there)
        here = either(is_taken, there, here)
        run.record(here, step, is_taken)
        is_stuck = torch.zeros_like(is_taken)
        if has_search:
            begins = (step == 0).all()
            failed_searches = torch.where(begins, failed_searches + 1, 0)
            is_stuck = (failed_searches >= _MOST_FAILED_SEARCHES) | run.is_hopeless
        run.goes_on = run.goes_on & is_taken
        run.judge(here, is_stuck)
    run.finish(here)
    return here, run


class _View:
    """The loss as one step of a chain sees it. Beyond a bound, it is the loss on that bound."""

    def __init__(self, problem: Problem, here: Point, unit: Tensor) -> None:
        self._problem = problem
        self._here = here
        self._unit = unit
        self._is_held = problem.is_held(here)
        self._last = here

    def losses(self) -> tuple[Tensor, ValueFunction]:
        return self._here.value, self._loss

    def heights(self) -> tuple[Tensor, ValueFunction]:
        """A line search only compares. It gets differences, which rounding does not hide."""
        return torch.zeros_like(self._unit), self._height

    def at(self, x: Tensor) -> Point:
        """A search mostly ends on its last trial, which is then not evaluated again."""
        x = self._allowed(x)
        if in_any_member((x != self._last.x).any()):
            self._last = self._problem.at(x)
        return self._last

    def _allowed(self, x: Tensor) -> Tensor:
        if self._problem.box is None:
            return x
        return torch.where(self._is_held, self._here.x, self._problem.within_bounds(x))

    def _loss(self, params: Tree) -> Tensor:
        x = self._allowed(self._problem.vector(params))
        return self._problem.value(self._problem.tree(x), self._problem.fixed_args)

    def _height(self, params: Tree) -> Tensor:
        x = self._problem.vector(params)
        there = self.at(x.detach())
        slope = torch.where(there.x == x, there.gradient, 0.0)
        if self._problem.box is not None:
            slope = torch.where(self._is_held, 0.0, slope)
        return self._unit * (change_of_loss(self._here, there) + (x - x.detach()) @ slope)
