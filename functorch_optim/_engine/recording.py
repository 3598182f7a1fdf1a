"""Running the program of a step once without touching a leaf, to list its passes.

The scalar work goes into one FX graph. Whatever a pass finds is a further input of that graph.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from .._plan.stage import Stage
from .._plan.table import Values
from .._step.program import Inputs, Outcome, StageInputs, run
from .._tracing.formula import Formula, Way
from .._tracing.graph_analysis import why_not_elementwise
from .._tracing.overhead import WITHOUT_NUMBERS
from .._tracing.tracer import Tracer, descendants, in_isolation
from .bundles import Bundle
from .hypers import HyperVector
from .jobs import JobMaker, Jobs, Mode, as_rows, sums_of
from .kernel import NOTHING, PARAM, SCRATCH, STATE, SUMS, UPDATE, Output
from .layout import Layout
from .worker import Worker

Answer: TypeAlias = Mapping[Any, Tensor]  # What a pass hands back to the scalar work.
_NO_ANSWER: Answer = {}


class StepInputs(NamedTuple):
    """The tensors from which a step's scalar work starts. `Inputs` explains most of them."""

    hypers: Tensor  # What `HyperVector.current` gives.
    has_grad: Tensor | None
    only: Tensor | None
    loss: Tensor | None
    is_dense: Tensor | None  # If some leaves step on the rows of a sparse gradient, the others.
    scalars: Mapping[str, Tensor]
    was_open: Mapping[int, Tensor]

    def flat(self) -> list[Tensor]:
        optional = [tensor for tensor in self[:5] if tensor is not None]
        return [*optional, *self.scalars.values(), *self.was_open.values()]

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "StepInputs":
        given: Any = self
        mapped: StepInputs = map_aggregate(
            given, lambda x: function(x) if isinstance(x, Tensor) else x
        )
        return mapped

    def form(self) -> tuple[Any, ...]:
        return *map(type, self[1:5]), *self.was_open


class Report(NamedTuple):
    """What a step's scalar work has found."""

    outcome: Outcome
    hypers: Tensor
    upcoming: Mapping[Any, Tensor]  # What `HyperVector.upcoming` gives.


class Pass(NamedTuple):
    """A call of one of the worker's methods, with nodes of the graph in the place of tensors."""

    method: Callable[..., Answer | None]
    arguments: tuple[Any, ...]
    # The inputs of the graph that its answer fills, or `None` if only running it can tell.
    answer: Mapping[Any, Node] | None


class _Unforeseeable(BaseException):
    """Ends a recording at a pass of whose answer nothing is known."""


