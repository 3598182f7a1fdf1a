"""Muon."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import torch
from torch import Tensor
from typing_extensions import TypeAliasType

from ..._compat.stacks import past_vmap
from ..._rule.fields import Betas, Count, Fraction, NonNegative, PositiveCount, Range, Traits
from ..._rule.numerics import lerp
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._trees.hidden import hidden_matrices
from ..._trees.selectors import Mask
from ..._wrappers.partition import partition
from ..first_order.adam import adamw
from ..first_order.descent import descend
from .newton_schulz import JORDANS, Coefficients, iterated, polynomials
from .stacks import EXPERTS

Iterations = Annotated[int, Range(at_least=0, below=100)]
Adjustment = TypeAliasType(
    "Adjustment", Literal["original", "match_rms_adamw", "spectral_unclamped"]
)
# Param groups do not show these, because older distributed checkpoints have no such keys.
BatchDims = Annotated[Count, Traits(listed=False)]
Blocks = Annotated[tuple[PositiveCount, PositiveCount], Traits(listed=False)]
InBfloat16 = Annotated[bool, Traits(listed=False)]


class OnMatrices(Rule):
    """A rule that sees each leaf as matrices, by its `batch_dims`, `blocks` and `stacks`."""

    elementwise = False
    takes_stacks = True

    if TYPE_CHECKING:  # Each subclass has these fields in a place of its own.
        batch_dims: int
        blocks: tuple[int, int]
        stacks: Mask

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_dims:  # Every leaf is a stack then.
            object.__setattr__(self, "stacks", False)

    def _leading_axes(self) -> int:
        return self.batch_dims or int(self.stacks is True)

    def _check(self, param: Tensor) -> None:
        leading = self._leading_axes()
        shape, kind = tuple(param.shape), "stack of matrices" if leading else "matrix"
        if param.ndim < leading + 2:
            raise ValueError(
                f"its shape {shape} is not a {kind}. Send it to another optimizer with "
                "fo.partition, or use fo.muon_with_adamw."
            )
        rows, columns = shape[leading], math.prod(shape[leading + 1 :])
        if rows % self.blocks[0] or columns % self.blocks[1]:
            raise ValueError(
                f"its shape {shape} cannot be cut into {self.blocks} equal blocks. Give those "
                "blocks only to the fused matrices, with fo.partition."
            )

    def _matrices(self, leaf: Tensor) -> Tensor:
        x, (down, across) = leaf.flatten(self._leading_axes() + 1), self.blocks
        if down * across == 1:
            return x
        rows, columns = x.shape[-2] // down, x.shape[-1] // across
        return x.reshape(*x.shape[:-2], down, rows, across, columns).transpose(-3, -2)

    def _as_leaf(self, matrices: Tensor, like: Tensor) -> Tensor:
        x = matrices if self.blocks == (1, 1) else matrices.transpose(-3, -2)
        return x.to(like.dtype).reshape(like.shape)


@traceable
@dataclass(frozen=True)
class scale_by_muon(OnMatrices):
    """Momentum, made nearly orthogonal by Newton-Schulz iterations.

        m = momentum * m + (1 - momentum) * g
        X = (1 - momentum) * g + momentum * m,   or m without Nesterov
        X = X / max(|X|, eps)
        X = a * X + (b * XX' + c * XX'XX') X,    `ns_steps` times

    A convolution's kernel counts as the matrix `(out, rest)`, and a vector is refused. The defaults
    are torch's, except that it iterates in at least float32.

    Args:
        momentum: The average's decay.
        nesterov: Whether to look one step ahead.
        ns_coefficients: `a`, `b` and `c`, or a list with those of each iteration. The name
            `"polar_express"` gives Amsel et al.'s, which converge faster, for any `ns_steps`.
        eps: The smallest norm to divide by.
        ns_steps: The number of iterations.
        adjust_lr_fn: Scale by `sqrt(max(1, rows / columns))` (`None` or `"original"`), by
            `0.2 * sqrt(max(rows, columns))` (`"match_rms_adamw"`), or by `sqrt(rows / columns)`
            (`"spectral_unclamped"`).
        batch_dims: How many leading axes of every leaf count separate matrices.
        blocks: Into how many equal parts to cut a matrix's rows and its columns. Each block is
            treated by itself, so `(3, 1)` suits a `Linear` for queries, keys and values.
        bfloat16: Iterate in bf16, as torch does, which is much faster on a GPU.
        stacks: The parameters whose first axis counts separate matrices. By default, fused experts.

    Examples:
        >>> tx = fo.chain(fo.scale_by_muon(), fo.scale_by_learning_rate(0.02))
    """

    momentum: Fraction = 0.95
    _: KW_ONLY
    nesterov: bool = True
    ns_coefficients: Coefficients = JORDANS
    eps: NonNegative = 1e-7
    ns_steps: Iterations = 5
    adjust_lr_fn: Adjustment | None = None
    batch_dims: BatchDims = 0
    blocks: Blocks = (1, 1)
    bfloat16: InBfloat16 = False
    stacks: Mask = EXPERTS

    role = "optimizer"
    leaf_options = ("nesterov", "ns_coefficients", "ns_steps", "adjust_lr_fn", "stacks")

    def __post_init__(self) -> None:
        super().__post_init__()
        polynomials(self.ns_coefficients, self.ns_steps)

    def init_leaf(self, param: Tensor) -> LeafState:
        self._check(param)
        polynomials(self.ns_coefficients, self.ns_steps)  # A group may have set one of the two.
        return {"momentum_buffer": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"one_minus_momentum": 1 - s.momentum}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        m = lerp(state["momentum_buffer"], grad, s.one_minus_momentum)
        x = self._matrices(lerp(grad, m, s.momentum) if self.nesterov else m)
        rows, columns = x.shape[-2:]
        if self.adjust_lr_fn == "match_rms_adamw":
            size = 0.2 * max(rows, columns) ** 0.5
        elif self.adjust_lr_fn == "spectral_unclamped":
            size = (rows / max(columns, 1)) ** 0.5
        else:
            size = (max(rows, columns) / max(columns, 1)) ** 0.5
        norm = torch.maximum(torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True), s.eps)
        x = x.bfloat16() / norm.bfloat16() if self.bfloat16 else x / norm
        triples = polynomials(self.ns_coefficients, self.ns_steps)
        x = past_vmap(lambda x: iterated(x, triples, size), x) if triples else x * size
        return self._as_leaf(x, grad), {"momentum_buffer": m}


@ready_made
def muon(
    lr: NonNegative = 1e-3,
    *,
    weight_decay: NonNegative = 0.1,
    momentum: Fraction = 0.95,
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
    """`torch.optim.Muon`: `scale_by_muon`, weight decay, then the learning rate.

    It is meant for a network's hidden matrices. `muon_with_adamw` takes a whole model.

    Args:
        lr: The learning rate.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights.
        momentum: The average's decay rate.
        nesterov: Whether to look one step ahead.
        ns_coefficients: As in `scale_by_muon`.
        eps: The smallest norm to divide by.
        ns_steps: The number of iterations.
        adjust_lr_fn: Scale by `sqrt(max(1, rows / columns))` (`None` or `"original"`), by
            `0.2 * sqrt(max(rows, columns))` (`"match_rms_adamw"`), or by `sqrt(rows / columns)`
            (`"spectral_unclamped"`).
        batch_dims: How many leading axes of every leaf count separate matrices.
        blocks: Into how many equal parts to cut a matrix's rows and its columns. Each block is
            treated by itself, so `(3, 1)` suits a `Linear` for queries, keys and values.
        bfloat16: Iterate in bf16, as torch does, which is much faster on a GPU.
        stacks: The parameters whose first axis counts separate matrices. By default, fused experts.
        mask: The parameters to decay.

    Examples:
        >>> parts = {
        ...     "attention": (fo.glob("*.qkv.weight"), fo.muon(0.02, blocks=(3, 1))),
        ...     "hidden": (fo.hidden_matrices(), fo.muon(0.02)),
        ...     "rest": (None, fo.adamw(3e-4)),
        ... }
        >>> tx = fo.partition(parts)
    """
    direction = scale_by_muon(
        momentum,
        nesterov=nesterov,
        ns_coefficients=ns_coefficients,
        eps=eps,
        ns_steps=ns_steps,
        adjust_lr_fn=adjust_lr_fn,
        batch_dims=batch_dims,
        blocks=blocks,
        bfloat16=bfloat16,
        stacks=EXPERTS if stacks is None else stacks,
    )
    return descend(direction, lr, weight_decay, mask, decoupled=True)


@ready_made
def muon_with_adamw(
    lr: NonNegative = 1e-3,
    *,
    weight_decay: NonNegative = 0.1,
    momentum: Fraction = 0.95,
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
    """Muon for the hidden matrices and kernels, and AdamW for all other parameters.

    Muon's update is scaled to the size of AdamW's (`"match_rms_adamw"`), so one rate serves both.
    Each expert is a matrix of its own. AdamW takes the embeddings, the head, routers and vectors.
    The parts are called `muon` and `adamw`, and `fo.hidden_matrices` tells them apart.

    Args:
        lr: The learning rate.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights.
        momentum: The decay rate of Muon's average.
        betas: The decay rates of AdamW's moments.
        eps: Keeps AdamW's denominator away from 0.
        ns_coefficients: As in `scale_by_muon`.
        ns_steps: The number of iterations.
        bfloat16: Iterate in bf16, as torch does, which is much faster on a GPU.
        embeddings: The embeddings, if they do not have one of the usual names. False says that
            there are none.
        head: The same for the output layer.
        others: What else goes to AdamW, if not the usual routers and tables.
        stacks: The parameters whose first axis counts separate matrices. By default, fused experts.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.muon_with_adamw(3e-3, mask=fo.min_ndim(2))
        >>> names = "wte.weight", "h.0.mlp.weight", "lm_head.weight"
        >>> params = {name: torch.zeros(8, 8) for name in names}
        >>> list(tx.init(params)["momentum_buffer"])
        ['h.0.mlp.weight']

    Liu et al. give this scale in "Muon is Scalable for LLM Training", arXiv 2502.16982.
    """
    for_hidden = muon(
        lr,
        weight_decay=weight_decay,
        momentum=momentum,
        ns_coefficients=ns_coefficients,
        ns_steps=ns_steps,
        adjust_lr_fn="match_rms_adamw",
        bfloat16=bfloat16,
        stacks=stacks,
        mask=mask,
    )
    for_the_rest = adamw(lr, betas=betas, eps=eps, weight_decay=weight_decay, mask=mask)
    hidden = hidden_matrices(embeddings=embeddings, head=head, others=others)
    return partition({"muon": (hidden, for_hidden), "adamw": (None, for_the_rest)})
