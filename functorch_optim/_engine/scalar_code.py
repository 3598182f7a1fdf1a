"""The scalar work before a pass, in torch's operations or compiled for a GPU."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from .._tracing.overhead import with_torch_functions
from .._tracing.tracer import as_function, subgraph
from .backends.sections import Path
from .compiler import Compiled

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


def _shared_code(inputs: list[Node], operations: list[Node], outputs: list[Node]) -> _Shared:
    names = {node: f"#{i}" for i, node in enumerate([*inputs, *operations])}
    calls = [(str(node.target), node.args, node.kwargs) for node in operations]
    text = str(map_arg((len(inputs), calls, outputs), names.__getitem__))
    if text not in _shared:
        if len(_shared) >= _MOST_SHARED:
            del _shared[next(iter(_shared))]
        _shared[text] = _Shared(subgraph(inputs, operations, outputs))
    return _shared[text]


class ScalarCode:
    """The operations of the graph that a pass needs, and no earlier pass did."""

    def __init__(
        self, operations: list[Node], later: set[Node], fixed: set[Node], on_cpu: bool
    ) -> None:
        """`later` are the nodes that anything later reads. The `fixed` ones are never written."""
        made = set(operations)
        read = [x for node in operations for x in node.all_input_nodes if x not in made]
        self.inputs = list(dict.fromkeys(read))
        self.outputs = [node for node in operations if node in later]
        self._code = _shared_code(self.inputs, operations, self.outputs)
        self._on_cpu = on_cpu
        self._is_fixed = fixed.issuperset(self.inputs)
        self._forms = ""
        self._last: tuple[list[int], Sequence[Tensor], list[Tensor]] | None = None

    def run(self, inputs: list[Tensor], path: Path) -> Any:
        code = self._code
        if self._is_fixed:  # So a norm's table costs nothing while the same gradients are present.
            if self._last is None or self._last[0] != list(map(id, inputs)):
                self._last = list(map(id, inputs)), code.function(*inputs), inputs
            return self._last[1]
        # On a CPU, compiling these would cost seconds and save microseconds.
        if path is not Path.COMPILED or self._on_cpu or code.operations < COMPILED_FROM:
            return code.function(*inputs)
        if not self._forms:  # The inputs have the same forms at each step.
            self._forms = str([(x.shape, x.stride(), x.dtype, x.device) for x in inputs])
        return code.compiled.code_for(self._forms, inputs)(*inputs)
