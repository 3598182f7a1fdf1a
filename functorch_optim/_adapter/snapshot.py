"""A live optimizer as a pure chain, with copies of its weights and its state."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._plan.builder import Composite, PlanBuilder
from .._plan.plan import Plan
from .._plan.stage import Stage
from .._plan.values import PerLeaf, Value
from .._rule.transformation import GradientTransformation, State
from .._trees.leaves import Members
from .._trees.messages import difference
from .._trees.structure import map_tensors
from .binding import stored_state
from .state import AdapterState
from .ungrouped import params_of


class Snapshot(Composite):
    """An optimizer's stages, with the values that its groups had. It finds its leaves by name."""

    def __init__(self, plan: Plan, stages: Sequence[Stage], count: int) -> None:
        """`stages` are the plan's before they were settled. The first `count` leaves are ours."""
        given = [row.value.given for row in plan.table.rows]
        # Equal values must stay one object, which is how the plan knows them for equal.
        copies = {id(x): x.clone() for x in given if isinstance(x, Tensor)}

        def kept(value: Value) -> Value:
            return value._replace(given=copies.get(id(value.given), value.given), source=None)

        def with_kept(own: PerLeaf) -> PerLeaf:
            return own._replace(distinct=tuple(map(kept, own.distinct)))

        vars(self).update(
            _own=[
                s._replace(values={n: with_kept(v) for n, v in s.values.items()}) for s in stages
            ],
            _names=plan.leaves.names[:count],
            _frozen=[i for i in range(count) if plan.frozen[i]],
        )

    _own: list[Stage]
    _names: tuple[str, ...]
    _frozen: list[int]

    def _stages(self, builder: PlanBuilder, within: Members) -> list[Stage]:
        names = builder.leaves.names
        old = {name: i for i, name in enumerate(self._names)}
        if names and (extra := [names[i] for i in sorted(within) if names[i] not in old]):
            problem = difference([], extra, "params")
            raise ValueError(f"This chain is the copy of an optimizer, and {problem}. Use its own.")
        places = {old[names[i]]: i for i in within}
        builder.freeze([places[i] for i in self._frozen if i in places])
        # A wrapper around this chain must not take a number that one inside it has.
        taken = [n for s in self._own for n in (*s.path, *s.waivers, s.opens or 0)]
        offset = builder.reserve(max([0, *taken]))
        return [_moved(stage, places, len(names), offset) for stage in self._own]

    def __repr__(self) -> str:
        return f"<the copy of an optimizer: {', '.join([stage.title for stage in self._own])}>"

    def __deepcopy__(self, memo: Any) -> "Snapshot":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("The chain from functional() cannot be pickled. Save the optimizer itself.")

    __eq__, __hash__ = object.__eq__, object.__hash__


def _moved(stage: Stage, places: Mapping[int, int], count: int, offset: int) -> Stage:
    """The stage with its leaves in other places, and with higher serial numbers."""

    def members(own: Iterable[int]) -> Members:
        return frozenset([places[i] for i in own if i in places])

    def by_place(own: Mapping[int, Any]) -> dict[int, Any]:
        return {places[i]: value for i, value in own.items() if i in places}

    return stage._replace(
        members=members(stage.members),
        reach=members(stage.reach),
        values={
            name: own._replace(choice=by_place(own.choice), leaves=count)
            for name, own in stage.values.items()
        },
        stored_as=by_place(stage.stored_as),
        path=tuple([n + offset for n in stage.path]),
        waivers=tuple([n + offset for n in stage.waivers]),
        inside=stage.inside and stage.inside + offset,
        opens=stage.opens and stage.opens + offset,
        remembers=stage.remembers and f"{stage.remembers}+{offset}",
        recalls=stage.recalls and f"{stage.recalls}+{offset}",
    )


def pure_copy(
    optimizer: torch.optim.Optimizer, adapter: AdapterState
) -> tuple[GradientTransformation, dict[str, Tensor], State]:
    live = params_of(optimizer.param_groups)
    if any(map(is_lazy, live)):
        raise ValueError("A lazy module has no weights to copy yet. Run one forward pass first.")
    reader = adapter.read(optimizer.param_groups, optimizer.state)
    reader.check_schedules(optimizer.param_groups, adapter.shared(optimizer), adapter.shown)
    plan = reader.plan_over(live)
    tx = Snapshot(plan, reader.stages, len(live))
    params = {name: w.detach().clone() for name, w in zip(plan.leaves.names, live, strict=False)}
    state, stored = tx.init(params), stored_state(optimizer, plan, adapter.unlisted)
    for (leaf, key), tensor in stored.found.items():
        (stored.tree if leaf is None else stored.held[leaf])[key] = tensor
        holder, name = (state, key) if leaf is None else (state.get(key), plan.leaves.names[leaf])
        if holder is not None and name in holder:  # This gives it the dtype that `init` has.
            holder[name] = torch.empty_like(holder[name]).copy_(tensor.detach())
    trees = {} if stored.plain is None else stored.plain.read(stored.held, stored.tree)
    return tx, params, state | map_tensors(lambda x: x.detach().clone(), trees)
