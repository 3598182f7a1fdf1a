"""Using torch's fused kernels for the last stages of a chain that is neither native nor compiled.

This is the only part of the engine that knows particular optimizers. It recognises them by their
graphs, so a user's copy of one qualifies too. The kernels take the update of the stages before them
as their gradient, so `.grad` is never written. They always work in the state's dtype:
half-precision weights pass through a float32 copy.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..._compat.torch_private import copy_all, fused_step, is_traced
from ..._plan.plan import Plan
from ..._plan.stage import Stage
from ..._rule.numerics import working_dtype
from ..._rule.roles import Rounding
from ..._rule.rule import Rule, options_only
from ..._tracing.formula import Formula, formula_of
from ..._transforms.first_order.adagrad import scale_by_rss
from ..._transforms.first_order.adam import scale_by_adam
from ..._transforms.first_order.momentum import trace
from ..._transforms.stages.decay import add_decayed_weights
from ..._transforms.stages.scaling import negate_if, scale_by_learning_rate
from ..blocks import Signature
from ..bundles import Bundle
from ..hypers import HyperVector
from ..kernel import Batch, Call
from ..pieces import TARGET
from .foreach import cast_all

# It steps a batch, from the kernel's keywords and the call that makes the batch's updates.
FusedStep: TypeAlias = Callable[[Mapping[str, Any], Call], None]
Counts: TypeAlias = dict[tuple[str, torch.device], Tensor]  # By the counts' key and a device.
_UPDATE_OF = operator.attrgetter("update")


class _Optimizer(NamedTuple):
    """One of torch's kernels, and what it calls the state and hyperparameters of our rule."""

    kernel: str
    state: tuple[str | None, ...]  # In the order of its lists. `None` stands for an empty list.
    numbers: Mapping[str, str]  # Its keywords, and our hyperparameters.
    options: Mapping[str, Any]


def _adam(amsgrad: bool) -> _Optimizer:
    state = "exp_avg", "exp_avg_sq", "max_exp_avg_sq" if amsgrad else None
    numbers = {"beta1": "betas.0", "beta2": "betas.1", "eps": "eps"}
    return _Optimizer("adam", state, numbers, {"amsgrad": amsgrad})


def _momentum(nesterov: bool) -> _Optimizer:
    numbers = {"momentum": "momentum", "dampening": "dampening"}
    options = {"nesterov": nesterov, "is_first_step": False}
    return _Optimizer("sgd", ("momentum_buffer",), numbers, options)


_PLAIN_SGD = _Optimizer(
    "sgd", (None,), {}, {**_momentum(False).options, "momentum": 0, "dampening": 0}
)
_OPTIMIZERS: dict[Rule, _Optimizer] = {
    **{scale_by_adam(amsgrad=amsgrad): _adam(amsgrad) for amsgrad in (False, True)},
    **{trace(1.0, nesterov=nesterov): _momentum(nesterov) for nesterov in (False, True)},
    scale_by_rss(): _Optimizer("adagrad", ("sum",), {"lr_decay": "lr_decay", "eps": "eps"}, {}),
}
_RATE = scale_by_learning_rate(1.0)
_DECAY = add_decayed_weights()
_NEGATE = negate_if(True)


class FusedStages(NamedTuple):
    """The stages at the end of a chain that one kernel covers. Plain SGD has no direction."""

    optimizer: _Optimizer
    negate: Stage | None
    direction: Stage | None
    decay: Stage | None
    rate: Stage
    decoupled: bool

    @property
    def positions(self) -> set[int]:
        stages = self.negate, self.direction, self.decay, self.rate
        return {stage.position for stage in stages if stage is not None}


def _hyperparameters(rule: Rule) -> set[str]:
    return {name for name, field in rule._fields.items() if field.is_hyperparameter}


def fused_stages(
    plan: Plan, formulas: Sequence[Sequence[Formula]], signature: Signature, leaf: int
) -> FusedStages | None:
    """What a kernel could cover for the leaves like this one, whatever their hyperparameters."""
    device = signature.device
    # On a GPU the kernels read the rate in float32. Meta tensors stand in for CUDA.
    on_cuda = device.type in ("cuda", "meta") and signature.dtype != torch.float64
    if not (device.type == "cpu" or on_cuda):
        return None
    if plan.runs_without_grads or signature.draws or signature.native:
        return None
    route = [stage for stage in plan.route(leaf) if stage is not plan.ascent]
    gate = route[-1].inside if route else None  # If it is closed, the kernel skips all of its work.

    def ends_with(rule: Rule) -> bool:
        if not route or route[-1].inside != gate or isinstance(route[-1].rule, Rounding):
            return False
        last = route[-1]
        specs = plan.kept(route[-1], leaf).seen
        if last.plain is not None or _hyperparameters(last.rule) != _hyperparameters(rule):
            return False
        formula = formulas[last.position][last.variant.get(leaf, 0)]
        return formula.same_as(formula_of(options_only(rule)), plan.leaves.tensors[leaf], specs)

    def take(rule: Rule | None) -> Stage | None:
        return route.pop() if rule is not None and ends_with(rule) else None

    rate = take(_RATE)
    if rate is None:
        return None
    decay = take(_DECAY)
    found = next(filter(ends_with, _OPTIMIZERS), None)
    direction = take(found)
    optimizer = _PLAIN_SGD if found is None else _OPTIMIZERS[found]
    decoupled = decay is not None and direction is not None
    decay = decay or take(_DECAY)
    negate = take(_NEGATE)
    # After any other optimizer, the last stages are cheaper in that optimizer's kernel.
    follows_another = direction is None and any(stage.rule.role == "optimizer" for stage in route)
    if follows_another or (decoupled and optimizer.kernel != "adam"):
        return None
    return FusedStages(optimizer, negate, direction, decay, rate, decoupled)


