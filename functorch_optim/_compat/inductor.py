"""Steering Inductor by public operations. `tests/compat/test_workarounds.py` pins each effect."""

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode


def computed_once(matrix: Tensor) -> Tensor:
    """The same values. Compiled, they are stored, and not worked out again by each loop that reads.

    Inductor would repeat a row's arithmetic for each element of the row.
    """
    if not torch.compiler.is_compiling() and get_proxy_mode() is None:
        return matrix
    return matrix.contiguous().as_strided(matrix.shape, (matrix.shape[1], 1))
