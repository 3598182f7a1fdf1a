"""Tracing a function of tensors into an FX graph, and turning a graph back into a function.

`make_fx` gives the same graphs, but takes ten times as long for each operation. Every optimizer
traces its scalar work at its first step, where that would show.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from .._compat.autocast import without_autocast
from .._compat.torch_private import (
    TorchDispatchMode,
    outside_transforms,
    version,
    writes_to_an_operand,
)
from .draws import WithoutDraws

aten: Any = torch.ops.aten
READS_VALUES = "reads a tensor's values"
DRAWS = "draws random numbers"
# What Python may ask of a tensor, so that the graph holds for all tensors of that dtype and device.
_OF_THE_TYPE = {
    *("dtype", "device", "is_cpu", "is_cuda", "is_mps", "requires_grad"),
    *("is_floating_point", "is_complex", "element_size", "result_type"),
}
# With these, the graph holds for all tensors of that shape.
_OF_THE_SHAPE = {"shape", "size", "ndim", "dim", "numel", "len"}


class Untraceable(BaseException):
    """Stops a trace, and says why. A hook's own `except Exception` cannot swallow it."""


def _call_node(graph: Graph, target: Any, args: Any, kwargs: Any) -> Node:
    """`graph.call_function`, which would spend half of its time on checking the arguments."""
    node = graph.create_node("call_function", target, name=f"v{len(graph.nodes)}")
    node.args = args
    if kwargs:
        node.kwargs = kwargs
    return node


class Tracer(TorchDispatchMode):
    """Adds each operation that runs inside it to a graph, with its result as `node.meta["val"]`.

    A tensor that is neither an input nor a result becomes a placeholder too, among the `constants`.
    """

    def __init__(self, decompositions: Mapping[Any, Callable[..., Any]] | None = None) -> None:
        """A decomposition spells an operation as others, or returns `NotImplemented`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self._decompositions = Graph(), decompositions or {}
        self.names: dict[Node, str] = {}
        self.constants: dict[Node, Tensor] = {}
        self._nodes: dict[Tensor, Node] = {}

    def _add(self, node: Node, value: Any) -> Node:
        node.meta["val"] = value
        if isinstance(value, Tensor):
            self._nodes[value] = node
        elif isinstance(value, list | tuple):
            for i, item in enumerate(value):
                self._add(_call_node(self.graph, operator.getitem, (node, i), {}), item)
        return node

    def _placeholder(self, tensor: Tensor) -> Node:
        return self._add(self.graph.placeholder(f"x{len(self.graph.nodes)}"), tensor)

    def input(self, tensor: Tensor, name: str = "") -> Tensor:
        """Return a new alias of the tensor, which stands for an input of the graph."""
        with outside_transforms():
            alias = tensor.detach()
        self.names[self._placeholder(alias)] = name
        return alias

    def nodes_of(self, values: Any) -> Any:
        """The same nested tuples, lists and dicts, with a node in the place of each tensor."""

        def node_of(value: Any) -> Any:
            if isinstance(value, Tensor) and value not in self._nodes:
                self.constants[self._placeholder(value)] = value
            return self._nodes[value] if isinstance(value, Tensor) else value

        return map_aggregate(values, node_of)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._decompositions:
            with self:
                result = self._decompositions[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func is aten.lift_fresh.default:  # The function may go on to overwrite its literal.
            func = aten.clone.default
        result = func(*args, **kwargs)
        if func in (aten.detach.default, aten.alias.default):
            self._nodes[result] = self.nodes_of(args[0])
        else:
            self._add(_call_node(self.graph, func, *self.nodes_of((args, kwargs))), result)
        return result


@contextlib.contextmanager
def in_isolation() -> Iterator[None]:
    """Hide a trace from the caller's transforms, dispatch modes and autograd settings."""
    with outside_transforms(), torch.inference_mode(False), torch.no_grad():
        yield


def nodes_in(values: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(values, lambda node: found.append(node))
    return found


def ancestors(nodes: Iterable[Node], known: Collection[Node] = ()) -> list[Node]:
    """The operations that compute these nodes from placeholders and `known` nodes, in order."""
    found, pending = set(), list(nodes)
    while pending:
        node = pending.pop()
        if node.op != "placeholder" and node not in found and node not in known:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def descendants(
    graph: Graph, sources: Iterable[Node], stops: Callable[[Node], bool] = lambda node: False
) -> set[Node]:
    """The sources, and all that is computed from them without passing a node that `stops`."""
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes) and not stops(node):
            found.add(node)
    return found


def subgraph(inputs: Iterable[Node], operations: Iterable[Node], outputs: Any) -> Graph:
    """A copy of some operations of a graph, as a graph of their own."""
    graph, copies = Graph(), dict[Node, Node]()
    for i, node in enumerate(inputs):
        copies[node] = graph.placeholder(f"x{i}")
        copies[node].meta = dict(node.meta)
    for node in operations:
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = _call_node(graph, node.target, args, kwargs)
        copies[node].meta = dict(node.meta)
    graph.output(map_arg(outputs, copies.__getitem__))
    return graph


def as_function(graph: Graph) -> Callable[..., Any]:
    """FX's Python code for the graph. A `GraphModule` would cost twice as much to make."""
    code, returned = graph.python_code("self"), type(graph.output_node().args[0])
    # If the graph returns a named tuple, torch 2.11 leaves its class out of the globals.
    code.globals.setdefault(returned.__name__, returned)
    exec(code.src, code.globals)
    return functools.partial(code.globals["forward"], None)


