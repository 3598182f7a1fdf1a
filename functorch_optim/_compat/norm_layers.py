"""Normalisation in elementary operations, whose derivatives are right at any order.

torch's own kernels save the mean and the variance as constants. So a second derivative that is
taken beneath a `vmap` lacks a part, and so does any third derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class ElementaryNorms(TorchFunctionMode):
    """Spells out the functions behind `LayerNorm`, `BatchNorm` and `InstanceNorm`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _SPELLED_OUT.get(func, func)(*args, **(kwargs or {}))


def _normalised(
    x: Tensor, axes: Sequence[int], eps: float, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(list(axes), keepdim=True)
    result = centred * (centred.square().mean(list(axes), keepdim=True) + eps).rsqrt()
    if weight is not None:
        result = result * weight
    if bias is not None:
        result = result + bias
    return result.to(x.dtype)


def _by_channel(values: Tensor | None, x: Tensor) -> Tensor | None:
    return None if values is None else values.reshape(-1, *[1] * (x.ndim - 2))


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _normalised(input, range(-len(normalized_shape), 0), eps, weight, bias)


def _over_channels(original: Callable[..., Tensor], flag: str, pools_batch: bool) -> Any:
    """torch hands a mode all options of these two functions by keyword."""

    def spelled_out(x: Tensor, *args: Any, **options: Any) -> Tensor:
        result = original(x, *args, **options)  # It checks the input, and updates the statistics.
        if not options[flag]:
            return result
        axes = [*[0] * pools_batch, *range(2, x.ndim)]
        weight = _by_channel(options["weight"], x)
        bias = _by_channel(options["bias"], x)
        return _normalised(x, axes, options["eps"], weight, bias)

    return spelled_out


_SPELLED_OUT: dict[Any, Callable[..., Tensor]] = {
    functional.layer_norm: _layer_norm,
    functional.batch_norm: _over_channels(functional.batch_norm, "training", True),
    functional.instance_norm: _over_channels(functional.instance_norm, "use_input_stats", False),
}
