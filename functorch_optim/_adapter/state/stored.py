"""Reading `optimizer.state` as a plan needs it, without changing it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._checkpoint.matching import orphaned_tree_keys
from ..._compat.torch_keys import TORCH_SCALARS
from ..._engine.storage import Address
from ..._plan.plan import Plan
from ..._rule.numerics import initial_scalar
from ..groups.params import params_of
from .plain_state import PlainStates
from .unlisted import Unlisted, leaf_forms, listed, scalars_in


class StoredState:
    """All that an optimizer holds for a plan, with first values for what it lacks."""

    def __init__(self, optimizer: torch.optim.Optimizer, plan: Plan, unlisted: Unlisted) -> None:
        self._plan = plan
        self.forms = leaf_forms(plan)
        self.records = unlisted.records(optimizer.param_groups, optimizer.state)
        self.plain: PlainStates | None = None
        self.tree_keys = set(plan.tree_scalars)
        plain_firsts: Mapping[Address, Tensor] = {}
        if plan.plain:
            self.plain, plain_firsts = PlainStates.first(plan)
            self.tree_keys |= self.plain.tree_keys

        self.of_leaves: list[dict[str, Any]] = []  # It has listed and unlisted keys alike.
        for leaf, param in enumerate(params_of(optimizer.param_groups)):
            held = scalars_in(self.records[leaf]) | listed(optimizer.state.get(param))
            self.of_leaves.append(plan.in_own_formats(leaf, held) if held else held)

        # A scalar of the tree that was put into an entry wins, and the first entry's over all.
        self.of_tree = unlisted.tree_for(optimizer.state)
        for held in reversed(self.of_leaves):
            for key in self.tree_keys & held.keys():
                self.of_tree[key] = held[key]
        for key in orphaned_tree_keys(plan, self.of_leaves):
            self.of_tree.pop(key, None)

        self.tensors: dict[Address, Tensor] = {}  # It has every address of the plan.
        self._take_leaf_state()
        for key, value in plan.tree_scalars.items():
            self._take(None, key, torch.Size(), initial_scalar(value, plan.device))
        for (owner, key), first in plain_firsts.items():
            self._take(owner, key, first.shape, first)
            self.tensors[owner, key] = self.tensors[owner, key].to(first.device)

    def _take_leaf_state(self) -> None:
        """`init_leaf` may draw random numbers, so it runs in the pure order and only if needed."""
        plan = self._plan
        leaves = [leaf for leaf in plan.leaves.pure_order() if not plan.frozen[leaf]]
        incomplete = {}
        for leaf in leaves:
            if not self.forms[leaf].specs.keys() <= self.of_leaves[leaf].keys():
                incomplete[leaf] = plan.leaves.tensors[leaf].detach()
                _add_counts(plan, leaf, self.of_leaves[leaf])
        firsts = plan.first_leaf_states(incomplete)
        for leaf in leaves:
            first_state = firsts.pop(leaf, {})
            for key, spec in self.forms[leaf].specs.items():
                self._take(leaf, key, spec.shape, first_state.get(key))

    def _take(self, leaf: int | None, key: str, shape: torch.Size, first: Any) -> None:
        held = self.of_tree if leaf is None else self.of_leaves[leaf]
        value = held.get(key)
        tensor = first if value is None else torch.as_tensor(value)
        if tensor.shape != shape:
            owner = "the tree" if leaf is None else repr(self._plan.leaves.names[leaf])
            raise ValueError(
                f"The state {key!r} of {owner} has shape {tuple(tensor.shape)}, where shape "
                f"{tuple(shape)} is needed. After resizing a parameter, call optimizer.reindex to "
                "keep the state of its rows, or delete its entry in optimizer.state."
            )
        self.tensors[leaf, key] = tensor


def _add_counts(plan: Plan, leaf: int, held: dict[str, Any]) -> None:
    """A buffer that was put there without its count, as torch's SGD has it, has been stepped."""
    if not held:
        return
    for stage in plan.route(leaf):
        if any(stage.prefix + key in held for key in plan.state_specs(stage, leaf)):
            for name, first in stage.rule.leaf_scalars.items():
                if type(first) is int and stage.prefix + name not in TORCH_SCALARS:
                    held.setdefault(stage.prefix + name, 1)
