"""Storing state in fewer bits."""

from dataclasses import KW_ONLY, dataclass

import torch

from .._plan.builder import PlanBuilder
from .._plan.stage import Stage
from .._trees.leaves import Members
from .._trees.selectors import Mask, both, select
from .base import Wrapper


@dataclass(frozen=True)
class compress_state(Wrapper):
    """Store the parameter-sized state of `tx` in 2 bytes a value, or in a little over 1.

    The rules still compute in float32. What they keep is rounded at random and without bias, so an
    average follows changes that are far below the format's spacing. The random bits are a function
    of the step, the leaf's name and the position in it.

    State that is made from the weights stays exact, and so does what a rule names in `exact_keys`.
    `fo.describe` shows what each stage keeps. Checkpoints load into the chain with or without this
    wrapper. Where two are nested, the inner one decides.

    Args:
        tx: The transformation.
        dtype: `torch.bfloat16`, or `torch.int8`, which adds a float32 scale to each 64 values. An
            int8 `exp_avg` is kept as `exp_avg_codes` and `exp_avg_scales`.
        mask: The parameters whose state to compress.
        partial_derivative: Let a derivative treat int8 state as constant, and not raise. One
            passes through bf16 state as if nothing had been rounded.

    Examples:
        >>> tx = fo.compress_state(fo.adamw(), torch.int8, mask=~fo.glob("embed"))
        >>> state = tx.init({"embed": torch.zeros(8, 128), "hidden": torch.zeros(8, 128)})
        >>> state["exp_avg"]["embed"].nbytes, state["exp_avg_codes"]["hidden"].nbytes
        (4096, 1024)
    """

    dtype: torch.dtype
    mask: Mask | None = None
    _: KW_ONLY
    partial_derivative: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in (torch.bfloat16, torch.int8):
            raise ValueError(
                "compress_state: dtype must be torch.bfloat16 or torch.int8, "
                f"but is {self.dtype!r}."
            )
        super().__post_init__()

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        chosen = within if self.mask is None else both(within, select(self.mask, builder.leaves))
        stages = []
        for stage in builder.stages(self.tx, within):
            dtypes = {leaf: self.dtype for leaf in both(stage.members, chosen)}
            stage = stage._replace(stored_as={**dtypes, **stage.stored_as})
            if self.partial_derivative:
                stage = stage._replace(partial_derivative=True)
            stages.append(stage)
        return stages
