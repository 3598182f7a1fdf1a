"""Wrappers that compare the update of a transformation with what entered it."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from .._plan.builder import PlanBuilder, stages_without_leaves
from .._plan.stage import Stage
from .._rule.numerics import safe_divide
from .._rule.promise import traceable
from .._rule.roles import Comparison
from .._rule.rule import LeafState, Rule, Stepped
from .._rule.scalars import Scalars
from .._rule.transformation import GradientTransformation, require_transformation
from .._trees.leaves import Members
from .base import Wrapper

_LEAST_SHARE = 1e-3
_OUTSIDE = ("ascent", "weights", "constraint", "rounding")


@traceable
@dataclass(frozen=True)
class remember_incoming(Rule):
    """Marks the place in a chain whose update a later comparison reads."""


@traceable
@dataclass(frozen=True)
class restore_incoming(Comparison):
    """Ends a branch that runs aside. The chain goes on with the update that entered it."""

    def update_leaf(self, grad: Tensor, state: LeafState, param: Tensor, s: Scalars) -> Stepped:
        return state["incoming"], {}


def check_unapplied(where: str, tx: GradientTransformation) -> None:
    """Refuse the stages that take their update for the one that the weights get."""
    for stage in stages_without_leaves(tx):
        rule = stage.rule
        follows_weights = rule.anchor_keys or type(rule).eval_leaf is not Rule.eval_leaf
        if follows_weights or stage.needs or rule.role in _OUTSIDE:
            raise ValueError(
                f"{stage.title} must know how the weights move, so it cannot stand inside {where}. "
                "Move it out of there."
            )


@dataclass(frozen=True)
class _Compared(Wrapper):
    """The stages of `tx`, between a mark and the rule that compares with the update there."""

    @abstractmethod
    def _comparison(self) -> tuple[str, Rule]:
        """The last stage's name, and its rule."""

    def _marking(self, builder: PlanBuilder, within: Members, key: str) -> list[Stage]:
        """The stages before `tx`, which leave under `key` what the rule compares with."""
        return [builder.stages(remember_incoming(), within)[0]._replace(remembers=key)]

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        (name, rule), key = self._comparison(), f"incoming/{builder.serial()}"
        inner = [*self._marking(builder, within, key), *builder.stages(self.tx, within)]
        return [*inner, builder.stages(rule, within)[0]._replace(name=name, recalls=key)]


@dataclass(frozen=True)
class compared(_Compared):
    """Run `tx`, and then a rule of your own that also sees the update as it entered `tx`.

    The rule is a `fo.Comparison`, and finds that update as `state["incoming"]`. It is not
    stored, and in a fused loop it costs no memory.

    Args:
        tx: The transformation.
        rule: The rule that compares.
        against: Another transformation of the same update. The rule then finds the result of that
            as `state["incoming"]`. If the two have a key in common, wrap one in `fo.named`.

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
    against: GradientTransformation | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.rule, Comparison):
            raise ValueError(f"compared takes a fo.Comparison, but got {self.rule!r}.")
        if self.against is not None:
            require_transformation("compared", self.against)
            check_unapplied("against=", self.against)
        super().__post_init__()

    def _comparison(self) -> tuple[str, Rule]:
        return type(self.rule).__name__, self.rule

    def _marking(self, builder: PlanBuilder, within: Members, key: str) -> list[Stage]:
        if self.against is None:
            return super()._marking(builder, within, key)
        (mark,) = super()._marking(builder, within, entered := f"{key}/entered")
        aside = [stage._replace(is_aside=True) for stage in builder.stages(self.against, within)]
        restoring = builder.stages(restore_incoming(), within)[0]
        return [mark, *aside, restoring._replace(remembers=key, recalls=entered)]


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
            if stage.rule._sign() == -1 and not (stage.disabled or stage.is_aside):
                raise ValueError(
                    f"{stage.title} negates the update, so cautious would keep only the elements "
                    "that climb. Wrap the direction alone, as in "
                    "chain(cautious(scale_by_adam()), scale_by_learning_rate(lr))."
                )

    def _comparison(self) -> tuple[str, Rule]:
        return "cautious", keep_agreeing()


@traceable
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
