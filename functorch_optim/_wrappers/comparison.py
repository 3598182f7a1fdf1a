"""Wrappers that compare the update of a transformation with what entered it."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from .._plan.builder import PlanBuilder, stages_without_leaves
from .._plan.stage import Stage
from .._rule.numerics import safe_divide
from .._rule.roles import Comparison, has_role
from .._rule.rule import LeafState, Rule, Stepped
from .._rule.scalars import Scalars
from .._trees.leaves import Members
from .base import Wrapper

_LEAST_SHARE = 1e-3


@dataclass(frozen=True)
class remember_incoming(Rule):
    """Marks the place in a chain whose update a later comparison reads."""


@dataclass(frozen=True)
class _Compared(Wrapper):
    """The stages of `tx`, between a mark and the rule that compares with the update there."""

    @abstractmethod
    def _comparison(self) -> tuple[str, Rule]:
        """The last stage's name, and its rule."""

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        (name, rule), key = self._comparison(), f"incoming/{builder.serial()}"
        mark = builder.stages(remember_incoming(), within)[0]._replace(remembers=key)
        inner = builder.stages(self.tx, within)
        return [mark, *inner, builder.stages(rule, within)[0]._replace(name=name, recalls=key)]


@dataclass(frozen=True)
class compared(_Compared):
    """Run `tx`, and then a rule of your own that also sees the update as it entered `tx`.

    The rule is a `fo.Comparison`, and finds that update as `state["incoming"]`. It is not
    stored, and in a fused loop it costs no memory.

    Args:
        tx: The transformation.
        rule: The rule that compares.

    Examples:
        >>> class no_longer_than_before(fo.Comparison):
        ...     def update_leaf(self, grad, state, param, s):
        ...         bound = state["incoming"].abs()
        ...         return grad.clamp(-bound, bound), {}
        >>> tx = fo.compared(fo.scale_by_adam(), no_longer_than_before())
        >>> grads = torch.tensor([0.25, -4.0])
        >>> tx.update(grads, tx.init(grads))[0]
        tensor([ 0.2500, -1.0000])
    """

    rule: Rule

    def __post_init__(self) -> None:
        if not has_role(self.rule, Comparison):
            raise ValueError(
                'compared takes a fo.Comparison, or a fo.Rule with role = "comparison", '
                f"but got {self.rule!r}."
            )
        super().__post_init__()

    def _comparison(self) -> tuple[str, Rule]:
        return type(self.rule).__name__, self.rule


@dataclass(frozen=True)
class cautious(_Compared):
    """Keep only the elements of a direction whose sign agrees with the gradient's.

        agrees = u * g > 0
        u = u * agrees / max(the mean of agrees over the leaf, 1e-3)

    Args:
        tx: A direction, such as `scale_by_adam()`. Weight decay and the rate go after `cautious`.

    Examples:
        >>> tx = fo.chain(
        ...     fo.cautious(fo.scale_by_adam()),
        ...     fo.add_decayed_weights(0.01),
        ...     fo.scale_by_learning_rate(1e-3),
        ... )

    Liang et al. propose it in "Cautious Optimizers", arXiv 2411.16085.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        for stage in stages_without_leaves(self.tx):
            if stage.rule._sign() == -1 and not stage.disabled:
                raise ValueError(
                    f"{stage.title} negates the update, so cautious would keep only the elements "
                    "that climb. Wrap the direction alone, as in "
                    "chain(cautious(scale_by_adam()), scale_by_learning_rate(lr))."
                )

    def _comparison(self) -> tuple[str, Rule]:
        return "cautious", keep_agreeing()


@dataclass(frozen=True)
class keep_agreeing(Comparison):
    """The comparison of `cautious`."""

    sums = ("kept", "size")
    sums_per_leaf = True

    def measure(
        self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars
    ) -> tuple[Tensor, Tensor]:
        return _agrees(grad, state), torch.ones_like(grad)

    def scalars(self, s: Scalars) -> dict[str, Tensor]:
        return {"gain": 1 / safe_divide(s.kept, s.size).clamp(min=_LEAST_SHARE)}

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return grad * _agrees(grad, state) * s.gain, {}


def _agrees(update: Tensor, state: LeafState) -> Tensor:
    """By the sign, because the product of two small values may underflow."""
    return (update.sign() * state["incoming"] > 0).to(update.dtype)
