"""An elementwise kernel on packs, without a compiler: its graph, operation by operation."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._tracing.overhead import with_torch_functions
from ..._tracing.tracer import as_function
from ..compose import run_kernel
from ..kernel import Batch, Kernel
from ..pieces import KernelSpec, Piece, Result
from .lowering import kernel_graph


@functools.lru_cache(maxsize=1024)
def _composed(
    spec: KernelSpec, dtypes: tuple[torch.dtype, ...], device: torch.device, columns: int
) -> Callable[[Sequence[Tensor], Piece], Result]:
    traced = kernel_graph(spec, dtypes, device, columns)
    function = as_function(with_torch_functions(traced.graph))
    constants = traced.constants
    return lambda columns, pack: function(*columns, *pack.operands(spec.keys), *constants)


class PackedKernel(Kernel):
    """It spares the host the Python of `compose`."""

    def _run(self, table: Tensor, batch: Batch) -> Sequence[Result]:
        dtypes = tuple([x.dtype for x in batch[0].operands(self.spec.keys)])
        composed = _composed(self.spec, dtypes, batch[0].param.device, table.shape[-1])
        return [run_kernel(self.spec, table, pack, composed) for pack in batch]
