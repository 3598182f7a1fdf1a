"""Wrappers that let the transformation inside them run on some steps only."""

import math
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from .._plan.builder import PlanBuilder
from .._plan.stage import Stage
from .._plan.tree_rule import for_micro_batches
from .._rule.fields import Check, PositiveCount, Schedule, checked, field_of
from .._rule.promise import traceable
from .._rule.roles import Gate
from .._rule.rule import LeafState, Rule, Stepped
from .._rule.scalars import Scalars
from .._trees.leaves import Members
from .base import Wrapper

MOST_SKIPS = 100


@dataclass(frozen=True)
class _BehindGate(Wrapper):
    """A gate's stage, followed by those of `tx`, which run only while it is open."""

    @abstractmethod
    def _gate(self) -> tuple[str, Rule]:
        """The stage's name, and its rule."""

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        name, rule = self._gate()
        return _behind(builder, within, name, rule, builder.stages(self.tx, within))


def _behind(
    builder: PlanBuilder, within: Members, name: str, rule: Rule, inner: list[Stage]
) -> list[Stage]:
    serial = builder.serial()
    gate = builder.stages(rule, within)[0]._replace(name=name, opens=serial)
    return [gate, *[s._replace(inside=serial) if s.inside is None else s for s in inner]]


@dataclass(frozen=True)
class gated(_BehindGate):
    """Run `tx` only on the steps on which a rule of your own says so.

    The gate is a `fo.Gate`. A skipped step gives zero updates, and leaves the state of `tx` as it
    was. Schedules inside count the open steps. With SAM inside, the gate must open for both
    gradients.

    Args:
        tx: The transformation.
        gate: The rule that decides.

    Examples:
        >>> class below_one(fo.Gate):
        ...     sums = ("squares",)
        ...
        ...     def measure(self, grad, state, param, s):
        ...         return (grad * grad,)
        ...
        ...     def scalars(self, s):
        ...         return {"open": s.squares < 1}
        >>> tx, w = fo.gated(fo.sgd(1.0), below_one()), torch.zeros(1)
        >>> [float(tx.update(torch.tensor([g]), tx.init(w))[0]) for g in (0.5, 2.0)]
        [-0.5, 0.0]
    """

    gate: Rule

    def __post_init__(self) -> None:
        if not isinstance(self.gate, Gate):
            raise ValueError(f"gated takes a fo.Gate, but got {self.gate!r}.")
        if getattr(self.gate, "mask", None) is not None:
            raise ValueError(
                "A gate acts on all the leaves inside it, so it takes no mask. Wrap fo.gated in "
                "fo.masked, or give the field another name and read it from the scalars."
            )
        super().__post_init__()

    def _gate(self) -> tuple[str, Rule]:
        return type(self.gate).__name__, self.gate


def _count_or_schedule(where: str, value: Any) -> Any:
    return value if callable(value) else checked(where, value, field_of(PositiveCount))


@dataclass(frozen=True)
class multi_steps(Wrapper):
    """Accumulate gradients, and run `tx` on their mean at every `every_k`-th step.

    The other steps give zero updates. Schedules inside count the steps of `tx`. Around DP-SGD, the
    micro-batches together get the noise of one batch.

    Args:
        tx: The transformation.
        every_k: The number of micro-batches in a batch, or a schedule that gives it from the
            number of batches so far. The schedule's values are rounded, and are at least 1.
        use_grad_mean: False passes on the sum.

    Examples:
        >>> tx, w = fo.multi_steps(fo.sgd(1.0), 2), torch.zeros(1)
        >>> first, state = tx.update(torch.tensor([1.0]), tx.init(w))
        >>> second, state = tx.update(torch.tensor([3.0]), state)
        >>> float(first), float(second)
        (0.0, -2.0)
    """

    every_k: Annotated[int | Schedule, Check(_count_or_schedule)]
    _: KW_ONLY
    use_grad_mean: bool = True

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        inner = builder.stages(self.tx, within)
        if callable(self.every_k):
            if inner and inner[0].needs == "examples":
                raise ValueError(
                    f"{inner[0].title} must know the size of a batch, so multi_steps around it "
                    "takes a number as every_k, and no schedule."
                )
            scheduled = accumulate_by_schedule(self.every_k, self.use_grad_mean)
            return _behind(builder, within, "multi_steps", scheduled, inner)
        first = for_micro_batches(inner[0], self.every_k) if inner else None
        is_confidential = first is not None and first.as_written.is_confidential()
        gate = accumulate_in_confidence if is_confidential else accumulate
        rule = gate(self.every_k, self.use_grad_mean)
        if first is None:
            return _behind(builder, within, "multi_steps", rule, inner)
        return [first, *_behind(builder, within, "multi_steps", rule, inner[1:])]


