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
