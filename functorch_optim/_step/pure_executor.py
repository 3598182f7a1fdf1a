"""The pure update's passes over the leaves."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import torch
from torch import Tensor

from .._compat.torch_private import shares_memory
from .._plan.plain_formats import call_compressed
from .._plan.plan import Plan
from .._plan.stage import Stage
from .._plan.table import Values
from .._precision.leaf_step import Positions, advance_stored, as_seen, moved_along
from .._precision.random_bits import positions_in
from .._rule.numerics import initial_scalar, promote, scalar_dtype, working_dtype
from .._rule.rule import INCOMING, LeafState, Stepped, advance_leaf, call_scalar_hook
from .._rule.scalars import Scalars, Unavailable
from .._rule.transformation import State
from .._trees.layouts import with_old_strides, with_strides_of
from .objective import Grads
from .program import StageInputs, of_leaf


def _are_few(members: Sized, count: int) -> bool:
    """Whether to go through only the members: with many parts, no stage can afford all leaves."""
    return count > 8 * (len(members) + 4)


def as_vector(own: Mapping[int, Tensor], count: int, others: float, device: torch.device) -> Tensor:
    """One entry a leaf, from the 0-d tensors of some leaves and a number for the others."""
    if own and len(own) == count:
        return torch.stack([own[i] for i in range(count)])
    filler = initial_scalar(others, device)
    if not _are_few(own, count):
        return torch.stack([own.get(i, filler) for i in range(max(count, 1))])
    places = torch.zeros(count, dtype=torch.int64, device="cpu")
    places[list(own)] = torch.arange(1, len(own) + 1, device="cpu")
    return torch.stack([filler, *own.values()])[places]


def _entries(vector: Tensor, stage: Stage) -> Any:
    """The opposite of `as_vector`: what gives each member's entry by its index."""
    return vector if _are_few(stage.members, len(vector)) else vector.unbind()


class ByLeaf:
    """A stage's scalars and flags. Each is cast and split by leaf when a hook first reads it."""

    def __init__(self, given: StageInputs, count: int) -> None:
        self.inputs, self.stage, self.values = given, given.stage, given.values
        self.on = None if given.on is None else _entries(given.on.expand(count), self.stage)
        self.passes = self.on
        if given.passes is not given.on:
            self.passes = (
                None if given.passes is None else _entries(given.passes.expand(count), self.stage)
            )
        self._views: dict[tuple[torch.dtype, torch.device], _LeafScalars] = {}

    def view(self, leaf: int, like: Tensor) -> Scalars:
        form = like.dtype, like.device
        if form not in self._views:
            self._views[form] = _LeafScalars(self, form)
        view = self._views[form]
        view._leaf = leaf
        return view


class _LeafScalars(Scalars):
    """The scalars of the leaves of one dtype and device, as the leaf `_leaf` sees them."""

    _leaf = 0

    def __init__(self, inputs: ByLeaf, form: tuple[torch.dtype, torch.device]) -> None:
        self._values, self._stage, self._form = inputs.values, inputs.stage, form
        self._by_leaf: dict[str, Any] = {}

    def _get(self, name: str) -> Any:
        if name not in self._by_leaf:
            value = self._values[name].to(self._form[1], self._form[0])
            if not value.ndim:  # A plain attribute is much faster to read.
                setattr(self, name, value)
                return value
            self._by_leaf[name] = _entries(value, self._stage)
        return self._by_leaf[name][self._leaf]


