"""The plan: a chain laid over a tree, as a flat list of stages. Every runner starts from it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .formula import Formula, LeafState
from .numerics import initial_scalar, promote
from .order import check_route, check_tree_keys
from .plain import Plain, is_empty
from .selectors import both
from .stage import COUNT, METRICS, Column, Site, Stage, probe
from .trees import Leaves, Tree, listing, nearest


class Plan:
    def __init__(self, site: Site, stages: list[Stage]) -> None:
        self.site, self.leaves, self.stages = site, site.leaves, stages
        tensors = self.leaves.tensors
        moving = [tensor for tensor, still in zip(tensors, site.frozen, strict=True) if not still]
        self.device = (moving or tensors)[0].device if tensors else torch.device("cpu")
        self._probes: dict[tuple[int, int, int], LeafState] = {}
        for index, stage in enumerate(stages):
            stage.index = index
            stage.members = both(stage.members, [not still for still in site.frozen])
            _settle(stage)
        self._check()
        self.plain = [(s, s.formula) for s in stages if isinstance(s.formula, Plain)]
        self.fills_gaps = any(stage.formula._fills_gaps for stage in stages)
        ascents = [stage for stage in stages if stage.formula.role == "ascent"]
        self.ascent = ascents[0] if ascents else None
        # SAM's first pass ends at the ascent. The step itself is all the rest.
        self.first_pass = stages[: ascents[0].index + 1] if ascents else []
        self.main_pass = [stage for stage in stages if stage.formula.role != "ascent"]
        self.tree_scalars, self.rate_metrics = self._tree_scalars(), self._rate_metrics()
        # For each state key and leaf: the shape, where it is known. `check_state` fills it in.
        self.state_shapes: dict[str, dict[str, Any]] = {}

    def over(self, leaves: Leaves) -> "Plan":
        """This plan for other tensors of the same names, shapes, dtypes and devices."""
        twin = copy.copy(self)
        twin.site = copy.copy(self.site)
        twin.leaves = twin.site.leaves = leaves
        return twin

    def _check(self) -> None:
        names, tensors = self.leaves.names, self.leaves.tensors
        unclaimed = [names[i] for i in self.site.unclaimed if not self.site.frozen[i]]
        if unclaimed:
            raise ValueError(
                f"No part of the partition takes {listing(unclaimed)}. Add a last part whose "
                "selector is None, or fo.freeze them."
            )
        routes = {self.route(i): i for i in range(len(names)) if not self.site.frozen[i]}
        # A masked optimizer: the leaves that it leaves out need a step from somewhere else.
        partial = [s for s in self.stages if s.path and _may_step(s) and s.reach != s.members]
        for route, leaf in routes.items():
            stages = [self.stages[index] for index in route]
            check_route(stages)
            if any(s.reach[leaf] for s in partial) and not any(_may_step(s) for s in stages):
                raise ValueError(
                    f"masked leaves out {names[leaf]!r} and no other stage gives it a learning "
                    "rate, so its raw gradient would be applied as an update. Add "
                    "fo.freeze(...) for it, or use fo.partition."
                )
        for stage in self.stages:
            for i in members_of(stage):
                refusal = stage.formula._refusal(tensors[i])
                if refusal is not None:
                    raise ValueError(f"{stage.title} cannot take {names[i]!r}: {refusal}")

    def route(self, leaf: int) -> tuple[int, ...]:
        return tuple([stage.index for stage in self.stages if stage.members[leaf]])

    def probe(self, stage: Stage, leaf: int) -> LeafState:
        """The stage's state for an empty parameter of this leaf's rank."""
        key = stage.index, stage.variant[leaf], self.leaves.tensors[leaf].ndim
        if key not in self._probes:
            self._probes[key] = probe(stage.formula_for(leaf), key[2])
        return self._probes[key]

    def first_leaf_state(self, leaf: int, param: Tensor) -> LeafState:
        """One leaf's tensors and scalars before any step, under their full keys."""
        state = {}
        for stage in self.stages:
            if stage.members[leaf]:
                formula = stage.formula_for(leaf)
                if self.probe(stage, leaf):
                    for name, tensor in formula.init_leaf(promote(param)).items():
                        state[stage.prefix + name] = tensor.clone() if tensor is param else tensor
                for name, value in formula._first_leaf_scalars(self.leaves.names[leaf]).items():
                    state[stage.prefix + name] = initial_scalar(value, self.device)
        return state

    def _tree_scalars(self) -> dict[str, float]:
        """The tree-wide scalars, with their first values."""
        scalars: dict[str, float] = {}
        for stage in self.stages:
            if stage.clock == COUNT and any(column.field.live for column in stage.columns.values()):
                scalars[COUNT] = 0
            for name, value in stage.formula._first_tree_scalars().items():
                scalars[stage.tree_key(name)] = value
        return scalars

    def _rate_metrics(self) -> dict[str, tuple[Stage, int]]:
        """For each group, the key of its `lr` metric, with a stage and a leaf that show it."""
        found: dict[str, tuple[Stage, int]] = {}
        for stage in self.stages:
            if "lr" in stage.columns:
                # Of a group's leaves, take one that layer decay leaves alone if there is one.
                column = stage.columns["lr"]
                best: dict[str, int] = {}
                for i in members_of(stage):
                    label = self.site.label(i)
                    if label not in best or column[i].hidden > column[best[label]].hidden:
                        best[label] = i
                for label, i in best.items():
                    key = METRICS + stage.group_key("lr") + (f"/{label}" if label else "")
                    found.setdefault(key, (stage, i))
        return found

    def first_plain_states(self, params: Sequence[Tensor]) -> dict[str, Tree]:
        """The states of the plain-function stages that have one."""
        states, stateful = {}, []
        for stage, plain in self.plain:
            state = plain.init(self.leaves.subtree(params, stage.members))
            if not is_empty(state):
                states[plain.key(stage)] = state
                stateful.append(stage)
        others = [stage for stage in self.stages if not isinstance(stage.formula, Plain)]
        check_tree_keys(others + stateful, with_plain=True)
        return states

    def check_extras(self, extras: Mapping[str, Any]) -> None:
        for keyword in extras:
            if keyword != "grad_fn" and not any(plain.takes(keyword) for _, plain in self.plain):
                known = ["grad_fn", *[k for _, plain in self.plain for k in plain.keywords]]
                raise ValueError(
                    f"No stage takes the keyword {keyword!r}. "
                    f"Did you mean {listing(nearest(keyword, known))}?"
                )

    def without_frozen(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        return [None if still else g for g, still in zip(grads, self.site.frozen, strict=True)]


def members_of(stage: Stage) -> Iterator[int]:
    return iter([i for i, member in enumerate(stage.members) if member])


def _may_step(stage: Stage) -> bool:
    return stage.formula._negates() or isinstance(stage.formula, Plain)


def _settle(stage: Stage) -> None:
    """Work out what the final settings mean for each leaf: whether it is in, and its options."""
    formula = stage.formula
    if formula._switch is not None:
        switch = stage.columns[formula._switch]
        on = [not setting.off for setting in switch.settings]
        stage.members = both(stage.members, [on[choice] for choice in switch.choice])
    for name in formula._looks_ahead:
        column = stage.columns[name]
        ahead = [setting._replace(ahead=1) for setting in column.settings]
        stage.columns["next_" + name] = Column(ahead, column.choice, column.field)
        stage.hidden += ("next_" + name,)
    for name in formula._uniform:
        check_uniform(stage, name, [stage.columns[name][i].value for i in members_of(stage)])
    stage.variants, stage.variant = _variants(stage)


def check_uniform(stage: Stage, name: str, values: Sequence[Any]) -> None:
    for value in values:
        if value is not values[0] and (isinstance(value, Tensor) or value != values[0]):
            raise ValueError(
                f"{stage.title} uses {stage.group_key(name)!r} for the whole tree, so every group "
                "must have the same value. Use fo.partition to run it separately on two parts."
            )


def _variants(stage: Stage) -> tuple[list[Formula], list[int]]:
    formula = stage.formula
    changed = [
        name
        for name, column in stage.columns.items()
        if not column.field.live
        and name != formula._switch
        and any(setting.value != getattr(formula, name) for setting in column.settings)
    ]
    for name in changed:
        if name not in formula.leaf_options:
            raise ValueError(
                f"{stage.group_key(name)!r} is fixed when {stage.title} is built, and a group "
                f"cannot change it. Build the stage with that {name}, or use fo.partition."
            )
    if not changed:
        return [formula._structure()], stage.variant
    options = [
        tuple([stage.columns[n][i].value for n in changed]) for i in range(len(stage.variant))
    ]
    places = {values: place for place, values in enumerate(dict.fromkeys(options))}
    variants = [formula._with(dict(zip(changed, v, strict=True)))._structure() for v in places]
    return variants, [places[values] for values in options]