class TorchFused:
    """A kernel of torch's, bound to a bundle whose leaves have equal hyperparameters."""

    def __init__(self, plan: Plan, stages: FusedStages, bundle: Bundle, counts: Counts) -> None:
        """`counts` becomes `Layout.fused_counts`."""
        optimizer, negate, direction, decay, rate, decoupled = stages
        self.positions = stages.positions
        leaves = bundle.leaves
        signature = bundle.signature
        self._dtype = working_dtype(signature.dtype)
        self._on_cpu = signature.device.type == "cpu"
        self._device = device = signature.device
        self._known: tuple[object, Mapping[str, Any] | None] = None, None
        self._kernel = optimizer.kernel + "w" * decoupled
        self._options = {**optimizer.options, "maximize": negate is not None, "weight_decay": 0.0}
        self._rate = plan.table.row(rate, "lr", leaves[0])
        self._rows = dict[str, int]()
        if decay is not None:
            self._rows["weight_decay"] = plan.table.row(decay, "weight_decay", leaves[0])
        self._keys = optimizer.state
        self._steps = dict[int, Tensor]()
        if direction is None:
            return
        self._keys = tuple([key and direction.prefix + key for key in optimizer.state])
        for keyword, name in optimizer.numbers.items():
            self._rows[keyword] = plan.table.row(direction, name, leaves[0])
        if optimizer.kernel != "sgd":
            place = direction.vector_key("step"), device
            if place not in counts:
                counts[place] = torch.zeros(len(plan.frozen), dtype=torch.float32, device=device)
            self._steps = {leaf: counts[place][leaf] for leaf in leaves}

    def _numbers(self, hypers: HyperVector) -> Mapping[str, Any] | None:
        """The hyperparameters but the rate, or `None` if one is a tensor or a schedule."""
        if self._known[0] is not hypers.numbers:
            numbers = {key: hypers.numbers[row] for key, row in self._rows.items()}
            self._known = hypers.numbers, None if None in numbers.values() else numbers
        return self._known[1]

    def serves(self, hypers: HyperVector, vector: Tensor) -> bool:
        """Whether this step's hyperparameters suit the kernel, which takes them as numbers."""
        if self._numbers(hypers) is None and (not self._on_cpu or is_traced()):
            return False
        if "momentum" not in self._rows:
            return True
        rows = self._rows["momentum"], self._rows["dampening"]
        if not hypers.traced.keys().isdisjoint(rows):  # The step has not evaluated those yet.
            return False
        momentum, dampening = (_number(hypers, vector, row) for row in rows)
        # torch's first step differs under dampening, and a momentum of 0 leaves its buffer alone.
        return momentum != 0 and dampening == 0

    def keywords(self, hypers: HyperVector, vector: Tensor, traced: bool) -> Mapping[str, Any]:
        """The kernel's keywords at a step that it `serves`."""
        numbers = self._numbers(hypers)
        if numbers is None:
            numbers = {key: _number(hypers, vector, row) for key, row in self._rows.items()}
        rate: Any = hypers.numbers[self._rate]
        if rate is None or not self._on_cpu or traced:  # A CUDA graph can follow a tensor.
            rate = vector[self._rate]
            rate = rate if self._on_cpu else rate.to(self._device, torch.float32)
        return {**self._options, **numbers, "lr": rate}

    def prepared(self, batch: Batch) -> FusedStep:
        params = [piece.state.get(TARGET, piece.param) for piece in batch]
        saved = [piece.param for piece in batch] if TARGET in batch[0].state else None
        lists = [[piece.state[key] for piece in batch] if key else [] for key in self._keys]
        if self._steps:
            lists.append([self._steps[piece.row] for piece in batch])

        def step(keywords: Mapping[str, Any], updates: Call) -> None:
            grads = list(map(Tensor.contiguous, map(_UPDATE_OF, updates())))
            if saved is not None:  # This undoes SAM's offset while the weights are in the cache.
                copy_all(params, saved)
            weights = params if params[0].dtype == self._dtype else cast_all(params, self._dtype)
            fused_step(self._kernel, weights, grads, *lists, **keywords)
            if weights is not params:
                copy_all(params, weights)

        return step


def _number(hypers: HyperVector, vector: Tensor, row: int) -> float:
    number = hypers.numbers[row]
    return float(vector[row] if number is None else number)
