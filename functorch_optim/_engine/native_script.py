"""A whole script as one native call: the scalar work, and each pass over all leaves."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node, map_arg
from torch.profiler import record_function

from .._compat.torch_private import is_profiled
from .._native.program import Instruction, Program
from .._native.scalar_work import ScalarWork, copying
from .._native.values import Unsupported
from .._step.program import Outcome
from .._tracing.tracer import in_isolation
from .backends.native import GradientTable, NativeKernel
from .backends.sections import Path
from .bundles import Bundle
from .passes import Pass, Report
from .pieces import Piece
from .presence import Places
from .worker import Worker


class _Launch(NamedTuple):
    """A job, with the tensors that the scalar work fills for it and reads from it."""

    bundle: Bundle
    kernel: NativeKernel
    table: Tensor
    sums: list[Tensor]


class BoundScript(NamedTuple):
    """A script for one set of pieces, which is ready but for the gradients."""

    program: Program
    # The same instructions by pass, each with its label, so that a profiler can time them apart.
    passes: list[tuple[str, list[Instruction]]]
    gradients: Mapping[Bundle, GradientTable]
    # The program itself fetches the inputs that stay in their memory. These are the others.
    other_inputs: Sequence[int]
    writes_scalars: bool


class NativeScript:
    """Its scalar work has tensors of its own, into which each step's inputs are copied."""

    def __init__(
        self, inputs: list[Tensor], steps: list[Instruction | _Launch | str], report: Any
    ) -> None:
        """A text among the `steps` is the label of a pass, whose steps follow it."""
        self._inputs = inputs
        self._steps = steps
        self._report = report

    def bound(
        self,
        places: Places,
        grads: Mapping[Bundle, Sequence[Tensor]],
        lasting: Sequence[Tensor | None],
        scalars: Mapping[str, Tensor] | None,
    ) -> BoundScript | None:
        """It keeps no gradient. It is `None` if some piece is not what the code can take.

        Args:
            places: The pieces.
            grads: Their gradients at this step.
            lasting: Each input that is the same tensor at every step, and `None` for any other.
            scalars: The scalar state, if the program is to overwrite it.
        """
        pieces = {}
        present = {}
        for bundle, all_places in places.items():
            present[bundle] = [i for i, place in enumerate(all_places) if place is not None]
            pairs = zip(grads[bundle], filter(None, all_places), strict=True)
            pieces[bundle] = [Piece(grad, *place) for grad, place in pairs]
        gradients = {bundle: GradientTable(pieces[bundle]) for bundle in places}
        instructions: list[Instruction] = []
        starts: list[tuple[str, int]] = []
        for given, copy in zip(lasting, self._inputs, strict=True):
            if given is not None:
                instructions.append(copying(given, copy))
        for step in self._steps:
            if isinstance(step, str):
                starts.append((step, len(instructions) if starts else 0))
                continue
            if isinstance(step, Instruction):
                instructions.append(step)
                continue
            bundle, kernel, table, sums = step
            if not pieces[bundle]:
                instructions += [copying(vector.new_zeros(()), vector) for vector in sums]
                continue
            launch = kernel.instruction(
                table, pieces[bundle], gradients[bundle], sums, present[bundle]
            )
            if launch is None:
                return None
            instructions.append(launch)
        if scalars is not None:
            for key, new in self._report.outcome.scalars.items():
                instructions.append(copying(new, scalars[key]))
        other_inputs = [i for i, given in enumerate(lasting) if given is None]
        ends = [*[start for _, start in starts[1:]], len(instructions)]
        passes = [(label, instructions[a:b]) for (label, a), b in zip(starts, ends, strict=True)]
        return BoundScript(
            Program(instructions), passes, gradients, other_inputs, scalars is not None
        )

    def run(
        self, bound: BoundScript, inputs: Sequence[Tensor], grads: Mapping[Bundle, Sequence[Tensor]]
    ) -> Report:
        """The report has the scalar state that is yet to be written, until the next step."""
        for i in bound.other_inputs:
            self._inputs[i].copy_(inputs[i])
        in_use = [table.fill(grads[bundle]) for bundle, table in bound.gradients.items()]
        if is_profiled():
            for label, instructions in bound.passes:
                with record_function(label):
                    Program(instructions).run()
        else:
            bound.program.run()
        del in_use
        (scalars, opened, rates), hypers, upcoming = self._report
        hypers = inputs[0] if hypers is self._inputs[0] else hypers.clone()
        unwritten = {} if bound.writes_scalars else scalars
        outcome = Outcome(unwritten, opened and _copies(opened), rates and _copies(rates))
        return Report(outcome, hypers, upcoming and _copies(upcoming))


def _copies(tensors: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    return {key: tensor.clone() for key, tensor in tensors.items()}


def native_script(
    inputs: Sequence[Node],
    constants: Mapping[Node, Tensor],
    passes: Sequence[Pass],
    operations: Sequence[Sequence[Node]],
    report: Any,
) -> NativeScript | None:
    """`operations` has the scalar work before each pass, and that after the last."""
    if any(made.method not in (Worker.measure, Worker.finish) for made in passes):
        return None
    work = ScalarWork(constants)
    steps: list[Instruction | _Launch | str] = []
    try:
        with in_isolation():
            tensors = list(map(work.add_input, inputs))
            for made, before in zip(passes, operations[:-1], strict=True):
                steps.append(made.label)
                steps += work.instructions_for(before)
                steps += _launches(made, work)
            steps += work.instructions_for(operations[-1])
    except Unsupported:
        return None
    return NativeScript(tensors, steps, map_arg(report, work.tensors.__getitem__))


def _launches(made: Pass, work: ScalarWork) -> list[_Launch]:
    assert made.answer is not None
    launches = []
    for i, (job, table) in enumerate(made.arguments[0]):
        kernel = job.kernel(Path.NATIVE)
        if not isinstance(kernel, NativeKernel) or not work.tensors[table].is_contiguous():
            raise Unsupported("a kernel")
        sums: list[Tensor] = []
        for k, count in enumerate(job.spec.sum_counts):
            sums += work.add_input(made.answer[i, k]).view(count, -1).unbind()
        launches.append(_Launch(job.bundle, kernel, work.tensors[table], sums))
    return launches
