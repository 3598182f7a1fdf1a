"""Running a hook that branches in Python on some of its scalars."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from .._compat.torch_private import is_traced
from .scalars import Extended, Scalars


def branched(
    hook: Callable[[Scalars], tuple[Tensor, dict[str, Tensor]]],
    names: Sequence[str],
    s: Scalars,
    state: Mapping[str, Tensor],
) -> tuple[Tensor, dict[str, Tensor]]:
    """Give the hook these scalars as bools. Where one cannot be read, run both ways and select."""
    if not names:
        return hook(s)
    flag = getattr(s, names[0]) > 0  # It is a bool already if the executor has read the flags.

    def taken(answer: bool) -> tuple[Tensor, dict[str, Tensor]]:
        return branched(hook, names[1:], Extended(s, {names[0]: answer}), state)

    if isinstance(flag, bool) or not (is_traced() or flag.is_meta):
        return taken(bool(flag))
    (if_so, changed_if_so), (if_not, changed_if_not) = taken(True), taken(False)
    so, otherwise = {**state, **changed_if_so}, {**state, **changed_if_not}
    return torch.where(flag, if_so, if_not), {
        key: torch.where(flag, so[key], otherwise.get(key, so[key]))
        for key in {**changed_if_so, **changed_if_not}
    }