@traceable
class _Accumulation(Gate):
    """The gate of `multi_steps`. A leaf is stepped if any micro-batch gave it a gradient."""

    gate_clock = "full_steps"
    needs_grad = False
    leaf_scalars = {"has_accumulated": 0}
    tree_scalars = {"micro_step": 0}

    def init_leaf(self, param: Tensor) -> LeafState:
        return {"accumulated": torch.zeros_like(param)}

    def _counted(self, s: Scalars, micro_step: Tensor) -> dict[str, Tensor]:
        """The scalars of a step after which so many micro-batches are waiting."""
        full = (micro_step == 0).to(micro_step.dtype)
        seen = s.has_accumulated.maximum(s.has_grad)
        return {
            "micro_step": micro_step,
            "open": full,
            "has_grad": s.has_grad.maximum(seen * full),
            "has_accumulated": seen * (1 - full),
        }

    def _added(self, grad: Tensor, state: LeafState, s: Scalars, divisor: Any) -> Stepped:
        total = state["accumulated"] + grad
        batch = total if divisor is None else total / divisor
        return batch, {"accumulated": torch.where(s.open > 0, 0.0, total)}


@traceable
@dataclass(frozen=True)
class accumulate(_Accumulation):
    """Each batch has the same number of micro-batches."""

    every_k: PositiveCount
    use_grad_mean: bool

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return self._counted(s, (s.micro_step + 1) % self.every_k)

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return self._added(grad, state, s, self.every_k if self.use_grad_mean else None)


@traceable
@dataclass(frozen=True)
class accumulate_by_schedule(_Accumulation):
    """A schedule gives each batch's number of micro-batches."""

    every_k: Schedule
    use_grad_mean: bool

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        so_far = s.micro_step + 1
        wanted = torch.zeros_like(so_far) + self.every_k(s.full_steps.long())
        micro_step = torch.where(so_far < wanted.round(), so_far, 0.0)
        return {**self._counted(s, micro_step), "so_far": so_far}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return self._added(grad, state, s, s.so_far if self.use_grad_mean else None)


class accumulate_in_confidence(accumulate):
    """The same gate after DP-SGD, where a part of a batch has only a part of the noise."""

    confidential_while = "micro_step"


@dataclass(frozen=True)
class apply_if_finite(_BehindGate):
    """Skip every step whose gradient holds a NaN or an infinity.

    A skipped step gives zero updates, and leaves the moments, counts and schedules of `tx` as
    they were. With SAM inside, both gradients must be finite. `fo.metrics` reports
    `skipped_steps`. An in-place step raises once 100 in a row have been skipped.

    Args:
        tx: The transformation.

    Examples:
        >>> tx, w = fo.apply_if_finite(fo.adam()), torch.zeros(1)
        >>> updates, state = tx.update(torch.tensor([torch.nan]), tx.init(w))
        >>> float(updates), int(fo.metrics(state)["skipped_steps"])
        (0.0, 1)
    """

    def _gate(self) -> tuple[str, Rule]:
        return "apply_if_finite", check_finite()


@traceable
@dataclass(frozen=True)
class check_finite(Gate):
    """The gate of `apply_if_finite`."""

    gate_clock = "finite_steps"
    on_sparse = "rows"
    sums = ("shrunk_squares",)
    tree_scalars = {"skipped_steps": 0}
    metrics = ("skipped_steps",)

    def most_skips(self) -> int:
        return MOST_SKIPS

    def measure(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> tuple[Tensor]:
        # No sum of these squares overflows, and a GPU takes norms of many leaves in one launch.
        shrunk = grad * torch.finfo(grad.dtype).max ** -0.625
        return (shrunk * shrunk,)

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        finite = (s.shrunk_squares < math.inf) * s.was_open
        return {"open": finite, "skipped_steps": s.skipped_steps + 1 - finite}
