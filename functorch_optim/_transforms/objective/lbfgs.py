"""L-BFGS."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..._compat.matmul import exact_products
from ..._plan.tree_rule import TreeRule
from ..._rule.fields import NonNegative, PositiveCount, Size
from ..._rule.numerics import promote, safe_divide
from ..._rule.ready_made import ready_made
from ..._rule.transformation import GradientTransformation, require_transformation
from ..._trees.mapping import Vectors
from ..._trees.structure import Tree
from ..._wrappers.chain import chain
from ..stages.scaling import scale_by_learning_rate
from .zoom import scale_by_zoom_linesearch

_VECTORS = ("params", "grads", "s", "y")  # the last two have a first axis for the pairs


@dataclass(frozen=True)
class scale_by_lbfgs(TreeRule):
    """The gradient times the inverse Hessian that the last steps suggest, with torch's numerics.

        s = the change of the weights,   y = the change of the gradient
        u = H g,   where BFGS has updated H = (s'y / y'y) I by the last `memory_size` pairs

    The first step is `g * min(1, 1 / sum |g|)`. After a step that moved nothing, such as a failed
    search, it forgets the pairs and begins like that again. It keeps `2 * memory_size + 2` copies
    of the weights.

    Args:
        memory_size: The number of pairs.
        scale_init_precond: False begins from `H = I`, at the first step too.
        min_curvature: A pair is left out unless `s'y` is above this. torch has 1e-10, which ends
            fast convergence near a loss of that size.

    Examples:
        >>> tx = fo.chain(fo.scale_by_lbfgs(20), fo.scale_by_learning_rate(1.0))

    It is algorithm 7.4 of Nocedal and Wright, "Numerical Optimization", 2006.
    """

    memory_size: PositiveCount = 10
    scale_init_precond: bool = True
    _: KW_ONLY
    min_curvature: Size = 0.0

    role = "optimizer"
    state_key = "lbfgs"

    def init_tree(self, params: Tree) -> dict[str, Any]:
        trees = Vectors(params)
        w = promote(trees.ravel(params))
        zeros, pairs = torch.zeros_like(w), torch.zeros_like(w.expand(self.memory_size, -1))
        vectors = dict(zip(_VECTORS, (zeros, zeros, pairs, pairs), strict=True))
        return {
            **{key: trees.unravel(x) for key, x in vectors.items()},
            "pairs": w.new_full((), -1, dtype=torch.int64),  # since it last began; -1 before that
            "gamma": w.new_ones(()),
        }

    def update_tree(
        self, updates: Tree, state: dict[str, Any], params: Tree, *taken: Any
    ) -> tuple[Tree, dict[str, Any]]:
        if params is None:
            raise ValueError("scale_by_lbfgs needs the params: update(grads, state, params).")
        trees = Vectors(params)
        g, w = trees.ravel(updates), promote(trees.ravel(params))
        old = {key: trees.ravel(state[key], int(key in ("s", "y"))).to(g.dtype) for key in _VECTORS}
        s, y = w - old["params"], g - old["grads"]
        begins = (state["pairs"] < 0) | (s == 0).all()
        y = torch.where(y.isfinite().all(), y, 0.0)
        curvature = s @ y
        is_curved = (curvature > self.min_curvature) & (
            curvature > torch.finfo(g.dtype).tiny ** 0.5
        )
        is_kept = ~begins & is_curved & curvature.isfinite()

        slot = (state["pairs"] % self.memory_size).view(1)
        all_s, all_y = (
            ring.index_put((slot,), torch.where(is_kept, new, ring[slot]))
            for ring, new in ((old["s"], s), (old["y"], y))
        )
        pairs = torch.where(begins, 0, state["pairs"] + is_kept)
        gamma = torch.where(is_kept, safe_divide(curvature, y @ y), state["gamma"].to(g.dtype))
        gamma = torch.where(begins, 1.0, gamma)
        scale = torch.where(begins, 1 / g.abs().sum().clamp(min=1), gamma)
        with exact_products():
            u = _two_loops(g, all_s, all_y, pairs, scale if self.scale_init_precond else 1.0)
        vectors = dict(zip(_VECTORS, (w, g, all_s, all_y), strict=True))
        new = {key: trees.unravel(x) for key, x in vectors.items()}
        return trees.unravel(u), {**new, "pairs": pairs, "gamma": gamma}


def _two_loops(g: Tensor, s: Tensor, y: Tensor, pairs: Tensor, scale: Tensor | float) -> Tensor:
    """`H g`, from a ring of pairs. Each loop is a triangular solve with the products `s_i'y_j`."""
    size, ages = len(s), torch.arange(len(s), device=g.device)
    oldest_first, by_slot = (ages + pairs) % size, (ages - pairs) % size
    is_held = ages >= size - pairs
    products = (s @ y.T).index_select(0, oldest_first).index_select(1, oldest_first)
    identity = torch.eye(size, dtype=g.dtype, device=g.device)
    products = torch.where(is_held[:, None] & is_held, products, identity)

    def solved(matrix: Tensor, terms: Tensor, upper: bool) -> Tensor:
        right = torch.where(is_held, terms, 0.0)[:, None]
        solution: Tensor = torch.linalg.solve_triangular(matrix, right, upper=upper)[:, 0]
        return solution

    alpha = solved(products, (s @ g)[oldest_first], upper=True)
    r = (g - alpha[by_slot] @ y) * scale
    terms = products.diagonal() * alpha - (y @ r)[oldest_first]
    return r + solved(products.T, terms, upper=False)[by_slot] @ s


_ZOOM = scale_by_zoom_linesearch(20, initial_guess_strategy="one")


@ready_made
def lbfgs(
    lr: NonNegative = 1.0,
    *,
    memory_size: PositiveCount = 10,
    scale_init_precond: bool = True,
    min_curvature: Size = 0.0,
    linesearch: GradientTransformation | None = _ZOOM,
) -> GradientTransformation:
    """L-BFGS: `scale_by_lbfgs`, the learning rate, then a line search. A step is one iteration.

    The search needs the loss: pass `value=` and `value_fn=` to `update`, or a closure to
    `Optimizer.step`. It is meant for a loss that is the same from step to step.

    Args:
        lr: The step size that the search tries first.
        memory_size: The number of past steps that it learns from.
        scale_init_precond: Whether to scale the first guess of the inverse Hessian.
        min_curvature: A step is not learned from unless `s'y` is above this.
        linesearch: By default, a strong Wolfe search of up to 20 trials. `None` takes each step as
            it is.

    Examples:
        >>> def loss(w):
        ...     return (w - 2).square().sum()
        >>> tx, w = fo.lbfgs(), torch.zeros(2)
        >>> state = tx.init(w)
        >>> for _ in range(3):
        ...     grads, value = torch.func.grad_and_value(loss)(w)
        ...     updates, state = tx.update(grads, state, w, value=value, value_fn=loss)
        ...     w = fo.apply_updates(w, updates)
        >>> w
        tensor([2., 2.])
    """
    direction = scale_by_lbfgs(memory_size, scale_init_precond, min_curvature=min_curvature)
    descent = direction, scale_by_learning_rate(lr)
    if linesearch is None:
        return chain(*descent)
    require_transformation("lbfgs: linesearch", linesearch)
    return chain(*descent, linesearch)
