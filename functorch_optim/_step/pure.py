"""`init` and `update`: the pure step, with no code for any one transformation."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._compat.autocast import without_autocast
from .._compat.torch_private import inside_func_transform, is_traced
from .._plan.cache import cached_plan
from .._plan.plan import Plan, make_plan
from .._plan.stage import Stage
from .._plan.table import Values
from .._rule.objective import LOSS
from .._rule.transformation import GradientTransformation, State
from .._trees.leaves import leaves_of, pair
from .._trees.pairs import as_complex, as_pairs, in_kind_of
from .._trees.sparse import sparse_rows
from .._trees.structure import Tree
from .aliasing import apart
from .asking import gradient_function, with_examples, with_loss
from .members import (
    batched_as_before,
    batched_like,
    for_each_member,
    may_branch_on_counts,
    with_shared_counts,
)
from .objective import GradientAt, Grads, gradients_for_step
from .program import Inputs, Outcome, run
from .pure_executor import PureExecutor, as_vector
from .sharded import ShardedExecutor, placed_like_params
from .sparse import SparseRows, has_sparse, narrowed, split_sparse, state_keys
from .state import checked_state, first_state, outer_state, with_complex_state
from .updates import add_update
from .without_params import leaves_of_grads, of_unknown_shape


def init(tx: GradientTransformation, params: Tree) -> State:
    plan = make_plan(tx, leaves_of(params))
    state = outer_state(tx, plan, first_state(plan))
    return for_each_member(state, plan.leaves.tensors) if inside_func_transform() else state


def update(
    tx: GradientTransformation, grads: Tree, state: State, params: Tree, extras: Mapping[str, Any]
) -> tuple[Tree, State]:
    has_params = params is not None
    leaves = leaves_of(params) if has_params else leaves_of_grads(grads, state)
    plan = make_plan(tx, leaves) if leaves.has_dtensors else cached_plan(tx, leaves)
    plan.check_extras(extras)
    first, extras = _gradients(plan, grads, has_params, extras)
    unknown = [] if has_params else of_unknown_shape(plan, first, state)
    state = checked_state(tx, plan, state, [leaves.names[i] for i in unknown])
    extras = with_loss(plan, leaves if has_params else None, first, extras)
    gradient_at = gradient_function(plan, leaves, extras) if has_params else None
    old_state = state
    shares_counts = may_branch_on_counts(plan)
    if shares_counts:
        state = with_shared_counts(state)
    if plan.complex_leaves:
        updates, state, last = _in_pairs(plan, state, has_params, extras, first, gradient_at)
    else:
        step = _PureStep(plan, state, has_params, extras)
        last = gradients_for_step(step, first, gradient_at)
        updates, state = step.finish(last)
    for i in unknown:
        updates[i] = None
    if shares_counts:
        state = batched_as_before(old_state, state)
    updates, state = apart(plan, updates, state, old_state, last)
    return leaves.tree(updates), outer_state(tx, plan, state)


def _gradients(
    plan: Plan, grads: Tree, has_params: bool, extras: Mapping[str, Any]
) -> tuple[Grads, Mapping[str, Any]]:
    if plan.takes_examples is None:
        return pair(plan.leaves, grads, "grads"), extras
    if not has_params:
        title = plan.takes_examples.title
        raise ValueError(f"{title} needs the params: update(grads, state, params).")
    return with_examples(plan, plan.leaves.tensors, grads, extras)


def _in_pairs(
    plan: Plan,
    state: State,
    has_params: bool,
    extras: Mapping[str, Any],
    first: Grads,
    gradient_at: GradientAt | None,
) -> tuple[list[Any], State, Grads]:
    """The step of a tree with complex leaves, and the gradients that it has used."""

    def in_kind(pairs: Sequence[Tensor]) -> list[Tensor]:
        return [in_kind_of(w, x) for w, x in zip(plan.leaves.tensors, pairs, strict=True)]

    def at_pairs(point: Sequence[Tensor]) -> Grads:
        assert gradient_at is not None
        return [as_pairs(grad) for grad in gradient_at(in_kind(point))]

    step = _PureStep(plan.in_pairs(), with_complex_state(plan, state, as_pairs), has_params, extras)
    first = [as_pairs(grad) for grad in first]
    grads = gradients_for_step(step, first, None if gradient_at is None else at_pairs)
    updates, state = step.finish(grads)
    return in_kind(updates), with_complex_state(plan, state, as_complex), grads


class _PureStep:
    """One call of `update`. It moves the weights for an ascent by making new ones."""

    def __init__(
        self, plan: Plan, state: State, has_params: bool, extras: Mapping[str, Any]
    ) -> None:
        self.plan, self._state, self._has_params, self._extras = plan, state, has_params, extras
        self._scalars = _read_scalars(plan, state)
        with without_autocast(plan.autocast_types):
            self._hypers = plan.table.separate(self._scalars)
        self._was_open: Mapping[int, Tensor] = {}
        self._scratch: dict[tuple[str, int], Tensor] = {}

    def _run(
        self, stages: Sequence[Stage], grads: Grads, due: Tensor | None
    ) -> tuple[PureExecutor, Outcome, Mapping[int, SparseRows]]:
        plan, state, grads = self.plan, self._state, self.plan.without_frozen(grads)
        rows: Mapping[int, SparseRows] = {}
        if has_sparse(grads):
            grads, rows = split_sparse(plan, stages, grads)
            plan, state, grads = narrowed(plan, state, grads, rows)
        build = PureExecutor
        if plan.leaves.has_dtensors:
            build, grads = ShardedExecutor, placed_like_params(plan.leaves, grads)
        executor = build(plan, grads, state, self._scratch, self._has_params, self._extras)
        has_grad, streams, loss = executor.has_grad, plan.leaf_streams(), self._extras.get(LOSS)
        inputs = Inputs(
            self._hypers, self._scalars, has_grad, self._was_open, streams, due, loss=loss
        )
        return executor, run(plan, stages, inputs, executor, with_rates=True), rows

    def due(self) -> Tensor | bool:
        """Under a transform it cannot branch on the count, and on a GPU it would wait."""
        ascent = self.plan.ascent
        assert ascent is not None
        due = self.plan.ascent_due(self._scalars[ascent.clock])
        if due is None:
            return True
        return due if is_traced() or not due.is_cpu else bool(due)

    def move(self, grads: Grads, due: Tensor | None) -> list[Tensor]:
        ascent = self.plan.ascent
        assert ascent is not None
        with without_autocast(self.plan.autocast_types):
            executor, outcome, _ = self._run(self.plan.first_pass, grads, due)
            executor.catch_up(ascent.member_leaves())
        self._was_open = {k: x if due is None else x | ~due for k, x in outcome.opened.items()}
        pairs = enumerate(zip(self.plan.leaves.tensors, executor.updates, strict=True))
        return [
            w if e is None or i not in ascent.members else add_update(w, e) for i, (w, e) in pairs
        ]

    def restore(self, evaluated: bool) -> None:
        """The caller's weights have not changed."""

    def finish(self, grads: Grads) -> tuple[list[Any], State]:
        with without_autocast(self.plan.autocast_types):
            executor, outcome, rows = self._run(self.plan.main_pass, grads, None)
            executor.catch_up()
        scalars = outcome.scalars
        if inside_func_transform():  # A rate, for one, is not computed from its old value.
            scalars = {key: batched_like(self._scalars[key], x) for key, x in scalars.items()}
        executor.write_scalars(scalars)
        updates, state = executor.filled(), executor.state
        for i, own in rows.items():
            updates[i] = sparse_rows(own.indices, updates[i], self.plan.leaves.tensors[i].shape)
            name = self.plan.leaves.names[i]
            for key in state_keys(self.plan, i):
                state[key][name] = own.put_into(self._state[key][name].clone(), state[key][name])
        return updates, state


def _read_scalars(plan: Plan, state: State) -> Values:
    """Tree scalars, and each leaf scalar of all leaves stacked, so that one operation serves."""
    scalars = {key: state[key] for key in (*plan.tree_scalars, *plan.rate_metrics)}
    for stage in plan.stages:
        for name, first in stage.rule.leaf_scalars.items():
            held, names = state.get(stage.prefix + name, {}), plan.leaves.names
            own = {i: held[names[i]] for i in stage.members if names[i] in held}
            scalars[stage.vector_key(name)] = as_vector(own, len(names), first, plan.device)
    return scalars
