"""Scaling each leaf by its own norms, with Optax's numerics and defaults."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from .._core.fields import Betas, NonNegative
from .._core.formula import LeafState, Scalars, Stepped
from .._core.numerics import safe_divide, safe_sqrt
from .._core.selectors import Mask
from .._core.transformation import Rule


@dataclass(frozen=True)
class scale_by_trust_ratio(Rule):
    """Make each leaf's update as large as its weights, as LARS and LAMB do.

    `g * trust_coefficient * |w| / (|g| + eps)`, or `g` where either norm is 0.

    Args:
        min_norm: A floor under both norms.
        trust_coefficient: The ratio of the two sizes.
        eps: Keeps the denominator away from 0. Param groups show it as `trust_eps`.
        mask: The leaves to scale.

    Examples:
        >>> tx, w = fo.scale_by_trust_ratio(), torch.tensor([3.0, 4.0])
        >>> tx.update(torch.tensor([0.0, 0.1]), tx.init(w), w)[0]
        tensor([0., 5.])

    You et al., "Large batch training of convolutional networks", 2017.
    """

    min_norm: NonNegative = 0.0
    _: KW_ONLY
    trust_coefficient: NonNegative = 1.0
    eps: NonNegative = 0.0
    mask: Mask | None = None

    sums = ("weight_squares", "squares")
    sums_per_leaf = True
    _keys = {"eps": "trust_eps"}

    def measure(
        self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars
    ) -> tuple[Tensor, ...]:
        return param * param, grad * grad

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        weights = torch.maximum(safe_sqrt(s.weight_squares), s.min_norm)
        update = torch.maximum(safe_sqrt(s.squares), s.min_norm)
        ratio = safe_divide(s.trust_coefficient * weights, update + s.eps)
        return {"ratio": torch.where((weights == 0) | (update == 0), 1.0, ratio)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad * s.ratio, {}


@dataclass(frozen=True)
class scale_by_novograd(Rule):
    """Momentum over gradients that are normalised by one second moment a leaf.

        v = b2 * v + (1 - b2) * |g|^2,   at first |g|^2
        m = b1 * m + g / (sqrt(v) + eps) + weight_decay * w

    The update is `m`. `mask` chooses the parameters to decay.

    Examples:
        >>> tx = fo.chain(fo.scale_by_novograd(), fo.scale_by_learning_rate(1e-2))

    Ginsburg et al., "Stochastic gradient methods with layer-wise adaptive moments", 2019.
    """

    betas: Betas = (0.9, 0.25)
    _: KW_ONLY
    eps: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0
    mask: Mask | None = None

    role = "optimizer"
    leaf_scalars = {"step": 0, "exp_avg_sq": 0.0}
    sums = ("squares",)
    sums_per_leaf = True
    _mask_zeroes = "weight_decay"

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"exp_avg": torch.zeros_like(param)}

    def measure(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> tuple[Tensor]:
        return (grad * grad,)

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        v = torch.where(s.step == 0, s.squares, torch.lerp(s.squares, s.exp_avg_sq, s.betas[1]))
        return {"step": s.step + 1, "exp_avg_sq": v, "spread": safe_sqrt(v) + s.eps}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m = state["exp_avg"] * s.betas[0] + (grad / s.spread + param * s.weight_decay)
        return m, {"exp_avg": m}