class Recording:
    """An executor that lists the passes that it would make.

    Stages wait until a sum or the end needs them, and then run as one kernel. An elementwise stage
    is cheap and gives the same result each time, so it runs again for each later sum, and needs no
    memory. Any other stage runs once, and its results are kept until the end.
    """

    def __init__(
        self,
        layout: Layout,
        formulas: Sequence[Sequence[Formula]],
        hypers: HyperVector,
        mode: Mode,
        rate_metrics: bool,
        given: StepInputs,
        answers: Sequence[Answer],
    ) -> None:
        """`answers` are those of the first passes, if the step has made some already."""
        self._layout, self._formulas, self._mode, self._answers = layout, formulas, mode, answers
        self.tracer, self.passes = Tracer({} if layout.compiled else WITHOUT_NUMBERS), list[Pass]()
        self.on_cpu = all(bundle.signature.on_cpu for bundle in layout.bundles)
        self.report: Any = None  # With nodes for tensors, if the recording reaches the end.
        self._applied: dict[int, StageInputs] = {}  # By position.
        self._done: dict[Bundle, set[int]] = {bundle: set() for bundle in layout.bundles}
        self._for_rows: list[tuple[Any, ...]] = []  # The stages that sparse leaves have not taken.
        self._measured: dict[int, Sequence[Tensor]] = {}
        # These may differ between leaves that have equal hyperparameters.
        self._by_leaf: list[Tensor] = []
        self._masked: dict[Tensor | None, Tensor] = {}
        with in_isolation(), self.tracer:
            self._given = given = given.mapped(self.tracer.input)
            self.inputs = self.tracer.nodes_of(given.flat())
            self.has_grad = self.tracer.nodes_of(given.has_grad)
            self._by_leaf += [tensor for tensor in given.flat()[1:] if tensor.ndim]
            self._jobs = JobMaker(layout, mode, self._dense_only(given.has_grad))
            with contextlib.suppress(_Unforeseeable):
                self.report = self.tracer.nodes_of(self._run(hypers, rate_metrics))
        varying = descendants(self.tracer.graph, self.tracer.nodes_of(self._by_leaf))
        for job, columns in self._jobs.columns.items():
            has_equal_hypers = not job.bundle.signature.goes_by_shape
            pairs = zip(columns, self.tracer.nodes_of(columns), strict=True)
            job.shared = tuple(
                [not x.ndim or (has_equal_hypers and n not in varying) for x, n in pairs]
            )

    def _run(self, hypers: HyperVector, rate_metrics: bool) -> Report:
        """Without `rate_metrics`, param groups show the rates, and need the upcoming ones."""
        layout, plan, given = self._layout, self._layout.plan, self._given
        vector, perturbs = hypers.completed(given.hypers, given.scalars), self._mode.perturbs
        inputs = Inputs(
            hypers.split(vector),
            given.scalars,
            given.has_grad,
            given.was_open,
            plan.leaf_streams(),
            only=given.only,
            loss=given.loss,
        )
        stages = plan.first_pass if perturbs else plan.main_pass
        scalars, opened, rates = run(plan, stages, inputs, self, rate_metrics)
        self._catch_up_rows()
        bundles, writes = (layout.perturbed(), SCRATCH) if perturbs else (layout.bundles, STATE)
        counts = [scalars[key] for key, _ in layout.fused_counts if self._mode.torch_fused]
        self._pass(Worker.finish, self._jobs_for(bundles, NOTHING, PARAM | writes), vector, counts)
        if perturbs:
            return Report(Outcome({}, opened, {}), vector, {})
        upcoming = {} if rate_metrics else hypers.upcoming({**given.scalars, **scalars})
        # A hook may hand back its old scalar state, which the engine is about to overwrite.
        old = set(map(Tensor.untyped_storage, given.scalars.values()))
        scalars, rates = (_apart_from(old, scalars), _apart_from(old, rates))
        return Report(Outcome(scalars, {}, rates), vector, upcoming)

    def _pass(
        self, method: Callable[..., Any], *arguments: Any, guess: Answer | None = _NO_ANSWER
    ) -> Answer:
        """List a pass. The rest of the recording holds if its answer has the keys of `guess`."""
        index, nodes = len(self.passes), self.tracer.nodes_of(arguments)
        answer = self._answers[index] if index < len(self._answers) else guess
        if answer is None:
            self.passes.append(Pass(method, nodes, None))
            raise _Unforeseeable
        answer = {key: self.tracer.input(tensor) for key, tensor in answer.items()}
        self.passes.append(Pass(method, nodes, self.tracer.nodes_of(answer)))
        return answer

    def _waiting(self, bundle: Bundle) -> list[int]:
        """The positions of the stages that the bundle's pieces have yet to go through."""
        return [at for at in bundle.stages if at in self._applied and at not in self._done[bundle]]

    def _jobs_for(
        self,
        bundles: Iterable[Bundle],
        returns: frozenset[Output],
        writes: frozenset[Output],
        *last: StageInputs,
    ) -> Jobs:
        waiting = {b: [*map(self._applied.__getitem__, self._waiting(b)), *last] for b in bundles}
        return [self._jobs.job(*each, returns, writes) for each in waiting.items()]

    def _advance(self, bundles: Sequence[Bundle], keeps_state: bool) -> None:
        """Replace these bundles' gradients by their updates after the waiting stages."""
        returns = UPDATE | STATE if keeps_state and not self._mode.perturbs else UPDATE
        if bundles:
            self._pass(Worker.advance, self._jobs_for(bundles, returns, NOTHING))
        for bundle in bundles:
            self._done[bundle].update(self._waiting(bundle))

    def _waits_for(self, bundle: Bundle, *ways: Way) -> bool:
        return any(bundle.stages[at].formula.way in ways for at in self._waiting(bundle))

    def scalars(self, stage: Stage, hook: str, values: Values) -> Values:
        formula = self._formulas[stage.position][0]
        graph = formula.scalar_hook(hook, values)
        if graph is None:
            found = self._pass(Worker.call_hook, stage.position, hook, values, guess=None)
        else:
            found = graph(*[values[name] for name in graph.inputs])
        if graph is None or why_not_elementwise(graph):
            self._by_leaf += [tensor for tensor in found.values() if tensor.ndim]
        return dict(found)

    def apply(self, inputs: StageInputs) -> None:
        if inputs.stage.members:
            self._applied[inputs.stage.position] = self._for_dense(inputs)
            self._for_rows += [] if self._given.is_dense is None else [self._for_sparse(inputs)]
        trial = self._layout.trial
        if inputs.stage.position == trial.position:
            self._advance([bundle for bundle in trial.bundles if self._waiting(bundle)], True)

    def measure(self, inputs: StageInputs) -> Sequence[Tensor]:
        position, dense = inputs.stage.position, self._for_dense(inputs)
        # The ranks of a pipeline must all make the same collectives.
        in_pipeline = self._layout.pipeline is not None and not inputs.stage.rule.sums_per_leaf
        sums = None if in_pipeline else self._known_norm(dense)
        if sums is None:
            sums = self._measure_dense(dense)
            if self._given.is_dense is not None:
                self._catch_up_rows()
                guess = dict(enumerate(sums))
                of_rows = self._pass(Worker.measure_rows, self._for_sparse(inputs), guess=guess)
                sums = [own + of_rows[i] for i, own in enumerate(sums)]
        if in_pipeline:
            shares = torch.stack(list(sums))
            sums = self._pass(Worker.add_over_pipeline, shares, guess={0: shares})[0].unbind()
        self._measured[position] = sums
        self._by_leaf += sums if inputs.stage.rule.sums_per_leaf else []
        return sums

    def _measure_dense(self, inputs: StageInputs) -> Sequence[Tensor]:
        layout, stage = self._layout, inputs.stage
        bundles, count = layout.bundles_at[stage.position], len(stage.rule.sums)
        once = {bundle for bundle in bundles if self._waits_for(bundle, Way.WHOLE)}
        # The pure update catches up on all leaves here, and random draws must come in its order.
        once |= {b for b in layout.bundles if layout.in_order and self._waits_for(b, Way.IN_ORDER)}
        self._advance(list(filter(once.__contains__, layout.bundles)) if once else [], True)
        jobs = self._jobs_for(bundles, SUMS, NOTHING, inputs)
        if layout.sharded:  # The graph must hold no collective.
            by_leaf = [len(layout.plan.frozen)] * stage.rule.sums_per_leaf
            shape = [count, *by_leaf] if by_leaf or count > 1 else []
            guess = {0: self._given.hypers.new_zeros(shape)}
            answer = self._pass(Worker.measure_on_ranks, jobs, stage.position, guess=guess)
            return as_rows(answer[0])
        guess = {i: bundle.no_partials(count) for i, bundle in enumerate(bundles)}
        partials = self._pass(Worker.measure, jobs, guess=guess)
        return as_rows(sums_of(layout, stage, list(partials.values())))

    def _known_norm(self, inputs: StageInputs) -> Sequence[Tensor] | None:
        """The sum of squares, if the stage before has measured it and only rescaled the update."""
        stage, previous = inputs.stage, next(reversed(self._applied.values()), None)
        if previous is None or previous.stage.position not in self._measured:
            return None
        before, bundles = previous.stage, self._layout.bundles_at[stage.position]
        if before.members != stage.members or not previous.on is previous.passes is inputs.on:
            return None
        first, second = (
            {b.stages[own.position].formula for b in bundles} for own in (before, stage)
        )
        names = {formula.factor for formula in first}
        name, (squares, *_) = names.pop(), self._measured[before.position]
        if names or name not in previous.values or stage.rule.sums_per_leaf or squares.ndim:
            return None
        factor = previous.values[name]
        if factor.ndim or not all(formula.measures_norm for formula in first | second):
            return None
        return [torch.where(factor == 0, 0.0, squares) * factor * factor]  # An overflow clips to 0.

    def call(self, inputs: StageInputs, tree_on: Tensor | None) -> Tensor | None:
        bundles, (stage, values, on, _) = self._layout.bundles, self._for_dense(inputs)
        self._advance([b for b in bundles if self._waits_for(b, Way.WHOLE, Way.IN_ORDER)], True)
        # Computing the new state again at the end is cheaper than keeping it until then.
        stateful = [b for b in bundles if any(b.stages[at].state for at in self._waiting(b))]
        if stateful and not self._mode.perturbs:
            self._pass(Worker.write_later, self._jobs_for(stateful, NOTHING, STATE))
        self._advance(bundles, False)
        self._measured.clear()
        arguments = stage.position, dict(values), on, tree_on
        answer = self._pass(Worker.call_plain, *arguments)
        self._by_leaf += answer.values()
        return answer.get("remaining")

    def _dense_only(self, flag: Tensor | None) -> Tensor | None:
        """Mask the sparse leaves out, since a small embedding may share a pack with dense leaves.

        Each mask is cached, because `JobMaker` compares flags with `is`.
        """
        is_dense = self._given.is_dense
        if is_dense is not None and flag not in self._masked:
            self._masked[flag] = is_dense if flag is None else flag & is_dense
        return self._masked.get(flag, flag)

    def _for_dense(self, inputs: StageInputs) -> StageInputs:
        return inputs._replace(
            on=self._dense_only(inputs.on), passes=self._dense_only(inputs.passes)
        )

    def _for_sparse(self, inputs: StageInputs) -> tuple[Any, ...]:
        """Each sparse leaf has a gradient, so nothing needs to be selected by that."""
        flags = [None if flag is self._given.has_grad else flag for flag in inputs[2:]]
        return inputs.stage.position, dict(inputs.values), *flags

    def _catch_up_rows(self) -> None:
        if self._for_rows:
            self._pass(Worker.apply_to_rows, self._for_rows)
            self._for_rows = []


def _apart_from(memory: set[Any], tensors: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    return {key: x.clone() if x.untyped_storage() in memory else x for key, x in tensors.items()}
