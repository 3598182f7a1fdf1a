"""A script: the list of a step's passes, each with the scalar work that comes before it.

It is recorded once, and then serves every step of that form.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from .._step.program import Outcome
from .._tracing.overhead import with_torch_functions
from .._tracing.tracer import ancestors, as_function, nodes_in, subgraph
from .backends.sections import Path
from .bundles import Bundle
from .compiler import Compiled
from .layout import Layout
from .presence import Place, Places
from .recording import Answer, Recording, Report
from .worker import Worker

_MOST_SHARED = 1024
COMPILED_FROM = 5  # Fewer scalar operations than this cost less than a call of compiled code.


class _Shared:
    """The code for one list of scalar operations, which all scripts that have this list share."""

    def __init__(self, graph: Graph) -> None:
        work = [node for node in graph.nodes if not getattr(node.target, "is_view", True)]
        self.operations = len(work)
        self.function = as_function(with_torch_functions(graph))
        self.compiled = Compiled(self.function)


_shared: dict[str, _Shared] = {}


class _ScalarWork:
    """The operations of the graph that a pass needs, and no earlier pass did."""

    def __init__(
        self, operations: list[Node], later: set[Node], fixed: set[Node], on_cpu: bool
    ) -> None:
        """`later` are the nodes that anything later reads. The `fixed` ones are never written."""
        self._on_cpu, made = on_cpu, set(operations)
        read = [n for node in operations for n in node.all_input_nodes if n not in made]
        self.inputs, self.outputs = list(dict.fromkeys(read)), [n for n in operations if n in later]
        names = {node: f"#{i}" for i, node in enumerate([*self.inputs, *operations])}
        calls = [(str(node.target), node.args, node.kwargs) for node in operations]
        text = str(map_arg((len(self.inputs), calls, self.outputs), names.__getitem__))
        if text not in _shared:
            if len(_shared) >= _MOST_SHARED:
                del _shared[next(iter(_shared))]
            _shared[text] = _Shared(subgraph(self.inputs, operations, self.outputs))
        self._code, self._is_fixed, self._forms = _shared[text], fixed.issuperset(self.inputs), ""
        self._last: tuple[list[int], Sequence[Tensor], list[Tensor]] | None = None

    def run(self, inputs: list[Tensor], path: Path) -> Any:
        code = self._code
        if path is Path.ONE_GRAPH:
            return code.function(*inputs)
        if self._is_fixed:  # So a norm's table costs nothing while the same gradients are present.
            if self._last is None or self._last[0] != list(map(id, inputs)):
                self._last = list(map(id, inputs)), code.function(*inputs), inputs
            return self._last[1]
        # On a CPU, compiling these would cost seconds and save microseconds.
        if path is not Path.COMPILED or self._on_cpu or code.operations < COMPILED_FROM:
            return code.function(*inputs)
        # The inputs have the same forms at each step.
        self._forms = self._forms or str([(x.shape, x.stride(), x.dtype, x.device) for x in inputs])
        return code.compiled.code_for(self._forms, inputs)(*inputs)


class Script:
    """The passes of a recording, from the first one that the step has not yet made."""

    def __init__(self, recording: Recording, start: int) -> None:
        self._inputs, self._constants = recording.inputs, recording.tracer.constants
        self._passes, report = recording.passes, recording.report
        self._report_keys = [] if report is None else [*report.outcome, report.upcoming]
        self._reported = [] if report is None else [report.hypers, *nodes_in(self._report_keys)]
        wanted = [nodes_in(each.arguments) for each in self._passes[start:]]
        wanted[-1] += self._reported
        operations, known = list[list[Node]](), set[Node]()
        for nodes in wanted:
            operations.append(ancestors(nodes, known))
            known.update(operations[-1])
        fixed, later = {*self._constants, *nodes_in(recording.has_grad)}, set[Node]()
        self._work: list[_ScalarWork] = []
        for own, nodes in zip(operations[::-1], wanted[::-1], strict=True):
            later.update(nodes)
            self._work.insert(0, _ScalarWork(own, later, fixed, recording.on_cpu))
            later.update(self._work[0].inputs)
        self.is_whole_step = start == 0 and report is not None
        self._one_graph: Compiled | None = None

    def run(
        self, inputs: Sequence[Tensor], worker: Worker, answers: list[Answer], constants: Any = None
    ) -> Report | None:
        """Make the passes, and add their answers to `answers`.

        It returns `None` after a pass that did what the recording had not foreseen. The step must
        then go on with another script.
        """
        values = dict(zip(self._inputs, inputs, strict=True))
        values.update(constants or self._constants)
        worker.values.append(values)
        for made, answer in zip(self._passes, answers, strict=False):
            values.update({node: answer[key] for key, node in (made.answer or {}).items()})
        for (method, arguments, expected), work in zip(
            self._passes[len(answers) :], self._work, strict=True
        ):
            if work.outputs:
                outputs = work.run(list(map(values.__getitem__, work.inputs)), worker.fastest)
                values.update(zip(work.outputs, outputs, strict=True))
            answer = method(worker, *map_arg(arguments, values.__getitem__)) or {}
            answers.append(answer)
            if expected is None or expected.keys() != answer.keys():
                return None
            values.update(zip(expected.values(), answer.values(), strict=True))
        return self._report_of(list(map(values.__getitem__, self._reported)))

    def run_as_one_graph(
        self,
        layout: Layout,
        inputs: Sequence[Tensor],
        places: Places,
        grads: Mapping[Bundle, Sequence[Tensor]],
        prepared: dict[Hashable, Any],
    ) -> Report:
        """All passes with their scalar work, as one compiled call. No piece may be missing."""
        changing = [*inputs, *itertools.chain(*grads.values())]
        key = self, torch.get_num_threads()
        if key not in prepared:
            held = [x for own in places.values() for x in _operands_of(own)]
            fixed, signature = [*self._constants.values(), *held], list[Any]()
            for bundle in [bundle for bundle in places if not bundle.packed]:
                operands = *grads[bundle], *_operands_of(places[bundle])
                signature += [(x.dtype, x.stride()) for x in operands]
            if self._one_graph is None:
                step, has_python = self._whole_step(layout, places), not layout.is_elementwise
                # Without the option, Inductor's Python would make a view for each table's columns.
                self._one_graph = Compiled(step, has_python, force_pointwise_cat=True)
            prepared[key] = self._one_graph.code_for(tuple(signature), changing + fixed), fixed
        function, fixed = prepared[key]
        return self._report_of(function(*changing, *fixed))

    def _report_of(self, results: Sequence[Tensor]) -> Report:
        """The report from the values of `_reported`."""
        rest = iter(results[1:])
        *outcome, upcoming = [dict(zip(keys, rest, strict=False)) for keys in self._report_keys]
        return Report(Outcome(*outcome), results[0], upcoming)

    def _whole_step(self, layout: Layout, like: Places) -> Callable[..., list[Tensor]]:
        """The function that `run_as_one_graph` compiles. It keeps no tensor of this step."""
        forms = {
            bundle: [(tuple(state), *rest) for _, state, *rest in filter(None, places)]
            for bundle, places in like.items()
        }

        def whole_step(*operands: Tensor) -> list[Tensor]:
            rest = iter(operands)

            def take(count: int) -> list[Tensor]:
                return [next(rest) for _ in range(count)]

            def named(keys: Collection[Any]) -> dict[Any, Tensor]:
                return dict(zip(keys, take(len(keys)), strict=True))

            inputs = take(len(self._inputs))
            grads = {bundle: take(len(own)) for bundle, own in forms.items()}
            constants = named(self._constants)
            places = {
                bundle: [(next(rest), named(keys), *others) for keys, *others in own]
                for bundle, own in forms.items()
            }
            worker = Worker(layout, Path.ONE_GRAPH, places, grads)
            self.run(inputs, worker, [], constants)
            return [worker.values[0][node].clone() for node in self._reported]  # Some are operands.

        return whole_step


def _operands_of(places: Sequence[Place | None]) -> list[Tensor]:
    return [x for param, state, *_ in filter(None, places) for x in (param, *state.values())]
