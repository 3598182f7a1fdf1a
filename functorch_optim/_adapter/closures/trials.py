"""The closure as a line search's objective, and its result as the loss that a rule reads."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.autocast import present_autocast
from ..._compat.torch_private import copy_all
from ..._plan.plan import Plan
from ..._rule.numerics import is_differentiated
from ..._rule.objective import LOSS, OBJECTIVE, Objective
from ..._step.asking import as_loss
from ..._step.objective import Grads
from ..._trees.pairs import as_pairs, in_kind_of
from ..groups.params import params_of
from ..state.adapter import AdapterState
from .accumulation import AccumulationWatch
from .bystanders import bystanders, gradients_kept, leaves_behind
from .curvature import differentiable, hessian_products
from .replay import RandomState, buffers_kept

Closure = Callable[[], Any]
_RESULT = "The result of the closure"


class _Trial(NamedTuple):
    """One call of the closure, kept in case the step ends on its weights."""

    weights: Mapping[int, Tensor]
    result: Any
    grads: Grads


class Trials:
    """Evaluates the closure at other weights, and leaves no trace of that.

    Each trial has the random draws of the step's own evaluation. The weights, their gradients and
    the module's buffers are as before after each, also after an exception.
    """

    def __init__(self, adapter: AdapterState, accumulation: AccumulationWatch) -> None:
        self._adapter = adapter
        self._accumulation = accumulation
        self._draws: RandomState | None = None
        self._last: _Trial | None = None
        self._undo: Callable[[], None] | None = None
        self._keeps_trials = False
        self._bystanders: list[Tensor] = []

    @property
    def running(self) -> bool:
        return self._undo is not None

    def forget(self) -> None:
        self._last = None

    def abort(self) -> None:
        """Undo a trial, also if an interrupt has hit the very code that ends it."""
        if self._undo is not None:
            self._undo()
        self._undo = None

    def evaluate(self, optimizer: torch.optim.Optimizer, closure: Closure, reuse: bool) -> Any:
        """Fill the gradients, and return the loss. `reuse` takes both from a trial, if it can."""
        params = params_of(optimizer.param_groups)
        last = self._last
        self._last = None
        self._keeps_trials = reuse
        if reuse and last is not None and _ended_on(last, params):
            for param, grad in zip(params, last.grads, strict=True):
                param.grad = grad
            return last.result
        self._draws = RandomState([param.device for param in params])
        with torch.enable_grad(), self._accumulation.around(params) as accumulated:
            result = closure()
        self._bystanders = bystanders(params, self._adapter.module, leaves_behind(result))
        if accumulated:
            raise ValueError(
                "The closure added to gradients from before it, which a line search cannot repeat. "
                "Call zero_grad() in it and run all micro-batches there, or use fo.Updater."
            )
        return result

    def loss_of(self, optimizer: torch.optim.Optimizer, value: Any, what: str = _RESULT) -> Tensor:
        """A loss as a 0-d tensor, which is the same on all ranks."""
        loss = as_loss(self._adapter.plan(optimizer), value, what).detach()
        params = params_of(optimizer.param_groups)
        return self._adapter.peers.mean(loss, params, self._adapter.module)

    def with_loss(
        self,
        optimizer: torch.optim.Optimizer,
        plan: Plan,
        closure: Closure | None,
        result: Any,
        extras: Mapping[str, Any],
    ) -> Mapping[str, Any]:
        """The keywords, with the loss and the objective that the plan needs."""
        assert plan.reads_loss is not None
        value = extras.get("value")
        if value is None and closure is None:
            raise ValueError(
                f"{plan.reads_loss.title} needs the loss. Call step(value=loss), or step(closure) "
                "with a closure that returns it."
            )
        if value is None:
            loss = self.loss_of(optimizer, result)
        else:
            loss = self.loss_of(optimizer, value, "value")
        if plan.search is None or closure is None:
            return {**extras, LOSS: loss}
        # A search compares the closure's own results, whatever the other stages read.
        start = loss if value is None else self.loss_of(optimizer, result)
        return {**extras, LOSS: loss, OBJECTIVE: self._objective(optimizer, plan, closure, start)}

    def _objective(
        self, optimizer: torch.optim.Optimizer, plan: Plan, closure: Closure, loss: Tensor
    ) -> Objective:
        params = params_of(optimizer.param_groups)
        autocast = present_autocast(plan.autocast_types)

        def at(point: Grads, with_grads: bool) -> tuple[Tensor, Grads]:
            if any(x is not None and is_differentiated(x) for x in point):
                return differentiable(at, hvp, point)
            with autocast():
                trial = self._trial(params, point, closure)
            return self.loss_of(optimizer, trial.result), list(map(as_pairs, trial.grads))

        def hvp(vectors: Grads, point: Grads = ()) -> Grads:
            with self._at(params, _as_weights(params, point)), autocast():
                return hessian_products(closure, params, vectors, self._adapter)

        for param in params:  # The step reads them again, after the trials' backward passes.
            param.grad = _copied_gradient(param)
        return Objective(loss, [as_pairs(param.grad) for param in params], at, hvp)

    def _trial(self, params: Sequence[Tensor], point: Grads, closure: Closure) -> _Trial:
        weights = _as_weights(params, point)
        with self._at(params, weights):
            result = closure()
            grads = list(map(_copied_gradient, params))
        if all(grad is None for grad in grads):
            raise ValueError("The closure computed no gradient. It must call backward() each time.")
        kept = result.detach() if isinstance(result, Tensor) else result
        trial = _Trial(weights, kept, grads)
        self._last = trial if self._keeps_trials else None
        return trial

    @contextlib.contextmanager
    def _at(self, params: Sequence[Tensor], weights: Mapping[int, Tensor]) -> Iterator[None]:
        """All that surrounds a further call of the closure."""
        assert self._draws is not None
        with (
            self._moved(params, weights),
            buffers_kept(self._adapter.module),
            gradients_kept(self._bystanders),
            self._draws.replayed(),
            torch.enable_grad(),
        ):
            yield

    @contextlib.contextmanager
    def _moved(self, params: Sequence[Tensor], weights: Mapping[int, Tensor]) -> Iterator[None]:
        buffers = [params[i].detach() for i in weights]
        grads = [param.grad for param in params]
        saved = [buffer.clone() for buffer in buffers]

        def undo() -> None:
            copy_all(buffers, saved)
            for i, buffer in zip(weights, buffers, strict=True):
                if params[i].data_ptr() != buffer.data_ptr():  # The closure has assigned `.data`.
                    params[i].data = buffer
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            torch.clear_autocast_cache()

        self._undo = undo
        try:
            self._accumulation.clear(params)
            copy_all(buffers, list(weights.values()))
            torch.clear_autocast_cache()
            yield
        finally:
            self.abort()


def _copied_gradient(param: Tensor) -> Tensor | None:
    """A gradient may lie in the weights, or in memory that DDP uses again."""
    return None if param.grad is None else param.grad.detach().clone()


def _as_weights(params: Sequence[Tensor], point: Grads) -> dict[int, Tensor]:
    weights = {}
    for i, (param, value) in enumerate(zip(params, point, strict=False)):
        if value is not None:
            weights[i] = in_kind_of(param, value).to(param.dtype)
    return weights


def _ended_on(trial: _Trial, params: Sequence[Tensor]) -> bool:
    if len(trial.grads) != len(params):
        return False
    for i, weights in trial.weights.items():
        is_alike = weights.dtype == params[i].dtype and weights.device == params[i].device
        if not (is_alike and weights.equal(params[i])):
            return False
    return True
