"""Sharpness-aware minimization. The runners take the second gradient; the rules here say where."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from .._core.fields import NonNegative, PositiveCount
from .._core.formula import LeafState, Scalars, Stepped
from .._core.numerics import safe_divide, safe_sqrt
from .._core.selectors import Mask
from .._core.transformation import Rule


@dataclass(frozen=True)
class sam(Rule):
    """Replace the gradient `g` by the gradient at the nearby point `w + e` where the loss is high.

        plain:     e = rho * g / (|g| + epsilon)
        adaptive:  e = rho * w^2 * g / (| |w| * g | + epsilon)

    The stages before `sam` apply to both gradients, and keep state only from the second. That
    gradient comes from `grad_fn` in a functional loop, and from a closure or `second_pass()` in
    `fo.Optimizer`. Without one, SAM raises: it never takes a plain step.

    Args:
        rho: The radius.
        adaptive: Scale the neighbourhood by the weights' size.
        epsilon: Keeps the denominator away from 0.
        mask: The leaves to perturb and to count in the norm. All get the second gradient.
        every: Perturb on steps 0, `every`, `2 * every` and so on, and use `g` on the rest. Only
            the in-place step and the adapter save the second pass; on a GPU they wait for the
            count to decide.

    Example:
        >>> tx, w = fo.chain(fo.sam(rho=1.0), fo.sgd(0.1)), torch.tensor([3.0, 4.0])
        >>> grad_fn = torch.func.grad(lambda w: w.square().sum() / 2)
        >>> tx.update(grad_fn(w), tx.init(w), w, grad_fn=grad_fn)[0]
        tensor([-0.3600, -0.4800])

    Foret et al., "Sharpness-aware minimization for efficiently improving generalization", 2021.
    """

    rho: NonNegative = 0.05
    _: KW_ONLY
    adaptive: bool = False
    epsilon: NonNegative = 1e-9
    mask: Mask | None = None
    every: PositiveCount = 1

    role = "ascent"
    sums = ("squares",)
    leaf_options = ("adaptive",)

    def _period(self) -> int:
        return self.every

    def _stretched(self, grad: Tensor, param: Tensor, s: Scalars) -> Tensor:
        return grad * param.abs() if self.adaptive else grad

    def measure(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> tuple[Tensor]:
        return (self._stretched(grad, param, s).square(),)

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        radius = s.rho if self.every == 1 else torch.where(s.count % self.every == 0, s.rho, 0.0)
        return {"reach": safe_divide(radius, safe_sqrt(s.squares) + s.epsilon)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return self._stretched(self._stretched(grad, param, s), param, s) * s.reach, {}
