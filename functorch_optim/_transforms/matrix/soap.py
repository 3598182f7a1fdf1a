"""SOAP."""

from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor

from ..._rule.fields import Betas, Count, Decay, NonNegative, PositiveCount, Unlisted
from ..._rule.numerics import decomposed
from ..._rule.partial_derivatives import without_derivative
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from ..first_order.adam import AdamMoments, corrected_ratio, first_moment, second_moment
from ..first_order.descent import descend
from .blocks import Blocks, BlockSize, MergeDims, blocks_of
from .kronecker import averaged_gram, bounded, eigh, multiplied, transposed
from .stacks import EXPERTS


@traceable
@dataclass(frozen=True)
class scale_by_soap(AdamMoments):
    """Adam in the eigenbases of Shampoo's statistics. For a matrix:

        u = Q_L adam(Q_L' g Q_R) Q_R'
        L = b * L + (1 - b) * g g'
        R = b * R + (1 - b) * g' g
        Q_L, Q_R = qr(L Q_L), qr(R Q_R),   every `precondition_frequency` steps

    The first step only finds the first bases, and its update is 0. Each axis of a leaf has its own
    statistics, as `gram_<axis>` and `basis_<axis>`. A leaf without any gets Adam.

    Args:
        betas: The decay rates of Adam's moments.
        eps: Keeps the denominator away from 0. It is added before the bias correction.
        shampoo_beta: The decay rate `b` of the statistics.
        precondition_frequency: The number of steps between two decompositions.
        max_precond_dim: A longer axis, such as a vocabulary, is not rotated.
        precondition_1d: Whether to rotate vectors too.
        block_size: A longer axis is cut into blocks, each with statistics of its own.
        merge_dims: Whether to join the axes of a kernel while their product is within that size,
            or else within `max_precond_dim`.
        stacks: The parameters whose first axis counts separate matrices. By default, fused experts.
        partial_derivative: Let a derivative treat the bases as constant, and not raise.

    Examples:
        >>> tx = fo.chain(fo.scale_by_soap(), fo.scale_by_learning_rate(3e-3))

    Vyas et al. propose it in arXiv 2409.11321. Their code is at github.com/nikhilvyas/SOAP.
    """

    betas: Betas = (0.95, 0.95)
    _: KW_ONLY
    shampoo_beta: Decay = 0.95
    precondition_frequency: PositiveCount = 10
    max_precond_dim: Count = 10_000
    precondition_1d: bool = False
    block_size: BlockSize = None
    merge_dims: MergeDims = False
    stacks: Mask = EXPERTS
    partial_derivative: Unlisted = False

    elementwise = False
    branch_scalars = ("is_first", "refreshes")
    leaf_scalars = {"step": 0, "has_bases": 0}
    leaf_options = ("max_precond_dim", "precondition_1d", "stacks")

    def _axes(self, leaf: Tensor) -> list[int]:
        if leaf.ndim == 1 and not self.precondition_1d:
            return []
        return [axis for axis, size in enumerate(leaf.shape) if size <= self.max_precond_dim]

    def _blocks(self, leaf: Tensor) -> Blocks:
        merge_up_to = (self.block_size or self.max_precond_dim) if self.merge_dims else None
        return blocks_of(leaf, self.stacks is True, self.block_size, merge_up_to)

    def init_leaf(self, param: Tensor) -> LeafState:
        return {**super().init_leaf(param), **self._blocks(param).first_state(self._init, param)}

    def _init(self, block: Tensor) -> LeafState:
        state = {}
        for axis in self._axes(block):
            for key in ("gram", "basis"):
                state[f"{key}_{axis}"] = block.new_zeros(block.shape[axis], block.shape[axis])
        return state

    def exact_keys(self) -> tuple[str, ...]:
        return "gram_0", "gram_1", "basis_0", "basis_1"  # a square matrix's are of its shape

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        moments = super().scalars(s)
        t = moments["step"] * s.has_bases
        return {
            **moments,
            "step": t,
            "has_bases": torch.ones_like(t),
            "is_first": 1 - s.has_bases,
            "refreshes": s.has_bases * (t % self.precondition_frequency == 0),
            "corrected_eps": s.eps,
            "one_minus_shampoo_beta": 1 - s.shampoo_beta,
        }

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        def of_block(block: Tensor, block_state: LeafState) -> Stepped:
            return self._update(bounded(block), block_state, s)

        moments = "exp_avg", "exp_avg_sq"
        update, new = self._blocks(grad).update(of_block, grad, state, moments)
        if not self.partial_derivative and new.keys() - set(moments):
            update = without_derivative(update, [grad, s.shampoo_beta], "the bases of SOAP")
        return update, new

    def _update(self, grad: Tensor, state: LeafState, s: Scalars) -> Stepped:
        grams = {i: averaged_gram(grad, i, state[f"gram_{i}"], s) for i in self._axes(grad)}
        new = {f"gram_{axis}": gram for axis, gram in grams.items()}
        if s.is_first:
            new.update({f"basis_{axis}": _eigenbasis(gram) for axis, gram in grams.items()})
            return grad * 0, new
        bases = {axis: state[f"basis_{axis}"].contiguous() for axis in grams}
        rotated = multiplied(grad, bases)
        m, v = first_moment(rotated, state, s), second_moment(rotated, state, s)
        update = multiplied(corrected_ratio(m, v, s), transposed(bases))
        for axis, old in bases.items() if s.refreshes else ():
            product = grams[axis] @ old
            order = (old * product).sum(0).argsort(descending=True, stable=True)
            new[f"basis_{axis}"] = basis = torch.linalg.qr(product.index_select(1, order)).Q
            m = multiplied(multiplied(m, {axis: old.T}), {axis: basis})
            v = v.index_select(axis, order)
        return update, {**new, "exp_avg": m, "exp_avg_sq": v}


