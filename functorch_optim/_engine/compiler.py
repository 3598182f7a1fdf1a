"""Compiling a function of tensors: it is traced, and Inductor builds it for symbolic sizes.

The functions read nothing but their operands, so they need none of Dynamo's guards. Only the
conditions that the compiler has put on the sizes are checked, once for each new set of shapes.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from .._compat.inductor import caching_by_processor
from .._compat.torch_private import inductor, inductor_options, symbolic_inputs
from .._rule.numerics import lerp_by_products
from .._tracing.tracer import Tracer, aten, in_isolation, subgraph
from .strides import is_dense, memory_order

_MOST_LOOPS = "combo_kernel_max_num_nodes"
# On a GPU, independent loops share a launch. They need no memory, so no estimate may split them.
# The engine has checked the operands' sizes, and a second check would show in a small step.
# Timing must not choose the order of a sum, or replicas that chose differently would drift apart.
OPTIONS: dict[str, Any] = {
    "combo_kernels": True,
    _MOST_LOOPS: 16,
    "combo_kernel_max_num_args": 480,  # A launch has room for 512 pointers.
    "combo_kernel_peak_memory_pct_threshold": None,
    "deterministic": True,
    "size_asserts": False,
    "triton.cudagraphs": False,  # A script's global setting would copy operands that we write to.
}
# A rule that needs new code for more shapes than this runs uncompiled on the others.
_MOST_SPECIALIZATIONS = 8
# Inductor's own `lerp` would branch on the weight inside the loop.
_DECOMPOSITIONS: dict[Any, Any] = {aten.lerp.Tensor: lerp_by_products}


def loops_a_launch() -> int:
    """How many loops a GPU can run in one launch. torch 2.11 has no option for it."""
    return int(OPTIONS[_MOST_LOOPS]) if _MOST_LOOPS in inductor_options() else 8


class _Code(NamedTuple):
    """Inductor's code, which takes the symbolic sizes and then the operands."""

    function: Callable[..., Any]
    sizes: list[tuple[int, int]]  # The operand and the axis of each symbolic size.
    accepts: Callable[[Sequence[int]], bool]
    structure: optree.PyTreeSpec

    def run(self, *arguments: Any) -> Any:
        return self.structure.unflatten(self.function(*arguments))


