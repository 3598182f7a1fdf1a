"""Keeping the engine in line with `param_groups` and `state`, which anyone may change."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._engine.engine import Engine
from .._engine.storage import Address, param_form
from .._plan.plan import showing_the_rate
from .._plan.stage import METRICS
from .._rule.numerics import initial_scalar
from .._rule.transformation import GradientTransformation
from .._step.checkpoint import check_shape
from .._step.program import of_leaf
from .._trees.leaves import check_tensor
from .draft import ParamGroup, params_of
from .plain_state import PlainStates
from .reader import GroupReader, Source

Grads = list[Tensor | None]


class AdapterState:
    """All of a `fo.Optimizer` that changes: its reader of the groups, and its engine.

    This is one object that is never replaced, because Lightning's wrapper forwards reads of the
    optimizer's attributes but not writes.
    """

    def __init__(
        self, tx: GradientTransformation, module: nn.Module | None, compiled: bool
    ) -> None:
        self.tx, self.module, self.compiled = tx, module, compiled
        self.reader: GroupReader | None = None
        self.shown: dict[Source, Any] = {}
        self._engine: Engine | None = None
        self._plain: PlainStates | None = None
        self._entries: list[Any] = []
        self._holders: list[int] = []  # the leaves whose entries mirror the tree's scalars
        self._others: list[Tensor] = []
        # For each of the engine's addresses: the leaf whose entry holds it, and its key there.
        self._owners: list[int] = []
        self._keys: list[str] = []
        self._applied: tuple[GroupReader, Tensor, Mapping[int, Tensor]] | None = None

    def read(self, groups: Sequence[ParamGroup], state: Mapping[Tensor, Any]) -> GroupReader:
        return GroupReader(self.tx, self.module, groups, lambda param: bool(state.get(param)))

    def adopt(self, reader: GroupReader) -> None:
        self.reader, self._engine = reader, None

    def current(self, optimizer: torch.optim.Optimizer) -> GroupReader:
        """The reader for the groups as they are now."""
        reader = self.reader
        if reader is None or not reader.refresh(optimizer.param_groups):
            reader = self.read(optimizer.param_groups, optimizer.state)
            self.adopt(reader)
        return reader

    def prepare(
        self, optimizer: torch.optim.Optimizer, check_schedules: bool = True
    ) -> tuple[Engine, Grads]:
        """The engine, with state created or taken over as needed, and the gradients for it."""
        reader = self.current(optimizer)
        grads: Grads = [param.grad for param in reader.params]
        engine = self._engine
        if engine is None or not self._holds(engine, reader, optimizer.state):
            for name, grad in zip(reader.plan.leaves.names, grads, strict=False):
                if grad is not None:
                    check_tensor(name, grad, "The gradient")
            if check_schedules:
                reader.check_schedules(optimizer.param_groups, self.shared(optimizer), self.shown)
            with torch.no_grad():
                engine, reader = self._bind(optimizer, reader)
        elif check_schedules:
            reader.check_schedules(optimizer.param_groups, engine.storage.scalars, self.shown)
        if True in reader.plan.frozen:
            grads = reader.plan.without_frozen(grads + [None] * len(self._others))
        return engine, grads

    def _holds(self, engine: Engine, reader: GroupReader, state: Mapping[Tensor, Any]) -> bool:
        entries: list[Any] = list(map(state.get, reader.params))
        self._entries = entries
        try:
            held = list(map(operator.getitem, map(entries.__getitem__, self._owners), self._keys))
            return engine.holds(reader.params + self._others, held)
        except (KeyError, TypeError):
            return False

    def _bind(
        self, optimizer: torch.optim.Optimizer, reader: GroupReader
    ) -> tuple[Engine, GroupReader]:
        engine, state = self._engine, optimizer.state
        if param_form(reader.params) != reader.form:  # moved or cast since the plan was made
            engine, reader = None, self.read(optimizer.param_groups, state)
        plan = reader.plan
        if engine is None:
            engine = Engine(plan, self.compiled, rate_metrics=False)
        plain = PlainStates(plan) if plan.plain else None
        others = plan.leaves.tensors[len(reader.params) :]
        found = self._found(optimizer, reader, plain)
        homes = engine.bind(reader.params + others, [found[a] for a in engine.storage.addresses])
        found.update(zip(engine.storage.addresses, homes, strict=True))

        own = set(reader.params)
        for param in [param for param in state if param not in own]:
            del state[param]  # swapped out since; torch could not even save its state
        self._holders = [
            i for i, param in enumerate(reader.params)
            if param.requires_grad or not plan.frozen[i] or state.get(param)
        ]  # fmt: skip
        for i in self._holders:
            state.setdefault(reader.params[i], {})
        self._entries = list(map(state.get, reader.params))
        self._write(found.items())
        anchor, addresses = self._holders[0] if self._holders else 0, engine.storage.addresses
        self._owners = [anchor if leaf is None else leaf for leaf, _ in addresses]
        self._keys = [key for _, key in addresses]
        self.reader, self._engine, self._plain, self._others = reader, engine, plain, others
        return engine, reader

    def _found(
        self, optimizer: torch.optim.Optimizer, reader: GroupReader, plain: PlainStates | None
    ) -> dict[Address, Tensor]:
        """The state at each address: what `optimizer.state` has, or else the first value."""
        plan, shared = reader.plan, self.shared(optimizer)
        found: dict[Address, Tensor] = {}

        def entry_of(leaf: int | None) -> Mapping[str, Any]:
            return shared if leaf is None else optimizer.state.get(reader.params[leaf], {})

        def take(leaf: int | None, key: str, shape: torch.Size, first: Any) -> None:
            held = entry_of(leaf).get(key)
            tensor = found[leaf, key] = first if held is None else torch.as_tensor(held)
            if tensor.shape != shape:
                owner = "the tree" if leaf is None else repr(plan.leaves.names[leaf])
                check_shape(f"The state {key!r} of {owner}", tensor, shape)

        # In the pure order, and only where needed: `init_leaf` may draw random numbers.
        for leaf in [i for i in plan.leaves.pure_order() if not plan.frozen[i]]:
            specs, entry = plan.leaf_specs(leaf), entry_of(leaf)
            lacking = any(entry.get(key) is None for key in specs)
            firsts = plan.first_leaf_state(leaf, reader.params[leaf].detach()) if lacking else {}
            for key, spec in specs.items():
                take(leaf, key, spec.shape, firsts.get(key))
        for key, value in plan.tree_scalars.items():
            take(None, key, torch.Size(), initial_scalar(value, plan.device))
        for address, first in (plain.firsts if plain else {}).items():
            take(*address, first.shape, first)
            found[address] = found[address].to(first.device)
        return found

    def _write(self, tensors: Iterable[tuple[Address, Any]]) -> None:
        for (leaf, key), tensor in tensors:
            for i in self._holders if leaf is None else [leaf]:
                self._entries[i][key] = tensor

    def shared(self, optimizer: torch.optim.Optimizer) -> Mapping[str, Tensor]:
        """An entry of the state, in which to read the scalars that all entries mirror."""
        entries = [optimizer.state.get(param) for param in params_of(optimizer.param_groups)]
        return next(filter(None, [*entries, *optimizer.state.values()]), {})

    def load_plain(self, engine: Engine, extras: Mapping[str, Any]) -> None:
        """Hand the engine what its plain functions need at this step."""
        if self._plain is not None and self._holders:
            states = self._plain.read(self._entries, self._entries[self._holders[0]])
            engine.plain_states, engine.extras = states, extras

    def step(self, optimizer: torch.optim.Optimizer, extras: Mapping[str, Any]) -> None:
        engine, grads = self.prepare(optimizer)
        if not self._holders:
            return
        self.load_plain(engine, extras)
        engine.step(grads)
        if self._plain is not None:
            self._write(self._plain.entries(engine.plain_states))
            engine.plain_states = engine.extras = {}
        assert self.reader is not None and engine.applied is not None
        self._applied = self.reader, *engine.applied
        with torch.no_grad():
            self.reader.show_schedules(optimizer.param_groups, engine.storage.scalars, self.shown)

    def metrics(self, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
        shared, groups = self.shared(optimizer), optimizer.param_groups
        found = {k[len(METRICS) :]: v.clone() for k, v in shared.items() if k.startswith(METRICS)}
        for g, rate in self._applied_rates().items():
            if g < len(groups):
                found["lr" if len(groups) == 1 else f"lr/{groups[g].get('name', g)}"] = rate.clone()
        return found

    def _applied_rates(self) -> dict[int, Tensor]:
        """Each group's rate at the last step. Under layer decay it is the top layer's."""
        if self._applied is None:
            return {}
        reader, vector, worked_out = self._applied
        plan, rates = reader.plan, {}
        for i, row in sorted(enumerate(plan.table.rows), key=lambda item: item[1].value.leaf_scale):
            if row.value.source and row.value.source.key == "lr" and not row.value.ahead:
                rates[row.value.source.group] = vector[i]
        for position, own in worked_out.items():
            if plan.stages[position].group_key("lr") == "lr":
                shown = showing_the_rate(plan.stages[position], reader.draft.group_of)
                rates.update({g: of_leaf(own, leaf) for g, leaf in shown.items()})
        return rates
