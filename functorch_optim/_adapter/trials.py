"""The closure as a line search's objective, and its result as the loss that a rule reads."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._compat.autocast import present_autocast
from .._compat.torch_private import copy_all
from .._engine.distributed.sharding import mean_across_ranks
from .._plan.plan import Plan
from .._rule.numerics import is_differentiated
from .._rule.objective import LOSS, OBJECTIVE, Objective
from .._step.asking import as_loss
from .._step.objective import Grads
from .._trees.pairs import as_pairs, in_kind_of
from .accumulation import AccumulationWatch
from .curvature import differentiable, hessian_products
from .replay import RandomState, buffers_kept
from .state import AdapterState
from .ungrouped import params_of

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
        self._adapter, self._accumulation = adapter, accumulation
        self._draws: RandomState | None = None
        self._last: _Trial | None = None
        self._undo: Callable[[], None] | None = None
        self._keeps = False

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
        last, self._last, self._keeps = self._last, None, reuse
        if reuse and last is not None and _ended_on(last, params):
            for param, grad in zip(params, last.grads, strict=True):
                param.grad = grad
            return last.result
        self._draws = RandomState([param.device for param in params])
        with torch.enable_grad(), self._accumulation.around(params) as accumulated:
            result = closure()
        if accumulated:
            raise ValueError(
                "The closure added to gradients from before it, which a line search cannot repeat. "
                "Call zero_grad() in it and run all micro-batches there, or use fo.Updater."
            )
        return result

    def loss_of(self, optimizer: torch.optim.Optimizer, value: Any, what: str = _RESULT) -> Tensor:
        """A loss as a 0-d tensor, which is the same on all ranks."""
        loss = as_loss(self._adapter.plan(optimizer), value, what).detach()
        return _averaged(loss, params_of(optimizer.param_groups), self._adapter.module)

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
        params, value = params_of(optimizer.param_groups), extras.get("value")
        loss_of = functools.partial(self.loss_of, optimizer)
        if value is None and closure is None:
            raise ValueError(
                f"{plan.reads_loss.title} needs the loss. Call step(value=loss), or step(closure) "
                "with a closure that returns it."
            )
        read = loss_of(result) if value is None else loss_of(value, "value")
        if plan.search is None or closure is None:
            return {**extras, LOSS: read}
        loss = read if value is None else loss_of(result)
        autocast = present_autocast(plan.autocast_types)

        def at(point: Grads, with_grads: bool) -> tuple[Tensor, Grads]:
            if any(x is not None and is_differentiated(x) for x in point):
                return differentiable(at, hvp, point)
            with autocast():
                trial = self._trial(params, point, closure)
            return loss_of(trial.result), list(map(as_pairs, trial.grads))

        def hvp(vectors: Grads, point: Grads = ()) -> Grads:
            with self._at(params, _as_weights(params, point)), autocast():
                return hessian_products(closure, params, vectors, self._adapter.module)

        for param in params:  # the step reads them again, after the trials' backward passes
            param.grad = None if param.grad is None else param.grad.detach().clone()
        grads = [as_pairs(param.grad) for param in params]
        return {**extras, LOSS: read, OBJECTIVE: Objective(loss, grads, at, hvp)}

    def _trial(self, params: Sequence[Tensor], point: Grads, closure: Closure) -> _Trial:
        weights = _as_weights(params, point)
        with self._at(params, weights):
            result = closure()
            # Copies, because a gradient may lie in the weights, or in memory that DDP uses again.
            grads = [p.grad if p.grad is None else p.grad.detach().clone() for p in params]
        if all(grad is None for grad in grads):
            raise ValueError("The closure computed no gradient. It must call backward() each time.")
        kept = result.detach() if isinstance(result, Tensor) else result
        trial = _Trial(weights, kept, grads)
        self._last = trial if self._keeps else None
        return trial

    @contextlib.contextmanager
    def _at(self, params: Sequence[Tensor], weights: Mapping[int, Tensor]) -> Iterator[None]:
        """All that surrounds a further call of the closure."""
        assert self._draws is not None
        with (
            self._moved(params, weights),
            buffers_kept(self._adapter.module),
            self._draws.replayed(),
            torch.enable_grad(),
        ):
            yield

    @contextlib.contextmanager
    def _moved(self, params: Sequence[Tensor], weights: Mapping[int, Tensor]) -> Iterator[None]:
        buffers, grads = [params[i].detach() for i in weights], [param.grad for param in params]
        saved = [buffer.clone() for buffer in buffers]

        def undo() -> None:
            copy_all(buffers, saved)
            for i, buffer in zip(weights, buffers, strict=True):
                if params[i].data_ptr() != buffer.data_ptr():  # the closure has assigned `.data`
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


def _as_weights(params: Sequence[Tensor], point: Grads) -> dict[int, Tensor]:
    pairs = enumerate(zip(params, point, strict=False))
    return {i: in_kind_of(p, x).to(p.dtype) for i, (p, x) in pairs if x is not None}


def _ended_on(trial: _Trial, params: Sequence[Tensor]) -> bool:
    return len(trial.grads) == len(params) and all(
        (w.dtype, w.device) == (params[i].dtype, params[i].device) and w.equal(params[i])
        for i, w in trial.weights.items()
    )


def _averaged(loss: Tensor, params: Sequence[Tensor], module: nn.Module | None) -> Tensor:
    """Ranks that average their gradients must decide by one loss."""
    if isinstance(module, DistributedDataParallel):
        return mean_across_ranks(loss, [module.process_group])
    meshes: list[Any] = [mesh for p in params if (mesh := getattr(p, "device_mesh", None))]
    if not meshes:
        return loss
    own = loss.to(meshes[0].device_type)
    return mean_across_ranks(own, meshes[0].get_all_groups()).to(loss.device)
