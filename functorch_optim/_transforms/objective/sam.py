"""Sharpness-aware minimization. The rules say where the second gradient is taken."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from torch import Tensor

from ..._rule.fields import Count, NonNegative, PositiveCount, Traits
from ..._rule.numerics import safe_divide, safe_sqrt
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.roles import Ascent
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask, regex
from ..._wrappers.chain import chain


@dataclass(frozen=True)
class _NormalizedAscent(Ascent):
    """The perturbation `e = rho * T^2 g / (|T g| + epsilon)`, for a diagonal `T`."""

    rho: NonNegative = 0.05
    _: KW_ONLY
    epsilon: NonNegative = 1e-9
    mask: Mask | None = None
    every: PositiveCount = 1
    start: Annotated[Count, Traits(listed=False)] = 0

    sums = ("squares",)

    def ascent_due(self, count: Tensor) -> Tensor | None:
        if (self.start, self.every) == (0, 1):
            return None
        return (count >= self.start) & ((count - self.start) % self.every == 0)

    def _stretched(self, grad: Tensor, param: Tensor, s: Scalars) -> Tensor:
        """`T g`"""
        return grad

    def measure(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> tuple[Tensor]:
        return (self._stretched(grad, param, s).square(),)

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"rho_over_norm": safe_divide(s.rho, safe_sqrt(s.squares) + s.epsilon)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return self._stretched(self._stretched(grad, param, s), param, s) * s.rho_over_norm, {}


@traceable
@dataclass(frozen=True, kw_only=True)
class sam(_NormalizedAscent):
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
        every: Perturb on steps `start`, `start + every` and so on, and use `g` on the rest.
        start: The number of steps without SAM at the beginning. A step that does not perturb makes
            no second pass, except in a pure update that is traced, transformed or on a GPU. In
            place, a GPU waits for the count to decide.

    Examples:
        >>> tx, w = fo.chain(fo.sam(rho=1.0), fo.sgd(0.1)), torch.tensor([3.0, 4.0])
        >>> grad_fn = torch.func.grad(lambda w: w.square().sum() / 2)
        >>> tx.update(grad_fn(w), tx.init(w), w, grad_fn=grad_fn)[0]
        tensor([-0.3600, -0.4800])
    """

    adaptive: bool = False

    leaf_options = ("adaptive",)

    def _stretched(self, grad: Tensor, param: Tensor, s: Scalars) -> Tensor:
        return grad * param.abs() if self.adaptive else grad


# An LSTM has `bias_ih_l0`, and a parametrization makes `bias.original`.
_BIASES = regex(r"bias[^.]*(\.original\d*)?$", optional=True)


@traceable
@dataclass(frozen=True)
class asam(_NormalizedAscent):
    """Adaptive SAM as its authors have it: a floor under the weights' size, and biases unscaled.

        T = |w| + eta,   or 1 for a bias
        e = rho * T^2 * g / (|T * g| + epsilon)

    Args:
        rho: The radius.
        eta: The floor.
        bias_mask: The biases. By default, the parameters with `bias` in their own name.
        epsilon: As in `fo.sam`.
        mask: As in `fo.sam`.
        every: As in `fo.sam`.
        start: As in `fo.sam`.

    Examples:
        >>> tx = fo.chain(fo.asam(rho=0.5), fo.sgd(0.1, momentum=0.9))

    The authors' code is at github.com/SamsungLabs/ASAM.
    """

    rho: NonNegative = 0.5
    _: KW_ONLY
    eta: NonNegative = 0.01
    bias_mask: Mask = _BIASES

    def _stretched(self, grad: Tensor, param: Tensor, s: Scalars) -> Tensor:
        return grad * torch.where(s.bias_mask > 0, 1.0, param.abs() + s.eta)


@traceable
@dataclass(frozen=True, kw_only=True)
class gsam_ascent(sam):
    """SAM that keeps the first gradient for `gsam_descent`."""

    scratch_keys = ("first_grad",)

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return super().update_leaf(grad, state, param, s)[0], {"first_grad": grad}


@traceable
@dataclass(frozen=True)
class gsam_descent(Rule):
    """Take from the second gradient a share of the first one's part at right angles to it."""

    alpha: Annotated[NonNegative, Traits(group_key="gsam_alpha")]

    sums = ("overlap", "squares")
    scratch_keys = ("first_grad",)

    def measure(
        self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars
    ) -> tuple[Tensor, ...]:
        return state["first_grad"] * grad, grad * grad

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"along": safe_divide(s.overlap, s.squares)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        across = state["first_grad"] - grad * s.along
        return grad - across * s.alpha, {}


@ready_made
def gsam(
    rho: NonNegative = 0.05,
    *,
    alpha: NonNegative = 0.1,
    adaptive: bool = False,
    epsilon: NonNegative = 1e-9,
    start: Count = 0,
) -> GradientTransformation:
    """SAM that also narrows the gap between the perturbed and the plain loss.

        u = g2 - alpha * (g1 - <g1, g2> / |g2|^2 * g2)

    It keeps the first gradient `g1` until the second, `g2`, is there: one more copy of the model.

    Args:
        rho: The radius. Pass a schedule to let it follow the learning rate.
        alpha: The weight of the correction. Param groups show it as `gsam_alpha`.
        adaptive: As in `fo.sam`.
        epsilon: As in `fo.sam`.
        start: As in `fo.sam`.

    Examples:
        >>> tx = fo.chain(fo.gsam(rho=0.1, alpha=0.2), fo.adamw(1e-3))
    """
    return chain(
        gsam_ascent(rho, adaptive=adaptive, epsilon=epsilon, start=start), gsam_descent(alpha)
    )
