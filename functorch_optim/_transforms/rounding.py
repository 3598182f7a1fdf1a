"""Stages that keep the updates which are too small for half-precision weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._rule.fields import Seed
from .._rule.numerics import is_half, promote, rounded_at_random
from .._rule.roles import Rounding
from .._rule.rule import LeafState, Rule, Stepped
from .._rule.scalars import Scalars
from .._trees.selectors import Mask


@dataclass(frozen=True)
class stochastic_rounding(Rounding):
    """Round each new bf16 or fp16 weight up or down at random, so that small updates add up.

    `w + u` becomes one of its two neighbours in the weight's dtype, with the chances that make its
    mean `w + u`. The random bits are a function of the seed, the step, the leaf's name and the
    position in it. So replicas stay equal, a resume is exact, and torch's generator is left alone.
    It keeps no state for a leaf, and leaves wider weights as they are. It must end its chain.

    Args:
        seed: Chooses the random bits. Replicas of one model need the same.
        mask: The parameters to treat.

    Examples:
        >>> tx = fo.chain(fo.sgd(1e-4), fo.stochastic_rounding())
        >>> step, w = fo.make_step(tx), torch.ones(10_000, dtype=torch.bfloat16)
        >>> state = tx.init(w)
        >>> for _ in range(100):
        ...     w, state = step(torch.ones_like(w), state, w)
        >>> round(float(w.float().mean()), 3)
        0.99

    Zamirai et al. study it in "Revisiting BFloat16 Training", arXiv 2010.06192.
    """

    seed: Seed = 0
    mask: Mask | None = None

    needs_uniform = True

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        if not is_half(param.dtype):
            return grad, {}
        largest = torch.finfo(param.dtype).max
        weights = promote(param).clamp(-largest, largest)  # An infinite one must not become NaN.
        return rounded_at_random(weights + grad, param.dtype, s.uniform) - weights, {}


@dataclass(frozen=True)
class compensate_rounding(Rule):
    """Keep updates that are too small for bf16 or fp16 weights, by compensated summation.

    What rounding takes from `w + u` is saved, in one float32 a weight, and added to the next
    update. The stages before it see the weights with that remainder. Put this stage last.

    Args:
        mask: The parameters to treat.

    Examples:
        >>> tx = fo.chain(fo.sgd(1e-4), fo.compensate_rounding())
        >>> step, w = fo.make_step(tx), torch.ones(1, dtype=torch.bfloat16)
        >>> state = tx.init(w)
        >>> for _ in range(1000):
        ...     w, state = step(torch.ones_like(w), state, w)
        >>> round(float(w), 2)
        0.9
    """

    mask: Mask | None = None

    role = "weights"
    raw_param = True
    residual_key = "compensation"

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"compensation": torch.zeros_like(param)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        wanted, weights, grid = (
            grad + state["compensation"],
            promote(param),
            torch.finfo(param.dtype),
        )
        exact = (weights + wanted).detach()
        # Rounded by arithmetic, because the compiler drops a cast down and up again.
        smallest = max(grid.tiny, torch.finfo(exact.dtype).tiny / grid.eps)
        spacing = exact.abs().clamp(min=smallest).log2().floor().exp2() * grid.eps
        lost = (wanted - ((exact / spacing).round() * spacing - weights)).detach()
        lost = torch.where(exact.abs() == torch.inf, 0.0, lost)
        return wanted - lost, {"compensation": lost}
