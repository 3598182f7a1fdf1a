"""Rules that step by the sign of a gradient."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from torch import Tensor

from .._core.fields import Betas, Hyper, NonNegative, Range
from .._core.formula import LeafState, Scalars, Stepped
from .._core.transformation import Rule

Etas = tuple[Annotated[Hyper, Range(above=0, below=1)], Annotated[Hyper, Range(above=1)]]


@dataclass(frozen=True)
class scale_by_lion(Rule):
    """Lion's direction, with Optax's defaults.

        u = sign(b1 * m + (1 - b1) * g)
        m = b2 * m + (1 - b2) * g

    Examples:
        >>> tx = fo.chain(fo.scale_by_lion(), fo.scale_by_learning_rate(1e-4))

    Chen et al., "Symbolic discovery of optimization algorithms", 2023.
    """

    betas: Betas = (0.9, 0.99)

    role = "optimizer"

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"exp_avg": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"gain1": 1 - s.betas[0], "gain2": 1 - s.betas[1]}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        mix = torch.lerp(state["exp_avg"], grad, s.gain1)
        # torch's sign of NaN is 0, which would stop a weight for good and in silence.
        sign = torch.where(mix != mix, mix, mix.sign())
        return sign, {"exp_avg": torch.lerp(state["exp_avg"], grad, s.gain2)}


@dataclass(frozen=True)
class scale_by_rprop(Rule):
    """Rprop's step, as in torch: `-sign(g) * size`. It is its chain's rate stage.

    Each value's size starts at `lr`. It grows by `etas[1]` while the gradient keeps its sign. When
    the sign flips it shrinks by `etas[0]`, and the value rests for a step.

    Args:
        lr: The first size. Later changes to it have no effect.
        etas: The factors by which a size shrinks and grows.
        step_sizes: The smallest and the largest size.

    Examples:
        >>> tx = fo.scale_by_rprop(1e-2)

    Riedmiller and Braun, "A direct adaptive method for faster backpropagation learning", 1993.
    """

    lr: NonNegative = 1e-2
    _: KW_ONLY
    etas: Etas = (0.5, 1.2)
    step_sizes: tuple[NonNegative, NonNegative] = (1e-6, 50.0)

    role = "rate"
    leaf_scalars = {"step": 0}

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"prev": torch.zeros_like(param), "step_size": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"step": s.step + 1}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        agreement = grad * state["prev"]
        factor = torch.where(agreement > 0, s.etas[1], torch.where(agreement < 0, s.etas[0], 1.0))
        size = torch.where(s.step > 1, state["step_size"], s.lr) * factor
        size = torch.clamp(size, s.step_sizes[0], s.step_sizes[1])
        kept = torch.where(agreement < 0, 0.0, grad)
        return -kept.sign() * size, {"prev": kept, "step_size": size}