class PureExecutor:
    """One pure pass. Stages wait until a sum or the end needs them, then take a leaf at a time.

    So each temporary is freed while it is still in the cache. The order of the calls is part of
    the result for a rule that draws random numbers, and the engine follows it for such rules.
    """

    def __init__(
        self,
        plan: Plan,
        grads: Grads,
        state: State,
        scratch: dict[tuple[str, int], Tensor],
        has_params: bool,
        extras: Mapping[str, Any],
        only: bool = False,
    ) -> None:
        """With `only`, the leaves without a gradient are another executor's."""
        self._plan, self._grads, self._scratch = plan, grads, scratch
        self._has_params, self._extras = has_params, extras
        self.state = {k: dict(v) if type(v) is dict else v for k, v in state.items()}
        pairs = zip(grads, plan.leaves.tensors, strict=True)
        self.updates = [None if g is None else in_working_dtype(g, w) for g, w in pairs]
        self._params: Sequence[Any] = plan.leaves.tensors
        self._copies_all = torch.compiler.is_compiling()  # Then `update` copies all of the state.
        self._waiting: list[ByLeaf] = []
        self._remembered: dict[tuple[str, int], Tensor] = {}
        # A leaf without a gradient is simply left out, unless some rule has to see it.
        self.has_grad = None
        present = [g is not None or still for g, still in zip(grads, plan.frozen, strict=True)]
        if plan.runs_without_grads and not (only or all(present)):
            self.has_grad = torch.tensor(present, device=plan.device)
            self.updates = plan.without_frozen(self.filled())
        self._stepped = [update is not None for update in self.updates]

    def filled(self) -> list[Tensor]:
        """The updates, with zeros for the leaves that are skipped."""
        return [
            torch.zeros_like(w, dtype=working_dtype(w.dtype) if w.is_floating_point() else None)
            if update is None
            else update
            for update, w in zip(self.updates, self._plan.leaves.tensors, strict=True)
        ]

    def _arguments(
        self, given: ByLeaf, leaf: int, grad: Tensor
    ) -> tuple[Tensor, LeafState, Any, Scalars]:
        plan, stage = self._plan, given.stage
        rule, state, param = stage.rule, {}, self._params[leaf]
        for key in plan.state_specs(stage, leaf):
            state[key] = self.state[stage.prefix + key][plan.leaves.names[leaf]]
        for key in rule.scratch_keys:
            held = self._scratch.get((key, leaf))
            state[key] = torch.zeros_like(grad) if held is None else held
        if stage.recalls is not None:
            state[INCOMING] = self._remembered[stage.recalls, leaf]
        if not self._has_params:
            param = Unavailable(f"{stage.title} needs the params: update(grads, state, params).")
        elif param.dtype != grad.dtype and not rule.raw_param:
            param = promote(param)
            if (residual := plan.residual_key(stage, leaf, self._params[leaf].dtype)) is not None:
                param = param + self.state[residual][plan.leaves.names[leaf]]
        return grad, state, param, given.view(leaf, grad)

    def scalars(self, stage: Stage, hook: str, values: Values) -> Values:
        return call_scalar_hook(stage.variants[0], hook, values)

    def measure(self, given: StageInputs) -> list[Tensor]:
        self.catch_up()
        stage, device = given.stage, self._plan.device
        table: list[dict[int, Tensor]] = [{} for _ in stage.rule.sums]
        self._add_totals(ByLeaf(given, len(self.updates)), stage.member_leaves(), table)
        dtype = scalar_dtype(device)
        if stage.rule.sums_per_leaf:
            return [as_vector(row, len(self.updates), 0.0, device).to(dtype) for row in table]
        totals = [[row[i] for i in sorted(row)] or [initial_scalar(0.0, device)] for row in table]
        return [torch.stack(own).sum(dtype=dtype) for own in totals]

    def _add_totals(
        self, by_leaf: ByLeaf, leaves: Iterable[int], table: list[dict[int, Tensor]]
    ) -> None:
        stage, device = by_leaf.stage, self._plan.device
        for i in leaves:
            if (grad := self.updates[i]) is not None:
                rule, (grad, state, param, s) = stage.rule_for(i), self._arguments(by_leaf, i, grad)
                if stage.position in self._plan.drawing:
                    stored_as = self._plan.kept(stage, i).format
                    place = Positions(self._positions(stage, i, grad))
                    state, s = as_seen(rule, stored_as, grad, state, s, place)
                measured = rule.measure(grad, state, param, s)
                for row, terms in zip(table, measured, strict=True):
                    total = _or_zero(by_leaf.on, i, terms.sum())
                    row[i] = total if total.device == device else total.to(device)

    def apply(self, given: StageInputs) -> None:
        if given.stage.members:
            self._waiting.append(ByLeaf(given, len(self.updates)))

    def catch_up(self, leaves: Sequence[int] | None = None) -> None:
        """Run the waiting stages, on all leaves or on the only ones whose result is needed."""
        waiting, self._waiting = self._waiting, []
        if waiting:
            self._advance_all(waiting, leaves)

    def _advance_all(self, waiting: Sequence[ByLeaf], leaves: Sequence[int] | None) -> None:
        pending: dict[int, list[ByLeaf]] = {}
        for given in waiting:
            for i in given.stage.members:
                pending.setdefault(i, []).append(given)
        for i in sorted(pending) if leaves is None else leaves:
            for given in pending.get(i, ()):
                if (grad := self.updates[i]) is not None:
                    self.updates[i] = _or_zero(given.passes, i, self._advance(given, i, grad))

    def _advance(self, given: ByLeaf, leaf: int, grad: Tensor) -> Tensor:
        plan, stage = self._plan, given.stage
        on = None if given.on is None else given.on[leaf].to(grad.device)
        if stage.remembers is not None:
            self._remembered[stage.remembers, leaf] = grad
        update, changed = self._updated(given, leaf, grad, on)
        if changed:
            self._write_leaf(stage, leaf, changed)
        if stage.position in plan.roundings:
            name, dtype = plan.leaves.names[leaf], self._params[leaf].dtype
            anchors = {key: self.state[key][name] for key in plan.anchor_keys(stage, leaf, dtype)}
            for key, moved in moved_along(anchors, grad, update, on).items():
                self.state[key][name] = moved
        return update

    def _updated(self, given: ByLeaf, leaf: int, grad: Tensor, on: Tensor | None) -> Stepped:
        stage, arguments = given.stage, self._arguments(given, leaf, grad)
        if stage.position not in self._plan.drawing:
            return advance_leaf(stage.rule_for(leaf), *arguments, on)
        place = Positions(self._positions(stage, leaf, arguments[0]))
        stored_as = self._plan.kept(stage, leaf).format
        return advance_stored(stage.rule_for(leaf), stored_as, arguments, on, place)

    def _positions(self, stage: Stage, leaf: int, grad: Tensor) -> Tensor:
        return positions_in(grad)

    def _write_leaf(self, stage: Stage, leaf: int, changed: LeafState) -> None:
        leaves = self._plan.leaves
        # State that lies in the caller's own tensor would change when that is overwritten.
        callers = () if self._copies_all else (self._grads[leaf], leaves.tensors[leaf])
        for key, new in changed.items():
            kept = new.clone() if shares_memory(new, callers) else new
            if key in stage.rule.scratch_keys:
                self._scratch[key, leaf] = kept
            else:
                held, name = self.state[stage.prefix + key], leaves.names[leaf]
                held[name] = with_strides_of(held[name], kept)

    def call(self, given: StageInputs, tree_on: Tensor | None) -> Tensor | None:
        self.catch_up()
        plan, stage = self._plan, given.stage
        leaves, key = plan.leaves, stage.plain_key
        params = leaves.tensors if self._has_params else None
        old = self.state.get(key, ())
        updates, state = call_compressed(
            stage, leaves, self.filled(), old, params, self._extras, tree_on, given.values
        )
        if key in self.state:
            self.state[key] = with_old_strides(old, state)
        self.updates, remaining = after_plain(plan, self.updates, updates, given.on)
        return remaining

    def write_scalars(self, changed: Values) -> None:
        self.state.update({key: value for key, value in changed.items() if key in self.state})
        names = self._plan.leaves.names
        for stage in self._plan.main_pass:
            for name in stage.rule.leaf_scalars:
                if stage.vector_key(name) in changed:
                    values = _entries(changed[stage.vector_key(name)], stage)
                    for i in stage.member_leaves():
                        if self._stepped[i]:
                            self.state[stage.prefix + name][names[i]] = values[i]


def after_plain(
    plan: Plan, before: Grads, returned: Mapping[int, Tensor | None], on: Tensor | None
) -> tuple[list[Tensor | None], Tensor | None]:
    """The updates after plain functions, and which leaves remain if they dropped some."""
    updates, remaining = list(before), [True] * len(before)
    for i, new in returned.items():
        old = before[i]
        if old is not None and new is None:
            updates[i] = torch.zeros_like(old) if plan.runs_without_grads else None
            remaining[i] = False
        elif old is not None and new is not None:
            new = in_working_dtype(new, old)
            updates[i] = new if on is None else torch.where(of_leaf(on, i).to(new.device), new, 0.0)
    return updates, None if all(remaining) else torch.tensor(remaining, device=plan.device)


def _or_zero(flags: Sequence[Tensor] | None, leaf: int, value: Tensor) -> Tensor:
    return value if flags is None else torch.where(flags[leaf].to(value.device), value, 0.0)


def in_working_dtype(grad: Tensor, param: Tensor) -> Tensor:
    dtype = working_dtype(param.dtype)
    return grad if grad.dtype == dtype else grad.to(dtype)
