"""Grafting: the direction of one transformation at the length of another."""

from dataclasses import dataclass

from torch import Tensor

from .._rule.numerics import norm_from, safe_divide, squares_by_size
from .._rule.promise import traceable
from .._rule.roles import Comparison
from .._rule.rule import LeafState, Stepped
from .._rule.scalars import Scalars
from .._rule.transformation import GradientTransformation, require_transformation
from .chain import named
from .comparison import check_unapplied, compared


def graft(
    direction: GradientTransformation, magnitude: GradientTransformation
) -> GradientTransformation:
    """Run two transformations on one gradient, and give each leaf `d * |m| / |d|`.

    The sign is that of `direction`, and a rate inside it cancels. Its keys begin with `direction_`,
    so that `lr` and the other plain keys are those of `magnitude`.

    Args:
        direction: It gives `d`. Where that is 0, so is the update.
        magnitude: It gives `m`.

    Examples:
        >>> tx = fo.graft(fo.sgd(1.0), fo.adam(0.1))
        >>> w, grads = torch.zeros(4), torch.tensor([3.0, 3.0, 1.0, -9.0])
        >>> tx.update(grads, tx.init(w), w)[0]
        tensor([-0.0600, -0.0600, -0.0200,  0.1800])

    Agarwal et al. propose it in arXiv 2002.11803.
    """
    for tx in (direction, magnitude):
        require_transformation("graft", tx)
        check_unapplied("graft", tx)
    return compared(named("direction", direction), match_length(), against=magnitude)


@traceable
@dataclass(frozen=True)
class match_length(Comparison):
    """The comparison of `graft`."""

    sums = ("squares", "huge_squares", "other_squares", "other_huge_squares")
    sums_per_leaf = True

    def measure(
        self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars
    ) -> tuple[Tensor, ...]:
        return *squares_by_size(grad), *squares_by_size(state["incoming"])

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        length = norm_from(s.other_squares, s.other_huge_squares)
        return {"gain": safe_divide(length, norm_from(s.squares, s.huge_squares))}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad * s.gain, {}