def _eigenbasis(gram: Tensor) -> Tensor:
    return decomposed(lambda statistic: eigh(statistic)[1].to(gram), gram).flip(1)


@ready_made
def soap(
    lr: NonNegative = 3e-3,
    *,
    betas: Betas = (0.95, 0.95),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.01,
    shampoo_beta: float | Tensor | None = None,
    precondition_frequency: PositiveCount = 10,
    max_precond_dim: Count = 10_000,
    precondition_1d: bool = False,
    block_size: PositiveCount | None = None,
    merge_dims: bool = False,
    stacks: Mask | None = None,
    partial_derivative: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """SOAP: `scale_by_soap`, weight decay, then the learning rate. It takes a whole model.

    Args:
        lr: The learning rate.
        betas: The decay rates of Adam's moments.
        eps: Keeps the denominator away from 0.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights. The authors' code takes it of the new weights, and not at the first step.
        shampoo_beta: The decay rate of the statistics. `None` takes the second of `betas`.
        precondition_frequency: The number of steps between two decompositions.
        max_precond_dim: A longer axis, such as a vocabulary, is not rotated.
        precondition_1d: Whether to rotate vectors too.
        block_size: A longer axis is cut into blocks, each with statistics of its own.
        merge_dims: Whether to join the axes of a kernel while their product is within that size,
            or else within `max_precond_dim`.
        stacks: The parameters whose first axis counts separate matrices. By default, fused experts.
        partial_derivative: Let a derivative treat the bases as constant, and not raise.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.soap(3e-3, mask=fo.min_ndim(2))
    """
    direction = scale_by_soap(
        betas,
        eps=eps,
        precondition_frequency=precondition_frequency,
        max_precond_dim=max_precond_dim,
        precondition_1d=precondition_1d,
        block_size=block_size,
        merge_dims=merge_dims,
        stacks=EXPERTS if stacks is None else stacks,
        partial_derivative=partial_derivative,
    )
    beta = direction.betas[1] if shampoo_beta is None else shampoo_beta
    return descend(replace(direction, shampoo_beta=beta), lr, weight_decay, mask, decoupled=True)
