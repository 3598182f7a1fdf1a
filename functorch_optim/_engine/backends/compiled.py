"""Running a kernel through `torch.compile`, without touching torch's global settings."""

import functools
from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from ..._compat.guards import Compiled
from ..._compat.torch_private import mark_dynamic
from ..._rule.ways import Way
from ..kernel import Call, Kernel, KernelSpec, Rows, run_kernel
from .eager import eager_kernel

# Inductor picks threads from the first size that it sees, so small and large get a kernel each.
_WORTH_THREADS = 1 << 14
_kernels: dict[KernelSpec, Kernel] = {}


def compiled_kernel(spec: KernelSpec) -> Kernel:
    """`run_kernel` through code that serves every size, in every optimizer of the process."""
    kernel = _kernels.get(spec)
    if kernel is None and any(link.verdict.way is Way.EAGER for link in spec.links):
        return eager_kernel(spec)
    return kernel or _kernels.setdefault(spec, _CompiledKernel(spec))


class _CompiledKernel:
    """One spec, compiled once for each form of operands that the compiler tells apart."""

    def __init__(self, spec: KernelSpec) -> None:
        self._spec = spec
        self._elementwise = all(link.verdict.way is Way.FUSED for link in spec.links)
        self._builtin = all(link.verdict.rule._is_builtin for link in spec.links)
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
        else:  # torch 2.13 drops a compiled write to a 0-d float64 input
            return functools.partial(run_kernel, self._spec, table, rows, grad, param, state)
        signature = signature, grad.dtype, param.dtype, param.device
        kernel = self._by_signature.get(signature)
        if kernel is None:
            form = rows is None, grad.dtype, param.dtype, param.device, _form(param, rows)
            if form not in self._by_form:
                function = _bound(self._spec, rows is not None)
                self._by_form[form] = Compiled(function, dynamic=None, trusted=self._builtin)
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


def _bound(spec: KernelSpec, packed: bool) -> Callable[..., list[Tensor]]:
    def kernel(table: Tensor, *operands: Tensor) -> list[Tensor]:
        rows, (grad, param, *state) = (
            (Rows(*operands[:3]), operands[3:]) if packed else (None, operands)
        )
        return run_kernel(spec, table, rows, grad, param, state)

    return kernel


def _form(param: Tensor, rows: Rows | None) -> Hashable:
    """What the compiler specialises on even where sizes are dynamic."""
    shape, large = param.shape, param.numel() >= _WORTH_THREADS
    by_stride = sorted(range(len(shape)), key=param.stride().__getitem__)
    tall = rows is None and len(shape) == 2 and shape[0] > shape[1]
    return tuple(min(size, 2) for size in shape), tuple(by_stride), tall, large
