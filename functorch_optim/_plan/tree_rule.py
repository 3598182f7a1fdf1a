"""`TreeRule`: a transformation that is written for a whole tree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor

from .._rule.fields import Checked
from .._rule.numerics import promote
from .._rule.objective import EXAMPLES, OBJECTIVE, Objective
from .._rule.plain import PlainFunctions
from .._rule.rule import Rule
from .._trees.leaves import Leaves, Members
from .._trees.selectors import both, select
from .._trees.sparse import made_dense
from .._trees.structure import Tree
from .builder import Composite, PlanBuilder
from .stage import Stage


@dataclass(frozen=True, eq=False)
class TreeRule(Checked, Composite):
    """A transformation that needs all leaves at once, or the loss at other weights.

    Subclass it as a frozen dataclass. Its fields are options, and one called `mask` limits it to
    some leaves. It works in every way of running a chain, but is neither fused nor compiled, and
    its state is never compressed. Prefer a `Rule` if one will do.

    Examples:
        >>> class halved_if_worse(fo.TreeRule):
        ...     role, takes = "weights", "objective"
        ...
        ...     def update_tree(self, updates, state, params, objective):
        ...         value, _ = objective.at(fo.apply_updates(params, updates), False)
        ...         factor = torch.where(value > objective.value, 0.5, 1.0)
        ...         return fo.tree.scale(factor, updates), state
        >>> tx, w = fo.chain(fo.sgd(1.5), halved_if_worse()), torch.tensor(1.0)
        >>> tx.update(2 * w, tx.init(w), w, value_fn=torch.square)[0]
        tensor(-1.5000)
    """

    role: ClassVar[Literal["optimizer", "rate", "weights", "constraint"] | None] = None
    """What the rule is to the checks of a chain's order, as in `Rule`."""
    takes: ClassVar[Literal["objective", "examples"] | None] = None
    """What `update_tree` gets as a fourth argument: an `Objective`, or the per-example gradients,
    with the batch first. Such a rule must act on all trained leaves. One that takes the examples
    begins its chain, and its `updates` are zeros."""
    takes_shards: ClassVar[bool] = False
    """Whether the hooks may get DTensors, as the parameters are under FSDP2."""
    state_key: ClassVar[str | None] = None
    """The key of its state in the chain's, if not the name of the class."""

    if TYPE_CHECKING:  # Otherwise mypy sees no __init__ in a dataclass without fields.

        def __init__(self) -> None: ...

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, field in cls._fields.items():
            if name != "mask" and not field.is_option:
                raise TypeError(
                    f"{cls.__name__}: a TreeRule has only options and a mask, but {name!r} is "
                    "neither. Annotate it as float, or write a fo.Rule."
                )

    def init_tree(self, params: Tree) -> dict[str, Any]:
        """The first state: tensors and trees of them. `fo.metrics` reports a key `metrics/<name>`.

        Keep what is large in trees like the params. `Optimizer` saves any other tensor once for
        each parameter.

        Args:
            params: The caller's tree, or a flat dict by name if the rule has only some leaves. A
                complex leaf comes as pairs of reals, along a last axis.
        """
        return {}

    def update_tree(
        self, updates: Tree, state: dict[str, Any], params: Tree, *taken: Any
    ) -> tuple[Tree, dict[str, Any]]:
        """Return the updates and all of the next state. Write to no argument.

        Args:
            updates: From the stage before, in at least float32. A leaf without a gradient has
                zeros, and stays where it is.
            state: The state before this step.
            params: The weights before this step, or `None` if `update` got none.
            *taken: What `takes` asks for.
        """
        return updates, state

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        members = both(within, select(getattr(self, "mask", None), builder.leaves))
        marker = Rule()
        object.__setattr__(marker, "role", self.role)
        return [Stage(marker, type(self).__name__, members, within, {}, _Hooks(self))]


class _Hooks(PlainFunctions):
    """A `TreeRule` as the executors call it."""

    is_tree_rule = True
    description = "TreeRule"

    def __init__(self, rule: TreeRule) -> None:
        def update(updates: Tree, state: Tree, *rest: Any) -> Any:
            return rule.update_tree(updates, state or {}, *rest)  # an empty state is not kept

        self.init, self.update, self.needs = rule.init_tree, update, rule.takes
        self.params_by_position, self.keywords, self.takes_any_keyword = True, (), False
        self.function_name, self._key = type(rule).__name__, rule.state_key
        self.takes_shards = rule.takes_shards

    def key(self, prefix: str) -> str:
        return prefix + (self._key or self.function_name)

    def _taken(
        self, leaves: Leaves, members: Members, params: Any, extras: Mapping[str, Any]
    ) -> list[Any]:
        if self.needs == "examples":
            return [leaves.subtree(extras[EXAMPLES], members)]
        if self.needs == "objective":
            return [_of_members(extras[OBJECTIVE], leaves, members, params)]
        return []


def _of_members(
    objective: Objective, leaves: Leaves, members: Members, params: Sequence[Tensor]
) -> Objective:
    """The step's objective, which has lists for trees, with the trees that the rule knows."""

    def as_tree(grads: Sequence[Tensor | None]) -> Tree:
        filled = list(grads)
        for i in members:
            grad = grads[i]
            filled[i] = promote(torch.zeros_like(params[i]) if grad is None else made_dense(grad))
        return leaves.subtree(filled, members)

    def at(point: Tree, with_grads: bool) -> tuple[Tensor, Tree]:
        given = leaves.of_members(params, members, point, "the weights to evaluate")
        value, grads = objective.at(given, with_grads)
        return value, as_tree(grads) if with_grads else None

    return Objective(objective.value, as_tree(objective.grads), at)
