"""The pure runner's passes over the leaves."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .formula import LeafState, Scalars, Unavailable, advance_leaf
from .numerics import promote, scalar_dtype, working_dtype
from .plain import Plain
from .plan import Plan, members_of
from .program import Values
from .stage import Stage
from .state import State


class _Visit:
    """A stage's scalars for one pass. Each is cast and split by leaf when a hook first reads it."""

    def __init__(self, stage: Stage, values: Values, on: Tensor | None, count: int) -> None:
        self.stage, self.values = stage, values
        self._flags = None if on is None else on.expand(count).unbind()
        self._cast: dict[tuple[str, torch.dtype, torch.device], Any] = {}

    def flag(self, leaf: int, like: Tensor) -> Tensor | None:
        return None if self._flags is None else self._flags[leaf].to(like.device)

    def scalar(self, name: str, leaf: int, dtype: torch.dtype, device: torch.device) -> Any:
        key = name, dtype, device
        if key not in self._cast:
            value = self.values[name].to(device, dtype)
            self._cast[key] = value.unbind() if value.ndim else value
        found = self._cast[key]
        return found[leaf] if isinstance(found, tuple) else found


class _LeafScalars(Scalars):
    def __init__(self, visit: _Visit, leaf: int, like: Tensor) -> None:
        self._values, self._visit, self._place = (
            visit.values,
            visit,
            (leaf, like.dtype, like.device),
        )

    def _get(self, name: str) -> Any:
        return self._visit.scalar(name, *self._place)


class PureSweep:
    """Stages wait until a sum or the end needs them, and then take one leaf at a time.

    So each temporary is freed while it is still in the cache.
    """

    def __init__(
        self,
        plan: Plan,
        grads: Sequence[Tensor | None],
        state: State,
        scratch: dict[str, dict[int, Tensor]],
        has_params: bool,
        extras: Mapping[str, Any],
    ) -> None:
        self.plan, self.scratch, self.has_params, self.extras = plan, scratch, has_params, extras
        self.state = {k: dict(v) if type(v) is dict else v for k, v in state.items()}
        self.grads, tensors = grads, plan.leaves.tensors
        self.updates = [
            None if g is None else _like(g, w) for g, w in zip(grads, tensors, strict=True)
        ]
        self._waiting: list[_Visit] = []
        self.present = None
        if plan.fills_gaps:
            self.present = torch.tensor([g is not None for g in grads], device=plan.device)
            filled = zip(self.filled(), plan.site.frozen, strict=True)
            self.updates = [None if frozen else update for update, frozen in filled]

    def filled(self) -> list[Tensor]:
        """The updates, with zeros for the leaves that are skipped."""
        return [
            torch.zeros_like(w, dtype=working_dtype(w.dtype) if w.is_floating_point() else None)
            if update is None
            else update
            for update, w in zip(self.updates, self.plan.leaves.tensors, strict=True)
        ]

    def _arguments(
        self, visit: _Visit, leaf: int, grad: Tensor
    ) -> tuple[Tensor, LeafState, Any, Scalars]:
        plan, stage = self.plan, visit.stage
        name = plan.leaves.names[leaf]
        state = {key: self.state[stage.prefix + key][name] for key in plan.probe(stage, leaf)}
        for key in stage.formula._scratch:
            held = self.scratch.setdefault(key, {})
            state[key] = held[leaf] if leaf in held else torch.zeros_like(grad)
        param: Any = plan.leaves.tensors[leaf]
        if not self.has_params:
            param = Unavailable(f"{stage.title} needs the params: update(grads, state, params).")
        elif not stage.formula._raw_param:
            param = promote(param)
        return grad, state, param, _LeafScalars(visit, leaf, grad)

    def measure(self, stage: Stage, values: Values, on: Tensor | None) -> list[Tensor]:
        self.catch_up()
        device, visit = self.plan.device, _Visit(stage, values, on, len(self.updates))
        zero = torch.zeros((), dtype=scalar_dtype(device), device=device)
        table = [[zero] * max(len(self.updates), 1) for _ in stage.formula.sums]
        for i, grad in enumerate(self.updates):
            if grad is not None and stage.members[i]:
                measured = stage.formula_for(i).measure(*self._arguments(visit, i, grad))
                flag = visit.flag(i, grad)
                for row, terms in zip(table, measured, strict=True):
                    total = terms.sum() if flag is None else torch.where(flag, terms.sum(), 0.0)
                    row[i] = total if total.device == device else total.to(device)
        vectors = [torch.stack(row).to(zero.dtype) for row in table]
        return vectors if stage.formula.sums_per_leaf else [vector.sum() for vector in vectors]

    def apply(self, stage: Stage, values: Values, on: Tensor | None) -> None:
        if True in stage.members:
            self._waiting.append(_Visit(stage, values, on, len(self.updates)))

    def catch_up(self) -> None:
        waiting, self._waiting = self._waiting, []
        for i in range(len(self.updates)):
            for visit in waiting:
                grad, stage = self.updates[i], visit.stage
                if grad is not None and stage.members[i]:
                    flag = visit.flag(i, grad)
                    update, changed = advance_leaf(
                        stage.formula_for(i), *self._arguments(visit, i, grad), flag
                    )
                    self.updates[i] = update if flag is None else torch.where(flag, update, 0.0)
                    self._write_leaf(stage, i, changed)

    def _write_leaf(self, stage: Stage, leaf: int, changed: LeafState) -> None:
        for key, tensor in changed.items():
            if key in stage.formula._scratch:
                self.scratch[key][leaf] = tensor
            else:
                # State that is the caller's own tensor would change when that is overwritten.
                borrowed = tensor is self.grads[leaf] or tensor is self.plan.leaves.tensors[leaf]
                kept = tensor.clone() if borrowed else tensor
                self.state[stage.prefix + key][self.plan.leaves.names[leaf]] = kept

    def call(self, stage: Stage, plain: Plain, tree_on: Tensor | None, on: Tensor | None) -> None:
        self.catch_up()
        leaves, key = self.plan.leaves, plain.key(stage)
        params = leaves.tensors if self.has_params else None
        updates, state = plain.call(
            stage, leaves, self.filled(), self.state.get(key, ()), params, self.extras, tree_on
        )
        if key in self.state:
            self.state[key] = state
        for i, update in updates.items():
            if self.updates[i] is not None:
                self.updates[i] = (
                    None if update is None else gated(update, on, i, leaves.tensors[i])
                )

    def write_scalars(self, changed: Values) -> None:
        self.state.update({key: value for key, value in changed.items() if key in self.state})
        for stage in self.plan.main_pass:
            for name in stage.formula.leaf_scalars:
                if stage.vector_key(name) in changed:
                    values = changed[stage.vector_key(name)].unbind()
                    for i in members_of(stage):
                        if self.updates[i] is not None:
                            self.state[stage.prefix + name][self.plan.leaves.names[i]] = values[i]


def gated(update: Tensor, on: Tensor | None, leaf: int, param: Tensor) -> Tensor:
    """A plain function's update in the working dtype, and zero unless the leaf is `on`."""
    update = _like(update, param)
    if on is None:
        return update
    return torch.where((on[leaf] if on.ndim else on).to(update.device), update, 0.0)


def _like(grad: Tensor, param: Tensor) -> Tensor:
    dtype = working_dtype(param.dtype)
    return grad if grad.dtype == dtype else grad.to(dtype)
