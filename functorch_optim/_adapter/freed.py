"""What stands in `.grad` between a backward pass that has stepped the weights, and `step()`."""

from typing import Any

import torch
from torch import Tensor

_TOO_LATE = (
    "With step_in_backward, the backward pass has used and freed this gradient, so it cannot be "
    "clipped, unscaled or measured. Drop that call, and any GradScaler. fo.clip and "
    "fo.clip_by_block_rms work in the chain. With transformers, use ChainTrainer or SAMTrainer."
)
_FACTS = ("shape", "dtype", "device", "layout", "ndim", "is_sparse", "requires_grad", "grad_fn")


class FreedGradient(Tensor):
    """It has a gradient's shape and no memory, and raises on any use of its values.

    A clip skips a gradient that is `None`, and so would do nothing in silence.
    """

    @classmethod
    def like(cls, param: Tensor) -> "FreedGradient":
        zero = torch.zeros((), dtype=param.dtype, device=param.device)
        return zero.expand(param.shape).as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(func, "__self__", None), "__name__", None)
        if func.__name__ == "__set__" or name in _FACTS:  # These write `.grad`, or read a fact.
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        raise ValueError(_TOO_LATE)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that step_in_backward has freed>"
