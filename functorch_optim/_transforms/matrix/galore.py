"""GaLore."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ..._rule.fields import Betas, NonNegative, PositiveCount, Unlisted
from ..._rule.numerics import decomposed
from ..._rule.partial_derivatives import without_derivative
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from ..first_order.adam import AdamMoments, adam_step
from ..first_order.descent import descend
from .stacks import EXPERTS, init_each, update_each


@traceable
@dataclass(frozen=True)
class scale_by_galore(AdamMoments):
    """Adam on a low-rank projection of each matrix's gradient, which makes its moments small.

        P = the first `rank` left singular vectors of g,   every `update_proj_gap` steps
        u = scale * P adam(P' g)

    That is for a wide matrix. Any other is projected from the right. A leaf that is no matrix gets
    Adam, without the scale.

    Args:
        betas: The decay rates of Adam's moments.
        eps: Keeps the denominator away from 0. It is added before the bias correction.
        rank: The number of singular vectors to keep, if the matrix has so many.
        update_proj_gap: The number of steps between two decompositions.
        scale: The factor of a matrix's update.
        stacks: The parameters whose first axis counts separate matrices. By default, fused experts.
        partial_derivative: Let a derivative treat the projection as constant, and not raise.

    Examples:
        >>> fo.scale_by_galore(rank=4).init(torch.zeros(100, 30))["exp_avg"][""].shape
        torch.Size([100, 4])

    Zhao et al. propose it in arXiv 2403.03507. Their code is at github.com/jiaweizzhao/GaLore.
    """

    _: KW_ONLY
    eps: NonNegative = 1e-6
    rank: PositiveCount = 128
    update_proj_gap: PositiveCount = 200
    scale: NonNegative = 0.25
    stacks: Mask = EXPERTS
    partial_derivative: Unlisted = False

    elementwise = False
    branch_scalars = ("refreshes",)
    leaf_options = ("rank", "stacks")

    def init_leaf(self, param: Tensor) -> LeafState:
        return init_each(self._init, param) if self.stacks is True else self._init(param)

    def _init(self, param: Tensor) -> LeafState:
        if param.ndim != 2:
            return super().init_leaf(param)
        (rows, columns), rank = param.shape, min(self.rank, *param.shape)
        projected = param.new_zeros((rank, columns) if rows < columns else (rows, rank))
        projector = param.new_zeros(min(rows, columns), rank)
        return {**super().init_leaf(projected), "projector": projector}

    def exact_keys(self) -> tuple[str, ...]:
        return ("projector",)

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        refreshes = s.step % self.update_proj_gap == 0
        return {**super().scalars(s), "corrected_eps": s.eps, "refreshes": refreshes}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        if self.stacks is True:
            return update_each(lambda grad, state: self._update(grad, state, s), grad, state)
        return self._update(grad, state, s)

    def _update(self, grad: Tensor, state: LeafState, s: Scalars) -> Stepped:
        if grad.ndim != 2:
            return adam_step(grad, state, s)
        is_wide, p = grad.shape[0] < grad.shape[1], state["projector"]
        if s.refreshes:
            p = decomposed(_left_vectors if is_wide else _right_vectors, grad)[:, : self.rank]
            p = p.clone(memory_format=torch.contiguous_format)
        ratio, moments = adam_step(p.T @ grad if is_wide else grad @ p, state, s)
        ratio = ratio * s.scale
        if not self.partial_derivative:
            ratio = without_derivative(ratio, [grad], "the projection of GaLore")
        return p @ ratio if is_wide else ratio @ p.T, {**moments, "projector": p}


def _left_vectors(x: Tensor) -> Tensor:
    vectors: Tensor = torch.linalg.svd(x, full_matrices=False).U
    return vectors


def _right_vectors(x: Tensor) -> Tensor:
    vectors: Tensor = torch.linalg.svd(x, full_matrices=False).Vh.T
    return vectors


@ready_made
def galore(
    lr: NonNegative = 1e-3,
    *,
    rank: PositiveCount = 128,
    update_proj_gap: PositiveCount = 200,
    scale: NonNegative = 0.25,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
    stacks: Mask | None = None,
    partial_derivative: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """GaLore: `scale_by_galore`, weight decay, then the learning rate. It takes a whole model.

    The authors leave the embeddings and the head to plain AdamW, as the example does.

    Args:
        lr: The learning rate.
        rank: The number of singular vectors to keep, if the matrix has so many.
        update_proj_gap: The number of steps between two decompositions.
        scale: The factor of a matrix's update.
        betas: The decay rates of Adam's moments.
        eps: Keeps the denominator away from 0.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights. The authors' code takes it of the new weights.
        stacks: The parameters whose first axis counts separate matrices. By default, fused experts.
        partial_derivative: Let a derivative treat the projection as constant, and not raise.
        mask: The parameters to decay.

    Examples:
        >>> low_rank = fo.hidden_matrices(), fo.galore(0.01, rank=128)
        >>> tx = fo.partition({"galore": low_rank, "adamw": (None, fo.adamw(0.01))})
    """
    direction = scale_by_galore(
        betas,
        eps=eps,
        rank=rank,
        update_proj_gap=update_proj_gap,
        scale=scale,
        stacks=EXPERTS if stacks is None else stacks,
        partial_derivative=partial_derivative,
    )
    return descend(direction, lr, weight_decay, mask, decoupled=True)