class Traced:
    """The graph of a pure function. It has no operation in place, and no needless copy."""

    def __init__(self, tracer: Tracer, outputs: Any, questions: list[str]) -> None:
        for node in list(tracer.graph.nodes):
            if node.target is aten.clone.default and not node.kwargs:
                outputs = map_arg(outputs, lambda n: node.args[0] if n is node else n)  # noqa: B023
                node.replace_all_uses_with(node.args[0])
        checks = [node for node in tracer.graph.nodes if not _has_tensors(node.meta["val"])]
        operations = ancestors([*nodes_in(outputs), *checks])
        used = {*nodes_in(outputs), *[n for node in operations for n in node.all_input_nodes]}
        inputs = [node for node in tracer.names if node in used]
        constants = [node for node in tracer.constants if node in used]
        self.graph = subgraph([*inputs, *constants], operations, outputs)
        *nodes, last = self.graph.nodes
        self.inputs = {tracer.names[old]: new for old, new in zip(inputs, nodes, strict=False)}
        self.constants = [tracer.constants[node] for node in constants]
        self.operations, self.outputs = nodes[len(inputs) + len(constants) :], last.args[0]
        # What Python has asked about the tensors, such as "ndim". The graph rests on the answers.
        self.questions = questions

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        return as_function(self.graph)

    def __call__(self, *inputs: Tensor) -> Any:
        """Run the graph on one tensor for each name in `inputs`, of those that it reads."""
        return self._function(*inputs, *self.constants)

    @property
    def asks_for_values(self) -> bool:
        """Whether Python got values without an operation, as `tolist` hands them out."""
        return not _OF_THE_SHAPE.issuperset(self.questions)

    def same_as(self, other: "Traced") -> bool:
        """Whether both graphs do the same operations on inputs of the same names."""
        is_general = not (self.constants or self.questions)
        same_inputs = list(self.inputs) == list(other.inputs)
        return is_general and same_inputs and str(self.graph) == str(other.graph)


def _has_tensors(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_tensors, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor)


class _Questions(TorchFunctionMode):
    """Lists the functions by which Python learns something about a tensor, such as its shape."""

    def __init__(self) -> None:
        super().__init__()
        self.asked: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = func(*args, **(kwargs or {}))
        except Exception:  # A hook that catches this has learned that the shape does not fit.
            self.asked.append("shape")
            raise
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name.strip("_")
        answered = result is not None and result is not NotImplemented and not _has_tensors(result)
        if answered and _has_tensors((args, kwargs)) and name not in _OF_THE_TYPE:
            self.asked.append(name)
        return result


class _PureTracer(Tracer):  # type: ignore[no-untyped-call]
    """Stops before an operation whose effect a graph could not repeat."""

    def __init__(self) -> None:
        super().__init__()
        self.literals: set[Tensor] = set()  # The constants that `torch.tensor` has made.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.lift_fresh.default:
            self.literals.add(args[0])
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Untraceable(f"{DRAWS} ({func.overloadpacket.__name__})")
        if torch.Tag.data_dependent_output in func.tags:
            raise Untraceable(READS_VALUES)
        if func.namespace not in ("aten", "prims"):
            raise Untraceable(f"calls {func}, which may have effects of its own")
        return super().__torch_dispatch__(func, types, args, kwargs)

    def check_constants(self) -> None:
        """A literal on the meta device comes without an operation, and has no values to change."""
        for constant in self.constants.values():
            if constant not in self.literals and not constant.is_meta:
                raise Untraceable("reads a tensor that is not among its arguments")


def trace(function: Callable[[Tracer], Any], device: torch.device, lenient: bool = False) -> Traced:
    """Trace a function that makes its own arguments with `Tracer.input`, or raise `Untraceable`.

    A `lenient` trace goes on past random draws and branches on values. Its graph shows what the
    function did this once, and must not be run.
    """
    tracer = Tracer() if lenient else _PureTracer()
    draws = WithoutDraws() if lenient else contextlib.nullcontext()
    questions = _Questions()
    types = ["cpu" if device.type == "meta" else device.type]
    with in_isolation(), without_autocast(types):
        try:
            with draws, tracer, questions:
                outputs = function(tracer)
            outputs = tracer.nodes_of(outputs)
        except Exception as error:
            text = str(error).strip().partition("\n")[0]
            raise Untraceable(f"could not be traced ({type(error).__name__}: {text})") from None
        if isinstance(tracer, _PureTracer):
            tracer.check_constants()
            if any(writes_to_an_operand(node.target) for node in tracer.graph.nodes):
                tracer, outputs = _functionalized(tracer, outputs)
    return Traced(tracer, outputs, questions.asked)


def _functionalized(old: Tracer, outputs: Any) -> tuple[Tracer, Any]:
    """Trace the graph once more, with each operation in place replaced by its pure form."""
    inputs, new = [*old.names, *old.constants], Tracer()
    if any(version(node.meta["val"]) for node in old.names):
        raise Untraceable("writes to an argument")
    operations = [node for node in old.graph.nodes if node.op != "placeholder"]
    function = torch.func.functionalize(as_function(subgraph(inputs, operations, outputs)))
    arguments = [new.input(node.meta["val"], name) for node, name in old.names.items()]
    with new:
        results = function(*arguments, *old.constants.values())
    return new, new.nodes_of(results)
