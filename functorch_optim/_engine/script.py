"""A script: the list of a step's passes, each with the scalar work that comes before it.

It is recorded once, and then serves every step of that form.
"""

import functools
from collections.abc import Sequence

from torch import Tensor
from torch.fx import Node, map_arg
from torch.profiler import record_function

from .._compat.torch_private import is_profiled
from .._step.program import Outcome
from .._tracing.tracer import ancestors, descendants, nodes_in
from .native_script import NativeScript, native_script
from .passes import Answer, Report
from .recording import Recording
from .scalar_code import ScalarCode
from .worker import Worker


class Script:
    """The passes of a recording, from the first one that the step has not yet made."""

    def __init__(self, recording: Recording, start: int) -> None:
        self._inputs = recording.inputs
        self._constants = recording.tracer.constants
        self._passes = recording.passes
        self._report = report = recording.report
        self._start = start
        self._on_cpu = recording.on_cpu
        self._fixed = {*self._constants, *nodes_in(recording.has_grad)}
        self._wanted = [nodes_in(each.arguments) for each in self._passes[start:]]
        # What the report needs is worked out before anything is written, as far as it can be.
        late = descendants(recording.tracer.graph, nodes_in(self._passes[-1].answer))
        self._wanted[-1] += [node for node in nodes_in(report) if node not in late]
        self._wanted.append([node for node in nodes_in(report) if node in late])
        self._operations: list[list[Node]] = []  # Before each pass, and after the last.
        known: set[Node] = set()
        for nodes in self._wanted:
            self._operations.append(ancestors(nodes, known))
            known.update(self._operations[-1])

    @functools.cached_property
    def native(self) -> NativeScript | None:
        """The whole step as one native call, if it can be that."""
        if self._start or self._report is None:
            return None
        return native_script(
            self._inputs, self._constants, self._passes, self._operations, self._report
        )

    @functools.cached_property
    def _codes(self) -> list[ScalarCode]:
        codes: list[ScalarCode] = []
        later: set[Node] = set()
        for operations, wanted in zip(self._operations[::-1], self._wanted[::-1], strict=True):
            later.update(wanted)
            codes.insert(0, ScalarCode(operations, later, self._fixed, self._on_cpu))
            later.update(codes[0].inputs)
        return codes

    def run(self, inputs: Sequence[Tensor], worker: Worker, answers: list[Answer]) -> Report | None:
        """Make the passes, and add their answers to `answers`.

        It returns `None` after a pass that did what the recording had not foreseen. The step must
        then go on with another script.
        """
        values = dict(zip(self._inputs, inputs, strict=True))
        values.update(self._constants)
        worker.values.append(values)
        for made, answer in zip(self._passes, answers, strict=False):
            values.update({node: answer[key] for key, node in (made.answer or {}).items()})

        def compute(code: ScalarCode) -> None:
            if code.outputs:
                outputs = code.run(list(map(values.__getitem__, code.inputs)), worker.fastest)
                values.update(zip(code.outputs, outputs, strict=True))

        for made, code in zip(self._passes[len(answers) :], self._codes[:-1], strict=True):
            compute(code)
            arguments = map_arg(made.arguments, values.__getitem__)
            if is_profiled():
                with record_function(made.label):
                    answer = made.method(worker, *arguments) or {}
            else:
                answer = made.method(worker, *arguments) or {}
            answers.append(answer)
            if made.answer is None or made.answer.keys() != answer.keys():
                return None
            values.update({node: answer[key] for key, node in made.answer.items()})
        compute(self._codes[-1])
        outcome, hypers, upcoming = self._report
        parts = [{key: values[node] for key, node in part.items()} for part in (*outcome, upcoming)]
        return Report(Outcome(*parts[:-1]), values[hypers], parts[-1])
