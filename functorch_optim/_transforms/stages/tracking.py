"""Stages that only report."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from torch import Tensor

from ..._rule.fields import Traits
from ..._rule.numerics import safe_sqrt
from ..._rule.promise import traceable
from ..._rule.rule import LeafState, Rule
from ..._rule.scalars import Scalars


@traceable
@dataclass(frozen=True)
class track_norms(Rule):
    """Change nothing, and report each leaf's norm at this point of the chain.

    `fo.metrics` gives it as `<label>/<name>`, a tensor on the device, so nothing waits. A leaf
    without a gradient keeps its last norm. The stage costs one more read of the gradients.

    Args:
        label: Begins the keys. Each `track_norms` of a chain needs its own.

    Examples:
        >>> tx = fo.chain(fo.track_norms("grad"), fo.sgd(0.1), fo.track_norms("update"))
        >>> grads = {"w": torch.tensor([3.0, 4.0])}
        >>> metrics = fo.metrics(tx.update(grads, tx.init(grads))[1])
        >>> float(metrics["grad/w"]), float(metrics["update/w"])
        (5.0, 0.5)
    """

    label: Annotated[str, Traits(listed=False)]

    on_sparse = "rows"
    sums = ("squares",)
    sums_per_leaf = True
    reports_skipped = True

    def __post_init__(self) -> None:
        if not (isinstance(self.label, str) and self.label):
            raise ValueError(f'track_norms needs a label such as "grad", but got {self.label!r}.')

    @property
    def leaf_scalars(self) -> Mapping[str, float]:  # type: ignore[override]
        return {f"metrics/{self.label}": 0.0}

    def measure(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> tuple[Tensor]:
        return (grad * grad,)

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return dict.fromkeys(self.leaf_scalars, safe_sqrt(s.squares))