class Compiled:
    """A function from tensors to a tree of tensors, which may also write to its operands."""

    def __init__(
        self,
        function: Callable[..., Any],
        may_fall_back: bool = False,
        reads_sizes: bool = True,
        **options: Any,
    ) -> None:
        """
        Args:
            function: It reads nothing but its operands.
            may_fall_back: Whether to run it uncompiled if it cannot be traced.
            reads_sizes: False if no operation takes the length of a dynamic axis as a number.
            **options: They are Inductor's.
        """
        self._function = function
        self._may_fall_back = may_fall_back
        self._reads_sizes = reads_sizes
        self._options = OPTIONS | options
        self._codes: dict[Hashable, list[_Code]] = {}
        self._by_signature: dict[Hashable, Callable[..., Any]] = {}

    def code_for(
        self,
        signature: Hashable,
        operands: Sequence[Tensor],
        dynamic_axes: Sequence[int] | None = None,
        variant: Hashable = None,
    ) -> Callable[..., Any]:
        """The function for operands with the forms of these, and for this number of threads.

        Args:
            signature: It must tell apart any operands of other shapes, strides, dtypes or devices.
            operands: No two that overlap may be written to.
            dynamic_axes: For each operand, how many leading axes may have other sizes next time.
            variant: Operands for which this differs get code of their own.
        """
        threads = torch.get_num_threads()  # A CPU's code is built for a number of threads.
        function = self._by_signature.get((signature, threads))
        if function is None:
            axes = dynamic_axes or [0] * len(operands)
            axes = [count * is_dense(x) for x, count in zip(operands, axes, strict=True)]
            function = self._for(operands, axes, (variant, threads))
            self._by_signature[signature, threads] = function
        return function

    def _for(
        self, operands: Sequence[Tensor], axes: Sequence[int], variant: Hashable
    ) -> Callable[..., Any]:
        codes = self._codes.setdefault((variant, *map(_form, operands, axes)), [])

        def sizes_for(code: _Code) -> list[int]:
            return [operands[i].shape[axis] for i, axis in code.sizes]

        code = next((code for code in codes if code.accepts(sizes_for(code))), None)
        if code is None and len(codes) < _MOST_SPECIALIZATIONS:
            with in_isolation():
                code = self._compile(operands, axes)
            if code is not None:
                codes.append(code)
        return self._function if code is None else functools.partial(code.run, *sizes_for(code))

    def _compile(self, operands: Sequence[Tensor], axes: Sequence[int]) -> _Code | None:
        fakes = symbolic_inputs(operands, axes)
        structures = []
        places = [(i, axis) for i, x in enumerate(fakes) for axis in range(x.ndim)]
        places = [(i, axis) for i, axis in places if not isinstance(fakes[i].shape[axis], int)]
        inputs = [*[fakes[i].shape[axis] for i, axis in places], *fakes]

        def flat(*arguments: Any) -> list[Tensor]:
            results, structure = optree.tree_flatten(self._function(*arguments[len(places) :]))
            structures.append(structure)
            return results

        try:
            if self._reads_sizes:
                graph = make_fx(flat, _DECOMPOSITIONS, "symbolic")(*inputs)
            else:
                graph = _traced_on_samples(flat, len(places), list(map(_sample, operands, axes)))
        except Exception:
            if not self._may_fall_back:
                raise
            return None
        try:
            with caching_by_processor():
                function, accepts = inductor(graph, inputs, self._options)
        except Exception as error:
            cause = " ".join(str(error).strip().splitlines()[:2])
            raise RuntimeError(
                f"compile=True could not compile the optimizer step ({cause}). It needs a C++ "
                "compiler for a CPU and Triton for a GPU. Pass compile=False to run without."
            ) from error
        return _Code(function, places, accepts, structures[0])


def _sample(x: Tensor, dynamic_axes: int) -> Tensor:
    return x.new_zeros([min(n, 2) if axis < dynamic_axes else n for axis, n in enumerate(x.shape)])


def _traced_on_samples(
    function: Callable[..., list[Tensor]], sizes: int, samples: Sequence[Tensor]
) -> GraphModule:
    """The graph of a function that ignores the sizes, which are its first arguments.

    Symbolic sizes would make the trace 30 times slower, and no cache spares a process the trace.
    """
    tracer = Tracer(_DECOMPOSITIONS)
    root = torch.nn.Module()
    inputs = list(map(tracer.input, [*[torch.empty(0)] * sizes, *samples]))
    with tracer:
        results = tracer.nodes_of(function(*inputs))
    operations = [node for node in tracer.graph.nodes if node.op != "placeholder"]
    graph = subgraph([*tracer.names, *tracer.constants], operations, results)
    held = list(graph.find_nodes(op="placeholder"))[len(inputs) :]
    for node, constant in zip(held, tracer.constants.values(), strict=True):
        root.register_buffer(node.name, constant)
        with graph.inserting_after(node):
            node.replace_all_uses_with(graph.get_attr(node.name))
        graph.erase_node(node)
    for node in graph.nodes:
        node.meta.clear()
    return GraphModule(root, graph)


def _form(x: Tensor, dynamic_axes: int) -> Hashable:
    """All that the code for an operand assumes without a condition. Sizes 0 and 1 are special."""
    sizes = [min(size, 2) if axis < dynamic_axes else size for axis, size in enumerate(x.shape)]
    order = [axis for axis in memory_order(x) if x.shape[axis] > 1] if dynamic_axes else x.stride()
    return x.dtype, x.device, dynamic_axes, tuple(sizes), tuple(order)
