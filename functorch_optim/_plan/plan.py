"""The plan: a chain laid over a tree, as a flat list of stages. Every way of running reads it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.autocast import autocast_types, without_autocast
from .._compat.devices import as_device_tensor
from .._precision.formats import first_state, reformatted
from .._precision.random_bits import seeded_stream, stream_of
from .._rule.numerics import initial_dtype, initial_scalar, is_half
from .._rule.plain import is_empty
from .._rule.roles import Ascent, Rounding
from .._rule.rule import LeafState, Rule, has_scalar_hooks
from .._rule.transformation import GradientTransformation
from .._tracing.formula import formula_of
from .._tracing.specs import Specs, StateSpec, has_leaf_state, state_specs
from .._trees.leaves import Leaves
from .._trees.messages import listing, suggestion
from .._trees.pairs import as_complex, as_pairs
from .._trees.shards import distributed_like, joined, sharding_of, split_axes
from .._trees.structure import Tree, map_tensors
from .builder import PlanBuilder
from .fitness import check_complex, check_whole_tree
from .kept import NOTHING, Kept, kept_for
from .order import check_route, check_stepped, check_tree_keys
from .plain_formats import compressed
from .settling import settled
from .stage import COUNT, METRICS, Stage, by_leaf
from .table import HyperTable


class Plan:
    """The stages of a chain over one tree, with their hyperparameters and the form of their state.

    Making one checks the chain against the tree, so a plan that exists can be run.
    """

    def __init__(self, builder: PlanBuilder, stages: Sequence[Stage]) -> None:
        self.leaves, tensors = builder.leaves, builder.leaves.tensors
        self.frozen = tuple([i in builder.frozen for i in range(len(tensors))])
        self.labels = [builder.label(i) for i in range(len(tensors))]
        moving = [tensor for tensor, still in zip(tensors, self.frozen, strict=True) if not still]
        self.device = (moving or tensors)[0].device if tensors else torch.device("cpu")
        self.autocast_types = autocast_types(moving)
        trainable = frozenset([i for i, still in enumerate(self.frozen) if not still])
        self.stages = settled(stages, trainable, len(tensors))
        self._routes = by_leaf(self.stages, len(tensors))
        self.table = HyperTable(self.stages, self.device)
        self.complex_leaves = [i for i, tensor in enumerate(tensors) if tensor.is_complex()]
        for i in self.complex_leaves:
            check_complex(self.route(i), self.leaves, i)
        self._kept = [self._kept_by_leaf(stage) for stage in self.stages]
        # By position, the stream of each stage that needs random bits.
        self.drawing = {s.position: _stream(s, self.device) for s in self.stages if self._draws(s)}
        self._with_residual = any([stage.rule.residual_key for stage in self.stages])
        self._check([i for i in builder.unclaimed if not self.frozen[i]])
        self.plain = [stage for stage in self.stages if stage.plain is not None]
        # The first stage that evaluates the loss, that reads it, and that takes examples.
        self.search = _first([stage for stage in self.plain if stage.needs == "objective"])
        self.reads_loss = self.search or _first([s for s in self.stages if s.rule.needs_value])
        self.takes_examples = _first([stage for stage in self.plain if stage.needs == "examples"])
        for stage in self.plain:
            check_whole_tree(stage, self.leaves, trainable)
        self.runs_without_grads = any(not stage.rule.needs_grad for stage in self.stages)
        ascents = [stage for stage in self.stages if isinstance(stage.rule, Ascent)]
        self.roundings = {
            stage.position for stage in self.stages if isinstance(stage.rule, Rounding)
        }
        self.ascent = ascents[0] if ascents else None
        # SAM's first pass ends at the ascent. The step itself is all the rest.
        self.first_pass = self.stages[: ascents[0].position + 1] if ascents else ()
        self.main_pass = tuple(
            [stage for stage in self.stages if not isinstance(stage.rule, Ascent)]
        )
        self.idle = {stage.position for stage in self.stages if _is_idle(stage)}
        self.tree_scalars, self.rate_metrics = self._tree_scalars(), self._rate_metrics()
        self.rates_of: dict[int, dict[str, int]] = {}  # It has the same, by the stage's position.
        for key, (position, leaf) in self.rate_metrics.items():
            self.rates_of.setdefault(position, {})[key] = leaf
        self.state_shapes = self._state_shapes()

    def over(self, leaves: Leaves) -> "Plan":
        """This plan for other tensors of the same names, shapes, dtypes and devices."""
        twin = object.__new__(Plan)  # `copy.copy` would show in the time of a small update
        vars(twin).update(vars(self), leaves=leaves)
        return twin

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Plan":
        return self.over(self.leaves._replace(tensors=list(tensors)))

    def in_pairs(self) -> "Plan":
        """This plan over the real views that rules and kernels work on."""
        tensors = self.leaves.tensors
        return self.with_tensors([as_pairs(w) for w in tensors]) if self.complex_leaves else self

    def complex_keys(self, leaf: int) -> list[str]:
        """The keys of the leaf's state that is stored as complex numbers, and seen as pairs."""
        own = [(stage, self.kept(stage, leaf)) for stage in self.route(leaf)]
        return [
            stage.prefix + key
            for stage, kept in own
            for key, spec in kept.seen.items()
            if kept.format is None and kept.stored[key].dtype != spec.dtype
        ]

    def without_tensors(self) -> "Plan":
        """For those who keep a plan, and must not keep the parameters alive."""
        return self.with_tensors(())

    def ascent_due(self, count: Tensor) -> Tensor | None:
        """Whether the step at this count takes a second gradient. `None` means always."""
        rule = self.ascent and self.ascent.variants[0]
        assert isinstance(rule, Ascent)
        return rule.ascent_due(count.clone())

    def clocks(self) -> set[str]:
        """The keys of the counts that the stages' schedules read."""
        return {stage.clock for stage in self.stages} & self.tree_scalars.keys()

    def route(self, leaf: int) -> list[Stage]:
        """The stages that a leaf passes through."""
        return [self.stages[position] for position in self._routes[leaf]]

    def kept(self, stage: Stage, leaf: int) -> Kept:
        return self._kept[stage.position].get(leaf, NOTHING)

    def kept_by_leaf(self, stage: Stage) -> Mapping[int, Kept]:
        """What a stage keeps for each of its leaves. It is empty if the rule has no `init_leaf`."""
        return self._kept[stage.position]

    def state_specs(self, stage: Stage, leaf: int) -> Specs:
        """The tensors that a stage stores for a leaf, without its prefix."""
        return self._kept[stage.position].get(leaf, NOTHING).stored

    def _kept_by_leaf(self, stage: Stage) -> dict[int, Kept]:
        found = {}
        known: dict[tuple[Any, ...], Kept] = {}
        for i in stage.member_leaves() if has_leaf_state(stage.rule) else ():
            param, dtype = self.leaves.tensors[i], stage.stored_as.get(i)
            # Under torch.compile a size may be symbolic, and hashing it would fix its value.
            form = (i,) if torch.compiler.is_compiling() else (param.shape, param.dtype)
            key = stage.variant.get(i, 0), *form, dtype, *(split_axes(param) if dtype else ())
            if key not in known:
                rule = stage.rule_for(i)
                known[key] = kept_for(rule, param, self.ask_for_specs(stage, rule, i), dtype)
            found[i] = known[key]
        return found

    def _draws(self, stage: Stage) -> bool:
        kept = self._kept[stage.position].values() if stage.stored_as else ()
        if stage.plain is not None:
            return bool(stage.stored_as) or stage.rule.needs_uniform
        return stage.rule.needs_uniform or any([each.format is not None for each in kept])

    def leaf_streams(self) -> Tensor | None:
        """What tells the leaves' random bits apart, if a stage needs any."""
        if not self.drawing:
            return None
        streams = [stream_of(name) for name in self.leaves.numbered or self.leaves.names] or [0]
        return as_device_tensor(streams, self.device, torch.int64)

    def residual_key(self, stage: Stage, leaf: int, dtype: torch.dtype) -> str | None:
        """The state that a stage must see added to a leaf's weights, which have this dtype."""
        if not (self._with_residual and is_half(dtype)) or stage.rule.raw_param:
            return None
        keys = [
            f"{later.prefix}{later.rule.residual_key}"
            for later in self.route(leaf)
            if later.position > stage.position
            and later.rule.residual_key in self.state_specs(later, leaf)
        ]
        return keys[-1] if keys else None

    def anchor_keys(self, stage: Stage, leaf: int, dtype: torch.dtype) -> tuple[str, ...]:
        """The state of earlier stages that moves along with this stage's rounding errors."""
        route = self.route(leaf) if isinstance(stage.rule, Rounding) and is_half(dtype) else []
        own = [(s, key) for s in route for key in s.rule.anchor_keys]
        return tuple([s.prefix + key for s, key in own if key in self.state_specs(s, leaf)])

    def in_own_formats(self, leaf: int, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A leaf's saved state, compressed or expanded to what this plan stores."""
        entry = dict(saved)
        for stage in self.route(leaf):
            seen, _, stored_as = self.kept(stage, leaf)
            entry = reformatted(entry, stage.prefix, seen, stored_as) if seen else entry
        return entry

    def ask_for_specs(self, stage: Stage, rule: Rule, leaf: int) -> Specs:
        try:
            param = as_pairs(self.leaves.tensors[leaf])
            if torch.compiler.is_compiling():
                return state_specs(rule, param)
            return formula_of(rule).state_specs(param)
        except (ValueError, IndexError, RuntimeError) as error:
            name = self.leaves.names[leaf]
            raise ValueError(f"{stage.title} cannot take {name!r}: {error}") from error

    def _check(self, unclaimed: Sequence[int]) -> None:
        names = self.leaves.names
        if unclaimed:
            raise ValueError(
                f"No part of the partition takes {listing([names[i] for i in unclaimed])}. Add a "
                "last part whose selector is None, or fo.freeze them."
            )
        reaching, distinct = by_leaf(self.stages, len(names), reach=True), {}
        for leaf in [i for i, still in enumerate(self.frozen) if not still]:
            keys = [tuple(self._kept[at].get(leaf, NOTHING).stored) for at in self._routes[leaf]]
            distinct[tuple(self._routes[leaf]), tuple(reaching[leaf]), tuple(keys)] = leaf
        for (_, positions, state_keys), leaf in distinct.items():
            check_route(self.route(leaf), state_keys)
            check_stepped([self.stages[position] for position in positions], leaf, names[leaf])
        self.distinct_routes = [self.route(leaf) for leaf in distinct.values()]

    def _tree_scalars(self) -> dict[str, float | Tensor]:
        """The tree-wide scalars, with their first values."""
        scalars: dict[str, float | Tensor] = {}
        for stage in self.stages:
            may_count = [own.field.is_hyperparameter for own in stage.values.values()]
            counts = stage.clock == COUNT and (True in may_count or isinstance(stage.rule, Ascent))
            if counts or stage.position in self.drawing:
                scalars[COUNT] = 0
            for name, value in stage.tree_scalars().items():
                scalars[stage.tree_key(name)] = value
        return scalars

    def _rate_metrics(self) -> dict[str, tuple[int, int]]:
        """For each group, the key of its `lr` metric, with a stage and a leaf that show it."""
        found: dict[str, tuple[int, int]] = {}
        for stage in [stage for stage in self.stages if stage.has_rate]:
            for label, leaf in showing_the_rate(stage, self.labels).items():
                key = METRICS + stage.group_key("lr") + (f"/{label}" if label else "")
                found.setdefault(key, (stage.position, leaf))
        return found

    def _state_shapes(self) -> dict[str, dict[str, Any]]:
        """For each key of the leaves' state, the shape at each leaf that has it."""
        names = self.leaves.names
        shapes: dict[str, dict[str, Any]] = {}
        for stage in self.stages:
            members = stage.member_leaves()
            for i, kept in self._kept[stage.position].items():
                for key, spec in kept.stored.items():
                    shapes.setdefault(stage.prefix + key, {})[names[i]] = spec.shape
            for key in stage.rule.leaf_scalars if members else ():
                shapes.setdefault(stage.prefix + key, {}).update({names[i]: () for i in members})
        return shapes

    def leaf_specs(self, leaf: int) -> dict[str, StateSpec]:
        """All of a leaf's state, tensors and scalars, under the full keys."""
        specs = {}
        for stage in self.route(leaf):
            for key, spec in self.state_specs(stage, leaf).items():
                specs[stage.prefix + key] = spec
            for key, first in stage.rule.leaf_scalars.items():
                dtype = initial_dtype(first, self.device)
                specs[stage.prefix + key] = StateSpec(torch.Size(), dtype)
        return specs

    def first_leaf_states(self, params: Mapping[int, Tensor]) -> dict[int, LeafState]:
        """The tensors and scalars of some leaves before any step, under their full keys."""
        copies: dict[Hashable, bool] = {}
        with without_autocast(self.autocast_types):
            return {leaf: self._first_state(leaf, param, copies) for leaf, param in params.items()}

    def _first_state(self, leaf: int, param: Tensor, copies: dict[Hashable, bool]) -> LeafState:
        state, name = {}, (self.leaves.numbered or self.leaves.names)[leaf]
        complex_keys, param = self.complex_keys(leaf) if param.is_complex() else [], as_pairs(param)
        for stage in self.route(leaf):
            rule, (specs, _, stored_as) = stage.rule_for(leaf), self.kept(stage, leaf)
            if specs:
                alike = rule.elementwise and all([s.shape == param.shape for s in specs.values()])
                given = param if alike or sharding_of(param) is None else joined(param.detach())
                form = stage.position, stage.variant.get(leaf, 0), param.dtype
                if form not in copies:
                    copies[form] = _needs_copies(rule, param.dtype)
                for key, tensor in first_state(rule, given, stored_as).items():
                    tensor = tensor.to(param.device, copy=copies[form])
                    state[stage.prefix + key] = distributed_like(tensor, param)
            for key, value in rule.init_leaf_scalars(name).items():
                state[stage.prefix + key] = initial_scalar(value, self.device)
        return {**state, **{key: as_complex(state[key]) for key in complex_keys}}

    def first_plain_states(self, params: Sequence[Tensor]) -> dict[str, Tree]:
        """The states of the plain-function stages that have one."""
        states, stateful, params = {}, [], [as_pairs(param) for param in params]
        for stage in self.plain:
            assert stage.plain is not None
            with without_autocast(self.autocast_types):
                state = stage.plain.init(self.leaves.subtree(params, stage.members))
            if not is_empty(state):
                # Copies, because it may hold the parameters, which an in-place step changes.
                state = map_tensors(torch.clone, state)
                leaves = self.leaves._replace(tensors=list(params))
                states[stage.plain_key] = (
                    compressed(stage, leaves, state) if stage.stored_as else state
                )
                stateful.append(stage)
        others = [stage for stage in self.stages if stage.plain is None]
        check_tree_keys(others + stateful, with_plain=True)
        return states

    def check_extras(self, extras: Mapping[str, Any], others: Sequence[str] = ()) -> None:
        """Any chain takes the loss and its functions, so that one loop serves all chains."""
        ours = ["grad_fn", "value", "value_fn", *["grad"] * (self.search is not None), *others]
        for keyword in extras:
            functions = [stage.plain for stage in self.plain if stage.plain is not None]
            if keyword not in ours and not any(plain.takes(keyword) for plain in functions):
                known = [*ours, *[k for plain in functions for k in plain.keywords]]
                hint = suggestion(keyword, known)
                if any(keyword in stage.group_keys() for stage in self.stages):
                    hint = (
                        " It is a hyperparameter. To change it from step to step, give the chain "
                        "a schedule or a tensor, or build the chain anew with the same state."
                    )
                raise ValueError(f"No stage takes the keyword {keyword!r}.{hint}")

    def without_frozen(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        return [None if still else g for g, still in zip(grads, self.frozen, strict=True)]


def _first(stages: Sequence[Stage]) -> Stage | None:
    return stages[0] if stages else None


def _is_idle(stage: Stage) -> bool:
    """Whether a step can leave the stage out, as it can a ready-made chain's decay of 0."""
    has_work_for_the_tree = stage.plain or stage.rule.sums or has_scalar_hooks(stage.rule)
    return not (stage.members or has_work_for_the_tree or stage.tree_scalars())


def _needs_copies(rule: Rule, dtype: torch.dtype) -> bool:
    """Whether the first state may be a view of the weights, which an in-place step changes."""
    return torch.compiler.is_compiling() or not formula_of(rule).initializes_elementwise(dtype)


def _stream(stage: Stage, device: torch.device) -> int | Tensor:
    return seeded_stream(f"{stage.title}:", getattr(stage.rule, "seed", 0), device)


def make_plan(tx: GradientTransformation, leaves: Leaves) -> Plan:
    builder = PlanBuilder(leaves)
    return Plan(builder, builder.stages(tx))


def showing_the_rate(stage: Stage, groups: Sequence[Any]) -> dict[Any, int]:
    """For each group, a member that stands for it: one that layer decay leaves alone, if any."""
    rates = stage.values["lr"]
    best: dict[Any, int] = {}
    for i in stage.member_leaves():
        if groups[i] not in best or rates.of(i).rank > rates.of(best[groups[i]]).rank:
            best[groups[i]] = i
    return best
