"""Calling a hook to learn something about it, without using up random numbers."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from .._compat.torch_private import TorchDispatchMode, writes_to_an_operand


class WithoutDraws(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Gives ones in the place of random numbers.

    Rewinding the generator afterwards would make another thread repeat the draws that it has made
    in the meantime.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if writes_to_an_operand(func):
            return kwargs.get("out", args[0]).fill_(1)
        devices = [x.device for x in args if isinstance(x, Tensor)]
        device = kwargs.get("device") or (devices[0] if devices else "cpu")
        if "device" in kwargs or not devices:
            kwargs["device"] = torch.device("meta")

        def on_meta(x: Any) -> Any:
            return x.to("meta") if isinstance(x, Tensor) else x

        def ones(x: Any) -> Any:
            return torch.ones_like(x, device=device) if isinstance(x, Tensor) else x

        return map_aggregate(func(*map_aggregate(args, on_meta), **kwargs), ones)
