"""DP-SGD."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from ..._compat.optax_keywords import naming_our_keywords
from ..._plan.tree_rule import TreeRule
from ..._precision.random_bits import stream_of
from ..._rule.fields import NonNegative, Range, Seed, Size
from ..._rule.numerics import safe_sqrt
from ..._rule.transformation import GradientTransformation
from ..._trees.leaves import leaves_of
from ..._trees.structure import Tree, flatten
from ..._wrappers.chain import chain
from ..first_order.momentum import sgd
from ..stages.noise import gaussian, noise_keys

AboveZero = Annotated[float, Range(above=0)]


@dataclass(frozen=True)
class differentially_private_aggregate(TreeRule):
    """Clip each example's gradient, add them up, add Gaussian noise, and divide by the batch size.

        u = (sum_i g_i * min(1, C / |g_i|) + C * noise_multiplier * N(0, I)) / batch_size

    It begins its chain. The gradients come from `vmap(grad(loss))`, with the batch first. In
    `Optimizer`, pass them as `step(per_example_grads=...)`.

    The noise is a function of the seed, the step and the leaf's name, and checkpoints hold the
    seed. That is **not secure noise**: see [the manual](../private.md).

    Args:
        l2_norm_clip: The bound `C` of each example's norm, over all leaves.
        noise_multiplier: The noise's standard deviation, over `C`.
        seed: The first value of the state `noise_seed`.
        batch_size: The divisor. Under Poisson sampling, pass the expected size. By default it is
            the number of examples.

    Examples:
        >>> tx, w = fo.differentially_private_aggregate(1.0, 0.0, seed=0), torch.zeros(2)
        >>> tx.update(torch.tensor([[3.0, 4.0], [0.0, 0.2]]), tx.init(w), w)[0]
        tensor([0.3000, 0.5000])

    Abadi et al. propose it in "Deep Learning with Differential Privacy", arXiv 1607.00133.
    """

    l2_norm_clip: AboveZero
    noise_multiplier: Size
    seed: Seed
    _: KW_ONLY
    batch_size: AboveZero | None = None

    takes, state_key = "examples", "privacy"

    def init_tree(self, params: Tree) -> dict[str, Any]:
        leaves = flatten(params).values
        zero = torch.zeros((), dtype=torch.int64, device=leaves[0].device if leaves else None)
        return {"noise_seed": zero + self.seed, "noise_step": zero}

    def update_tree(
        self, updates: Tree, state: dict[str, Any], params: Tree, *taken: Any
    ) -> tuple[Tree, dict[str, Any]]:
        examples, step = leaves_of(*taken), state["noise_step"] + 1
        squares = [g.unsqueeze(-1).flatten(1).square().sum(1) for g in examples.tensors]
        norms = safe_sqrt(torch.stack([x.to(step.device) for x in squares]).sum(0))
        factors = self.l2_norm_clip / norms.clamp(min=self.l2_norm_clip)
        divisor = self.batch_size or max(len(norms), 1)

        def private(name: str, grads: Tensor) -> Tensor:
            total = torch.tensordot(factors.to(grads), grads, 1)
            stream = torch.full_like(step, stream_of(name))
            first, second = noise_keys(state["noise_seed"], stream, step)
            deviation = self.l2_norm_clip * self.noise_multiplier
            noise = gaussian(total, first.to(total.device), second.to(total.device), deviation)
            mean: Tensor = (total + noise) / divisor
            return mean

        means = map(private, examples.numbered or examples.names, examples.tensors)
        return examples.tree(list(means)), {**state, "noise_step": step}


@naming_our_keywords
def dpsgd(
    lr: NonNegative,
    *,
    l2_norm_clip: AboveZero,
    noise_multiplier: Size,
    seed: Seed,
    batch_size: AboveZero | None = None,
    momentum: NonNegative = 0.0,
    nesterov: bool = False,
) -> GradientTransformation:
    """DP-SGD: `differentially_private_aggregate`, then `sgd`. It takes per-example gradients.

    Args:
        lr: The learning rate.
        l2_norm_clip: The bound of each example's norm.
        noise_multiplier: The noise's standard deviation, over that bound.
        seed: The seed of the noise, which is not secure.
        batch_size: The divisor. By default it is the number of examples.
        momentum: The momentum buffer's decay rate.
        nesterov: Whether to look one step ahead.

    Examples:
        >>> tx = fo.dpsgd(0.1, l2_norm_clip=1.0, noise_multiplier=1.1, seed=7)
    """
    aggregate = differentially_private_aggregate(
        l2_norm_clip, noise_multiplier, seed, batch_size=batch_size
    )
    return chain(aggregate, sgd(lr, momentum=momentum, nesterov=nesterov))
