"""A transformation made of two plain functions, which the executors call with whole trees."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._trees.leaves import Leaves, Members
from .._trees.sparse import made_dense
from .._trees.structure import Tree, flatten
from .objective import EXAMPLES, LOSS, OBJECTIVE, SCALARS


class PlainFunctions:
    """The `init` and `update` that a `GradientTransformation` was given, and how to call them."""

    # What only a `TreeRule` says of itself.
    rule: Any = None
    description = "pair of plain functions"
    needs: str | None = None
    takes_shards = True

    def __init__(self, init: Callable[..., Any], update: Callable[..., Any]) -> None:
        if not (callable(init) and callable(update)):
            raise ValueError(
                "GradientTransformation takes two functions: init(params) and "
                "update(updates, state, params)."
            )
        self.init, self.update = init, update
        arguments = inspect.signature(update).parameters.values()
        named = [a.name for a in arguments if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)]
        positional = [a for a in arguments if a.kind not in (a.KEYWORD_ONLY, a.VAR_KEYWORD)]
        self.params_by_position = len(positional) > 2 or any(
            a.kind == a.VAR_POSITIONAL for a in arguments
        )
        self.keywords = tuple(named[min(len(positional), 3) :])
        self.takes_any_keyword = any(a.kind == a.VAR_KEYWORD for a in arguments)
        qualified = getattr(update, "__qualname__", type(update).__name__)
        self.function_name = re.sub(r"\W+", "_", qualified.replace("<locals>", "")).strip("_")

    def takes(self, keyword: str) -> bool:
        is_ours = keyword in (LOSS, OBJECTIVE, EXAMPLES, SCALARS)
        return (self.takes_any_keyword and not is_ours) or keyword in self.keywords

    def key(self, prefix: str) -> str:
        """Where the state is kept: under the stage's name, or the function's own."""
        return prefix[:-1] or self.function_name

    def call(
        self,
        leaves: Leaves,
        members: Members,
        updates: Sequence[Tensor],
        state: Tree,
        params: Sequence[Tensor] | None,
        extras: Mapping[str, Any],
        on: Tensor | None,
    ) -> tuple[dict[int, Tensor | None], Tree]:
        """The members' new updates by leaf, and the new state, which stands still unless `on`."""
        if not members and is_empty(state):  # a tree like its params was not kept
            return {}, ()
        if not members and self.rule is not None:
            return {}, state
        params_tree = None if params is None else leaves.subtree(params, members)
        arguments = [leaves.subtree(updates, members), state]
        keywords = {key: value for key, value in extras.items() if self.takes(key)}
        if self.params_by_position:
            arguments.append(params_tree)
        elif "params" in self.keywords:
            keywords["params"] = params_tree
        taken = self._taken(leaves, members, updates, params, extras)
        result = self.update(*arguments, *taken, **keywords)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError(f"{self.function_name} must return the pair (updates, state).")
        what = f"the updates of {self.function_name}"
        returned = leaves.of_members(updates, members, result[0], what)
        own = {i: made_dense(returned[i]) for i in sorted(members)}
        return own, self._next_state(state, result[1], on)

    def _taken(
        self, leaves: Leaves, members: Members, updates: Any, params: Any, extras: Mapping[str, Any]
    ) -> list[Any]:
        """The arguments that follow the params."""
        return []

    def _next_state(self, old: Tree, new: Tree, on: Tensor | None) -> Tree:
        if is_empty(old) and is_empty(new):
            return ()
        before, after = flatten(old), flatten(new)
        if before.paths != after.paths:
            raise ValueError(
                f"{self.function_name} changed the structure of its state from "
                f"{before.structure.spec} to {after.structure.spec}. Create all of the state in "
                "init."
            )
        if on is None:
            return new
        pairs = zip(after.values, before.values, strict=True)
        return after.structure.unflatten([_either(on, a, b) for a, b in pairs])


def is_empty(state: Tree) -> bool:
    return state is None or (type(state) in (tuple, list, dict) and len(state) == 0)


def _either(on: Tensor, new: Any, old: Any) -> Any:
    if isinstance(new, Tensor):
        return torch.where(on.to(new.device), new, old)
    return new if on else old
