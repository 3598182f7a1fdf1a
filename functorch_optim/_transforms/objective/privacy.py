"""DP-SGD."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from ..._compat.matmul import exact_products
from ..._plan.tree_rule import TreeRule
from ..._precision.random_bits import stream_of
from ..._rule.fields import NonNegative, Range, Seed, Size
from ..._rule.numerics import safe_sqrt
from ..._rule.ready_made import ready_made
from ..._rule.transformation import GradientTransformation
from ..._trees.leaves import leaves_of
from ..._trees.structure import Tree, flatten
from ..._wrappers.chain import chain
from ..first_order.momentum import sgd
from ..stages.noise import gaussian, noise_keys
from .secure_noise import with_secure_noise

AboveZero = Annotated[float | Tensor, Range(above=0)]


@dataclass(frozen=True)
class differentially_private_aggregate(TreeRule):
    """Clip each example's gradient, add them up, add Gaussian noise, and divide by the batch size.

        u = (sum_i g_i * min(1, C / |g_i|) + C * noise_multiplier * N(0, I)) / batch_size

    It begins its chain. The gradients come from `vmap(grad(loss))`, with the batch first. In
    `Optimizer`, pass them as `step(per_example_grads=...)`. An example whose norm is not finite
    counts as 0. The noise comes from the operating system's secure source, and nothing about it is
    stored, so this is the one stage whose update is not a pure function.

    Args:
        l2_norm_clip: The bound `C` of each example's norm, over all leaves.
        noise_multiplier: The noise's standard deviation, over `C`.
        seed: For tests only. It makes the noise reproducible, and so gives no privacy.
        batch_size: The expected number of examples, over all parts of a `fo.multi_steps` around
            this stage. Only with a seed may it be left out, to divide by the actual number.

    Examples:
        >>> tx, w = fo.differentially_private_aggregate(1.0, 0.0, batch_size=2), torch.zeros(2)
        >>> tx.update(torch.tensor([[3.0, 4.0], [0.0, 0.2]]), tx.init(w), w)[0]
        tensor([0.3000, 0.5000])

    Abadi et al. propose it in "Deep Learning with Differential Privacy", arXiv 1607.00133.
    """

    l2_norm_clip: AboveZero
    noise_multiplier: Size
    seed: Seed | None = None
    _: KW_ONLY
    batch_size: AboveZero | None = None

    takes = "examples"
    state_key = "privacy"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed is None and self.batch_size is None:
            raise ValueError(
                "DP-SGD needs batch_size=, the expected number of examples in a batch. Dividing by "
                "the actual number would reveal that number, through the size of the noise."
            )

    def is_confidential(self) -> bool:
        return self.seed is None

    def for_micro_batches(self, count: int) -> Self:
        """The variances of the parts' noise add up to that of one batch."""
        batch_size = None if self.batch_size is None else self.batch_size / count
        multiplier = self.noise_multiplier / count**0.5
        return replace(self, noise_multiplier=multiplier, batch_size=batch_size)

    def init_tree(self, params: Tree) -> dict[str, Any]:
        if self.seed is None:
            return {}
        leaves = flatten(params).values
        zero = torch.zeros((), dtype=torch.int64, device=leaves[0].device if leaves else None)
        return {"noise_seed": zero + self.seed, "noise_step": zero}

    def update_tree(
        self, updates: Tree, state: dict[str, Any], params: Tree, *taken: Any
    ) -> tuple[Tree, dict[str, Any]]:
        examples = leaves_of(*taken)
        factors = self._clipping_factors(examples.tensors)
        divisor = max(len(factors), 1) if self.batch_size is None else self.batch_size
        if self.seed is not None:
            state = {**state, "noise_step": state["noise_step"] + 1}
        means = []
        for name, grads in zip(examples.numbered or examples.names, examples.tensors, strict=True):
            with exact_products():
                total = torch.tensordot(factors.to(grads), grads.nan_to_num(0.0, 0.0, 0.0), 1)
            means.append(self._with_noise(total, name, state) / divisor)
        return examples.tree(means), state

    def _clipping_factors(self, examples: list[Tensor]) -> Tensor:
        """For each example, what scales its gradient into the bound."""
        squares = []
        for grads in examples:
            squares.append(grads.unsqueeze(-1).flatten(1).square().sum(1).to(examples[0].device))
        norms = safe_sqrt(torch.stack(squares).sum(0))
        factors = self.l2_norm_clip / norms.clamp(min=self.l2_norm_clip)
        return torch.where(norms.isfinite(), factors, 0.0)

    def _with_noise(self, total: Tensor, name: str, state: dict[str, Any]) -> Tensor:
        deviation = self.l2_norm_clip * self.noise_multiplier
        if self.seed is None:
            return with_secure_noise(total, deviation)
        step = state["noise_step"]
        first, second = noise_keys(
            state["noise_seed"], torch.full_like(step, stream_of(name)), step
        )
        return total + gaussian(total, first.to(total.device), second.to(total.device), deviation)


@ready_made
def dpsgd(
    lr: NonNegative,
    *,
    l2_norm_clip: AboveZero,
    noise_multiplier: Size,
    seed: Seed | None = None,
    batch_size: AboveZero | None = None,
    momentum: NonNegative = 0.0,
    nesterov: bool = False,
) -> GradientTransformation:
    """DP-SGD: `differentially_private_aggregate`, then `sgd`. It takes per-example gradients.

    Args:
        lr: The learning rate.
        l2_norm_clip: The bound of each example's norm.
        noise_multiplier: The noise's standard deviation, over that bound.
        seed: For tests only. It makes the noise reproducible, and so gives no privacy.
        batch_size: The expected number of examples. Only with a seed may it be left out.
        momentum: The momentum buffer's decay rate.
        nesterov: Whether to look one step ahead.

    Examples:
        >>> tx = fo.dpsgd(0.1, l2_norm_clip=1.0, noise_multiplier=1.1, batch_size=256)
    """
    aggregate = differentially_private_aggregate(
        l2_norm_clip, noise_multiplier, seed, batch_size=batch_size
    )
    return chain(aggregate, sgd(lr, momentum=momentum, nesterov=nesterov))
