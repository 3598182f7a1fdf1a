"""A rule's formula: its hooks as FX graphs, and the answers that those give about the rule.

A hook is traced once for each form of its arguments, and only if its author has declared it
`traceable`. Otherwise it runs as its own Python at each step.
"""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._compat.torch_private import outside_transforms
from .._rule.numerics import working_dtype
from .._rule.promise import missing_promise
from .._rule.roles import Gate
from .._rule.rule import Rule, call_scalar_hook, check_entries, given_keys, has_scalar_hooks
from .graph_analysis import (
    is_pointwise,
    made_from,
    made_from_weights,
    square_root_of,
    why_not_compiled,
    why_not_elementwise,
)
from .halves import Half, divided
from .hooks import call_leaf_graph, trace_init, trace_leaf_hook, trace_scalar_hooks
from .options import MutableOption, options_key
from .specs import Specs, StateSpec, state_specs
from .tracer import READS_VALUES, Traced, Untraceable, aten, descendants, in_isolation, trace

_CPU, _META = torch.device("cpu"), torch.device("meta")
_SMALL = torch.Size([2, 4])  # An elementwise graph serves any shape, so it is traced on this one.
_MOST_FORMULAS = 64  # For each class.


class Way(enum.Enum):
    """What a rule's leaf hooks may be given. The values are what `describe` shows."""

    FUSED = "fused"  # Slices and packs, and the same ones again for each later sum.
    WHOLE = "whole leaves"  # Each leaf once a step.
    IN_ORDER = "uncompiled"  # Each leaf once a step, in the order of the pure update.


@dataclasses.dataclass(frozen=True, eq=False)
class LeafFormula:
    """A rule's leaf hooks for the leaves of one form. Kernels are cached by its identity."""

    rule: Rule  # If there are `graphs`, its leaf hooks run them, unless `needs_python`.
    way: Way
    reason: str
    needs_python: bool = False  # Whether neither a graph nor the compiler may stand in for a hook.
    graphs: Mapping[str, Traced] = dataclasses.field(default_factory=dict)  # By hook, if fused.
    reads_param: bool = True  # Whether a hook may read the values of the weights.

    @property
    def is_elementwise(self) -> bool:
        return self.way is Way.FUSED

    @property
    def is_stacked(self) -> bool:
        return self.rule.takes_stacks and self.way is Way.WHOLE

    def reads(self, hook: str, scalar: str) -> bool:
        return not self.graphs or f"s.{scalar}" in self.graphs[hook].inputs

    @property
    def place_of_norm(self) -> int | None:
        """Which of the rule's sums is that of the squares of the gradient, if any is."""
        graph = self.graphs.get("measure")
        if graph is None or "grad" not in graph.inputs:
            return None
        for place, terms in enumerate(graph.outputs):
            if square_root_of(terms) is graph.inputs["grad"]:
                return place
        return None

    @property
    def measures_norm(self) -> bool:
        """Whether the square of the gradient is all that the rule measures."""
        return len(self.rule.sums) == 1 and self.place_of_norm is not None

    @property
    def changes_nothing(self) -> bool:
        """Whether the update is the gradient itself."""
        graph = self.graphs.get("update_leaf")
        return graph is not None and graph.outputs[0] is graph.inputs.get("grad")

    @property
    def updates_without_scalars(self) -> bool:
        graph = self.graphs.get("update_leaf")
        return graph is not None and not any(name.startswith("s.") for name in graph.inputs)

    @property
    def factor(self) -> str | None:
        """The scalar by which `update_leaf` multiplies the gradient, if that is its update."""
        graph = self.graphs.get("update_leaf")
        if graph is None or graph.outputs[0].target is not aten.mul.Tensor:
            return None
        names = sorted(name for name, node in graph.inputs.items() if node in graph.outputs[0].args)
        is_scaling = len(names) == 2 and names[0] == "grad" and names[1].startswith("s.")
        return names[1].removeprefix("s.") if is_scaling else None


@dataclasses.dataclass(frozen=True, eq=False)
class Halves:
    """A rule's `update_leaf` as two formulas, of which only the second needs whole leaves."""

    first: LeafFormula
    second: LeafFormula
    first_keys: frozenset[str]
    by_shape: dict[torch.Size, Half]  # The second runs these.


