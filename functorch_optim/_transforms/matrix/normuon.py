"""NorMuon."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from ..._rule.fields import Betas, Count, Decay, Fraction, NonNegative, PositiveCount
from ..._rule.numerics import lerp, safe_divide, safe_sqrt
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.hidden import hidden_matrices
from ..._trees.selectors import Mask
from ..._wrappers.chain import chain
from ..._wrappers.partition import partition
from ..first_order.adam import adamw
from ..first_order.descent import descend
from .muon import Adjustment, BatchDims, Blocks, Iterations, OnMatrices, scale_by_muon
from .newton_schulz import JORDANS, Coefficients
from .stacks import EXPERTS

_EPS = 1e-10


@traceable
@dataclass(frozen=True)
class scale_by_row_rms(OnMatrices):
    """Even out the sizes of a matrix's rows, and keep its length. It makes NorMuon of Muon.

        v = beta2 * v + (1 - beta2) * the mean of u^2 in each row
        d = u / (sqrt(v) + 1e-10)
        u = d * |u| / |d|

    Args:
        beta2: The decay rate of `v`.
        batch_dims: How many leading axes of every leaf count separate matrices.
        blocks: Into how many equal parts to cut a matrix's rows and its columns.
        stacks: The parameters whose first axis counts separate matrices. By default, fused experts.

    Examples:
        >>> tx = fo.chain(fo.scale_by_muon(), fo.scale_by_row_rms(), fo.scale_by_learning_rate(0.1))

    Li et al. propose it in arXiv 2510.05491. Their code keeps the length, as here. Their paper sets
    it to a root mean square of 0.2, which `adjust_lr_fn="match_rms_adamw"` nearly gives.
    """

    beta2: Decay = 0.95
    _: KW_ONLY
    batch_dims: BatchDims = 0
    blocks: Blocks = (1, 1)
    stacks: Mask = EXPERTS

    leaf_options = ("stacks",)

    def init_leaf(self, param: Tensor) -> LeafState:
        self._check(param)
        return {"second_momentum_buffer": param.new_zeros(*self._matrices(param).shape[:-1], 1)}

    def exact_keys(self) -> tuple[str, ...]:
        return ("second_momentum_buffer",)  # It has the shape of a matrix with one column.

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"one_minus_beta2": 1 - s.beta2}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        u = self._matrices(grad)
        rows = u.norm(dim=-1, keepdim=True)
        squares = rows.square() / max(u.shape[-1], 1)
        v = lerp(state["second_momentum_buffer"], squares, s.one_minus_beta2)
        gains = 1 / (safe_sqrt(v) + _EPS)
        before, after = rows.norm(dim=-2, keepdim=True), (rows * gains).norm(dim=-2, keepdim=True)
        update = self._as_leaf(u * (gains * safe_divide(before, after)), grad)
        return update, {"second_momentum_buffer": v}


@ready_made
def normuon(
    lr: NonNegative = 1e-3,
    *,
    weight_decay: NonNegative = 0.1,
    momentum: Fraction = 0.95,
    beta2: Decay = 0.95,
    nesterov: bool = True,
    ns_coefficients: Coefficients = JORDANS,
    eps: NonNegative = 1e-7,
    ns_steps: Iterations = 5,
    adjust_lr_fn: Adjustment | None = None,
    batch_dims: Count = 0,
    blocks: tuple[PositiveCount, PositiveCount] = (1, 1),
    bfloat16: bool = False,
    stacks: Mask | None = None,
    mask: Mask | None = None,
) -> GradientTransformation:
    """NorMuon: `scale_by_muon`, `scale_by_row_rms`, weight decay, then the learning rate.

    Its steps have the length of `fo.muon`'s, so it takes the same rate. It is meant for a network's
    hidden matrices. `normuon_with_adamw` takes a whole model.

    Args:
        lr: The learning rate.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights.
        momentum: The average's decay rate.
        beta2: The decay rate of each row's mean square.
        nesterov: Whether to look one step ahead.
        ns_coefficients: As in `scale_by_muon`.
        eps: The smallest norm to divide by.
        ns_steps: The number of iterations.
        adjust_lr_fn: As in `scale_by_muon`.
        batch_dims: How many leading axes of every leaf count separate matrices.
        blocks: Into how many equal parts to cut a matrix's rows and its columns.
        bfloat16: Iterate in bf16, which is much faster on a GPU.
        stacks: The parameters whose first axis counts separate matrices. By default, fused experts.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.normuon(0.02, ns_coefficients="polar_express")
    """
    stacks = EXPERTS if stacks is None else stacks
    orthogonal = scale_by_muon(
        momentum,
        nesterov=nesterov,
        ns_coefficients=ns_coefficients,
        eps=eps,
        ns_steps=ns_steps,
        adjust_lr_fn=adjust_lr_fn,
        batch_dims=batch_dims,
        blocks=blocks,
        bfloat16=bfloat16,
        stacks=stacks,
    )
    even = scale_by_row_rms(beta2, batch_dims=batch_dims, blocks=blocks, stacks=stacks)
    return descend(chain(orthogonal, even), lr, weight_decay, mask, decoupled=True)


@ready_made
def normuon_with_adamw(
    lr: NonNegative = 1e-3,
    *,
    weight_decay: NonNegative = 0.1,
    momentum: Fraction = 0.95,
    beta2: Decay = 0.95,
    betas: Betas = (0.9, 0.95),
    eps: NonNegative = 1e-8,
    ns_coefficients: Coefficients = JORDANS,
    ns_steps: Iterations = 5,
    bfloat16: bool = False,
    embeddings: Mask | None = None,
    head: Mask | None = None,
    others: Mask | None = None,
    stacks: Mask | None = None,
    mask: Mask | None = None,
) -> GradientTransformation:
    """`muon_with_adamw` with NorMuon in Muon's place. The parts are called `normuon` and `adamw`.

    Args:
        lr: The learning rate.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights.
        momentum: The decay rate of NorMuon's average.
        beta2: The decay rate of each row's mean square.
        betas: The decay rates of AdamW's moments.
        eps: Keeps AdamW's denominator away from 0.
        ns_coefficients: As in `scale_by_muon`.
        ns_steps: The number of iterations.
        bfloat16: Iterate in bf16, which is much faster on a GPU.
        embeddings: The embeddings, if they do not have one of the usual names. False says that
            there are none.
        head: The same for the output layer.
        others: What else goes to AdamW, if not the usual routers and tables.
        stacks: The parameters whose first axis counts separate matrices. By default, fused experts.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.normuon_with_adamw(3e-3, mask=fo.min_ndim(2))
    """
    for_hidden = normuon(
        lr,
        weight_decay=weight_decay,
        momentum=momentum,
        beta2=beta2,
        ns_coefficients=ns_coefficients,
        ns_steps=ns_steps,
        adjust_lr_fn="match_rms_adamw",
        bfloat16=bfloat16,
        stacks=stacks,
        mask=mask,
    )
    for_the_rest = adamw(lr, betas=betas, eps=eps, weight_decay=weight_decay, mask=mask)
    hidden = hidden_matrices(embeddings=embeddings, head=head, others=others)
    return partition({"normuon": (hidden, for_hidden), "adamw": (None, for_the_rest)})
