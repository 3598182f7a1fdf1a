"""`make_step`: the engine for functional loops."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from .._compat.torch_private import form_check
from .._plan.order import refuse_climbing
from .._plan.plan import make_plan
from .._rule.transformation import GradientTransformation, State, require_transformation
from .._step.asking import gradient_function, with_examples, with_loss
from .._step.objective import Grads, gradients_for_step
from .._step.state import checked_state, inner_state, outer_state
from .._trees.leaves import leaves_of, pair
from .._trees.structure import Tree
from .engine import Engine
from .sam import Perturbation
from .watch import Form
from .worker import PlainInputs

Params = TypeVar("Params")


class Step(Protocol):
    """What `make_step` returns."""

    def __call__(
        self, grads: Tree, state: State, params: Params, **extras: Any
    ) -> tuple[Params, State]: ...


def make_step(tx: GradientTransformation, *, compile: bool = False) -> Step:
    """Turn a chain into an in-place step: `params, state = step(grads, state, params)`.

    It gives the result of `update` and `apply_updates`, but overwrites `params` and `state`,
    like donated buffers in JAX, and is not differentiable. `grads` stay as they are. Extra
    keywords, such as SAM's `grad_fn`, are those of `update`.

    A step remembers the memory layout of one model, so make one for each model.

    Args:
        tx: The transformation.
        compile: Compile the chain with `torch.compile`. That is for a GPU, and for rules that need
            whole leaves. On a CPU, elementwise rules always run as generated code.

    Examples:
        >>> tx, params = fo.sgd(0.5), {"w": torch.ones(2)}
        >>> step = fo.make_step(tx)
        >>> params, state = step({"w": torch.ones(2)}, tx.init(params), params)
        >>> params
        {'w': tensor([0.5000, 0.5000])}
    """
    require_transformation("make_step", tx)
    return _Step(tx, compile)


class _Step:
    """Keeps an engine bound to the trees that it is called with."""

    def __init__(self, tx: GradientTransformation, compiled: bool) -> None:
        self._tx = tx
        self._compiled = compiled
        self._engine: Engine | None = None
        self._form = Form((), ())
        self._structure: Any = None
        self._keys: list[str] = []
        self._names: list[str] = []
        # This is true of gradients with the shapes, strides and dtypes that `pair` last accepted.
        self._was_checked: Callable[..., bool] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(make_step, compile=self._compiled), (self._tx,)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self, grads: Tree, state: State, params: Params, **keywords: Any
    ) -> tuple[Params, State]:
        engine, tensors, inner = self._bound(params, state)
        plan = engine.plan
        extras: Mapping[str, Any] = keywords
        plan.check_extras(extras)
        leaves = plan.leaves._replace(tensors=tensors)
        if plan.takes_examples is None:
            first = self._pair(engine, tensors, grads, "grads")
        else:
            first, extras = with_examples(plan, tensors, grads, extras)
        keys = [stage.plain_key for stage in plan.plain]
        extras = with_loss(plan, leaves, first, extras)
        inputs = PlainInputs(tensors, {k: inner[k] for k in keys if k in inner}, extras)
        gradient_at = gradient_function(plan, leaves, extras)

        def objective(point: Sequence[Tensor]) -> Grads:
            assert gradient_at is not None
            if (grad_fn := extras.get("grad_fn")) is None:
                second = gradient_at(point)
            else:  # The function gets the caller's tree, whose tensors have moved.
                second = self._pair(engine, tensors, grad_fn(params), "the result of grad_fn")
            second = engine.storage.apart(second)
            weights.fold_into_step(second)
            return second

        weights = Perturbation(engine, inputs)
        with_grad = torch.is_grad_enabled()
        try:
            chosen = gradients_for_step(weights, first, None if gradient_at is None else objective)
            inner.update(weights.step(chosen, inputs)[1])
        except BaseException:  # An interrupt may have hit the very code that cleans up.
            weights.restore(evaluated=False)
            engine.storage.release()
            torch.set_grad_enabled(with_grad)
            raise
        return params, outer_state(self._tx, plan, inner)

    def _bound(self, params: Tree, state: State) -> tuple[Engine, list[Tensor], State]:
        """The engine for these trees, with the state moved into its memory."""
        engine = self._engine
        tensors = None if engine is None else self._structure.leaves_in(params)
        if engine is not None and tensors is not None:
            inner = inner_state(self._tx, engine.plan, state)
            try:
                if engine.holds(tensors, self._read(inner)):
                    return engine, tensors, inner
            except (KeyError, TypeError):  # These are other trees, and the checks below say how.
                pass
        leaves = leaves_of(params)
        form = self._form
        tensors = list(leaves.tensors)
        if engine is None or leaves.structure != self._structure or not form.fits(tensors):
            plan = make_plan(self._tx, leaves)
            refuse_climbing(plan.distinct_routes)
            engine = Engine(plan, self._compiled, rate_metrics=True)
            form = Form(plan.frozen, tensors)
        checked = checked_state(self._tx, engine.plan, state)
        inner = inner_state(self._tx, engine.plan, state)
        inner.update(checked)  # The caller's own dict is overwritten, like its tensors.
        self._engine = None
        self._structure = leaves.structure
        self._form = form
        self._was_checked = None
        self._bind(engine, leaves.names, tensors, inner)
        self._engine = engine
        return engine, tensors, inner

    def _bind(
        self, engine: Engine, names: Sequence[str], params: list[Tensor], state: State
    ) -> None:
        addresses = engine.storage.addresses
        self._keys = [key for _, key in addresses]
        self._names = [names[leaf] for leaf, _ in addresses if leaf is not None]
        buffers = engine.bind(params, self._read(state))
        for (leaf, key), buffer in zip(addresses, buffers, strict=True):
            if leaf is None:
                state[key] = buffer
            else:
                state[key][names[leaf]] = buffer
        engine.storage.watch(params, buffers)

    def _read(self, state: State) -> list[Tensor]:
        """The tensors at the engine's addresses: first the leaves', then the tree's."""
        held = list(map(state.__getitem__, self._keys))
        held[: len(self._names)] = map(operator.getitem, held, self._names)
        return held

    def _pair(self, engine: Engine, params: list[Tensor], grads: Tree, what: str) -> Grads:
        plan = engine.plan
        found = paired = self._structure.leaves_in(grads)
        if found is None or self._was_checked is None or not self._was_checked(*found):
            paired = pair(plan.leaves._replace(tensors=params), grads, what)
            if found and all([type(grad) is Tensor and not grad.is_sparse for grad in found]):
                self._was_checked = form_check(found)
        return plan.without_frozen(paired) if True in plan.frozen else paired
