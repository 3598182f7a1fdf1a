"""`TreeRule`: a transformation that is written for a whole tree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from .._precision.random_bits import RANDOM_KEY, bits_like, uniform
from .._rule.fields import MASK, Checked, Field
from .._rule.numerics import promote
from .._rule.objective import EXAMPLES, OBJECTIVE, SCALARS, Objective
from .._rule.plain import PlainFunctions
from .._rule.rule import Rule
from .._rule.scalars import Scalars
from .._trees.leaves import Leaves, Members
from .._trees.selectors import both
from .._trees.shards import as_shard_of
from .._trees.sparse import made_dense
from .._trees.structure import Tree
from .builder import Composite, PlanBuilder
from .stage import Stage


@dataclass(frozen=True, eq=False)
class TreeRule(Checked, Composite):
    """A transformation that needs all leaves at once, or the loss at other weights.

    Subclass it as a frozen dataclass. A field that is annotated `fo.Hyper` is a hyperparameter,
    with one value for all leaves. One called `mask` limits the rule to some leaves, and any other
    is an option. It works in every way of running a chain, but is neither fused nor compiled, and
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
    needs_uniform: ClassVar[bool] = False
    """Whether `update_tree` reads `s.uniform`: a tree like the updates, of the random numbers that
    a `Rule` gets under that name. They are drawn only on the steps that read them."""

    # The plan sees the rule as an instance of this class, which has no hooks.
    _marker: ClassVar[type[Rule]] = Rule

    if TYPE_CHECKING:  # Otherwise mypy sees no __init__ in a dataclass without fields.

        def __init__(self) -> None: ...

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, field in cls._fields.items():
            traits = field.traits
            if (field.kind is MASK and name != "mask") or (
                field.is_hyperparameter and (traits.zeroed_by_mask or traits.off_at_zero)
            ):
                raise TypeError(
                    f"{cls.__name__}: a TreeRule treats all of its leaves alike, but {name!r} "
                    "would tell them apart. Call its one mask `mask`, or write a fo.Rule."
                )
        cls._marker = type(cls.__name__, (Rule,), {"needs_uniform": cls.needs_uniform})
        cls._marker._fields = {
            n: _for_all(f) for n, f in cls._fields.items() if f.is_hyperparameter
        }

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
            *taken: What `takes` asks for. If the rule has hyperparameters or `needs_uniform`, its
                `Scalars` come last, with each hyperparameter as a 0-d tensor in float64.
        """
        return updates, state

    def for_micro_batches(self, count: int) -> Self | None:
        """For a rule that takes the examples: the rule to run on each part of a batch, if any.

        Inside `fo.multi_steps`, that rule takes this one's place, and the mean of its results goes
        on through the chain. With `None`, this rule cannot stand there.

        Args:
            count: The number of parts.
        """
        return None

    def is_confidential(self) -> bool:
        """Whether only a whole batch's result may be seen, so that no sum of parts may be saved."""
        return False

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        members = both(within, builder.select(getattr(self, "mask", None)))
        own = {name: getattr(self, name) for name in self._marker._fields}
        own |= {"seed": getattr(self, "seed", 0)} if self.needs_uniform else {}
        marker = object.__new__(self._marker)
        for name, value in {**own, "role": self.role}.items():
            object.__setattr__(marker, name, value)
        (stage,) = builder.stages(marker, within)
        return [stage._replace(members=members, plain=_Hooks(self))]


def for_micro_batches(stage: Stage, count: int) -> Stage | None:
    """A stage that takes the examples, as it must run on each of so many parts of a batch."""
    part = stage.as_written.for_micro_batches(count) if stage.needs == "examples" else None
    return None if part is None else stage._replace(plain=_Hooks(part))


def _for_all(field: Field) -> Field:
    traits, items = replace(field.traits, same_for_all=True), tuple(map(_for_all, field.items))
    return field._replace(traits=traits, items=items)


class _TreeScalars(Scalars):
    """A stage's hyperparameters, each with the one value of its members, and its random numbers."""

    def __init__(
        self, values: Mapping[str, Tensor], leaves: Leaves, members: Members, updates: Any
    ) -> None:
        self._values, self._leaves, self._members, self._updates = values, leaves, members, updates

    def __getattr__(self, name: str) -> Any:
        if name != "uniform" or RANDOM_KEY not in self._values:
            return super().__getattr__(name)
        drawn, keys = list(self._updates), self._values[RANDOM_KEY]
        for i in self._members:
            numbers = uniform(bits_like(drawn[i], keys[i], 0)).to(drawn[i].dtype)
            drawn[i] = as_shard_of(numbers, drawn[i])
        return self._leaves.subtree(drawn, self._members)

    def _get(self, name: str) -> Any:
        value = self._values[name]
        return (value[min(self._members)] if value.ndim else value).clone()


class _Hooks(PlainFunctions):
    """A `TreeRule` as the executors call it."""

    description = "TreeRule"

    def __init__(self, rule: TreeRule) -> None:
        def update(updates: Tree, state: Tree, *rest: Any) -> Any:
            return rule.update_tree(updates, state or {}, *rest)  # an empty state is not kept

        self.init, self.update, self.needs = rule.init_tree, update, rule.takes
        self.params_by_position, self.keywords, self.takes_any_keyword = True, (), False
        self.function_name, self._key = type(rule).__name__, rule.state_key
        self.rule = rule
        self.takes_shards = rule.takes_shards
        self._takes_scalars = bool(rule._marker._fields or rule.needs_uniform)

    def key(self, prefix: str) -> str:
        return prefix + (self._key or self.function_name)

    def _taken(
        self, leaves: Leaves, members: Members, updates: Any, params: Any, extras: Mapping[str, Any]
    ) -> list[Any]:
        taken: list[Any] = []
        if self.needs == "examples":
            taken.append(leaves.subtree(extras[EXAMPLES], members))
        if self.needs == "objective":
            taken.append(_of_members(extras[OBJECTIVE], leaves, members, params))
        if self._takes_scalars:
            taken.append(_TreeScalars(extras[SCALARS], leaves, members, updates))
        return taken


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

    def hvp(vector: Tree) -> Tree:
        given = leaves.of_members(params, members, vector, "the vector of hvp")
        for i in [i for i in members if given[i] is None]:
            given[i] = torch.zeros_like(params[i])
        return as_tree(objective.hvp([x if i in members else None for i, x in enumerate(given)]))

    return Objective(objective.value, as_tree(objective.grads), at, hvp)
