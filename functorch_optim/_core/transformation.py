"""The type of every transformation, and `Rule`, the way to write one that fuses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import pure
from .formula import Formula, is_mask
from .plain import Plain
from .plan import Plan
from .plan_cache import remembered
from .selectors import check_mask
from .stage import Site, Stage
from .state import State, check_state, first_state
from .trees import Leaves, Tree, leaves_of, pair, refuse_sharded


class GradientTransformation:
    """A pure pair of `init` and `update`: the type of every stage, chain and optimizer.

    Calling the class makes a transformation from two plain functions. It works in every way of
    running a chain, but the engine cannot fuse it: for speed, write a `Rule`.

    Args:
        init: `init(params) -> state`.
        update: `update(updates, state, params) -> (updates, state)`. It may leave out `params`,
            and gets those extra keywords that it names. It must write to no argument.

    Examples:
        >>> sign = fo.GradientTransformation(
        ...     lambda params: (),
        ...     lambda updates, state, params: (optree.tree_map(torch.sign, updates), state),
        ... )
        >>> tx = fo.chain(sign, fo.scale_by_learning_rate(0.5))
        >>> grads = {"w": torch.tensor([3.0, -2.0])}
        >>> tx.update(grads, tx.init(grads))[0]
        {'w': tensor([-0.5000,  0.5000])}
    """

    def __init__(self, init: Callable[[Any], Any], update: Callable[..., tuple[Any, Any]]) -> None:
        object.__setattr__(self, "_plain", Plain(init, update))

    def init(self, params: Tree) -> State:
        """The state before the first step. Its structure, shapes and dtypes never change."""
        plan = self._plan(leaves_of(params))
        return self._outer_state(plan, first_state(plan))

    def update(
        self, grads: Tree, state: State, params: Tree = None, **extras: Any
    ) -> tuple[Tree, State]:
        """The updates to add to the params, and the next state. No argument is changed.

        Args:
            grads: A tree like the params. `None` skips a leaf: its update is zero, and its
                state stands still.
            state: From `init`, or from the previous `update`.
            params: Needed by the stages that read the weights, such as weight decay.
            **extras: `grad_fn`, a function from params to grads, for SAM; and any keyword that
                a plain-function stage takes.
        """
        leaves = _stand_ins(grads, state) if params is None else leaves_of(params)
        paired = pair(leaves, grads, "grads")
        refuse_sharded(leaves)
        plan = remembered(self, leaves, self._plan)
        state = self._inner_state(plan, state)
        check_state(plan, state)
        updates, state = pure.update(plan, paired, state, params is not None, extras)
        known = [
            params is not None or g is not None or u.ndim > 0
            for g, u in zip(paired, updates, strict=True)
        ]
        tree = leaves.tree(
            [u if shaped else None for u, shaped in zip(updates, known, strict=True)]
        )
        return tree, self._outer_state(plan, state)

    def _stages(self, site: Site, within: list[bool]) -> list[Stage]:
        """This transformation as a flat list of stages over the leaves in `within`."""
        stage = Stage(self._functions(), site, within)
        stage.name = "GradientTransformation"
        return [stage]

    def _plan(self, leaves: Leaves) -> Plan:
        site = Site(leaves)
        return Plan(site, self._stages(site, [True] * len(leaves.names)))

    def _functions(self) -> Plain:
        plain: Plain = self.__dict__["_plain"]
        return plain

    # On its own, a pair of plain functions keeps its own state, with no dict around it.
    def _inner_state(self, plan: Plan, state: State) -> State:
        if type(self) is not GradientTransformation:
            return state
        return {self._functions().key(plan.stages[0]): state}

    def _outer_state(self, plan: Plan, state: State) -> State:
        if type(self) is not GradientTransformation:
            return state
        return state.get(self._functions().key(plan.stages[0]), ())

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A transformation is immutable: build a new one to change {name!r}.")

    def __repr__(self) -> str:
        plain = self._functions()
        return f"GradientTransformation(init={plain.init!r}, update={plain.update!r})"

    def __eq__(self, other: object) -> bool:
        if type(other) is not GradientTransformation:
            return NotImplemented
        ours, theirs = self._functions(), other._functions()
        return (ours.init, ours.update) == (theirs.init, theirs.update)

    def __hash__(self) -> int:
        return hash((self._functions().init, self._functions().update))


def _stand_ins(grads: Tree, state: State) -> Leaves:
    """Without params, the gradients give the shapes, and where one is `None` the state does."""
    leaves = leaves_of(grads, "grads", none_is_leaf=True)
    tensors = []
    for name, grad in zip(leaves.names, leaves.tensors, strict=True):
        if grad is None:
            folders = state.values() if isinstance(state, dict) else ()
            held = [f[name] for f in folders if isinstance(f, dict) and name in f]
            floats = [t for t in held if isinstance(t, Tensor) and t.is_floating_point()]
            grad = max(floats, key=lambda t: t.ndim) if floats else torch.zeros(())
        tensors.append(grad)
    return leaves._replace(tensors=tensors)


def check_transformation(where: str, value: object) -> None:
    if not isinstance(value, GradientTransformation):
        hint = " Call it, as in fo.scale_by_adam()." if callable(value) else ""
        raise ValueError(f"{where} takes transformations, but got {value!r}.{hint}")


@dataclass(frozen=True)
class Rule(Formula, GradientTransformation):
    """A transformation written once, for one leaf, which every runner can fuse, pack and shard.

    Subclass it as a frozen dataclass. Fields annotated `fo.Hyper` are hyperparameters, which
    the hooks read from their `Scalars`. A field called `mask` limits the rule to some leaves.
    Any other field is an option, which must be hashable and is read from `self`.

    Examples:
        >>> @dataclasses.dataclass(frozen=True)
        ... class soft_sign(fo.Rule):
        ...     softness: fo.Hyper = 1.0
        ...
        ...     def update_leaf(self, grad, state, param, s):
        ...         return grad / (grad.abs() + s.softness), {}
        >>> tx, grads = soft_sign(), torch.tensor([1.0, -3.0])
        >>> tx.update(grads, tx.init(grads))[0]
        tensor([ 0.5000, -0.7500])
    """

    if TYPE_CHECKING:  # mypy writes no __init__ for a dataclass without fields

        def __init__(self) -> None: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self._fields:
            if is_mask(name) and getattr(self, name) is not None:
                check_mask(f"{type(self).__name__}: {name}", getattr(self, name))

    def _stages(self, site: Site, within: list[bool]) -> list[Stage]:
        return [Stage(self, site, within)]
