"""A live optimizer as a pure chain, with copies of its weights and its state."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..._plan.builder import Composite, PlanBuilder
from ..._plan.plan import Plan
from ..._plan.stage import Stage
from ..._plan.values import Value, evaluated
from ..._rule.transformation import GradientTransformation, State
from ..._trees.leaves import Members
from ..._trees.messages import difference
from ..._trees.structure import map_tensors
from ..groups.params import params_of
from .adapter import AdapterState
from .stored import StoredState


def pure_copy(
    optimizer: torch.optim.Optimizer, adapter: AdapterState
) -> tuple[GradientTransformation, dict[str, Tensor], State]:
    groups = optimizer.param_groups
    live = params_of(groups)
    if any(map(is_lazy, live)):
        raise ValueError("A lazy module has no weights to copy yet. Run one forward pass first.")
    adapter.multiples.update()
    adapter.current(optimizer).schedules.check(groups, adapter.tree_scalars(optimizer))
    reader = adapter.read(groups, optimizer.state)  # Its stages have the groups' present values.
    plan = reader.plan_over(live)
    tx = Snapshot(plan, reader.stages, len(live))
    names = plan.leaves.names
    params = {name: param.detach().clone() for name, param in zip(names, live, strict=False)}
    return tx, params, _copied_state(StoredState(optimizer, plan, adapter.unlisted), tx, params)


def _copied_state(stored: StoredState, tx: "Snapshot", params: dict[str, Tensor]) -> State:
    names = list(params)
    state = tx.init(params)
    for (leaf, key), tensor in stored.tensors.items():
        if leaf is None:
            stored.of_tree[key] = tensor
            _overwrite(state, key, tensor)
        else:
            stored.of_leaves[leaf][key] = tensor
            _overwrite(state.get(key, {}), names[leaf], tensor)
    if stored.plain is not None:
        trees = stored.plain.read(stored.of_leaves, stored.of_tree)
        state |= map_tensors(lambda tensor: tensor.detach().clone(), trees)
    return state


def _overwrite(holder: dict[str, Any], key: str, tensor: Tensor) -> None:
    """The copy gets the dtype that `init` has given to the first value."""
    if key in holder:
        holder[key] = torch.empty_like(holder[key]).copy_(tensor.detach())


class Snapshot(Composite):
    """An optimizer's stages, with the values that its groups had. It finds its leaves by name."""

    _copied: list[Stage]
    _names: tuple[str, ...]
    _frozen: list[int]

    def __init__(self, plan: Plan, stages: Sequence[Stage], count: int) -> None:
        """`stages` are the plan's before they were settled. The first `count` leaves are ours."""
        # Equal values must stay one object, which is how the plan knows them for equal.
        copies = {}
        for row in plan.table.rows:
            if isinstance(row.value.given, Tensor):
                copies[id(row.value.given)] = row.value.given.clone()
        vars(self).update(  # A transformation is frozen.
            _copied=[_detached(stage, copies) for stage in stages],
            _names=plan.leaves.names[:count],
            _frozen=[leaf for leaf in range(count) if plan.frozen[leaf]],
        )

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        names = builder.leaves.names
        former = {name: leaf for leaf, name in enumerate(self._names)}
        if names and (extra := [names[i] for i in sorted(within) if names[i] not in former]):
            problem = difference([], extra, "params")
            raise ValueError(f"This chain is the copy of an optimizer, and {problem}. Use its own.")
        places = {former[names[leaf]]: leaf for leaf in within}
        builder.freeze([places[leaf] for leaf in self._frozen if leaf in places])
        # A wrapper around this chain must not take a serial number that one inside it has.
        serials = [0]
        for stage in self._copied:
            serials += [*stage.path, *stage.waivers, stage.opens or 0]
        offset = builder.reserve(max(serials))
        return [_moved(stage, places, len(names), offset) for stage in self._copied]

    def __repr__(self) -> str:
        titles = ", ".join([stage.title for stage in self._copied])
        return f"<the copy of an optimizer: {titles}>"

    def __deepcopy__(self, memo: Any) -> "Snapshot":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("The chain from functional() cannot be pickled. Save the optimizer itself.")

    __eq__ = object.__eq__
    __hash__ = object.__hash__


def _detached(stage: Stage, copies: Mapping[int, Tensor]) -> Stage:
    """The stage without its ties to the param groups, and with copies of their tensors."""
    values = {}
    for name, per_leaf in stage.values.items():
        distinct = []
        for value in per_leaf.distinct:
            given = copies.get(id(value.given), value.given)
            factor = evaluated(value.factor)
            leaf_scale = evaluated(value.leaf_scale)
            distinct.append(Value(given, factor, leaf_scale, value.ahead))
        values[name] = per_leaf._replace(distinct=tuple(distinct))
    return stage._replace(values=values)


def _moved(stage: Stage, places: Mapping[int, int], count: int, offset: int) -> Stage:
    """The stage with its leaves in other places, and with higher serial numbers."""

    def members(leaves: Iterable[int]) -> Members:
        return frozenset([places[leaf] for leaf in leaves if leaf in places])

    def by_place(by_leaf: Mapping[int, Any]) -> dict[int, Any]:
        return {places[leaf]: value for leaf, value in by_leaf.items() if leaf in places}

    values = {}
    for name, per_leaf in stage.values.items():
        values[name] = per_leaf._replace(choice=by_place(per_leaf.choice), leaves=count)
    return stage._replace(
        members=members(stage.members),
        reach=members(stage.reach),
        values=values,
        stored_as=by_place(stage.stored_as),
        path=tuple([serial + offset for serial in stage.path]),
        waivers=tuple([serial + offset for serial in stage.waivers]),
        inside=stage.inside and stage.inside + offset,
        opens=stage.opens and stage.opens + offset,
        remembers=stage.remembers and f"{stage.remembers}+{offset}",
        recalls=stage.recalls and f"{stage.recalls}+{offset}",
    )
