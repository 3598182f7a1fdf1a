"""Keeping the engine in line with `param_groups` and `state`, which anyone may change."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._checkpoint.functional import FORMAT_VERSION, signature
from .._engine.distributed.owners import Ranks
from .._engine.engine import Engine, PartialStep, for_lasting_tensors
from .._engine.sam import Perturbation
from .._engine.worker import PlainInputs
from .._plan.builder import stages_without_leaves
from .._plan.plan import Plan, showing_the_rate
from .._plan.stage import METRICS
from .._rule.transformation import GradientTransformation
from .._step.asking import with_examples
from .._step.objective import Grads
from .._step.program import of_leaf
from .._step.state import metrics
from .._trees.leaves import check_tensor
from .._trees.names import NameFinder, aliases_in
from .._trees.structure import are_equal
from .binding import Binding
from .decay_placement import decays_after_normalising
from .reader import GroupReader, Source
from .ungrouped import CHAIN, VERSION, Names, ParamGroup, UngroupedPlan, params_of
from .unlisted import Unlisted, listed

PER_EXAMPLE = "per_example_grads"


class AdapterState:
    """All of a `fo.Optimizer` that changes: its reader of the groups, its engine, its scalars.

    It holds no parameter and no listed state. This is one object that is never replaced, because
    Lightning's wrapper forwards reads of the optimizer's attributes but not writes.
    """

    is_within_a_step = False  # True while only some parameters have been stepped.
    is_blank = False  # True while the state is as it was made for a distributed checkpoint to fill.
    is_new = True  # False once it has made or loaded any state.
    ranks = Ranks(takes_owned_state=True)
    torch_keys: frozenset[str] | None = None  # The group keys of the torch class that it replaces.

    def __init__(
        self, tx: GradientTransformation, module: nn.Module | None, compiled: bool
    ) -> None:
        self.tx, self.module, self.compiled = tx, module, compiled
        self.unlisted, self.names = Unlisted(), NameFinder(module)
        self.elsewhere: Names = {}  # Stand-ins for the parameters of a pipeline's other ranks.
        self.shown: dict[Source, Any] = {}
        self.reader: GroupReader | None = None
        self._engine: Engine | None = None
        self._binding: Binding | None = None
        self._applied: tuple[GroupReader, Tensor, Mapping[int, Tensor]] | None = None

    # Finding these two lays out the whole chain, which is slow if it has many parts.
    @functools.cached_property
    def signature(self) -> str:
        return signature(self.tx)

    @functools.cached_property
    def decoupled(self) -> bool:
        return decays_after_normalising(self.tx)

    @property
    def compresses(self) -> bool:
        return self.reader is None or any(stage.stored_as for stage in self.reader.plan.stages)

    @functools.cached_property
    def optional(self) -> dict[str, Any]:
        """If the groups are to look like torch's: the keys that they lack at these values."""
        stages = [] if self.torch_keys is None else stages_without_leaves(self.tx)
        values = {s.group_key(n): s.values[n].distinct[0] for s in stages for n in s.listed()}
        if self.torch_keys is None or any(value.scheduled for value in values.values()):
            return {}
        own = {key: value.given for key, value in values.items() if key not in self.torch_keys}
        return {**own, VERSION: FORMAT_VERSION, CHAIN: self.signature}

    def without_optional(self, group: ParamGroup) -> ParamGroup:
        optional = self.optional
        return {
            k: x for k, x in group.items() if k not in optional or not are_equal(x, optional[k])
        }

    def aliases(self) -> Names:
        """The names of all parameters that a pattern may match."""
        return {**aliases_in(self.module), **self.elsewhere}

    def read(self, groups: Sequence[ParamGroup], state: Mapping[Tensor, Any]) -> GroupReader:
        ungrouped = UngroupedPlan(self.tx, groups, self.aliases())
        return GroupReader(ungrouped, groups, lambda param: bool(state.get(param)), self.optional)

    def adopt(self, reader: GroupReader | None) -> None:
        """With `None`, all is derived anew from the groups and the state."""
        self.reader, self._engine, self._binding = reader, None, None

    def current(self, optimizer: torch.optim.Optimizer) -> GroupReader:
        """The reader for the groups as they are now."""
        reader = self.reader
        if reader is None or not reader.refresh(optimizer.param_groups):
            reader = self.read(optimizer.param_groups, optimizer.state)
            self.adopt(reader)
        return reader

    def plan(self, optimizer: torch.optim.Optimizer) -> Plan:
        """For what the chain is made of. Its hyperparameters may be those of the last step."""
        return (self.reader or self.current(optimizer)).plan

    def prepare(
        self,
        optimizer: torch.optim.Optimizer,
        extras: Mapping[str, Any],
        check_schedules: bool = True,
    ) -> tuple[Engine, Grads, PlainInputs]:
        """The engine, with state created or taken over as needed, and its inputs."""
        reader, groups = self.current(optimizer), optimizer.param_groups
        params, engine, binding = params_of(groups), self._engine, self._binding
        grads: list[Tensor | None] = [param.grad for param in params]
        if engine is None or binding is None or not binding.holds(engine, params, optimizer.state):
            for name, grad, still in zip(
                reader.plan.leaves.names, grads, reader.plan.frozen, strict=False
            ):
                if grad is not None and not still:
                    check_tensor(name, grad, "The gradient", may_be_sparse=True)
            if check_schedules:
                reader.check_schedules(groups, self.shared(optimizer), self.shown)
            reader, engine, binding = self._bind(optimizer, reader, params)
        elif check_schedules:
            reader.check_schedules(groups, engine.storage.scalars, self.shown)
        if binding.shared is not None:
            binding.shared.read()
        frozen = reader.plan.frozen
        if True in frozen:
            grads = reader.plan.without_frozen(grads + [None] * (len(frozen) - len(grads)))
        states: dict[str, Any] = {}
        if binding.plain is not None:
            states = binding.plain.read(list(map(optimizer.state.get, params)), self.unlisted.tree)
        return engine, grads, PlainInputs(params, states, extras)

    def make_blank_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Create the state without a step, for `torch.distributed.checkpoint` to fill."""
        self.prepare(optimizer, {}, check_schedules=False)
        self.unlisted.list_all(optimizer.param_groups, optimizer.state)
        self._binding, self.is_blank = None, True

    def still_binds(self, optimizer: torch.optim.Optimizer, engine: Engine) -> bool:
        """Whether `prepare` would give this engine again, as it is."""
        self.current(optimizer)
        params, binding = params_of(optimizer.param_groups), self._binding
        if self._engine is not engine or binding is None:
            return False
        return binding.holds(engine, params, optimizer.state)

    def _bind(
        self, optimizer: torch.optim.Optimizer, reader: GroupReader, params: list[Tensor]
    ) -> tuple[GroupReader, Engine, Binding]:
        engine, self._binding = self._engine, None
        if not reader.form.fits(params):  # A parameter was moved, cast or resized.
            engine, reader = None, self.read(optimizer.param_groups, optimizer.state)
        plan = reader.plan_over(params)
        with for_lasting_tensors(params):
            if engine is None:
                # torch's own optimizers could not go on from a step that is an integer.
                engine = Engine(plan, self.compiled, False, as_floats=["step"], ranks=self.ranks)
            binding = Binding(optimizer, plan, engine, self.unlisted)
        self.reader, self._engine, self._binding, self.is_blank = reader, engine, binding, False
        self.is_new = False
        return reader, engine, binding

    def shared(self, optimizer: torch.optim.Optimizer) -> Mapping[str, Tensor]:
        """The tree's scalars. One that was put into an entry takes their place at the next step."""
        state = optimizer.state
        first = next((entry for key, entry in state.items() if isinstance(key, Tensor)), None)
        return self.unlisted.tree_for(state) | listed(first)

    def show_schedules(self, optimizer: torch.optim.Optimizer) -> None:
        reader = self.current(optimizer)
        reader.show_schedules(optimizer.param_groups, self.shared(optimizer), self.shown)

    def step(
        self,
        optimizer: torch.optim.Optimizer,
        extras: Mapping[str, Any],
        after: Perturbation | None = None,
        partial: PartialStep | None = None,
    ) -> None:
        """`after` is SAM's first pass. `partial` flags each of the optimizer's parameters."""
        engine, grads, inputs = self.prepare(optimizer, extras)
        reader, binding = self.reader, self._binding
        assert reader is not None and binding is not None
        if not binding.holders and self.ranks.pipeline is None:
            return
        if reader.plan.takes_examples is not None:
            grads, extras = with_examples(reader.plan, inputs.params, extras[PER_EXAMPLE], extras)
            inputs = inputs._replace(extras=extras)
        try:
            others = [False] * (len(grads) - len(inputs.params))
            partial = partial and partial._replace(leaves=partial.leaves + others)
            if after is not None and after.engine is engine:
                report, plain_states = after.step(grads, inputs)
            else:
                report, plain_states = engine.step(grads, inputs, partial=partial)
            if binding.shared is not None:
                binding.shared.write()
            if binding.plain is not None:
                entries = list(map(optimizer.state.get, inputs.params))
                binding.plain.write(plain_states, entries, self.unlisted.tree)
            outcome, hypers, upcoming = report
            if not self.is_within_a_step:  # Within one, some leaves' counts have moved on.
                self._applied = reader, hypers, outcome.rates
            self.is_within_a_step = partial is not None and not partial.is_last
            if not self.is_within_a_step:
                counts = engine.storage.scalars
                reader.show_schedules(optimizer.param_groups, counts, self.shown, upcoming)
        except BaseException:  # The count may have moved on.
            reader.show_schedules(optimizer.param_groups, engine.storage.scalars, self.shown)
            raise

    def metrics(self, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
        groups, reader = optimizer.param_groups, self.reader
        held: dict[str, Any] = {k: v for k, v in self.shared(optimizer).items() if METRICS in k}
        if reader is None or reader.reports_by_leaf:
            names = self.current(optimizer).plan.leaves.names
            records = self.unlisted.records(groups, optimizer.state)
            for name, record in zip(names, records, strict=False):
                for key in [key for key in record if METRICS in key]:
                    held.setdefault(key, {})[name] = record[key][0]
        found = metrics(held)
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
        for i, row in sorted(enumerate(plan.table.rows), key=lambda item: item[1].value.rank):
            if row.value.source and row.value.source.key == "lr" and not row.value.ahead:
                rates[row.value.source.group] = vector[i]
        for position, own in worked_out.items():
            if plan.stages[position].group_key("lr") == "lr":
                shown = showing_the_rate(plan.stages[position], reader.ungrouped.group_of)
                rates.update({g: of_leaf(own, leaf) for g, leaf in shown.items()})
        return rates
