"""Running a kernel operation by operation, with no compiler."""

from typing import Any

from ..kernel import Call, Kernel, KernelSpec, run_kernel


def eager_kernel(spec: KernelSpec) -> Kernel:
    def ready(*operands: Any) -> Call:
        return lambda: run_kernel(spec, *operands)

    return ready
