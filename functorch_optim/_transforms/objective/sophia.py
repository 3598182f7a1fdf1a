"""Sophia."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..._compat.any_member import in_any_member
from ..._plan.tree_rule import TreeRule
from ..._rule.fields import Betas, NonNegative, Positive, PositiveCount, Seed
from ..._rule.numerics import lerp, promote
from ..._rule.ready_made import ready_made
from ..._rule.transformation import GradientTransformation
from ..._trees.mapping import map_leaves, selected
from ..._trees.selectors import Mask
from ..._trees.structure import Tree, flatten
from ..._wrappers.chain import chain
from ..stages.decay import add_decayed_weights
from ..stages.scaling import scale_by_learning_rate


@dataclass(frozen=True)
class scale_by_sophia(TreeRule):
    """The momentum over an estimate of the Hessian's diagonal, clipped to [-1, 1].

        m = b1 * m + (1 - b1) * g
        h = b2 * h + (1 - b2) * z * (H z)     at the first of every `update_interval` steps
        u = clip(m / max(gamma * h, eps), -1, 1)

    `z` holds random signs. The paper draws it from a Gaussian, which has the same mean and more
    variance. The Hessian `H` is that of `value_fn=`, or of the closure in `Optimizer`.

    Args:
        betas: The decay rates `b1` and `b2` of the two averages.
        gamma: A larger one clips fewer elements. The paper tunes it until 10 to 50% are unclipped.
        eps: Where the curvature is below this, as a negative one is, the update is a sign.
        update_interval: The steps from one product with the Hessian to the next.
        seed: The seed of the signs.

    Examples:
        >>> tx = fo.chain(fo.scale_by_sophia(gamma=0.05), fo.scale_by_learning_rate(1e-3))

    It is Sophia-H of Liu et al., "Sophia: A Scalable Stochastic Second-order Optimizer for Language
    Model Pre-training", arXiv 2305.14342.
    """

    betas: Betas = (0.96, 0.99)
    _: KW_ONLY
    gamma: Positive = 0.01
    eps: Positive = 1e-12
    update_interval: PositiveCount = 10
    seed: Seed = 0

    role, takes, state_key, needs_uniform = "optimizer", "objective", "sophia", True

    def init_tree(self, params: Tree) -> dict[str, Any]:
        zeros = map_leaves(lambda w: promote(torch.zeros_like(w)), params)
        leaves = flatten(params).values
        step = torch.zeros((), dtype=torch.int64, device=leaves[0].device if leaves else None)
        return {"exp_avg": zeros, "hessian": zeros, "step": step}

    def update_tree(
        self, updates: Tree, state: dict[str, Any], params: Tree, *taken: Any
    ) -> tuple[Tree, dict[str, Any]]:
        (objective, s), h = taken, state["hessian"]

        def averaged(old: Tree, new: Tree, beta: Tensor) -> Tree:
            return map_leaves(lambda a, x: lerp(a, x, (1 - beta).to(a)), old, new)

        def clipped(m: Tensor, h: Tensor) -> Tensor:
            # Clipping before the division keeps it and its derivative from overflowing.
            bound: Tensor = (h * s.gamma.to(h)).maximum(s.eps.to(h))
            return m / bound.maximum(m.abs())

        m = averaged(state["exp_avg"], updates, s.betas[0])
        if in_any_member(is_due := state["step"] % self.update_interval == 0):
            z = map_leaves(lambda x: (x < 0.5).to(x.dtype) * 2 - 1, s.uniform)
            estimate = map_leaves(torch.mul, z, objective.hvp(z))
            h = selected(is_due, averaged(h, estimate, s.betas[1]), h)
        return map_leaves(clipped, m, h), {"exp_avg": m, "hessian": h, "step": state["step"] + 1}


@ready_made
def sophia(
    lr: NonNegative,
    *,
    betas: Betas = (0.96, 0.99),
    gamma: Positive = 0.01,
    eps: Positive = 1e-12,
    update_interval: PositiveCount = 10,
    seed: Seed = 0,
    weight_decay: NonNegative = 0.0,
    mask: Mask | None = None,
) -> GradientTransformation:
    """Sophia: `scale_by_sophia`, weight decay, then the learning rate.

    It needs the loss as a function: pass `value_fn=` to `update`, or a closure to `Optimizer.step`.

    Args:
        lr: The learning rate, which is also the most that a step moves a weight before its decay.
        betas: The decay rates of the gradient's average and of the curvature's.
        gamma: A larger one clips fewer elements.
        eps: The least curvature.
        update_interval: The steps from one product with the Hessian to the next.
        seed: The seed of the random signs that estimate the curvature.
        weight_decay: Decoupled weight decay.
        mask: The parameters to decay.

    Examples:
        >>> tx, w = fo.sophia(1.0, betas=(0.0, 0.0), gamma=1.0), torch.tensor(0.5)
        >>> tx.update(2 * w, tx.init(w), w, value_fn=torch.square)[0]  # Newton's step
        tensor(-0.5000)
    """
    direction = scale_by_sophia(
        betas, gamma=gamma, eps=eps, update_interval=update_interval, seed=seed
    )
    return chain(direction, add_decayed_weights(weight_decay, mask), scale_by_learning_rate(lr))
