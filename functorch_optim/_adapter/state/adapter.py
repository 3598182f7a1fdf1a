"""Keeping the engine in line with `param_groups` and `state`, which anyone may change."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._checkpoint.functional import FORMAT_VERSION, signature
from ..._engine.engine import Engine, PartialStep, for_lasting_tensors
from ..._engine.sam import Perturbation
from ..._engine.worker import PlainInputs
from ..._plan.builder import stages_without_leaves
from ..._plan.plan import Plan
from ..._plan.stage import Stage
from ..._rule.transformation import GradientTransformation
from ..._step.asking import with_examples
from ..._step.objective import Grads
from ..._trees.leaves import check_tensor
from ..._trees.names import Layers, NameFinder, aliases_in, layers_in
from ..._trees.structure import are_equal
from ..agreement import Elsewhere
from ..groups.decay_placement import decays_after_normalising
from ..groups.multiples import Multiples
from ..groups.params import CHAIN, VERSION, ModelFacts, ParamGroup, params_of
from ..groups.reader import GroupReader
from ..groups.ungrouped import UngroupedPlan
from ..ranks import Peers
from .binding import Binding
from .pieces import Originals, check_fit_for_pieces, why_not_in_turns
from .unlisted import Unlisted, listed
from .views import View, Views

PER_EXAMPLE = "per_example_grads"


class LastStep(NamedTuple):
    """What the metrics need to report the rates that were applied."""

    reader: GroupReader
    hypers: Tensor  # It has one value for each row of the plan's table.
    rates: Mapping[int, Tensor]  # By position, these are the rates that stages have worked out.


class AdapterState:
    """All of a `fo.Optimizer` that changes: its plans, its engines and its unlisted scalars.

    It holds no parameter and no listed state. This is one object that is never replaced, because
    Lightning's wrapper forwards reads of the optimizer's attributes but not writes.
    """

    def __init__(
        self,
        tx: GradientTransformation,
        module: nn.Module | None,
        compiled: bool,
        torch_keys: frozenset[str] | None,
        peers: Peers,
    ) -> None:
        """`torch_keys` are the group keys of the torch class that the optimizer replaces."""
        self.tx = tx
        self.module = module
        self.compiled = compiled
        self.torch_keys = torch_keys
        self.peers = peers
        self._names = NameFinder(module)
        self.elsewhere = Elsewhere({}, Layers())
        self.originals = Originals()
        self.multiples = Multiples()
        self.unlisted = Unlisted()
        self.views = Views()
        self.last_step: LastStep | None = None
        self.is_within_a_step = False  # It is true while only some parameters have been stepped.
        self.is_blank = False  # It is true while the state waits for a distributed checkpoint.
        self.is_new = True  # It is false once the optimizer has made or loaded any state.
        self._last_turn: tuple[int, ...] = ()  # It has the `id` of each parameter of the last step.

    # These properties lay out the whole chain, which is slow if it has many parts.
    @functools.cached_property
    def signature(self) -> str:
        return signature(self.tx)

    @functools.cached_property
    def decoupled(self) -> bool:
        return decays_after_normalising(self.tx)

    @functools.cached_property
    def gates(self) -> list[Stage]:
        return [stage for stage in stages_without_leaves(self.tx) if stage.opens is not None]

    @functools.cached_property
    def _why_not_in_turns(self) -> str | None:
        return why_not_in_turns(self.tx)

    @functools.cached_property
    def optional(self) -> dict[str, Any]:
        """If the groups are to look like torch's: the keys that they lack at these values."""
        if self.torch_keys is None:
            return {}
        optional = {}
        for stage in stages_without_leaves(self.tx):
            for name in stage.listed():
                value = stage.values[name].distinct[0]
                if value.scheduled:  # No class of torch's has a schedule.
                    return {}
                if stage.group_key(name) not in self.torch_keys:
                    optional[stage.group_key(name)] = value.given
        return {**optional, VERSION: FORMAT_VERSION, CHAIN: self.signature}

    @property
    def is_like_torch(self) -> bool:
        """Whether its groups, its state and its checkpoints have torch's keys and no others."""
        return bool(self.optional)

    def without_optional(self, group: ParamGroup) -> ParamGroup:
        shown = {}
        for key, value in group.items():
            if key not in self.optional or not are_equal(value, self.optional[key]):
                shown[key] = value
        return shown

    def model_facts(self, only: Sequence[Tensor] | None = None) -> ModelFacts:
        """It has the names of all parameters that a pattern may match, or of `only` some."""
        layers = None
        if self.module is not None:
            layers = functools.partial(_layers, self.module, self.elsewhere.layers)
        if only is not None:
            return ModelFacts(self._names.of(only), layers)
        return ModelFacts({**aliases_in(self.module), **self.elsewhere.names}, layers)

    def read(self, groups: Sequence[ParamGroup], state: Mapping[Tensor, Any]) -> GroupReader:
        """Plan the chain for these groups."""
        if self.originals.were_flattened(groups):
            check_fit_for_pieces(self.tx)
        ungrouped = UngroupedPlan(self.tx, groups, self.model_facts())
        return GroupReader(ungrouped, groups, state, self.optional)

    def adopt(self, optimizer: torch.optim.Optimizer, reader: GroupReader) -> View:
        """Make a reader of the optimizer's groups the one that the next step uses."""
        self.originals.follow(optimizer.param_groups)
        return self.views.add(reader, set(map(id, optimizer.state)))

    def _view(self, optimizer: torch.optim.Optimizer) -> View:
        view = self.views.find(optimizer.param_groups)
        return view or self.adopt(optimizer, self.read(optimizer.param_groups, optimizer.state))

    def current(self, optimizer: torch.optim.Optimizer) -> GroupReader:
        """The reader for the groups as they are now."""
        return self._view(optimizer).reader

    def plan(self, optimizer: torch.optim.Optimizer) -> Plan:
        """For what the chain is made of. Its leaves and values may be those of the last step."""
        return (self.views.latest or self._view(optimizer)).reader.plan

    def tree_scalars(self, optimizer: torch.optim.Optimizer) -> Mapping[str, Tensor]:
        """One that was put into an entry takes the place of the tree's at the next step."""
        entries = (entry for key, entry in optimizer.state.items() if isinstance(key, Tensor))
        return self.unlisted.tree_for(optimizer.state) | listed(next(entries, None))

    def show_schedules(self, optimizer: torch.optim.Optimizer) -> None:
        self.current(optimizer).schedules.show(optimizer.param_groups, self.tree_scalars(optimizer))

    def prepare(
        self,
        optimizer: torch.optim.Optimizer,
        extras: Mapping[str, Any],
        check_schedules: bool = True,
    ) -> tuple[Engine, Grads, PlainInputs]:
        """The engine of the latest view, with state created or taken over, and its inputs."""
        view = self._view(optimizer)
        if view.reader.selection[1] is not self._last_turn:
            self._change_turn(optimizer, view)
        if self.multiples.followed and not self.is_within_a_step:
            self.multiples.update()
        groups = optimizer.param_groups
        params = params_of(groups)
        grads: list[Tensor | None] = [param.grad for param in params]
        engine = view.engine
        binding = view.binding
        if engine is None or binding is None or not binding.holds(engine, params, optimizer.state):
            _check_gradients(view.reader.plan, grads)
            if check_schedules:
                view.reader.schedules.check(groups, self.tree_scalars(optimizer))
            engine, binding = self._bind(optimizer, view, params)
        elif check_schedules:
            view.reader.schedules.check(groups, engine.storage.scalars)
        if binding.shared is not None:
            binding.shared.read()
        frozen = engine.plan.frozen
        if True in frozen:
            grads = engine.plan.without_frozen(grads + [None] * (len(frozen) - len(grads)))
        states: dict[str, Any] = {}
        if binding.plain is not None:
            states = binding.plain.read(list(map(optimizer.state.get, params)), self.unlisted.tree)
        return engine, grads, PlainInputs(params, states, extras)

    def _change_turn(self, optimizer: torch.optim.Optimizer, view: View) -> None:
        """Go on to other parameters than those of the last step, or to a new plan for the same."""
        _, shown = view.reader.selection
        if not shown:
            return
        before = set(self._last_turn)
        are_hidden = before.isdisjoint(shown) and not before.isdisjoint(map(id, optimizer.state))
        if are_hidden:
            # New parameters in the places of the old ones are no turn, until the old ones return.
            are_new = view.engine is None and self.originals.have_layout_of(optimizer.param_groups)
            if not are_new and self._why_not_in_turns is not None:
                raise ValueError(self._why_not_in_turns)
            view.take_over(self.unlisted.tree)
        self._last_turn = shown

    def _bind(
        self, optimizer: torch.optim.Optimizer, view: View, params: list[Tensor]
    ) -> tuple[Engine, Binding]:
        view.binding = None
        if not view.reader.form.fits(params):  # A parameter was moved, cast or resized.
            view = self.adopt(optimizer, self.read(optimizer.param_groups, optimizer.state))
        plan = view.reader.plan_over(params)
        with for_lasting_tensors(params):
            engine = view.engine
            if engine is None:
                self.peers.check(plan, params, self.module)
                # torch's own optimizers could not go on from a step that is an integer.
                engine = Engine(plan, self.compiled, False, ["step"], self.peers.ranks)
            binding = Binding(optimizer, plan, engine, self.unlisted)
        view.engine = engine
        view.binding = binding
        self.is_blank = False
        self.is_new = False
        return engine, binding

    def make_blank_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Create the state without a step, for `torch.distributed.checkpoint` to fill."""
        self.prepare(optimizer, {}, check_schedules=False)
        self.unlisted.list_all(optimizer.param_groups, optimizer.state)
        assert self.views.latest is not None
        self.views.latest.binding = None
        self.is_blank = True

    def still_binds(self, optimizer: torch.optim.Optimizer, engine: Engine) -> bool:
        """Whether `prepare` would give this engine again, as it is."""
        view = self._view(optimizer)
        if view.engine is not engine or view.binding is None:
            return False
        return view.binding.holds(engine, params_of(optimizer.param_groups), optimizer.state)

    def step(
        self,
        optimizer: torch.optim.Optimizer,
        extras: Mapping[str, Any],
        after: Perturbation | None = None,
        partial: PartialStep | None = None,
    ) -> None:
        """`after` is SAM's first pass. `partial` flags each of the optimizer's parameters."""
        engine, grads, inputs = self.prepare(optimizer, extras)
        view = self.views.latest
        assert view is not None and view.binding is not None
        reader = view.reader
        binding = view.binding
        if not binding.holders and self.peers.ranks.pipeline is None:
            return
        if reader.plan.takes_examples is not None:
            grads, extras = with_examples(reader.plan, inputs.params, extras[PER_EXAMPLE], extras)
            inputs = inputs._replace(extras=extras)
        if partial is not None:
            outside_the_groups = [False] * (len(grads) - len(inputs.params))
            partial = partial._replace(leaves=partial.leaves + outside_the_groups)
        try:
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
                self.last_step = LastStep(reader, hypers, outcome.rates)
            self.is_within_a_step = partial is not None and not partial.is_last
            if reader.schedules.rows and not self.is_within_a_step:
                counts = engine.storage.scalars
                reader.schedules.show(optimizer.param_groups, counts, upcoming, engine.called)
        except BaseException:  # The count may have moved on.
            reader.schedules.show(optimizer.param_groups, engine.storage.scalars)
            raise


def _layers(module: nn.Module, elsewhere: Layers) -> Layers:
    return layers_in(module).union(elsewhere)


def _check_gradients(plan: Plan, grads: Grads) -> None:
    for name, grad, is_frozen in zip(plan.leaves.names, grads, plan.frozen, strict=False):
        if grad is not None and not is_frozen:
            check_tensor(name, grad, "The gradient", may_be_sparse=True)
