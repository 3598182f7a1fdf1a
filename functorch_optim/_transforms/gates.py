"""Wrappers that let the transformation inside them run on some steps only."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from .._core.chain import Wrapper
from .._core.fields import PositiveCount
from .._core.formula import LeafState, Scalars, Stepped
from .._core.stage import Site, Stage
from .._core.transformation import Rule


@dataclass(frozen=True)
class Gated(Wrapper, ABC):
    @abstractmethod
    def _gate(self) -> Rule:
        """A rule whose scalar `open` says whether the stages inside run."""

    def _stages(self, site: Site, within: list[bool]) -> list[Stage]:
        gate, inner = Stage(self._gate(), site, within), self.tx._stages(site, within)
        gate.name = type(self).__name__
        for stage in inner:
            stage.gate = stage.gate or gate
        return [gate, *inner]


@dataclass(frozen=True)
class multi_steps(Gated):
    """Accumulate gradients, and run `tx` on their mean at every `every_k`-th step.

    The other steps give zero updates. Schedules inside count the steps of `tx`.

    Args:
        tx: The transformation.
        every_k: The number of micro-batches in a batch.
        use_grad_mean: False passes on the sum.

    Examples:
        >>> tx, w = fo.multi_steps(fo.sgd(1.0), 2), torch.zeros(1)
        >>> first, state = tx.update(torch.tensor([1.0]), tx.init(w))
        >>> second, state = tx.update(torch.tensor([3.0]), state)
        >>> float(first), float(second)
        (0.0, -2.0)
    """

    every_k: PositiveCount
    _: KW_ONLY
    use_grad_mean: bool = True

    def _gate(self) -> Rule:
        return accumulate(self.every_k, self.use_grad_mean)


@dataclass(frozen=True)
class accumulate(Rule):
    every_k: PositiveCount
    use_grad_mean: bool

    role = "gate"
    leaf_scalars = {"has_accumulated": 0}
    tree_scalars = {"micro_step": 0, "full_steps": 0}
    _clock = "full_steps"
    _fills_gaps = True

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"accumulated": torch.zeros_like(param)}

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        micro_step = (s.micro_step + 1) % self.every_k
        full, seen = (micro_step == 0).to(micro_step.dtype), s.has_accumulated.maximum(s.has_grad)
        counts = {"micro_step": micro_step, "full_steps": s.full_steps + full}
        return {**counts, "open": full, "stepped": seen, "has_accumulated": seen * (1 - full)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        total, full = state["accumulated"] + grad, s.open > 0
        batch = total / self.every_k if self.use_grad_mean else total
        return torch.where(full, batch, 0.0), {"accumulated": torch.where(full, 0.0, total)}


@dataclass(frozen=True)
class apply_if_finite(Gated):
    """Skip every step whose gradient holds a NaN or an infinity, however many there are.

    A skipped step gives zero updates, and leaves the moments, counts and schedules of `tx` as
    they were. With SAM inside, both gradients must be finite. `fo.metrics` reports
    `skipped_steps`.

    Args:
        tx: The transformation.

    Examples:
        >>> tx, w = fo.apply_if_finite(fo.adam()), torch.zeros(1)
        >>> updates, state = tx.update(torch.tensor([torch.nan]), tx.init(w))
        >>> float(updates), int(fo.metrics(state)["skipped_steps"])
        (0.0, 1)
    """

    def _gate(self) -> Rule:
        return check_finite()


@dataclass(frozen=True)
class check_finite(Rule):
    role = "gate"
    sums = ("faults",)
    tree_scalars = {"finite_steps": 0, "skipped_steps": 0}
    metrics = ("skipped_steps",)
    _clock = "finite_steps"

    def measure(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> tuple[Tensor]:
        return ((~grad.isfinite()).to(grad.dtype),)

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        finite = (s.faults == 0).to(s.faults.dtype)
        skipped = s.skipped_steps + 1 - finite
        return {"open": finite, "finite_steps": s.finite_steps + finite, "skipped_steps": skipped}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return torch.where(s.open > 0, grad, 0.0), {}
