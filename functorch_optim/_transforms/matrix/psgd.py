"""PSGD with a Kronecker product as its preconditioner."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..._rule.fields import Count, Decay, Fraction, NonNegative, Positive, Range, Seed
from ..._rule.numerics import lerp
from ..._rule.promise import traceable
from ..._rule.ready_made import ready_made
from ..._rule.rule import LeafState, Rule, Stepped
from ..._rule.scalars import Scalars
from ..._rule.transformation import GradientTransformation
from ..._schedules.decays import exponential_decay
from ..._trees.selectors import Mask
from ..first_order.descent import descend
from .blocks import Blocks, MergeDims, blocks_of
from .kronecker import bounded, multiplied, transposed, unfolded
from .stacks import EXPERTS

Scale = Annotated[float | Tensor, Range(above=0)]
ANNEALED = exponential_decay(1.0, 1000, 1 / math.e, transition_begin=500, end_value=0.03)
_LARGEST_RMS = 1.1
_NOISE = 2**-11.5  # This is the root of float32's resolution.
_MOST_STRIPS, _NARROWEST_STRIP = 4, 192


@traceable
@dataclass(frozen=True)
class scale_by_psgd_kron(Rule):
    """The momentum, whitened by a triangular factor for each axis. For a matrix:

        m = the average of g, corrected for its bias
        A = Q_L (m + noise * V) Q_R',   B = Q_L^-T V Q_R^-1,   for a Gaussian probe V
        Q_L = Q_L - precond_lr * triu(A A' - B B') Q_L / |A A' + B B'|,   and Q_R likewise
        u = Q_L' Q_L m Q_R' Q_R,   scaled down to a root mean square of at most 1.1

    The factors learn at some steps only. `noise` is `eps + 3.5e-4 * mean(|m|)`, and keeps them
    finite where the gradient is 0. The probe is a function of the seed, the step and the leaf's
    name, so replicas stay equal and a resume is exact. A vector gets a diagonal factor.

    Args:
        momentum: The average's decay rate.
        precond_lr: The learning rate of the factors.
        preconditioner_update_probability: The share of the steps at which they learn, evenly
            spaced. By default it is 1 for 500 steps, and falls to 0.03 by step 4,000.
        eps: The least noise. The preconditioner grows to about its inverse at most.
        precond_init_scale: The product of the first factors.
        max_size_triangular: A longer axis, such as a vocabulary, gets a diagonal factor.
        merge_dims: Whether to join the axes of a kernel while their product is within that size.
        seed: Chooses the probes. Replicas of one model need the same.
        stacks: The parameters whose first axis counts separate matrices. By default, fused experts.

    Examples:
        >>> tx = fo.chain(fo.scale_by_psgd_kron(), fo.scale_by_learning_rate(3e-4))

    Li proposes it in arXiv 1512.04202. The defaults are those of Walters's kron_torch.
    """

    momentum: Decay = 0.9
    _: KW_ONLY
    precond_lr: Decay = 0.1
    preconditioner_update_probability: Fraction = ANNEALED
    eps: Positive = 1e-9
    precond_init_scale: Scale = 1.0
    max_size_triangular: Count = 8192
    merge_dims: MergeDims = True
    seed: Seed = 0
    stacks: Mask = EXPERTS

    role = "optimizer"
    elementwise = False
    needs_uniform = True
    branch_scalars = ("learns",)
    leaf_scalars = {"step": 0, "steps_since_learning": 0}
    leaf_options = ("precond_init_scale", "max_size_triangular", "stacks")

    def _blocks(self, leaf: Tensor) -> Blocks:
        merge_up_to = self.max_size_triangular if self.merge_dims else None
        return blocks_of(leaf if leaf.ndim else leaf[None], self.stacks is True, None, merge_up_to)

    def init_leaf(self, param: Tensor) -> LeafState:
        factors = self._blocks(param).first_state(self._init, param)
        return {"momentum_buffer": torch.zeros_like(param), **factors}

    def _init(self, block: Tensor) -> LeafState:
        state, first = {}, self.precond_init_scale ** (1 / block.ndim)
        for axis, size in enumerate(block.shape):
            diagonal = block.new_ones(size) * first
            is_triangular = block.ndim > 1 and size <= self.max_size_triangular
            state[f"factor_{axis}"] = diagonal.diag_embed() if is_triangular else diagonal
        return state

    def exact_keys(self) -> tuple[str, ...]:
        return "factor_0", "factor_1"  # Those of a vector or a square matrix have its shape.

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        t, waited = s.step + 1, s.steps_since_learning + 1
        learns = waited * s.preconditioner_update_probability >= 1
        return {
            "step": t,
            "learns": learns,
            "steps_since_learning": waited * ~learns,
            "one_minus_momentum": 1 - s.momentum,
            "correction": 1 / (1 - s.momentum**t),
        }

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        if not grad.numel():
            return grad, {}
        m = lerp(state["momentum_buffer"], grad, s.one_minus_momentum)
        probes = {"probe": _gaussian(s.uniform)} if s.learns else {}
        update, factors = self._blocks(grad).update(
            lambda x, own: _whitened(bounded(x), own, s),
            m * s.correction,
            {**state, **probes},
            list(probes),
        )
        return update, {"momentum_buffer": m, **factors}


def _gaussian(uniform: Tensor) -> Tensor:
    """The uniform numbers are multiples of 2^-24. Half a step keeps the inverse finite."""
    return torch.erfinv(uniform * 2 - (1 - 2**-24)) * math.sqrt(2)


def _whitened(m: Tensor, state: LeafState, s: Scalars) -> Stepped:
    factors = {axis: state[f"factor_{axis}"].contiguous() for axis in range(m.ndim)}
    if s.learns:
        factors = _balanced(_learned(factors, m, state["probe"], s))
    update = _in_strips(_in_strips(m, transposed(factors), is_upper=False), factors, is_upper=True)
    largest = _LARGEST_RMS * update.numel() ** 0.5
    update = update * (largest / vector_norm(update).clamp(min=largest))
    return update, {f"factor_{axis}": q for axis, q in factors.items() if s.learns}


def _in_strips(x: Tensor, factors: dict[int, Tensor], is_upper: bool) -> Tensor:
    """`multiplied`, for triangular factors. Strips of their columns leave out most of the zeros."""
    for axis, factor in factors.items():
        size = len(factor)
        count = min(size // _NARROWEST_STRIP, _MOST_STRIPS) if factor.ndim == 2 else 0
        if count < 2:
            x = multiplied(x, {axis: factor})
            continue
        strips = []
        for i in range(count):
            left, right = size * i // count, size * (i + 1) // count
            top, bottom = (0, right) if is_upper else (left, size)
            rows = x.narrow(axis, top, bottom - top)
            strips.append(multiplied(rows, {axis: factor[top:bottom, left:right]}))
        x = torch.cat(strips, axis)
    return x


def _learned(factors: dict[int, Tensor], m: Tensor, probe: Tensor, s: Scalars) -> dict[int, Tensor]:
    noisy = m + (s.eps + _NOISE * m.abs().mean()) * probe
    a, b = _in_strips(noisy, transposed(factors), is_upper=False), probe
    for axis, q in factors.items():
        b = b.movedim(axis, -1)
        rows = b.reshape(-1, len(q))
        rows = rows / q if q.ndim == 1 else _times_inverse(rows, q)
        b = rows.reshape(b.shape).movedim(-1, axis)
    # A common factor cancels in the step. This one keeps the products from overflowing.
    size = torch.maximum(a.abs().amax(), b.abs().amax()).detach()
    a, b = a / size, b / size
    return {i: _stepped(q, unfolded(a, i), unfolded(b, i), s) for i, q in factors.items()}


def _times_inverse(rows: Tensor, upper: Tensor) -> Tensor:
    solved: Tensor = torch.linalg.solve_triangular(upper, rows, upper=True, left=False)
    return solved


def _stepped(q: Tensor, a: Tensor, b: Tensor, s: Scalars) -> Tensor:
    if q.ndim == 1:
        of_a, of_b = a.square().sum(1), b.square().sum(1)
        change = (of_a - of_b) * q * (s.precond_lr / (of_a + of_b).amax())
    else:
        of_a, of_b = a @ a.T, b @ b.T
        direction = _in_strips((of_a - of_b).triu(), {1: q}, is_upper=True)
        change = direction * (s.precond_lr / _norm_from_below(of_a + of_b))
    stepped: Tensor = q - change
    return stepped


def _norm_from_below(matrix: Tensor) -> Tensor:
    """A bound on a symmetric matrix's spectral norm, by power iteration from its longest row."""
    longest = vector_norm(matrix, dim=1).argmax(0, keepdim=True)
    x = matrix.index_select(0, longest)
    x = (x / vector_norm(x)) @ matrix
    norm: Tensor = vector_norm((x / vector_norm(x)) @ matrix)
    return norm


