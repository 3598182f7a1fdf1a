"""Schedule-free AdamW."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from torch import Tensor

from .._core.fields import Count, Decay, Hyper, NonNegative, Range
from .._core.formula import LeafState, Scalars, Stepped
from .._core.numerics import safe_divide, safe_sqrt
from .._core.selectors import Mask
from .._core.transformation import Rule

ScheduleFreeBetas = tuple[Annotated[Hyper, Range(above=0, at_most=1)], Decay]


@dataclass(frozen=True)
class scale_by_schedule_free(Rule):
    """AdamW with an average in place of a schedule, as in Optax. It is its chain's rate stage.

    The parameters hold `y`, where gradients are taken. Evaluate `x`, through `fo.eval_params` or
    the adapter's `eval()`.

        z = z - lr * (g / (sqrt(v / (1 - b2^t)) + eps) + weight_decay * y)
        x = the mean of every z so far, weighted by (the largest lr until then)^weight_lr_power
        y = b1 * x + (1 - b1) * z

    Args:
        lr: The learning rate.
        betas: Where `y` lies between `z` and `x`, and the decay of the second moment `v`.
        eps: Keeps the denominator away from 0.
        weight_decay: Decoupled decay.
        warmup_steps: The length of a linear warm-up from 0.
        weight_lr_power: How much less the warm-up counts in the mean.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.scale_by_schedule_free(2.5e-3, warmup_steps=100)

    Defazio et al., "The road less scheduled", 2024.
    """

    lr: NonNegative = 2.5e-3
    _: KW_ONLY
    betas: ScheduleFreeBetas = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    warmup_steps: Count = 0
    weight_lr_power: NonNegative = 2.0
    mask: Mask | None = None

    role = "rate"
    # `blend` is the b1 with which the parameters were made, and so recovers x from them.
    leaf_scalars = {"step": 0, "max_lr": 0.0, "weight_sum": 0.0, "blend": 1.0}
    _mask_zeroes = "weight_decay"
    _looks_ahead = ("lr",)  # Optax weighs each z by the rate of the step after it

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"z": param, "exp_avg_sq": torch.zeros_like(param)}

    def _warm(self, lr: Tensor, count: Tensor) -> Tensor:
        return lr * (count / self.warmup_steps).clamp(max=1) if self.warmup_steps else lr

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        step, (beta1, beta2) = s.step + 1, s.betas
        max_lr = torch.maximum(s.max_lr, self._warm(s.next_lr, step))
        weight = max_lr**s.weight_lr_power
        kept = {"step": step, "max_lr": max_lr, "weight_sum": s.weight_sum + weight, "blend": beta1}
        share = safe_divide(weight, kept["weight_sum"])
        # y - z is b1 * (x - z), so y's step needs neither x nor a difference of two weights.
        pull = beta1 * (1 - share) / s.blend - 1
        moment = {"gain": 1 - beta2, "unbias": 1 / (1 - beta2**step)}
        rate = self._warm(s.lr, s.step)
        return {**kept, **moment, "descent": -rate, "pull": pull, "push": 1 - beta1 * (1 - share)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        v = torch.lerp(state["exp_avg_sq"], grad * grad, s.gain)
        move = (grad / (safe_sqrt(v * s.unbias) + s.eps) + param * s.weight_decay) * s.descent
        z = torch.where(s.step > 1, state["z"], param)
        return (param - z) * s.pull + move * s.push, {"z": z + move, "exp_avg_sq": v}

    def eval_leaf(self, state: LeafState, param: Tensor, s: Scalars) -> Tensor:
        return torch.lerp(state["z"], param, 1 / s.blend)
