"""A stage made of two plain functions, which the runners call with whole trees."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from .formula import Formula
from .stage import Stage
from .trees import Leaves, Tree, pair


class Plain(Formula):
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

    def _structure(self) -> "Plain":
        return self

    def key(self, stage: Stage) -> str:
        """Where the state lives: under the stage's name, or else under its function's."""
        return (stage.prefix[:-1] or self.function_name) + stage.suffix

    def takes(self, keyword: str) -> bool:
        return self.takes_any_keyword or keyword in self.keywords

    def call(
        self,
        stage: Stage,
        leaves: Leaves,
        updates: Sequence[Tensor],
        state: Tree,
        params: Sequence[Tensor] | None,
        extras: Mapping[str, Any],
        on: Tensor | None,
    ) -> tuple[dict[int, Tensor | None], Tree]:
        """The members' new updates by leaf, and the new state, which stands still unless `on`."""
        members = [i for i, member in enumerate(stage.members) if member]
        params_tree = None if params is None else leaves.subtree(params, stage.members)
        arguments = [leaves.subtree(updates, stage.members), state]
        keywords = {key: value for key, value in extras.items() if self.takes(key)}
        if self.params_by_position:
            arguments.append(params_tree)
        elif "params" in self.keywords:
            keywords["params"] = params_tree
        result = self.update(*arguments, **keywords)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError(f"{self.function_name} must return the pair (updates, state).")
        names = tuple([leaves.names[i] for i in members])
        given = Leaves(names, [updates[i] for i in members], ())
        returned = pair(given, result[0], f"the updates of {self.function_name}")
        old_state: Tree = () if is_empty(state) else state
        new_state: Tree = () if is_empty(result[1]) else result[1]
        before, after = optree.tree_structure(old_state), optree.tree_structure(new_state)
        if before != after:
            raise ValueError(
                f"{self.function_name} changed the structure of its state from {before} to "
                f"{after}. Create all of the state in init."
            )
        if on is not None and not is_empty(state):
            new_state = optree.tree_map(lambda new, old: _either(on, new, old), new_state, state)
        return dict(zip(members, returned, strict=True)), new_state


def is_empty(state: Tree) -> bool:
    return state is None or (type(state) in (tuple, list, dict) and not state)


def _either(on: Tensor, new: Any, old: Any) -> Any:
    if isinstance(new, Tensor):
        return torch.where(on.to(new.device), new, old)
    return new if on else old
