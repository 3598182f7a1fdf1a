"""`make_step`: the engine for functional loops."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from .._core.pure import NO_SECOND_GRADIENT, check_second_gradients
from .._core.state import State, check_state
from .._core.transformation import GradientTransformation, check_transformation
from .._core.trees import Tree, leaves_of, pair
from .engine import Engine
from .sharding import local
from .storage import param_form

Params = TypeVar("Params")


class Step(Protocol):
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
        compile: Fuse the whole chain into one loop over memory, with `torch.compile`.

    Examples:
        >>> tx, params = fo.sgd(0.5), {"w": torch.ones(2)}
        >>> step = fo.make_step(tx)
        >>> params, state = step({"w": torch.ones(2)}, tx.init(params), params)
        >>> params
        {'w': tensor([0.5000, 0.5000])}
    """
    check_transformation("make_step", tx)
    return _Step(tx, compile)


def _flat(spec: Any, tree: Tree) -> list[Any] | None:
    """What the tree holds where `spec` has leaves, if its containers are the same."""
    try:
        return spec.flatten_up_to(tree)  # type: ignore[no-any-return]
    except ValueError:
        return None


class _Step:
    def __init__(self, tx: GradientTransformation, compiled: bool) -> None:
        self._tx, self._compiled = tx, compiled
        self._engine: Engine | None = None
        self._keys: list[str] = []
        self._names: list[str] = []
        self._shapes: list[torch.Size] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _Step, (self._tx, self._compiled)

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # it compiles what is worth it
    def __call__(
        self, grads: Tree, state: State, params: Params, **extras: Any
    ) -> tuple[Params, State]:
        with torch.no_grad():
            engine, inner = self._bound(params, state)
        plan = engine.plan
        plan.check_extras(extras)
        keys = [plain.key(stage) for stage, plain in plan.plain]
        plain_states = {key: inner[key] for key in keys if key in inner}
        paired = self._pair(engine, grads, "grads")
        if plan.ascent is not None and extras.get("grad_fn") is None:
            raise ValueError(NO_SECOND_GRADIENT)
        if engine.wants_second_gradient():
            with engine.perturbed(paired, plain_states, extras):
                second = self._second_gradients(engine, extras["grad_fn"], params)
                check_second_gradients(paired, second)
            paired = second
        with torch.no_grad():
            inner.update(engine.step(paired, plain_states, extras))
        return params, self._tx._outer_state(plan, inner)

    def _bound(self, params: Tree, state: State) -> tuple[Engine, State]:
        """The engine for these trees, with the state moved into its memory."""
        engine = self._engine
        tensors = None if engine is None else _flat(engine.plan.leaves.spec, params)
        if engine is not None and tensors is not None:
            inner = self._tx._inner_state(engine.plan, state)
            try:
                if engine.storage.holds(tensors, self._read(inner)):
                    return engine, inner
            except (KeyError, TypeError):  # other trees: the checks below say what is wrong
                pass
        leaves = leaves_of(params)
        tensors = list(leaves.tensors)
        if engine is None or (leaves.spec, param_form(tensors)) != (
            engine.plan.leaves.spec,
            engine.form,
        ):
            engine = Engine(self._tx._plan(leaves), self._compiled, rate_metrics=True)
        inner = self._tx._inner_state(engine.plan, state)
        check_state(engine.plan, inner)
        self._engine, self._shapes = engine, [tensor.shape for tensor in tensors]
        addresses = engine.storage.addresses
        self._keys = [key for _, key in addresses]
        self._names = [leaves.names[i] for i, _ in addresses if i is not None]
        homes = engine.storage.bind(tensors, self._read(inner))
        for (i, key), home in zip(addresses, homes, strict=True):
            if i is None:
                inner[key] = home
            else:
                inner[key][leaves.names[i]] = home
        return engine, inner

    def _read(self, state: State) -> list[Tensor]:
        """The tensors at the engine's addresses: first the leaves', then the tree's."""
        held = list(map(state.__getitem__, self._keys))
        held[: len(self._names)] = map(operator.getitem, held, self._names)
        return held

    def _pair(self, engine: Engine, grads: Tree, what: str) -> Sequence[Tensor | None]:
        plan = engine.plan
        paired: Any = _flat(plan.leaves.spec, grads)
        if paired is None or [getattr(grad, "shape", None) for grad in paired] != self._shapes:
            paired = pair(plan.leaves, grads, what)
        return plan.without_frozen(paired) if True in plan.site.frozen else paired

    def _second_gradients(
        self, engine: Engine, grad_fn: Callable[[Tree], Tree], params: Tree
    ) -> list[Tensor | None]:
        grads = self._pair(engine, grad_fn(params), "the result of grad_fn")
        # The gradient of |w|^2 / 2 may be w itself, which is about to be restored.
        memory = {part.untyped_storage().data_ptr() for part in engine.storage.parts}

        def borrowed(grad: Tensor) -> bool:
            return (
                grad.layout == torch.strided and local(grad).untyped_storage().data_ptr() in memory
            )

        return [grad.clone() if grad is not None and borrowed(grad) else grad for grad in grads]
