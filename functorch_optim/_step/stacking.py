"""The pure update of many small leaves: those of one shape take an elementwise rule together."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._plan.plan import Plan
from .._plan.stage import Stage
from .._rule.numerics import working_dtype
from .._rule.rule import advance_leaf
from .._rule.scalars import Scalars
from .._tracing.formula import Way, formula_of
from .._tracing.tracer import Traced
from .._tracing.variables import Variables
from .pure_executor import ByLeaf, PureExecutor

# A stack gives the bits that its leaves would only if torch treats each element as it would there.
# It has other code for what its vectors leave over, and for each thread's share of a larger tensor.
_VECTOR, _MOST_VALUES = 32, 2**15
_unstacked: Any = torch.unbind_copy  # With views, one leaf would keep its whole stack alive.
_FEWEST = 4  # Fewer leaves would not repay the copies.


class _Stack(NamedTuple):
    """Leaves of one form that pass through the same rules."""

    leaves: list[int]
    names: list[str]
    graphs: dict[int, Mapping[str, Traced]]  # By the stage's position, and then by hook.


class Stacks:
    """A plan's small leaves in stacks. There are none unless the order of the calls is free."""

    def __init__(self, plan: Plan) -> None:
        self.at: list[list[_Stack]] = [[] for _ in plan.stages]  # By the stage's position.
        self.changed = Variables.any_changed([])
        alike: dict[Hashable, list[int]] = {}
        for i, w in enumerate(plan.leaves.tensors):
            route = [(stage.position, stage.variant.get(i, 0)) for stage in plan.route(i)]
            alike.setdefault((w.shape, w.dtype, w.device, *route), []).append(i)
        stacks = [stack for leaves in alike.values() for stack in _stacks_of(plan, leaves)]
        if not stacks or plan.plain or plan.roundings:
            return
        formulas = [list(map(formula_of, stage.variants)) for stage in plan.stages]
        ways = {
            i: [
                formulas[s.position][s.variant.get(i, 0)].for_leaf(w, plan.kept(s, i).seen)
                for s in plan.route(i)
            ]
            for i, w in [(own[0], plan.leaves.tensors[own[0]]) for own in alike.values()]
        }
        variables = [formula.variables["leaf"] for own in formulas for formula in own]
        if any(x.way is Way.IN_ORDER for own in ways.values() for x in own) or any(
            own.logs for own in variables
        ):
            return
        self.changed = Variables.any_changed(variables)
        for first, stack in stacks:
            if all(x.is_elementwise for x in ways[first]):
                for stage, way in zip(plan.route(first), ways[first], strict=True):
                    self.at[stage.position].append(stack)
                    stack.graphs[stage.position] = way.graphs


