"""Compiling with `torch.compile`, without touching torch's global settings."""

import functools
import itertools
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.torch_private import inductor, mark_dynamic
from .kernel import Call, Kernel, Recipe, Rows, run_recipe

# Inductor picks threads from the first size that it sees, so small and large get a kernel each.
_WORTH_THREADS = 1 << 14
_serials = itertools.count()
_kernels: dict[Recipe, Kernel] = {}
_last = threading.local()


def _traceable(argument: Any) -> Any:
    return torch.fx.Proxy(argument) if isinstance(argument, torch.fx.Node) else argument


def _plain_lerp(start: Any, end: Any, weight: Any) -> Any:
    """Exact at both ends like torch's, but without a branch on the weight inside the loop."""
    return (start - start * weight) + end * weight


def _recording_inductor(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    for node in graph.graph.nodes:
        if node.target is torch.lerp and len(node.args) == 3:
            with graph.graph.inserting_before(node):
                plain = _plain_lerp(*map(_traceable, node.args)).node
            # With the node's notes, or torch would not cache the graph on disk.
            node.replace_all_uses_with(plain, propagate_meta=True)
            graph.graph.erase_node(node)
    graph.recompile()
    compiled = inductor(graph, examples)

    def call(*arguments: Any) -> Any:
        outputs = compiled(*arguments)
        _last.call = compiled, arguments, outputs
        return outputs

    return call


class _Shortcut(NamedTuple):
    """A compiled graph, and how one kind of call maps onto it."""

    graph: Callable[..., Any]
    fixed: list[Any]  # sizes, and tensors that the function reads from its closure
    inputs: list[int]  # places in the operands followed by `fixed`


def _reordered(graph: Callable[..., Any], order: list[int]) -> Callable[..., list[Tensor]]:
    def call(*arguments: Any) -> list[Tensor]:
        outputs = graph(*arguments)
        return [outputs[i] for i in order]

    return call


class Compiled:
    """A function from tensors to a list of tensors, under `torch.compile`.

    Checking Dynamo's guards costs more than a small kernel. So only the first call with each
    `signature` goes through them, and later ones go straight to the graph that they chose.
    The signature must therefore settle all that the guards look at.
    """

    def __init__(self, function: Callable[..., list[Tensor]], dynamic: bool | None) -> None:
        # The recompile limit is counted per code object, so each function gets its own.
        name = f"{function.__name__}_{next(_serials)}"
        code = function.__code__.replace(co_name=name)
        own = types.FunctionType(code, function.__globals__, name, closure=function.__closure__)
        self._guarded = torch.compile(
            own, backend=_recording_inductor, fullgraph=True, dynamic=dynamic
        )
        self._shortcuts: dict[Hashable, _Shortcut] = {}

    def ready(self, signature: Hashable, operands: list[Tensor]) -> Call:
        """The call on these operands, still to be made."""
        key = signature, torch.get_num_threads()  # a CPU kernel is built for a number of threads
        shortcut = self._shortcuts.get(key)
        if shortcut is None:
            return functools.partial(self._through_guards, key, operands)
        graph, fixed, inputs = shortcut
        pool = operands + fixed
        return functools.partial(graph, *[pool[i] for i in inputs])

    def forget(self) -> None:
        """Call this when a tensor that the function reads from its closure is replaced."""
        self._shortcuts.clear()

    def _through_guards(self, key: Hashable, operands: list[Tensor]) -> list[Tensor]:
        _last.call = None
        try:
            results: list[Tensor] = self._guarded(*operands)
        except Exception as error:
            cause = " ".join(str(error).strip().splitlines()[:2])
            raise RuntimeError(
                f"compile=True could not compile the optimizer step ({cause}). It needs a C++ "
                "compiler for a CPU and Triton for a GPU, and rules that torch.compile can trace. "
                "Pass compile=False to run without."
            ) from error
        call, _last.call = _last.call, None
        places = {id(operand): i for i, operand in enumerate(operands)}
        if call is not None and len(places) == len(operands):
            graph, arguments, outputs = call
            fixed = [argument for argument in arguments if id(argument) not in places]
            places.update({id(value): len(operands) + i for i, value in enumerate(fixed)})
            made = [id(output) for output in outputs]
            if all(id(result) in made for result in results):
                order = [made.index(id(result)) for result in results]
                graph = graph if order == list(range(len(made))) else _reordered(graph, order)
                self._shortcuts[key] = _Shortcut(graph, fixed, [places[id(a)] for a in arguments])
        return results


def compiled_kernel(recipe: Recipe) -> Kernel:
    """`run_recipe` through code that serves every size, in every optimizer of the process."""
    return _kernels.get(recipe) or _kernels.setdefault(recipe, _CompiledKernel(recipe))


class _CompiledKernel:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._elementwise = all(link.formula.elementwise for link in recipe.links)
        self._by_form: dict[Hashable, Compiled] = {}
        self._by_signature: dict[Hashable, Compiled] = {}

    def __call__(
        self, table: Tensor, rows: Rows | None, grad: Tensor, param: Tensor, state: Sequence[Tensor]
    ) -> Call:
        flat = [grad, param, *state]
        signature: Hashable
        if rows is not None:
            signature = param.shape, table.shape, rows.lengths.shape
        elif self._elementwise and param.ndim == 1:
            signature = param.shape, grad.stride()
        elif all(tensor.ndim for tensor in flat):
            signature = tuple([(tensor.shape, tensor.stride()) for tensor in flat])
        else:  # nothing to fuse, and torch 2.13 drops a compiled write to a 0-d float64 input
            return functools.partial(run_recipe, self._recipe, table, rows, grad, param, state)
        signature = signature, grad.dtype, param.dtype, param.device
        kernel = self._by_signature.get(signature)
        if kernel is None:
            form = rows is None, grad.dtype, param.dtype, param.device, _form(param, rows)
            if form not in self._by_form:
                self._by_form[form] = Compiled(_bound(self._recipe, rows is not None), dynamic=None)
            kernel = self._by_signature[signature] = self._by_form[form]
            # Marks stay on the tensor object, so they go on aliases.
            table, *flat = [tensor.detach() for tensor in (table, *flat)]
            for tensor in flat:
                mark_dynamic(tensor, range(tensor.ndim if rows is None else 1))
            if rows is not None:
                rows = Rows(*[tensor.detach() for tensor in rows])
                for tensor in (table, *rows):
                    mark_dynamic(tensor, [0])
        return kernel.ready(signature, [table, *(rows or ()), *flat])


def _bound(recipe: Recipe, packed: bool) -> Callable[..., list[Tensor]]:
    def kernel(table: Tensor, *operands: Tensor) -> list[Tensor]:
        rows, (grad, param, *state) = (
            (Rows(*operands[:3]), operands[3:]) if packed else (None, operands)
        )
        return run_recipe(recipe, table, rows, grad, param, state)

    return kernel


def _form(param: Tensor, rows: Rows | None) -> Hashable:
    """What the compiler specialises on even where sizes are dynamic."""
    shape, large = param.shape, param.numel() >= _WORTH_THREADS
    by_stride = sorted(range(len(shape)), key=param.stride().__getitem__)
    tall = rows is None and len(shape) == 2 and shape[0] > shape[1]
    return tuple(min(size, 2) for size in shape), tuple(by_stride), tall, large
