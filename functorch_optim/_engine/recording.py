"""Running the program of a step once without touching a leaf, to list its passes.

The scalar work goes into one FX graph. Whatever a pass finds is a further input of that graph.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._plan.stage import Stage
from .._plan.table import Values
from .._rule.roles import Gate
from .._step.program import Inputs, Outcome, StageInputs, run
from .._tracing.formula import Formula, Way
from .._tracing.graph_analysis import why_not_elementwise
from .._tracing.overhead import WITHOUT_NUMBERS
from .._tracing.tracer import Tracer, descendants, in_isolation
from .bundles import Bundle
from .hypers import HyperVector
from .jobs import JobMaker, Jobs, Mode, Waiting, as_rows, sums_of
from .known_norm import KnownNorm, formulas_of, measures_norm, place_of_norm
from .layout import Layout
from .passes import Answer, Pass, Report, StepInputs
from .pieces import NOTHING, PARAM, SCRATCH, STATE, SUMS, UPDATE, Output
from .worker import Worker

_NO_ANSWER: Answer = {}
# What a profiler calls the passes that run jobs.
_JOB_PASSES: dict[Callable[..., Any], str] = {
    Worker.measure: "measure",
    Worker.measure_on_ranks: "measure",
    Worker.advance: "advance",
    Worker.write_later: "finish",
    Worker.finish: "finish",
}
# What it calls the others.
_OTHER_PASSES: dict[Callable[..., Any], str] = {
    Worker.call_hook: "python",
    Worker.call_plain: "python",
    Worker.add_over_pipeline: "pipeline",
    Worker.measure_rows: "sparse",
    Worker.apply_to_rows: "sparse",
}


class _Watching(NamedTuple):
    """A stage whose sums no update depends on. The pass that writes takes them along the way."""

    inputs: StageInputs
    partials: Mapping[Bundle, Tensor]  # These are inputs of the graph, which that pass fills.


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
        self._layout = layout
        self._formulas = formulas
        self._mode = mode
        self._answers = answers
        self.tracer = Tracer({} if layout.compiled else WITHOUT_NUMBERS)
        self.passes = list[Pass]()
        self.on_cpu = all(bundle.signature.on_cpu for bundle in layout.bundles)
        self._stages = layout.plan.first_pass if mode.perturbs else layout.plan.main_pass
        self.report: Any = None  # With nodes for tensors, if the recording reaches the end.
        self._applied: dict[int, StageInputs] = {}  # By position.
        self._done: dict[Bundle, set[int]] = {bundle: set() for bundle in layout.bundles}
        self._for_rows: list[tuple[Any, ...]] = []  # The stages that sparse leaves have not taken.
        self._known_norm: KnownNorm | None = None
        self._watching: dict[int, _Watching] = {}  # By position.
        # These may differ between leaves that have equal hyperparameters.
        self._by_leaf: list[Tensor] = []
        self._masked: dict[Tensor | None, Tensor] = {}
        with in_isolation(), self.tracer:
            self._given = given = given.mapped(self.tracer.input)
            self.inputs = self.tracer.nodes_of(given.flat())
            self.has_grad = self.tracer.nodes_of(given.has_grad)
            self._by_leaf += [tensor for tensor in given.flat()[1:] if tensor.ndim]
            self._jobs = JobMaker(layout, mode, self._dense_only(given.has_grad), self.tracer)
            with contextlib.suppress(_Unforeseeable):
                self.report = self.tracer.nodes_of(self._run(hypers, rate_metrics))
        varying = descendants(self.tracer.graph, self.tracer.nodes_of(self._by_leaf))
        for job, columns in self._jobs.columns.items():
            signature = job.bundle.signature
            has_equal_hypers = not (signature.goes_by_shape or signature.is_all_native)
            pairs = zip(columns, self.tracer.nodes_of(columns), strict=True)
            shared = [not x.ndim or (has_equal_hypers and node not in varying) for x, node in pairs]
            job.shared = tuple(shared)

    def _run(self, hypers: HyperVector, rate_metrics: bool) -> Report:
        """Without `rate_metrics`, param groups show the rates, and need the upcoming ones."""
        layout = self._layout
        plan = self._layout.plan
        given = self._given
        vector = hypers.completed(given.hypers, given.scalars)
        perturbs = self._mode.perturbs
        inputs = Inputs(
            hypers.split(vector),
            given.scalars,
            given.has_grad,
            given.was_open,
            plan.leaf_streams(),
            only=given.only,
            loss=given.loss,
        )
        scalars, opened, rates = run(plan, self._stages, inputs, self, rate_metrics)
        self._catch_up_rows()
        counts = [scalars[key] for key, _ in layout.fused_counts if self._mode.torch_fused]
        self._finish(vector, counts)
        if perturbs:
            return Report(Outcome({}, opened, {}), vector, {})
        upcoming = {} if rate_metrics else hypers.upcoming({**given.scalars, **scalars})
        # A hook may hand back its old scalar state, which the engine is about to overwrite.
        old = set(map(Tensor.untyped_storage, given.scalars.values()))
        scalars = _apart_from(old, scalars)
        rates = _apart_from(old, rates)
        return Report(Outcome(scalars, {}, rates), vector, upcoming)

    def _pass(
        self, method: Callable[..., Any], *arguments: Any, guess: Answer | None = _NO_ANSWER
    ) -> Answer:
        """List a pass. The rest of the recording holds if its answer has the keys of `guess`."""
        index = len(self.passes)
        nodes = self.tracer.nodes_of(arguments)
        label = self._label(method, arguments[0])
        answer = self._answers[index] if index < len(self._answers) else guess
        if answer is None:
            self.passes.append(Pass(method, nodes, None, label))
            raise _Unforeseeable
        answer = {key: self.tracer.input(tensor) for key, tensor in answer.items()}
        self.passes.append(Pass(method, nodes, self.tracer.nodes_of(answer), label))
        return answer

    def _finish(self, hypers: Tensor, counts: Sequence[Tensor]) -> None:
        perturbs = self._mode.perturbs
        writes = PARAM | (SCRATCH if perturbs else STATE)
        jobs = []
        answer: dict[tuple[int, int], Tensor] = {}
        for i, bundle in enumerate(self._layout.perturbed() if perturbs else self._layout.bundles):
            waiting = []
            watchers = itertools.count()
            for position in self._waiting(bundle):
                if position in self._watching:
                    inputs, partials = self._watching[position]
                    waiting.append(Waiting(inputs, measures=True))
                    answer[i, next(watchers)] = partials[bundle]
                waiting.append(Waiting(self._applied[position]))
            jobs.append(self._jobs.job(bundle, waiting, NOTHING, writes))
        is_closed = [self._jobs.is_closed.get(job) for job, _ in jobs]
        arguments = self.tracer.nodes_of((jobs, hypers, counts, is_closed))
        label = self._label(Worker.finish, jobs)
        self.passes.append(Pass(Worker.finish, arguments, self.tracer.nodes_of(answer), label))

    def _label(self, method: Callable[..., Any], subject: Any) -> str:
        """`subject` is the pass's first argument, which is most often its jobs or its stage."""
        if method in _JOB_PASSES:
            titles = dict.fromkeys(title for job, _ in subject for title in job.titles)
            return f"functorch_optim.{_JOB_PASSES[method]}: {', '.join(titles)}"
        label = f"functorch_optim.{_OTHER_PASSES[method]}"
        if isinstance(subject, int):
            return f"{label}: {self._layout.plan.stages[subject].title}"
        return label

    def _waiting(self, bundle: Bundle) -> list[int]:
        """The positions of the stages that the bundle's pieces have yet to go through."""
        return [at for at in bundle.stages if at in self._applied and at not in self._done[bundle]]

    def _jobs_for(
        self,
        bundles: Iterable[Bundle],
        returns: frozenset[Output],
        writes: frozenset[Output],
        *measuring: StageInputs,
    ) -> Jobs:
        jobs = []
        for bundle in bundles:
            waiting = [Waiting(self._applied[position]) for position in self._waiting(bundle)]
            waiting += [Waiting(inputs, measures=True) for inputs in measuring]
            jobs.append(self._jobs.job(bundle, waiting, returns, writes))
        return jobs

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
            if self._given.is_dense is not None:
                self._for_rows.append(self._for_sparse(inputs))
        if self._known_norm is not None and not self._known_norm.survives(inputs):
            self._known_norm = None
        trial = self._layout.trial
        if inputs.stage.position == trial.position:
            self._advance([bundle for bundle in trial.bundles if self._waiting(bundle)], True)

    def measure(self, inputs: StageInputs) -> Sequence[Tensor]:
        rule = inputs.stage.rule
        # The ranks of a pipeline must all make the same collectives.
        if self._layout.pipeline is not None and not rule.sums_per_leaf:
            shares = torch.stack(list(self._measured(inputs)))
            self._known_norm = None
            return self._pass(Worker.add_over_pipeline, shares, guess={0: shares})[0].unbind()
        squares = None if self._known_norm is None else self._known_norm.squares_for(inputs)
        if squares is not None:
            sums: Sequence[Tensor] = [squares]
        elif self._only_watches(inputs.stage):
            sums = self._measured_at_the_end(inputs)
        else:
            sums = self._measured(inputs)
        if rule.sums_per_leaf:
            self._by_leaf += sums
        return sums

    def _measured(self, inputs: StageInputs) -> Sequence[Tensor]:
        layout = self._layout
        stage = inputs.stage
        self._advance_what_runs_once(layout.bundles_at[stage.position])
        partials = None
        if layout.sharded:
            sums = self._measured_on_ranks(inputs)
        else:
            partials = self._partial_sums(inputs)
            sums = as_rows(sums_of(layout, stage, partials))
        if self._given.is_dense is not None:
            self._catch_up_rows()
            guess = dict(enumerate(sums))
            of_rows = self._pass(Worker.measure_rows, self._for_sparse(inputs), guess=guess)
            sums = [of_dense + of_rows[i] for i, of_dense in enumerate(sums)]
            partials = None
        place = place_of_norm(layout, stage)
        if place is not None:
            if partials is not None and len(sums) > 1:
                partials = [flat.view(len(sums), -1)[place] for flat in partials]
            self._known_norm = KnownNorm(layout, self.tracer, inputs, sums[place], partials)
        return sums

    def _advance_what_runs_once(self, measured: Sequence[Bundle]) -> None:
        layout = self._layout
        once = {bundle for bundle in measured if self._waits_for(bundle, Way.WHOLE)}
        if layout.in_order:
            # The pure update catches up on all leaves here, and draws must come in its order.
            once |= {bundle for bundle in layout.bundles if self._waits_for(bundle, Way.IN_ORDER)}
        if once:
            self._advance([bundle for bundle in layout.bundles if bundle in once], True)

    def _measured_on_ranks(self, inputs: StageInputs) -> Sequence[Tensor]:
        """The pass adds up by itself, because the graph must hold no collective."""
        stage = inputs.stage
        bundles = self._layout.bundles_at[stage.position]
        jobs = self._jobs_for(bundles, SUMS, NOTHING, self._for_dense(inputs))
        count = len(stage.rule.sums)
        by_leaf = [len(self._layout.plan.frozen)] if stage.rule.sums_per_leaf else []
        shape = [count, *by_leaf] if by_leaf or count > 1 else []
        guess = {0: self._given.hypers.new_zeros(shape)}
        return as_rows(self._pass(Worker.measure_on_ranks, jobs, stage.position, guess=guess)[0])

    def _partial_sums(self, inputs: StageInputs) -> list[Tensor]:
        """The partial sums of each bundle, in a pass that also takes the next stage's norm."""
        layout = self._layout
        bundles = layout.bundles_at[inputs.stage.position]
        measuring = [self._for_dense(inputs)]
        following = self._norm_after(inputs.stage)
        if following is not None:
            measuring.append(inputs._replace(stage=following, values={}))
        guess = {}
        for i, bundle in enumerate(bundles):
            for k, entry in enumerate(measuring):
                guess[i, k] = bundle.no_partials(len(entry.stage.rule.sums))
        jobs = self._jobs_for(bundles, SUMS, NOTHING, *measuring)
        answer = self._pass(Worker.measure, jobs, guess=guess)
        if following is not None:
            ahead = [answer[i, 1] for i in range(len(bundles))]
            (squares,) = as_rows(sums_of(layout, following, ahead))
            self._known_norm = KnownNorm(layout, self.tracer, measuring[1], squares, ahead)
        return [answer[i, 0] for i in range(len(bundles))]

    def _norm_after(self, stage: Stage) -> Stage | None:
        """The next stage, if that measures the norm of the very updates that this one gets."""
        layout = self._layout
        if self._given.is_dense is not None or place_of_norm(layout, stage) is not None:
            return None
        later = [x for x in self._stages if x.position > stage.position]
        following = next((x for x in later if x.position not in layout.plan.idle), None)
        if following is None or following.plain is not None or following.members != stage.members:
            return None
        changes_nothing = all(formula.changes_nothing for formula in formulas_of(layout, stage))
        if not changes_nothing or following.position in layout.plan.drawing:
            return None
        return following if measures_norm(layout, following) else None

    def _only_watches(self, stage: Stage) -> bool:
        """Whether the stage's sums reach only its scalar state, and can wait for the last pass."""
        layout = self._layout
        is_alone = not layout.sharded and self._given.is_dense is None
        ends_in_one_pass = layout.is_elementwise and not (layout.plan.plain or self._mode.perturbs)
        if not (is_alone and ends_in_one_pass):
            return False
        if isinstance(stage.rule, Gate) or not stage.rule.needs_grad or stage.has_rate:
            return False
        if self._formulas[stage.position][0].why_scalars_need_python():
            return False
        if any(bundle in self._mode.torch_fused for bundle in layout.bundles_at[stage.position]):
            return False
        return all(formula.updates_without_scalars for formula in formulas_of(layout, stage))

    def _measured_at_the_end(self, inputs: StageInputs) -> Sequence[Tensor]:
        stage = inputs.stage
        partials = {}
        for bundle in self._layout.bundles_at[stage.position]:
            partials[bundle] = self.tracer.input(bundle.no_partials(len(stage.rule.sums)))
        self._watching[stage.position] = _Watching(
            inputs._replace(values=dict(inputs.values)), partials
        )
        return as_rows(sums_of(self._layout, stage, list(partials.values())))

    def call(self, inputs: StageInputs, tree_on: Tensor | None) -> Tensor | None:
        bundles = self._layout.bundles
        stage, values, on, _ = self._for_dense(inputs)
        self._advance([b for b in bundles if self._waits_for(b, Way.WHOLE, Way.IN_ORDER)], True)
        # Computing the new state again at the end is cheaper than keeping it until then.
        stateful = [b for b in bundles if any(b.stages[at].state for at in self._waiting(b))]
        if stateful and not self._mode.perturbs:
            self._pass(Worker.write_later, self._jobs_for(stateful, NOTHING, STATE))
        self._advance(bundles, False)
        self._known_norm = None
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
