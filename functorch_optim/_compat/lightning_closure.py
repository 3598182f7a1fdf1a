"""Noticing that Lightning is going to clip the gradients. It tells an optimizer nothing of that."""

import functools


def is_clipped_by_lightning(closure: object) -> bool:
    """Its closure is a `partial` whose first argument is the `LightningModule`."""
    module = closure.args[0] if isinstance(closure, functools.partial) and closure.args else None
    return bool(getattr(getattr(module, "_trainer", None), "gradient_clip_val", None))