def formula_of(rule: Rule) -> "Formula":
    """The formula that all rules of this class and these options share, if they may have graphs."""
    if reason := missing_promise(rule):
        return Formula(rule, reason)
    try:
        key = options_key(rule), torch.get_default_dtype()
    except MutableOption as failure:
        return Formula(rule, str(failure))
    formulas = rule._formulas
    formula: Formula | None = formulas.get(key)
    if formula is None:
        if len(formulas) >= _MOST_FORMULAS:
            formulas.popitem()
        formula = formulas[key] = Formula(rule, None)
    return formula


class Formula:
    """Traces the hooks of one rule as they are needed, and keeps the graphs."""

    def __init__(self, rule: Rule, why_untraced: str | None) -> None:
        self.rule = rule
        self.why_untraced = why_untraced  # With a reason, no graph stands in for any hook.
        self._known: dict[Hashable, Any] = {}

    def _once(self, key: Hashable, find: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = find()
        return self._known[key]

    def state_specs(self, param: Tensor) -> Specs:
        key = "specs", param.shape, param.dtype
        specs: Specs = self._once(key, lambda: state_specs(self.rule, param))
        return specs

    def initializes_elementwise(self, dtype: torch.dtype) -> bool:
        """Whether `init_leaf` may be given slices, and returns only new tensors."""

        def find() -> bool:
            with contextlib.suppress(Untraceable):
                graph = trace_init(self.rule, _SMALL, dtype, _CPU)
                outputs = list(graph.outputs.values())
                is_own = len(set(outputs)) == len(outputs) and not graph.constants
                is_new = all(node.op != "placeholder" for node in outputs)
                alike = all(node.meta["val"].shape == _SMALL for node in outputs)
                return is_own and is_new and alike and why_not_elementwise(graph) is None
            return False

        return not self.why_untraced and bool(self._once(("init", dtype), find))

    def why_shapes_may_matter(self) -> str | None:
        """Why the rule might treat a flat piece of the leaves differently from the leaves."""
        if self.why_untraced:
            return self.why_untraced
        param = torch.empty(_SMALL, dtype=torch.float32, device=_CPU)
        try:
            found = self.elementwise(param, self.state_specs(param))
            first_state = trace_init(self.rule, _SMALL, param.dtype, _CPU)
        except (Untraceable, ValueError) as failure:
            return f"fails on a small matrix ({failure})"
        return found if isinstance(found, str) else why_not_elementwise(first_state)

    def keys_made_from_weights(
        self, shape: torch.Size, dtype: torch.dtype, device: torch.device
    ) -> tuple[Any, ...] | None:
        """The state that must not be rounded, or `None` if the hooks cannot be traced."""

        def find() -> tuple[Any, ...] | None:
            for where in (_META, device):  # A hook may need values.
                with contextlib.suppress(Untraceable):
                    init = trace_init(self.rule, shape, dtype, where, lenient=True)
                    first = {key: node.meta["val"] for key, node in init.outputs.items()}
                    specs = {key: StateSpec(x.shape, x.dtype) for key, x in first.items()}
                    form = shape, dtype, where, specs
                    update = trace_leaf_hook(self.rule, "update_leaf", *form, lenient=True)
                    return tuple(made_from_weights(init, update, update.outputs[1]))
            return None

        keys: tuple[Any, ...] | None = self._once(("weights", shape, dtype), find)
        return keys

    def for_leaf(self, param: Tensor, specs: Specs) -> LeafFormula:
        """The leaf hooks for a leaf with the shape, dtype and device of `param`."""
        if self.why_untraced:
            return self._as_python(Way.IN_ORDER, self.why_untraced, True)
        found = self.elementwise(param, specs)
        if isinstance(found, LeafFormula):
            return found
        key = "whole", param.shape, param.dtype, found, *specs.items()
        whole: LeafFormula = self._once(key, lambda: self._whole(param, specs, found))
        return whole

    def elementwise(self, param: Tensor, specs: Specs) -> LeafFormula | str:
        """The leaf hooks as graphs that serve any slice or pack, or why there are none."""
        if self.rule.branch_scalars:
            return f"branches on {self.rule.branch_scalars[0]!r}"
        if not self.rule.elementwise:
            return "sets elementwise = False"
        for name, spec in specs.items():
            if spec.shape != param.shape:
                return f"keeps {name!r} in another shape"
        small = {name: StateSpec(_SMALL, spec.dtype) for name, spec in specs.items()}
        key = "elementwise", param.dtype, param.device, *small.items()
        found: LeafFormula | str = self._once(key, lambda: self._fused(param, small))
        return found

    def halves(self, param: Tensor, specs: Specs) -> Halves | None:
        """For a leaf that takes `Way.WHOLE`. Shapes with one first half get the same object."""
        rule, form = self.rule, (param.shape, param.dtype, _META, specs)
        has_others = rule.sums or rule.branch_scalars or rule.needs_uniform or given_keys(rule)
        if has_others or not param.ndim:
            return None
        graph = self._leaf_graphs(*form)[0]["update_leaf"]
        if (found := divided(graph, specs, param.shape, working_dtype(param.dtype))) is None:
            return None
        by_shape: dict[torch.Size, Half] = {}
        first = rule._with({"update_leaf": found.first})
        second = rule._with({"update_leaf": lambda grad, *rest: by_shape[grad.shape](grad, *rest)})
        new = Halves(
            LeafFormula(first, Way.FUSED, "is elementwise", True),
            LeafFormula(second, Way.WHOLE, "needs whole leaves", True, reads_param=False),
            found.first_keys,
            by_shape,
        )
        key = "halves", param.dtype, *found.first[:2], found.first_keys
        halves: Halves = self._known.setdefault(key, new)
        halves.by_shape[param.shape] = found.second
        return halves

    def _as_python(
        self, way: Way, reason: str, needs_python: bool, reads_param: bool = True
    ) -> LeafFormula:
        """Leaves of all shapes get the same object, so that they can share a kernel."""
        found = LeafFormula(self.rule, way, reason, needs_python, reads_param=reads_param)
        shared: LeafFormula = self._known.setdefault(
            (way, reason, needs_python, reads_param), found
        )
        return shared

    def _leaf_graphs(self, *form: Any) -> tuple[dict[str, Traced], str | None]:
        """The graph of each leaf hook, and why they must not be compiled."""
        hooks = ("measure", "update_leaf") if self.rule.sums else ("update_leaf",)
        graphs = {hook: trace_leaf_hook(self.rule, hook, *form) for hook in hooks}
        reasons = [why_not_compiled(graphs["update_leaf"], graphs["update_leaf"].outputs[0])]
        reasons += [why_not_compiled(graphs[hook], graphs[hook].outputs) for hook in hooks[:-1]]
        return graphs, next(filter(None, reasons), None)

    def _fused(self, param: Tensor, specs: Specs) -> LeafFormula | str:
        try:
            graphs, rounds = self._leaf_graphs(_SMALL, param.dtype, param.device, specs)
        except Untraceable as failure:
            return str(failure)
        reasons = [rounds, *map(why_not_elementwise, graphs.values())]
        if reason := next(filter(None, reasons), None) or _why_not_packed(self.rule, graphs, specs):
            return reason
        hooks = {hook: functools.partial(call_leaf_graph, graph) for hook, graph in graphs.items()}
        rule = self.rule._with(hooks)
        return LeafFormula(rule, Way.FUSED, "is elementwise", False, graphs, _reads_param(graphs))

    def _whole(self, param: Tensor, specs: Specs, reason: str) -> LeafFormula:
        try:
            graphs, rounds = self._leaf_graphs(param.shape, param.dtype, _META, specs)
        except Untraceable as failure:
            return self._as_python(Way.IN_ORDER, str(failure), True)
        # This raises what the step would raise, but before any weight has moved.
        new = {key: node.meta["val"] for key, node in graphs["update_leaf"].outputs[1].items()}
        check_entries(self.rule, _with_scratch(self.rule, specs, param.shape), new)
        needs_python = bool(rounds or self.rule.branch_scalars)
        return self._as_python(Way.WHOLE, reason, needs_python, _reads_param(graphs))

    def scalar_hook(self, hook: str, values: Mapping[str, Tensor]) -> Traced | None:
        """The graph of `prepare` or `scalars` for values of these forms, if it can have one."""

        def find() -> Traced | None:
            def function(tracer: Any) -> Any:
                given = {name: tracer.input(x, name) for name, x in stand_ins.items()}
                return call_scalar_hook(self.rule, hook, given)

            with outside_transforms():
                stand_ins = {name: torch.ones_like(x) for name, x in values.items()}
            with contextlib.suppress(Untraceable):
                graph = trace(function, next(iter(values.values())).device if values else _CPU)
                return None if _why_not_replayed(graph) else graph
            return None

        if self.why_untraced:
            return None
        forms = [(name, x.shape, x.dtype, x.device) for name, x in values.items()]
        graph: Traced | None = self._once((hook, *forms), find)
        return graph

    def scalar_work(self, lenient: bool = False) -> Traced:
        """`prepare` and `scalars` as one graph, in which what belongs to a leaf is a vector."""
        graph: Traced = self._once(
            ("scalars", lenient), lambda: trace_scalar_hooks(self.rule, lenient)
        )
        return graph

    def why_scalars_need_python(self) -> str | None:
        if not has_scalar_hooks(self.rule):
            return None
        if self.why_untraced:
            return self.why_untraced
        try:
            return _why_not_replayed(self.scalar_work())
        except Untraceable as failure:
            return str(failure)

    def mixes_leaves(self) -> bool:
        """Whether a leaf's sums or scalar state may reach another leaf, or the tree's state."""
        if not has_scalar_hooks(self.rule):
            return False
        if missing_promise(self.rule):
            return True
        try:
            graph = self.scalar_work(lenient=True)
        except Untraceable:
            return True
        vectors = {name for name, node in graph.inputs.items() if node.meta["val"].ndim}
        of_leaves = descendants(graph.graph, [graph.inputs[name] for name in vectors])
        if any(node in of_leaves and not is_pointwise(node) for node in graph.operations):
            return True
        of_the_tree = {*self.rule.init_tree_scalars(), *["open"] * (isinstance(self.rule, Gate))}
        # A hook that reads a value may take another branch later, which this trace has not seen.
        escapes = graph.asks_for_values or "tolist" in graph.questions or "numpy" in graph.questions
        return escapes or bool(of_the_tree & made_from(graph, vectors, graph.outputs))

    def same_as(self, other: "Formula", param: Tensor, specs: Specs) -> bool:
        """Whether two rules compute the same update and state for this leaf, by their graphs."""
        mine, theirs = self.for_leaf(param, specs), other.for_leaf(param, specs)
        if mine is theirs:
            return True
        if mine.needs_python or not (mine.graphs and theirs.graphs):
            return False
        return (
            mine.graphs["update_leaf"].same_as(theirs.graphs["update_leaf"])
            and self.rule.leaf_scalars == other.rule.leaf_scalars
            and self.why_scalars_need_python() is None
            and self.scalar_work().same_as(other.scalar_work())
        )


def _reads_param(graphs: Mapping[str, Traced]) -> bool:
    return any("param" in graph.inputs for graph in graphs.values())


def _why_not_replayed(graph: Traced) -> str | None:
    """Why a graph of scalar work may not stand in for its Python."""
    checks_values = any(node.meta["val"] is None for node in graph.operations)
    return READS_VALUES if graph.asks_for_values or checks_values else why_not_compiled(graph, ())


def _with_scratch(rule: Rule, specs: Specs, shape: torch.Size) -> Specs:
    return {**specs, **dict.fromkeys(rule.scratch_keys, StateSpec(shape, torch.float32))}


def _why_not_packed(rule: Rule, graphs: Mapping[str, Traced], specs: Specs) -> str | None:
    """Check what pointwise graphs return, and that their scalars may be columns, as in a pack."""
    update, new_state = graphs["update_leaf"].outputs
    try:
        new = {key: node.meta["val"] for key, node in new_state.items()}
        check_entries(rule, _with_scratch(rule, specs, _SMALL), new)
    except ValueError:  # The trace at the leaf's real shape raises it again, if it holds there.
        return "returns state in another shape"
    terms = graphs["measure"].outputs if "measure" in graphs else ()
    if any(node.meta["val"].shape != _SMALL for node in (update, *terms)):
        return "returns something other than a value for each element"
    for graph in graphs.values():
        examples = [node.meta["val"] for node in graph.inputs.values()]
        try:
            with in_isolation():
                graph(*[x if x.ndim else x.expand(_SMALL[0], 1) for x in examples])
        except RuntimeError:
            return "needs its scalars to be 0-d"
    return None
