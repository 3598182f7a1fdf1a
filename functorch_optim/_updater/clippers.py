"""The Updater's named ways to clip gradients in place."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._engine.distributed.sharding import clip_grad_norm
from .._rule.fields import Field, Range, checked
from .._rule.numerics import promote
from .._rule.scalars import Scalars
from .._transforms.stages.clipping import adaptive_grad_clip

ClipFn: TypeAlias = Callable[[list[Tensor], Any], object]


@torch.no_grad()
def _clip_units(params: Sequence[Tensor], clipping: float) -> None:
    rule = adaptive_grad_clip(clipping)
    numbers: dict[str, Any] = {"clipping": rule.clipping, "eps": rule.eps}
    for param in params:
        if param.grad is not None:
            clipped, _ = rule.update_leaf(promote(param.grad), {}, promote(param), Scalars(numbers))
            param.grad.copy_(clipped)


_BY_NAME: dict[str, ClipFn] = {
    "norm": clip_grad_norm,
    "value": torch.nn.utils.clip_grad_value_,
    "agc": _clip_units,
}


def clipper(clip_fn: str | ClipFn | None, clip_value: float | None) -> ClipFn | None:
    if clip_fn is None and clip_value is not None:
        raise ValueError('clip_value is set, but clip_fn is not. Pass clip_fn="norm" to clip.')
    if clip_fn is None or callable(clip_fn):
        return clip_fn
    if str(clip_fn).lower() not in _BY_NAME:
        raise ValueError(
            f"clip_fn must be one of {tuple(_BY_NAME)} or a function, not {clip_fn!r}."
        )
    if clip_value is None:
        raise ValueError(f"clip_fn={clip_fn!r} needs a clip_value.")
    checked("clip_value", clip_value, Field(float, Range(above=0, at_most=torch.inf)))
    return _BY_NAME[clip_fn.lower()]


def spares_head(clip: ClipFn | None) -> bool:
    return clip is _clip_units


def picklable(clip: ClipFn | None) -> str | ClipFn | None:
    """What `clipper` turns back into `clip`, with no private function in it."""
    return next((name for name, known in _BY_NAME.items() if known is clip), clip)
