"""The pure update's passes over the leaves."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import torch
from torch import Tensor

from .._compat.torch_private import is_traced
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


_MOST_SELECTED = 16


def as_vector(own: Mapping[int, Tensor], count: int, others: float, device: torch.device) -> Tensor:
    """One entry a leaf, from the 0-d tensors of some leaves and a number for the others."""
    if own and len(own) == count:
        return _stacked([own[i] for i in range(count)])
    filler = initial_scalar(others, device)
    if not _are_few(own, count):
        return torch.stack([own.get(i, filler) for i in range(max(count, 1))])
    places = torch.zeros(count, dtype=torch.int64, device="cpu")
    places[list(own)] = torch.arange(1, len(own) + 1, device="cpu")
    return torch.stack([filler, *own.values()])[places]


def _stacked(scalars: Sequence[Tensor]) -> Tensor:
    """On a CPU, compiled code makes a view for each entry of a stack, which a small step feels."""
    first = scalars[0]
    if not (torch.compiler.is_compiling() and first.is_cpu and len(scalars) <= _MOST_SELECTED):
        return torch.stack(list(scalars))
    places = torch.arange(len(scalars), device=first.device)
    vector = first
    for place, scalar in enumerate(scalars):
        vector = torch.where(places == place, scalar, vector)
    return vector


def _entries(vector: Tensor, stage: Stage) -> Any:
    """The opposite of `as_vector`: what gives each member's entry by its index."""
    return vector if _are_few(stage.members, len(vector)) else vector.unbind()


class ByLeaf:
    """A stage's scalars and flags. Each is cast and split by leaf when a hook first reads it."""

    def __init__(self, plan: Plan, given: StageInputs) -> None:
        self.stage = given.stage
        self.values = given.values
        self.kept = plan.kept_by_leaf(given.stage)
        count = len(plan.frozen)
        self.on = None if given.on is None else _entries(given.on.expand(count), self.stage)
        if given.passes is given.on:
            self.passes = self.on
        elif given.passes is None:
            self.passes = None
        else:
            self.passes = _entries(given.passes.expand(count), self.stage)
        self._branches = _read_branches(given, count) if self.stage.rule.branch_scalars else {}
        self._views: dict[tuple[torch.dtype, torch.device], _LeafScalars] = {}

    def view(self, leaf: int, like: Tensor) -> Scalars:
        form = like.dtype, like.device
        view = self._views.get(form)
        if view is None:
            view = self._views[form] = _LeafScalars(self, form)
            view._by_leaf.update(self._branches)
        view._leaf = leaf
        for name, entries in view._by_leaf.items():
            setattr(view, name, entries[leaf])
        return view


def _read_branches(given: StageInputs, count: int) -> dict[str, list[float]]:
    """Each leaf's `branch_scalars` in one read, so that a GPU waits once. A trace cannot read."""
    names = given.stage.rule.branch_scalars
    flags = [given.values[name].expand(count) for name in names]
    if is_traced() or flags[0].is_meta:
        return {}
    return dict(zip(names, torch.stack(flags).tolist(), strict=True))


