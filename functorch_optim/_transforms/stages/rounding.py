"""Stages that keep the updates which are too small for half-precision weights."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._rule.fields import Seed, Traits
from ..._rule.numerics import is_half, promote, rounded_at_random
from ..._rule.promise import traceable
from ..._rule.roles import Rounding
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._trees.selectors import Mask

_CODES = 254  # An int8 remainder divides the spacing of the weights into so many parts.


@traceable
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


@traceable
@dataclass(frozen=True)
class compensate_rounding(Rule):
    """Keep updates that are too small for bf16 or fp16 weights, by compensated summation.

    What rounding takes from `w + u` is saved, and added to the next update. Put this stage last.

    Args:
        mask: The parameters to treat.
        dtype: That of the remainder. With float32, the stages before this one see the weights with
            it. `torch.int8` takes one byte, which adds 8 bits to each weight. It is rounded at
            random, so smaller updates still add up.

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
    dtype: Annotated[torch.dtype, Traits(listed=False)] = torch.float32

    role = "weights"
    raw_param = True
    residual_key = "compensation"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype not in (torch.float32, torch.int8):
            raise ValueError(
                "compensate_rounding: dtype must be torch.float32 or torch.int8, "
                f"but is {self.dtype!r}."
            )
        if self.dtype == torch.int8:  # No earlier stage can add a code to its weights.
            object.__setattr__(self, "role", Rounding.role)
            object.__setattr__(self, "needs_uniform", True)

    def init_leaf(self, param: Tensor) -> LeafState:
        if self.dtype == torch.int8:
            return {"remainder": torch.zeros_like(param, dtype=torch.int8)}
        return {"compensation": torch.zeros_like(param)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        if self.dtype != torch.int8:
            wanted = grad + state["compensation"]
            lost, _ = _lost_and_kept(wanted, param)
            return wanted - lost, {"compensation": lost}
        old = state["remainder"].to(grad.dtype) / _CODES * _spacing(promote(param), param.dtype)
        wanted = grad + torch.where(param.isfinite(), old, 0.0)
        lost, kept = _lost_and_kept(wanted, param)
        steps = (lost / _spacing(kept, param.dtype) * _CODES).nan_to_num(0.0)
        code = steps.floor() + (steps - steps.floor() > s.uniform).to(grad.dtype)
        return wanted - lost, {"remainder": code.clamp(-_CODES // 2, _CODES // 2)}


def _spacing(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance between the values of `dtype` around `x`."""
    grid = torch.finfo(dtype)
    smallest = max(grid.tiny, torch.finfo(x.dtype).tiny / grid.eps)
    return x.detach().abs().clamp(min=smallest).log2().floor().exp2() * grid.eps


def _lost_and_kept(update: Tensor, param: Tensor) -> tuple[Tensor, Tensor]:
    """What rounding the new weights takes from the update, and those weights."""
    update, weights = update.detach(), promote(param.detach())
    exact = weights + update
    # Rounded by arithmetic, because the compiler drops a cast down and up again.
    spacing = _spacing(exact, param.dtype)
    kept = (exact / spacing).round() * spacing
    return torch.where(exact.abs() == torch.inf, 0.0, update - (kept - weights)), kept
