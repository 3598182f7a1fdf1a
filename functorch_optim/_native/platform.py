"""Where generated code runs, and the functions of other libraries that it calls."""

import ctypes
import functools
import importlib.util
import pathlib
import platform
from typing import NamedTuple

import torch


class Target(NamedTuple):
    """The instructions to generate."""

    features: str
    width: int  # A loop takes so many values at once. Two registers hide each other's latency.


_AVX2 = "+avx2,+fma,+f16c"
TARGETS = {
    "AVX2": Target(_AVX2, 16),
    "AVX512": Target(_AVX2 + ",+avx512f,+avx512vl,+avx512bw,+avx512dq", 32),
}


@functools.cache
def target() -> Target | None:
    """The vectors that torch's own kernels use, or `None` where we have not tested the code."""
    is_tested = platform.system() == "Linux" and platform.machine() == "x86_64"
    if not is_tested or importlib.util.find_spec("llvmlite") is None:
        return None
    return TARGETS.get(torch.backends.cpu.get_cpu_capability())


def parallel_for() -> int:
    """The address of the function in torch's stable C interface that runs on torch's threads."""
    library = pathlib.Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    return _address(str(library), "torch_parallel_for")


def math_function(name: str) -> int:
    return _address("libm.so.6", name)


@functools.cache
def _address(library: str, name: str) -> int:
    address = ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value
    assert address is not None
    return address
