"""Keeping a script's choice of inexact matrix products out of the rules that it would harm."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_CUDA: Any = torch.backends.cuda
_CPU: Any = torch.backends.mkldnn


def exact_products() -> contextlib.AbstractContextManager[None]:
    """Multiply float32 matrices in float32, and not in TF32 or bf16.

    The compiler chooses one precision for a whole graph, so this cannot act under it.
    """
    if torch.compiler.is_compiling() or {"ieee", "none"}.issuperset(_precisions()):
        return contextlib.nullcontext()
    return _in_full_precision()


def _precisions() -> tuple[str, str]:
    return _CUDA.matmul.fp32_precision, _CPU.matmul.fp32_precision


@contextlib.contextmanager
def _in_full_precision() -> Iterator[None]:
    """torch has an older switch for all backends, and raises if that disagrees with theirs."""
    of_cuda, of_cpu = _precisions()
    try:
        of_all = torch.get_float32_matmul_precision()
    except RuntimeError:  # The script has set only a backend's switch.
        of_all = "highest"
    try:
        torch.set_float32_matmul_precision("highest")
        yield
    finally:
        torch.set_float32_matmul_precision(of_all)
        _CUDA.matmul.fp32_precision = of_cuda
        _CPU.matmul.fp32_precision = of_cpu
