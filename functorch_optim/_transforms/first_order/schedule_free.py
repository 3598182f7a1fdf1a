"""Schedule-free AdamW and SGD."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._rule.fields import Count, Decay, Hyper, MaskedDecay, NonNegative, Range, Traits
from ..._rule.numerics import lerp, safe_divide, safe_sqrt
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from ..._wrappers.chain import chain
from .adam import second_moment

Blend = Annotated[Hyper, Range(above=0, at_most=1)]
ScheduleFreeBetas = tuple[Blend, Decay]


class _Averaging(Rule):
    """The three sequences of a schedule-free rule: `z` takes the steps, `x` is its mean."""

    role = "rate"
    # `blend` is the b1 with which the parameters were made, and so recovers x from them.
    leaf_scalars = {"step": 0, "max_lr": 0.0, "weight_sum": 0.0, "blend": 1.0}

    def eval_leaf(self, state: LeafState, param: Tensor, s: Scalars) -> Tensor:
        return lerp(state["z"], param, 1 / s.blend)


def _warmed_up(lr: Tensor, count: Tensor, warmup_steps: int) -> Tensor:
    return lr * (count / warmup_steps).clamp(max=1) if warmup_steps else lr


def _averaging(s: Scalars, weighing_lr: Tensor, beta1: Tensor) -> dict[str, Tensor]:
    max_lr = torch.maximum(s.max_lr, weighing_lr)
    weight = max_lr**s.weight_lr_power
    share = safe_divide(weight, s.weight_sum + weight)  # of the new z in x
    return {
        "step": s.step + 1,
        "max_lr": max_lr,
        "weight_sum": s.weight_sum + weight,
        "blend": beta1,
        # y - z is b1 * (x - z), so y's step needs neither x nor a difference of two weights.
        "gap_weight": beta1 * (1 - share) / s.blend - 1,
        "move_weight": 1 - beta1 * (1 - share),
    }


def _averaged(direction: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
    """The update of `y`, and the new `z`."""
    move = (direction + param * s.weight_decay) * -s.lr
    z = torch.where(s.step > 1, state["z"], param)
    return (param - z) * s.gap_weight + move * s.move_weight, {"z": z + move}


@traceable
@dataclass(frozen=True)
class scale_by_schedule_free(_Averaging):
    """AdamW with an average in place of a schedule, as in Optax. It is its chain's rate stage.

    The parameters hold `y`, where gradients are taken. Evaluate `x`, through `fo.eval_params` or
    the adapter's `eval()`.

        z = z - lr * (g / (sqrt(v / (1 - b2^t)) + eps) + weight_decay * y)
        x = the mean of every z so far, weighted by (the largest lr until then)^weight_lr_power
        y = b1 * x + (1 - b1) * z

    Args:
        lr: The learning rate.
        betas: Where `y` lies between `z` and `x`, and the decay rate of the second moment.
        eps: Keeps the denominator away from 0.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights.
        warmup_steps: The length of a linear warm-up from 0.
        weight_lr_power: How much less the warm-up counts in the mean.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.scale_by_schedule_free(2.5e-3, warmup_steps=100)

    The authors' code is at github.com/facebookresearch/schedule_free.
    """

    # Optax weighs each z by the rate of the step after it.
    lr: Annotated[NonNegative, Traits(with_next=True)] = 2.5e-3
    _: KW_ONLY
    betas: ScheduleFreeBetas = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: MaskedDecay = 0.0
    warmup_steps: Count = 0
    weight_lr_power: NonNegative = 2.0
    mask: Mask | None = None

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"z": param, "exp_avg_sq": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        t, (beta1, beta2) = s.step + 1, s.betas
        return {
            **_averaging(s, _warmed_up(s.next_lr, t, self.warmup_steps), beta1),
            "lr": _warmed_up(s.lr, s.step, self.warmup_steps),
            "beta2": beta2,
            "one_minus_beta2": 1 - beta2,
            "correction": 1 / (1 - beta2**t),
        }

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        v = second_moment(grad, state, s)
        update, new = _averaged(grad / (safe_sqrt(v * s.correction) + s.eps), state, param, s)
        return update, {**new, "exp_avg_sq": v}


@ready_made
def schedule_free_adamw(
    lr: NonNegative = 2.5e-3,
    *,
    betas: ScheduleFreeBetas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    warmup_steps: Count = 0,
    weight_lr_power: NonNegative = 2.0,
    mask: Mask | None = None,
) -> GradientTransformation:
    """Schedule-free AdamW, as in Optax: see `scale_by_schedule_free`.

    Evaluate with `fo.eval_params`, or between the adapter's `eval()` and `train()`.

    Args:
        lr: The learning rate.
        betas: Where `y` lies between `z` and `x`, and the decay rate of the second moment.
        eps: Keeps the denominator away from 0.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights.
        warmup_steps: The length of a linear warm-up from 0.
        weight_lr_power: How much less the warm-up counts in the mean.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.schedule_free_adamw(2.5e-3, warmup_steps=100)
    """
    step = scale_by_schedule_free(
        lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        warmup_steps=warmup_steps,
        weight_lr_power=weight_lr_power,
        mask=mask,
    )
    return chain(step)


@traceable
@dataclass(frozen=True)
class scale_by_schedule_free_sgd(_Averaging):
    """SGD with an average in place of a schedule. It is its chain's rate stage.

    The parameters hold `y`, where gradients are taken. Evaluate `x`, through `fo.eval_params` or
    the adapter's `eval()`.

        z = z - lr * (g + weight_decay * y)
        x = the mean of every z so far, weighted by (the largest lr until then)^weight_lr_power
        y = momentum * x + (1 - momentum) * z

    Args:
        lr: The learning rate.
        momentum: Where `y` lies between `z` and `x`.
        weight_decay: An L2 penalty: this multiple of the weights is added to the gradient.
        warmup_steps: The length of a linear warm-up, whose first step has `lr / warmup_steps`.
        weight_lr_power: How much less the warm-up counts in the mean.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.scale_by_schedule_free_sgd(1.0, warmup_steps=100)

    It follows the authors' code, at github.com/facebookresearch/schedule_free.
    """

    lr: NonNegative = 1.0
    _: KW_ONLY
    momentum: Blend = 0.9
    weight_decay: MaskedDecay = 0.0
    warmup_steps: Count = 0
    weight_lr_power: NonNegative = 2.0
    mask: Mask | None = None

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"z": param}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        lr = _warmed_up(s.lr, s.step + 1, self.warmup_steps)
        return {**_averaging(s, lr, s.momentum), "lr": lr}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return _averaged(grad, state, param, s)


@ready_made
def schedule_free_sgd(
    lr: NonNegative = 1.0,
    *,
    momentum: Blend = 0.9,
    weight_decay: NonNegative = 0.0,
    warmup_steps: Count = 0,
    weight_lr_power: NonNegative = 2.0,
    mask: Mask | None = None,
) -> GradientTransformation:
    """Schedule-free SGD: see `scale_by_schedule_free_sgd`.

    Evaluate with `fo.eval_params`, or between the adapter's `eval()` and `train()`.

    Args:
        lr: The learning rate.
        momentum: Where `y` lies between `z` and `x`.
        weight_decay: An L2 penalty: this multiple of the weights is added to the gradient.
        warmup_steps: The length of a linear warm-up, whose first step has `lr / warmup_steps`.
        weight_lr_power: How much less the warm-up counts in the mean.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.schedule_free_sgd(1.0, weight_decay=1e-4, warmup_steps=100)
    """
    step = scale_by_schedule_free_sgd(
        lr,
        momentum=momentum,
        weight_decay=weight_decay,
        warmup_steps=warmup_steps,
        weight_lr_power=weight_lr_power,
        mask=mask,
    )
    return chain(step)