def _stacks_of(plan: Plan, leaves: list[int]) -> list[tuple[int, _Stack]]:
    """Stacks of some leaves that are alike, each with the first of all those leaves."""
    w = plan.leaves.tensors[leaves[0]]
    is_plain = all(
        not (s.remembers or s.recalls or s.rule.scratch_keys or s.position in plan.drawing)
        for s in plan.route(leaves[0])
    )
    fits = w.numel() and not w.numel() % _VECTOR and w.device == plan.device
    if not (is_plain and fits and w.dtype == working_dtype(w.dtype)):
        return []
    size = max(_MOST_VALUES // w.numel(), 1)
    parts = [leaves[start : start + size] for start in range(0, len(leaves), size)]
    names = plan.leaves.names
    return [
        (leaves[0], _Stack(own, [names[i] for i in own], {})) for own in parts if own[_FEWEST - 1 :]
    ]


class _Columns(Scalars):
    """A stage's scalars for a stack: one value for all of its leaves, or a column."""

    def __init__(self, given: ByLeaf, stack: _Stack, like: Tensor) -> None:
        self._values, self._stack, self._like = given.values, stack, like

    def _get(self, name: str) -> Any:
        return self.column(self._values[name]).to(self._like.dtype)

    def column(self, value: Tensor) -> Tensor:
        if not value.ndim:
            return value
        return value[self._stack.leaves].view(-1, *[1] * (self._like.ndim - 1))


class StackingExecutor(PureExecutor):
    """Calls each hook once for a stack, and then once for each leaf that is in none."""

    def __init__(self, stacks: Stacks, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._at, self._stacked = stacks.at, dict[int, Tensor | None]()

    def _updates_of(self, stack: _Stack) -> Tensor | None:
        """Its updates as one tensor, unless this step's tensors do not allow that."""
        first = stack.leaves[0]
        if first not in self._stacked:
            updates: list[Any] = [self.updates[i] for i in stack.leaves]
            fits = self._has_params and all([x is not None for x in updates])
            fits = (
                fits and _are_alike(updates) and _are_alike([self._params[i] for i in stack.leaves])
            )
            for stage in self._plan.route(first):
                fits = fits and all(map(_are_alike, self._state_of(stage, stack).values()))
            self._stacked[first] = torch.stack(updates) if fits else None
        return self._stacked[first]

    def _state_of(self, stage: Stage, stack: _Stack) -> dict[str, list[Tensor]]:
        keys = self._plan.state_specs(stage, stack.leaves[0])
        return {k: list(map(self.state[stage.prefix + k].__getitem__, stack.names)) for k in keys}

    def _stacked_arguments(self, given: ByLeaf, stack: _Stack, grad: Tensor, hook: str) -> Any:
        stage, first = given.stage, stack.leaves[0]
        state = {key: torch.stack(own) for key, own in self._state_of(stage, stack).items()}
        param = grad  # It stands in for weights that the hook's graph does not read.
        if "param" in stack.graphs[stage.position][hook].inputs:
            param = torch.stack([self._params[i] for i in stack.leaves])
        return stage.rule_for(first), grad, state, param, _Columns(given, stack, grad)

    def _add_totals(
        self, by_leaf: ByLeaf, leaves: Iterable[int], table: list[dict[int, Tensor]]
    ) -> None:
        done: set[int] = set()
        for stack in self._at[by_leaf.stage.position]:
            if (grad := self._updates_of(stack)) is not None:
                rule, *arguments = self._stacked_arguments(by_leaf, stack, grad, "measure")
                for row, terms in zip(table, rule.measure(*arguments), strict=True):
                    totals = terms.flatten(1).sum(1)
                    if (on := by_leaf.inputs.on) is not None:
                        totals = torch.where(arguments[-1].column(on).flatten(), totals, 0.0)
                    row.update(zip(stack.leaves, totals.unbind(), strict=True))
                done.update(stack.leaves)
        super()._add_totals(by_leaf, [i for i in leaves if i not in done], table)

    def _advance_all(self, waiting: Sequence[ByLeaf], leaves: Sequence[int] | None) -> None:
        pending: dict[int, tuple[_Stack, list[ByLeaf]]] = {}
        for given in waiting:
            for stack in self._at[given.stage.position]:
                pending.setdefault(stack.leaves[0], (stack, []))[1].append(given)
        others = set(range(len(self.updates)) if leaves is None else leaves)
        for first, (stack, stages) in pending.items():
            if (update := self._updates_of(stack)) is not None:
                for given in stages:
                    update = self._advance_stack(given, stack, update)
                self._stacked[first] = update
                for i, own in zip(stack.leaves, _unstacked(update), strict=True):
                    self.updates[i] = own
                others.difference_update(stack.leaves)
        if others:
            super()._advance_all(waiting, sorted(others))

    def _advance_stack(self, given: ByLeaf, stack: _Stack, grad: Tensor) -> Tensor:
        arguments = self._stacked_arguments(given, stack, grad, "update_leaf")
        on, passes = (None if x is None else arguments[-1].column(x) for x in given.inputs[2:])
        update, changed = advance_leaf(*arguments, on)  # type: ignore[call-arg]
        for key, new in changed.items():
            held = self.state[given.stage.prefix + key]
            held.update(zip(stack.names, _unstacked(new), strict=True))
        return update if passes is None else torch.where(passes, update, 0.0)


def _are_alike(tensors: list[Tensor]) -> bool:
    """Whether a stack of them, taken apart again, has their dtype and their strides."""
    return len({x.dtype for x in tensors}) == 1 and all(map(Tensor.is_contiguous, tensors))
