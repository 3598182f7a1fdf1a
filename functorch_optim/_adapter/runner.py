"""Keeping the engine in line with `param_groups` and `state`, which anyone may change."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.checkpoint import check_shape
from .._core.numerics import initial_scalar
from .._core.stage import METRICS
from .._core.transformation import GradientTransformation
from .._core.trees import check_tensor
from .._engine.engine import Engine
from .._engine.storage import Address, param_form
from .layout import ParamGroup, params_of
from .live import LivePlan, Source
from .plain_state import PlainStates

Grads = list[Tensor | None]


class Runner:
    """The adapter's changing parts.

    They are one object that is never replaced, because Lightning's wrapper forwards reads of the
    optimizer's attributes but not writes.
    """

    def __init__(
        self, tx: GradientTransformation, module: nn.Module | None, compiled: bool
    ) -> None:
        self.tx, self.module, self.compiled = tx, module, compiled
        self.live: LivePlan | None = None
        self.shown: dict[Source, Any] = {}
        self._engine: Engine | None = None
        self._plain: PlainStates | None = None
        self._entries: list[Any] = []
        self._holders: list[int] = []  # the leaves whose entries mirror the tree's scalars
        self._others: list[Tensor] = []
        # For each of the engine's addresses: the leaf whose entry holds it, and its key there.
        self._owners: list[int] = []
        self._keys: list[str] = []
        self._applied: tuple[Engine, Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.tx, self.module, self.compiled)

    def plan_for(self, groups: Sequence[ParamGroup], state: Mapping[Tensor, Any]) -> LivePlan:
        return LivePlan(self.tx, self.module, groups, lambda param: bool(state.get(param)))

    def adopt(self, live: LivePlan) -> None:
        self.live, self._engine = live, None

    def current(self, optimizer: torch.optim.Optimizer) -> LivePlan:
        """The plan for the groups as they are now."""
        groups, live = optimizer.param_groups, self.live
        params = params_of(groups)
        changed = live.refresh(groups) if live is not None and live.holds(groups, params) else None
        if live is None or changed is None or any(params[i].grad is not None for i in live.asleep):
            live = self.plan_for(groups, optimizer.state)
            self.adopt(live)
        elif changed and self._engine is not None:
            self._engine.hypers.assign(live.values_for(self._engine.hypers.settings))
        return live

    def prepare(
        self, optimizer: torch.optim.Optimizer, check_schedules: bool = True
    ) -> tuple[Engine, Grads]:
        """The engine, with state created or taken over as needed, and the gradients for it."""
        live = self.current(optimizer)
        grads: Grads = [param.grad for param in live.params]
        engine = self._engine
        if engine is None or not self._holds(engine, live, optimizer.state):
            for name, grad in zip(live.plan.leaves.names, grads, strict=False):
                if grad is not None:
                    check_tensor(name, grad, "The gradient")
            if check_schedules:
                live.check_schedules(optimizer.param_groups, self.shared(optimizer), self.shown)
            with torch.no_grad():
                engine, live = self._bind(optimizer, live)
        elif check_schedules:
            live.check_schedules(optimizer.param_groups, engine.storage.scalars, self.shown)
        if True in live.plan.site.frozen:
            grads = live.plan.without_frozen(grads + [None] * len(self._others))
        return engine, grads

    def _holds(self, engine: Engine, live: LivePlan, state: Mapping[Tensor, Any]) -> bool:
        entries: list[Any] = list(map(state.get, live.params))
        self._entries = entries
        try:
            held = list(map(operator.getitem, map(entries.__getitem__, self._owners), self._keys))
            return engine.storage.holds(live.params + self._others, held)
        except (KeyError, TypeError):
            return False

    def _bind(self, optimizer: torch.optim.Optimizer, live: LivePlan) -> tuple[Engine, LivePlan]:
        engine, state = self._engine, optimizer.state
        if param_form(live.params) != live.form:  # moved or cast since the plan was made
            engine, live = None, self.plan_for(optimizer.param_groups, state)
        plan = live.plan
        if engine is None:
            engine = Engine(plan, self.compiled, rate_metrics=False)
            engine.hypers.assign(live.values_for(engine.hypers.settings))
        plain = PlainStates(plan) if plan.plain else None
        others = plan.leaves.tensors[len(live.params) :]
        found = self._found(optimizer, live, engine.storage.addresses, plain)
        homes = engine.storage.bind(
            live.params + others, [found[a] for a in engine.storage.addresses]
        )
        found.update(zip(engine.storage.addresses, homes, strict=True))

        own = set(live.params)
        for param in [param for param in state if param not in own]:
            del state[param]  # swapped out since; torch could not even save its state
        self._holders = [
            i for i, param in enumerate(live.params)
            if param.requires_grad or not plan.site.frozen[i] or state.get(param)
        ]  # fmt: skip
        for i in self._holders:
            state.setdefault(live.params[i], {})
        self._entries = list(map(state.get, live.params))
        self._write(found.items())
        anchor, addresses = self._holders[0] if self._holders else 0, engine.storage.addresses
        self._owners = [anchor if leaf is None else leaf for leaf, _ in addresses]
        self._keys = [key for _, key in addresses]
        self.live, self._engine, self._plain, self._others = live, engine, plain, others
        return engine, live

    def _found(
        self,
        optimizer: torch.optim.Optimizer,
        live: LivePlan,
        addresses: Sequence[Address],
        plain: PlainStates | None,
    ) -> dict[Address, Tensor]:
        """The state at each address: what `optimizer.state` has, or else the first value."""
        plan, shared = live.plan, self.shared(optimizer)
        firsts = {key: initial_scalar(v, plan.device) for key, v in plan.tree_scalars.items()}
        found: dict[Address, Tensor] = {}

        def take(leaf: int | None, key: str, first: Tensor) -> None:
            entry = shared if leaf is None else optimizer.state.get(live.params[leaf], {})
            found[leaf, key] = first if entry.get(key) is None else torch.as_tensor(entry[key])
            owner = "the tree" if leaf is None else repr(plan.leaves.names[leaf])
            check_shape(f"The state {key!r} of {owner}", found[leaf, key], first)

        for leaf in dict.fromkeys(leaf for leaf, _ in addresses):
            states = (
                firsts if leaf is None else plan.first_leaf_state(leaf, live.params[leaf].detach())
            )
            for key, first in states.items():
                take(leaf, key, first)
        for address, first in (plain.firsts if plain else {}).items():
            take(*address, first)
            found[address] = found[address].to(first.device)
        return found

    def _write(self, tensors: Iterable[tuple[Address, Tensor]]) -> None:
        for (leaf, key), tensor in tensors:
            for i in self._holders if leaf is None else [leaf]:
                self._entries[i][key] = tensor

    def shared(self, optimizer: torch.optim.Optimizer) -> Mapping[str, Tensor]:
        """An entry of the state, in which to read the scalars that all entries mirror."""
        entries = [optimizer.state.get(param) for param in params_of(optimizer.param_groups)]
        return next(filter(None, [*entries, *optimizer.state.values()]), {})

    def plain_states(self) -> dict[str, Any]:
        if self._plain is None or not self._holders:
            return {}
        return self._plain.read(self._entries, self._entries[self._holders[0]])

    def step(self, optimizer: torch.optim.Optimizer, extras: Mapping[str, Any]) -> None:
        engine, grads = self.prepare(optimizer)
        if not self._holders:
            return
        with torch.no_grad():
            states = engine.step(grads, self.plain_states(), extras)
            if self._plain is not None:
                self._write(self._plain.tensors(states))
            assert self.live is not None and engine.applied is not None
            self._applied = engine, engine.applied
            self.live.show_schedules(optimizer.param_groups, engine.storage.scalars, self.shown)

    def metrics(self, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
        shared, groups = self.shared(optimizer), optimizer.param_groups
        found = {k[len(METRICS) :]: v.clone() for k, v in shared.items() if k.startswith(METRICS)}
        if self._applied is not None:
            engine, values = self._applied
            slots = sorted(enumerate(engine.hypers.settings), key=lambda slot: slot[1].hidden)
            for slot, setting in slots:  # under layer decay the top layer comes last, and wins
                source = setting.source
                if (
                    source
                    and source.key == "lr"
                    and not setting.ahead
                    and source.group < len(groups)
                ):
                    name = groups[source.group].get("name", source.group)
                    found["lr" if len(groups) == 1 else f"lr/{name}"] = values[slot].clone()
        return found
