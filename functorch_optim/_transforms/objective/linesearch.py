"""What line searches share. They select and do not branch, so that they work under `vmap`."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.any_member import in_any_member
from ..._plan.tree_rule import TreeRule
from ..._rule.fields import Range
from ..._rule.numerics import promote
from ..._rule.objective import Objective
from ..._rule.transformation import State
from ..._step.asking import value_and_grads
from ..._trees.leaves import by_name, leaves_of
from ..._trees.mapping import Vectors, selected
from ..._trees.pairs import as_pairs, in_kind_of
from ..._trees.structure import Tree

Share = Annotated[float | Tensor, Range(above=0, below=1)]
STEP_SIZE, EVALUATIONS = "metrics/step_size", "metrics/evaluations"


class Trial(NamedTuple):
    """A point on the line. Decisions go by the first three, which have no derivative."""

    t: Tensor
    height: Tensor  # the loss, or infinity where that or the slope is not finite
    slope: Tensor
    value: Tensor
    grads: Tensor


def either(flag: Tensor, first: Trial, second: Trial) -> Trial:
    return Trial(*[torch.where(flag, a, b) for a, b in zip(first, second, strict=True)])


class Line:
    """The weights `w + t * u`."""

    def __init__(self, updates: Tree, params: Tree, objective: Objective) -> None:
        self.trees, self._objective = Vectors(params), objective
        self.direction = self.trees.ravel(updates)
        self._weights = self.trees.ravel(params).to(self.direction.dtype)
        self.start = self._trial(self.direction.new_zeros(()), objective.value, objective.grads)
        self.descends = (self.start.slope < 0) & self.start.height.isfinite()

    def _trial(self, t: Tensor, value: Tensor, grads: Tree) -> Trial:
        value = value.to(self.direction)
        flat = self.start.grads if grads is None else self.trees.ravel(grads)
        slope = flat.detach() @ self.direction.detach()
        height = torch.where((value + slope).isfinite(), value.detach(), math.inf)
        return Trial(t, height, slope, value, flat)

    def step(self, t: Tensor) -> Tensor:
        return torch.where(t > 0, t * self.direction, 0.0)

    def point(self, step: Tensor) -> Tree:
        """The weights after a step, rounded as `apply_updates` rounds them."""
        return self.trees.unravel(self._weights + step, in_own_dtypes=True)

    def end(self, step: Tensor) -> Tensor:
        """The same weights as one vector, in at least float32."""
        if self.trees.dtypes == {step.dtype}:
            return self._weights + step
        return promote(self.trees.ravel(self.point(step)))

    def at(self, t: Tensor, with_grads: bool) -> Trial:
        return self._trial(t, *self._objective.at(self.point(self.step(t)), with_grads))


class LineSearch(TreeRule):
    """Scales the update by the step size that `_search` finds, and keeps what it saw there."""

    role, takes, state_key = "weights", "objective", "linesearch"

    @property
    def _keeps_grads(self) -> bool:
        return True

    @abstractmethod
    def _search(self, line: Line, last: Tensor) -> tuple[Trial, Tensor]:
        """The accepted trial and the number of trials, given the last step size."""

    def _step(self, line: Line, found: Trial) -> Tensor:
        return line.step(found.t)

    def init_tree(self, params: Tree) -> dict[str, Any]:
        trees = Vectors(params)
        w = promote(trees.ravel(params))
        zeros = trees.unravel(torch.zeros_like(w))
        seen = {"value": w.new_full((), math.inf), "grads": zeros, "params": zeros}
        counts = {STEP_SIZE: w.new_ones(()), EVALUATIONS: w.new_zeros((), dtype=torch.int64)}
        return {**counts, **seen} if self._keeps_grads else counts

    def update_tree(
        self, updates: Tree, state: dict[str, Any], params: Tree, *taken: Any
    ) -> tuple[Tree, dict[str, Any]]:
        line = Line(updates, params, *taken)
        last = state[STEP_SIZE].to(line.start.t.dtype)
        found, evaluations = self._search(line, torch.where(last > 0, last, 1.0))
        step = self._step(line, found)
        trees = line.trees
        new = {STEP_SIZE: found.t, EVALUATIONS: evaluations}
        if self._keeps_grads:
            point = trees.unravel(line.end(step))
            new |= {"value": found.value, "grads": trees.unravel(found.grads), "params": point}
        return trees.unravel(step), new


def value_and_grad_from_state(
    value_fn: Callable[..., Tensor],
) -> Callable[..., tuple[Tensor, Tree]]:
    """Make a function that takes the loss and its gradient from the last line search, if it can.

    Call it as `value, grads = f(params, *args, state=state, **kwargs)`. It evaluates `value_fn`
    unless the search ended on these very weights. The loss must be the same at every step.

    Args:
        value_fn: The loss, as a function of the params and any further arguments.

    Examples:
        >>> tx, w = fo.lbfgs(), torch.tensor(3.0)
        >>> fo.value_and_grad_from_state(torch.square)(w, state=tx.init(w))
        (tensor(9.), tensor(6.))
    """

    def value_and_grad(params: Tree, *args: Any, state: State, **kwargs: Any) -> Any:
        if not (found := search_states(state)):
            raise ValueError(
                "The state holds no gradient from a line search. Use fo.lbfgs(), a zoom search, or "
                "a backtracking search with store_grad=True."
            )
        held, leaves = found[-1], leaves_of(params)
        ended, seen = by_name(held["params"], "state"), by_name(held["grads"], "state")
        trained = {i: name for i, name in enumerate(leaves.names) if name in ended}
        known: list[Any] = [None] * len(leaves.names)
        is_known = held["value"].isfinite()
        for i, name in trained.items():
            w = leaves.tensors[i]
            known[i] = in_kind_of(w, seen[name]).to(w.dtype, copy=True)
            is_known = is_known & (as_pairs(w) == ended[name]).all().to(is_known.device)
        if not in_any_member(~is_known):
            return held["value"].clone(), leaves.tree(known)
        value, grads = value_and_grads(
            lambda tree: value_fn(tree, *args, **kwargs), leaves, list(trained)
        )
        chosen = selected(is_known, known, grads)
        return torch.where(is_known, held["value"], value.to(is_known.device)), leaves.tree(chosen)

    return value_and_grad


def search_states(state: State) -> list[dict[str, Any]]:
    """The states of the line searches that keep their last gradient."""
    folders = state.values() if isinstance(state, dict) else ()
    return [f for f in folders if isinstance(f, dict) and {STEP_SIZE, "grads"} <= f.keys()]