def _balanced(factors: dict[int, Tensor]) -> dict[int, Tensor]:
    """The same product, from factors of one size. Otherwise they could drift out of range."""
    diagonals = [q.diagonal() if q.ndim == 2 else q for q in factors.values()]
    logs = torch.stack([diagonal.detach().abs().amax() for diagonal in diagonals]).log()
    gains = (logs.mean() - logs).exp()
    return {axis: q * gains[axis] for axis, q in factors.items()}


@ready_made
def psgd_kron(
    lr: NonNegative = 3e-4,
    *,
    momentum: Decay = 0.9,
    weight_decay: NonNegative = 0.0,
    precond_lr: Decay = 0.1,
    preconditioner_update_probability: Fraction = ANNEALED,
    eps: Positive = 1e-9,
    precond_init_scale: Scale = 1.0,
    max_size_triangular: Count = 8192,
    merge_dims: bool = True,
    seed: Seed = 0,
    stacks: Mask | None = None,
    mask: Mask | None = None,
) -> GradientTransformation:
    """PSGD: `scale_by_psgd_kron`, weight decay, then the learning rate. It takes a whole model.

    Its steps are longer than Adam's, so begin with AdamW's rate or less.

    Args:
        lr: The learning rate.
        momentum: The average's decay rate.
        weight_decay: Decoupled weight decay: each step also takes `lr * weight_decay` of the
            weights.
        precond_lr: The learning rate of the factors.
        preconditioner_update_probability: The share of the steps at which they learn, evenly
            spaced. By default it is 1 for 500 steps, and falls to 0.03 by step 4,000.
        eps: The least noise. The preconditioner grows to about its inverse at most.
        precond_init_scale: The product of the first factors.
        max_size_triangular: A longer axis, such as a vocabulary, gets a diagonal factor.
        merge_dims: Whether to join the axes of a kernel while their product is within that size.
        seed: Chooses the probes. Replicas of one model need the same.
        stacks: The parameters whose first axis counts separate matrices. By default, fused experts.
        mask: The parameters to decay.

    Examples:
        >>> tx = fo.psgd_kron(3e-4, weight_decay=0.1, mask=fo.min_ndim(2))
    """
    direction = scale_by_psgd_kron(
        momentum,
        precond_lr=precond_lr,
        preconditioner_update_probability=preconditioner_update_probability,
        eps=eps,
        precond_init_scale=precond_init_scale,
        max_size_triangular=max_size_triangular,
        merge_dims=merge_dims,
        seed=seed,
        stacks=EXPERTS if stacks is None else stacks,
    )
    return descend(direction, lr, weight_decay, mask, decoupled=True)
