"""The type of every transformation."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from .._trees.structure import Tree
from .plain import PlainFunctions

State: TypeAlias = Any
"""What `init` returns: nested plain dicts of tensors."""


class GradientTransformation:
    """A pure pair of `init` and `update`: the type of every stage, chain and optimizer.

    Calling the class makes a transformation from two plain functions. It works in every way of
    running a chain, but the engine cannot fuse it: for speed, write a `Rule`.

    Args:
        init: `init(params) -> state`.
        update: `update(updates, state, params) -> (updates, state)`. It may leave out `params`,
            and gets those extra keywords that it names. It must write to no argument. An update
            of `None` makes the later stages skip that leaf.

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

    _plain: PlainFunctions
    _defaulted: frozenset[str] | None = None  # `ready_made` sets it.
    _identity: Any = None  # Only a `Composite` that was built outside `torch.compile` has one.

    def __init__(self, init: Callable[[Any], Any], update: Callable[..., tuple[Any, Any]]) -> None:
        object.__setattr__(self, "_plain", PlainFunctions(init, update))

    # These two methods are the only way up from this folder: `_step` stands on it.
    def init(self, params: Tree) -> State:
        """The state before the first step. Its structure, shapes and dtypes never change.

        Args:
            params: A tree of tensors.
        """
        from .._step import pure

        return pure.init(self, params)

    def update(
        self, grads: Tree, state: State, params: Tree = None, **extras: Any
    ) -> tuple[Tree, State]:
        """The updates to add to the params, and the next state. No argument is changed.

        Args:
            grads: A tree like the params. `None` skips a leaf: its update is zero, and its
                moments and step count stand still.
            state: From `init`, or from the previous `update`.
            params: Needed by the stages that read the weights, such as weight decay.
            **extras: `grad_fn`, a function from params to grads, for SAM. `value`, the loss, and
                `value_fn`, a function from params to the loss, for a line search or SAM. `grad`,
                the loss's gradient, if `grads` is not. And any keyword that a plain-function
                stage takes.
        """
        from .._step import declared, pure

        if torch.compiler.is_compiling():
            return declared.update(self, grads, state, params, extras)
        return pure.update(self, grads, state, params, extras)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A transformation is immutable: build a new one to change {name!r}.")

    def __repr__(self) -> str:
        return f"GradientTransformation(init={self._plain.init!r}, update={self._plain.update!r})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """For hypothesis, which would print a rule's class variables among its fields."""
        printer.text(repr(self))

    def __eq__(self, other: object) -> bool:
        if type(other) is not GradientTransformation:
            return NotImplemented
        return (self._plain.init, self._plain.update) == (other._plain.init, other._plain.update)

    def __hash__(self) -> int:
        return hash((self._plain.init, self._plain.update))

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        state.pop("_identity", None)
        if "_plain" in state:  # as the two functions, so that a pickle names no private class
            state["init, update"] = state["_plain"].init, state.pop("_plain").update
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if name == "init, update":
                name, value = "_plain", PlainFunctions(*value)
            object.__setattr__(self, name, value)


def require_transformation(where: str, value: object) -> None:
    if not isinstance(value, GradientTransformation):
        hint = " Call it, as in fo.scale_by_adam()." if callable(value) else ""
        raise ValueError(f"{where} takes transformations, but got {value!r}.{hint}")