class _LeafScalars(Scalars):
    """The scalars of the leaves of one dtype and device, as the leaf `_leaf` sees them."""

    _leaf = 0

    def __init__(self, inputs: ByLeaf, form: tuple[torch.dtype, torch.device]) -> None:
        self._values, self._stage, self._form = inputs.values, inputs.stage, form
        self._by_leaf: dict[str, Any] = {}

    def _get(self, name: str) -> Any:
        """What a hook has read once becomes a plain attribute, which is much faster to read."""
        if name in self._by_leaf:  # An item of a tuple, such as `betas.0`, is no attribute.
            return self._by_leaf[name][self._leaf]
        dtype, device = self._form
        value = self._values[name]
        value = value.type(dtype) if value.device == device else value.to(device, dtype)
        if value.ndim:
            self._by_leaf[name] = _entries(value, self._stage)
            value = self._by_leaf[name][self._leaf]
        setattr(self, name, value)
        return value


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
        self._plan = plan
        self._names = plan.leaves.names
        self._scratch = scratch
        self._has_params, self._extras = has_params, extras
        self.state = {k: dict(v) if type(v) is dict else v for k, v in state.items()}
        pairs = zip(grads, plan.leaves.tensors, strict=True)
        self.updates = [None if g is None else in_working_dtype(g, w) for g, w in pairs]
        self._params: Sequence[Any] = plan.leaves.tensors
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
        stage = given.stage
        state = {}
        if leaf in given.kept:
            name = self._names[leaf]
            for key in given.kept[leaf].stored:
                state[key] = self.state[stage.prefix + key][name]
        for key in stage.rule.scratch_keys:
            held = self._scratch.get((key, leaf))
            state[key] = torch.zeros_like(grad) if held is None else held
        if stage.recalls is not None:
            state[INCOMING] = self._remembered[stage.recalls, leaf]
        param = self._params[leaf]
        if not self._has_params or param.dtype != grad.dtype:
            param = self._param_for(stage, leaf)
        return grad, state, param, given.view(leaf, grad)

    def _param_for(self, stage: Stage, leaf: int) -> Any:
        """What a hook gets in the place of weights that are absent, or in another dtype."""
        param = self._params[leaf]
        if not self._has_params:
            return Unavailable(f"{stage.title} needs the params: update(grads, state, params).")
        if stage.rule.raw_param:
            return param
        residual = self._plan.residual_key(stage, leaf, param.dtype)
        if residual is None:
            return promote(param)
        return promote(param) + self.state[residual][self._names[leaf]]

    def scalars(self, stage: Stage, hook: str, values: Values) -> Values:
        return call_scalar_hook(stage.variants[0], hook, values)

    def measure(self, given: StageInputs) -> list[Tensor]:
        self.catch_up()
        stage, device = given.stage, self._plan.device
        table: list[dict[int, Tensor]] = [{} for _ in stage.rule.sums]
        self._add_totals(ByLeaf(self._plan, given), stage.member_leaves(), table)
        dtype = scalar_dtype(device)
        if stage.rule.sums_per_leaf:
            return [as_vector(row, len(self.updates), 0.0, device).to(dtype) for row in table]
        totals = [[row[i] for i in sorted(row)] or [initial_scalar(0.0, device)] for row in table]
        return [_stacked(own).sum(dtype=dtype) for own in totals]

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
            self._waiting.append(ByLeaf(self._plan, given))

    def catch_up(self, leaves: Sequence[int] | None = None) -> None:
        """Run the waiting stages, on all leaves or on the only ones whose result is needed."""
        routes: dict[int, list[ByLeaf]] = {}
        for given in self._waiting:
            for leaf in given.stage.members:
                routes.setdefault(leaf, []).append(given)
        self._waiting = []
        for leaf in sorted(routes) if leaves is None else leaves:
            update = self.updates[leaf]
            if update is None:
                continue
            for given in routes.get(leaf, ()):
                update = self._advance(given, leaf, update)
                if given.passes is not None:
                    update = _or_zero(given.passes, leaf, update)
            self.updates[leaf] = update

    def _advance(self, given: ByLeaf, leaf: int, grad: Tensor) -> Tensor:
        stage = given.stage
        name = self._names[leaf]
        on = None if given.on is None else given.on[leaf].to(grad.device)
        if stage.remembers is not None:
            self._remembered[stage.remembers, leaf] = grad
        update, changed = self._updated(given, leaf, grad, on)
        for key, new in changed.items():
            if key in stage.rule.scratch_keys:
                # It may be the first gradient, in a buffer that the second one overwrites.
                self._scratch[key, leaf] = new.clone()
            else:
                held = self.state[stage.prefix + key]
                held[name] = with_strides_of(held[name], new)
        if stage.position in self._plan.roundings:
            keys = self._plan.anchor_keys(stage, leaf, self._params[leaf].dtype)
            anchors = {key: self.state[key][name] for key in keys}
            for key, moved in moved_along(anchors, grad, update, on).items():
                self.state[key][name] = moved
        return update

    def _updated(self, given: ByLeaf, leaf: int, grad: Tensor, on: Tensor | None) -> Stepped:
        stage = given.stage
        rule = stage.rule_for(leaf)
        grad, state, param, s = self._arguments(given, leaf, grad)
        if stage.position not in self._plan.drawing:
            return advance_leaf(rule, grad, state, param, s, on)
        place = Positions(self._positions(stage, leaf, grad))
        stored_as = self._plan.kept(stage, leaf).format
        arguments = grad, state, param, s
        return advance_stored(
            rule, stored_as, arguments, on, place, partial_derivative=stage.partial_derivative
        )

    def _positions(self, stage: Stage, leaf: int, grad: Tensor) -> Tensor:
        return positions_in(grad)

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
