"""Shampoo."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated

from torch import Tensor
from torch.linalg import vector_norm

from ..._compat.matmul import exact_products
from ..._rule.fields import Betas, Decay, NonNegative, PositiveCount, Range, Unlisted
from ..._rule.numerics import decomposed, safe_divide
from ..._rule.partial_derivatives import without_derivative
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.selectors import Mask
from ..first_order.adam import AdamMoments, adam_step
from ..first_order.descent import descend
from .blocks import Blocks, BlockSize, MergeDims, blocks_of
from .kronecker import averaged_gram, bounded, eigh, multiplied
from .stacks import EXPERTS

Floor = Annotated[float | Tensor, Range(above=0, at_most=1)]


@traceable
@dataclass(frozen=True)
class scale_by_shampoo(AdamMoments):
    """The momentum between inverse roots of its statistics, at Adam's length. For a matrix block:

        L = b * L + (1 - b) * g g'
        R = b * R + (1 - b) * g' g
        P_L, P_R = L^(-1/4), R^(-1/4),   every `precondition_frequency` steps
        d = P_L m P_R
        u = d * |adam(g)| / |d|

    A block with `k` axes takes the power `-1 / (2 k)` on each. Until the first roots, the update is
    Adam's.

    Args:
        betas: The decay rates of the momentum `m` and of Adam's second moment.
        eps: Keeps Adam's denominator away from 0.
        shampoo_beta: The decay rate `b` of the statistics.
        matrix_eps: An eigenvalue counts as at least this fraction of the largest.
        precondition_frequency: The number of steps between two decompositions.
        block_size: A longer axis is cut into blocks, each with statistics and a length of its own.
        merge_dims: Whether to join the axes of a kernel while their product fits a block.
        stacks: The parameters whose first axis counts separate matrices. By default, fused experts.
        partial_derivative: Let a derivative treat the roots as constant, and not raise.

    Examples:
        >>> tx = fo.chain(fo.scale_by_shampoo(), fo.scale_by_learning_rate(1e-3))

    This is the form of Shi et al., arXiv 2309.06497, which won AlgoPerf. They add a constant to the
    eigenvalues. The relative bound here serves gradients of any size.
    """

    _: KW_ONLY
    shampoo_beta: Decay = 0.999
    matrix_eps: Floor = 1e-6
    precondition_frequency: PositiveCount = 10
    block_size: BlockSize = 1024
    merge_dims: MergeDims = True
    stacks: Mask = EXPERTS
    partial_derivative: Unlisted = False

    elementwise = False
    branch_scalars = ("has_roots", "refreshes")
    leaf_options = ("matrix_eps", "stacks")

    def _blocks(self, leaf: Tensor) -> Blocks:
        merge_up_to = (self.block_size or 1024) if self.merge_dims else None
        return blocks_of(leaf, self.stacks is True, self.block_size, merge_up_to)

    def init_leaf(self, param: Tensor) -> LeafState:
        return {**super().init_leaf(param), **self._blocks(param).first_state(_init, param)}

    def exact_keys(self) -> tuple[str, ...]:
        # The roots would magnify the momentum's rounding errors, in the directions that have had
        # no gradient. The other keys have the shape of a square matrix.
        return "exp_avg", "gram_0", "gram_1", "root_0", "root_1"

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        moments = super().scalars(s)
        return {
            **moments,
            "has_roots": moments["step"] >= self.precondition_frequency,
            "refreshes": moments["step"] % self.precondition_frequency == 0,
            "one_minus_shampoo_beta": 1 - s.shampoo_beta,
        }

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        def of_block(block: Tensor, block_state: LeafState) -> Stepped:
            return self._update(bounded(block), block_state, s)

        moments = "exp_avg", "exp_avg_sq"
        with exact_products():  # The roots magnify the rounding errors of TF32 to several percent.
            update, new = self._blocks(grad).update(of_block, grad, state, moments)
        if not self.partial_derivative:
            update = without_derivative(update, [grad, s.shampoo_beta], "the roots of Shampoo")
        return update, new

    def _update(self, grad: Tensor, state: LeafState, s: Scalars) -> Stepped:
        (adam, new), roots = adam_step(grad, state, s), {}
        for axis in _axes(grad):
            gram = new[f"gram_{axis}"] = averaged_gram(grad, axis, state[f"gram_{axis}"], s)
            roots[axis] = state[f"root_{axis}"].contiguous()
            if s.has_roots and s.refreshes:
                roots[axis] = new[f"root_{axis}"] = self._inverse_root(gram, 2 * grad.ndim)
        if not s.has_roots:
            return adam, new
        direction = multiplied(new["exp_avg"], roots)
        return direction * safe_divide(vector_norm(adam), vector_norm(direction)), new

    def _inverse_root(self, gram: Tensor, degree: int) -> Tensor:
        """It is scaled to a norm of at most 1, so that no product with it overflows."""

        def root(statistic: Tensor) -> Tensor:
            values, vectors = eigh(statistic)
            relative = safe_divide(values, values[-1] * self.matrix_eps).clamp(min=1)
            halves: Tensor = (vectors * relative ** (-0.5 / degree)).to(gram)
            return halves @ halves.T

        return decomposed(root, gram)


def _axes(block: Tensor) -> range:
    return range(block.ndim if block.numel() else 0)


def _init(block: Tensor) -> LeafState:
    state = {}
    for axis in _axes(block):
        size = block.shape[axis]
        state[f"gram_{axis}"] = block.new_zeros(size, size)
        state[f"root_{axis}"] = block.new_ones(size).diag_embed()
    return state


@ready_made
def shampoo(
    lr: NonNegative = 1e-3,
    *,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    shampoo_beta: float | Tensor | None = None,
    matrix_eps: Floor = 1e-6,
    precondition_frequency: PositiveCount = 10,
    block_size: PositiveCount | None = 1024,
    merge_dims: bool = True,
    stacks: Mask | None = None,
    partial_derivative: bool = False,
    mask: Mask | None = None,
) -> GradientTransformation:
    """Shampoo: `scale_by_shampoo`, weight decay, then the learning rate. It takes a whole model.

    Its steps have the length of AdamW's, so begin with the rate and the decay that suit AdamW.

    Args:
        lr: The learning rate.
        betas: The decay rates of the momentum and of Adam's second moment.
        eps: Keeps Adam's denominator away from 0.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights.
        shampoo_beta: The decay rate of the statistics. `None` takes the second of `betas`.
        matrix_eps: An eigenvalue counts as at least this fraction of the largest.
        precondition_frequency: The number of steps between two decompositions.
        block_size: A longer axis is cut into blocks, each with statistics and a length of its own.
        merge_dims: Whether to join the axes of a kernel while their product fits a block.
        stacks: The parameters whose first axis counts separate matrices. By default, fused experts.
        partial_derivative: Let a derivative treat the roots as constant, and not raise.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.shampoo(1e-3, weight_decay=0.1, mask=fo.min_ndim(2))
    """
    direction = scale_by_shampoo(
        betas,
        eps=eps,
        matrix_eps=matrix_eps,
        precondition_frequency=precondition_frequency,
        block_size=block_size,
        merge_dims=merge_dims,
        stacks=EXPERTS if stacks is None else stacks,
        partial_derivative=partial_derivative,
    )
    beta = direction.betas[1] if shampoo_beta is None else shampoo_beta
    return descend(replace(direction, shampoo_beta=beta), lr, weight_decay, mask, decoupled=True)
