"""Muon."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor

from .._rule.fields import Fraction, NonNegative, Range
from .._rule.numerics import lerp, safe_sqrt
from .._rule.rule import LeafState, Rule, Stepped
from .._rule.scalars import Scalars
from .._rule.transformation import GradientTransformation
from .._trees.selectors import Mask
from .descent import descend

Iterations = Annotated[int, Range(at_least=0, below=100)]
Adjustment = Literal["original", "match_rms_adamw"]
NS_COEFFICIENTS = (3.4445, -4.775, 2.0315)


@dataclass(frozen=True)
class scale_by_muon(Rule):
    """Momentum, made nearly orthogonal by Newton-Schulz iterations, for matrices only.

        m = momentum * m + (1 - momentum) * g
        X = (1 - momentum) * g + momentum * m,   or m without Nesterov
        X = X / max(|X|, eps)
        X = a * X + (b * XX' + c * XX'XX') X,    `ns_steps` times

    The defaults are torch's. torch iterates in bf16, and this rule in at least float32.

    Args:
        momentum: The average's decay.
        nesterov: Whether to look one step ahead.
        ns_coefficients: `a`, `b` and `c`.
        eps: The smallest norm to divide by.
        ns_steps: The number of iterations.
        adjust_lr_fn: Scale by `sqrt(max(1, rows / columns))` (`None` or `"original"`), or by
            `0.2 * sqrt(max(rows, columns))` (`"match_rms_adamw"`).

    Examples:
        >>> tx = fo.chain(fo.scale_by_muon(), fo.scale_by_learning_rate(0.02))
    """

    momentum: Fraction = 0.95
    _: KW_ONLY
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = NS_COEFFICIENTS
    eps: NonNegative = 1e-7
    ns_steps: Iterations = 5
    adjust_lr_fn: Adjustment | None = None

    role = "optimizer"
    elementwise = False
    leaf_options = ("nesterov", "ns_coefficients", "ns_steps", "adjust_lr_fn")

    def init_leaf(self, param: Tensor) -> LeafState:
        if param.ndim != 2:
            raise ValueError(
                f"its shape {tuple(param.shape)} is not a matrix. Send it to another optimizer "
                "with fo.partition, as in the example of fo.muon."
            )
        return {"momentum_buffer": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"one_minus_momentum": 1 - s.momentum}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m = lerp(state["momentum_buffer"], grad, s.one_minus_momentum)
        x = lerp(grad, m, s.momentum) if self.nesterov else m
        (rows, columns), (a, b, c) = grad.shape, self.ns_coefficients
        x = (x.T if rows > columns else x) / torch.maximum(safe_sqrt(x.square().sum()), s.eps)
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        if self.adjust_lr_fn == "match_rms_adamw":
            size = 0.2 * max(rows, columns) ** 0.5
        else:
            size = (max(rows, columns) / max(columns, 1)) ** 0.5
        return (x.T if rows > columns else x) * size, {"momentum_buffer": m}


def muon(
    lr: NonNegative = 1e-3,
    *,
    weight_decay: NonNegative = 0.1,
    momentum: Fraction = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = NS_COEFFICIENTS,
    eps: NonNegative = 1e-7,
    ns_steps: Iterations = 5,
    adjust_lr_fn: Adjustment | None = None,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`torch.optim.Muon`: `scale_by_muon`, weight decay, then the learning rate.

    It takes matrices only, and is meant for the hidden ones. The example gives the rest to AdamW.

    Args:
        lr: The learning rate.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights.
        momentum: The average's decay rate.
        nesterov: Whether to look one step ahead.
        ns_coefficients: `a`, `b` and `c` of the Newton-Schulz iteration.
        eps: The smallest norm to divide by.
        ns_steps: The number of iterations.
        adjust_lr_fn: Scale by `sqrt(max(1, rows / columns))` (`None` or `"original"`), or by `0.2 *
            sqrt(max(rows, columns))` (`"match_rms_adamw"`).
        mask: The parameters to decay.

    Examples:
        >>> hidden = fo.min_ndim(2) & ~fo.min_ndim(3) & ~fo.glob("embed.*", "head.*")
        >>> tx = fo.partition({"muon": (hidden, fo.muon(0.02)), "adamw": (None, fo.adamw(3e-4))})
    """
    direction = scale_by_muon(
        momentum,
        nesterov=nesterov,
        ns_coefficients=ns_coefficients,
        eps=eps,
        ns_steps=ns_steps,
        adjust_lr_fn=adjust_lr_fn,
    )
    return descend(direction, lr, weight_decay, mask, decoupled=True)
