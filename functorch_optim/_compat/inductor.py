"""Steering Inductor by public operations. `tests/compat/test_workarounds.py` pins each effect."""

import contextlib
from typing import Any

import torch
import torch.compiler.config
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

_VECTORS = torch.backends.cpu.get_cpu_capability()


def caching_by_processor() -> contextlib.AbstractContextManager[Any]:
    """Keep what is compiled within apart from the code for processors with other vectors.

    Inductor 2.13 would take a loop for AVX-512 from its cache and build it for AVX2. That loop
    leaves out every other eight values, in silence.
    """
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=config.cache_key_tag + _VECTORS)  # type: ignore[no-any-return]


def computed_once(x: Tensor) -> Tensor:
    """The same values. Compiled, they are stored, and not worked out again by each loop that reads.

    Inductor would repeat a row's arithmetic for each element of the row.
    """
    if not torch.compiler.is_compiling() and get_proxy_mode() is None:
        return x
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


def in_short_vectors(x: Tensor) -> Tensor:
    """The same values. Compiled for AVX-512, the loop that uses them takes 16 at a time.

    If each result of a loop touches a half-precision tensor, Inductor takes 32 at a time, and then
    converts between floats and integers one by one. So `x`, which must depend on no such tensor,
    becomes a result of its own. Its buffer is dropped once the loops are fused. AVX2 would lose
    more than it gains, because it is slow to load half a register.
    """
    return computed_once(x) if _VECTORS == "AVX512" and x.is_cpu else x
