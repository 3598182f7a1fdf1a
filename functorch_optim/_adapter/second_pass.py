"""SAM's second pass in a classic loop."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from .._compat.devices import is_capturing
from .._engine.distributed.sharding import total_norm
from .._engine.sam import Perturbation, ascent_is_due
from .._step.objective import moved
from .._trees.shards import local
from .._trees.sparse import stored_values
from .accumulation import AccumulationWatch
from .replay import RandomState, buffers_kept, resharding
from .state import AdapterState
from .trials import Trials
from .ungrouped import params_of

NO_SECOND_GRADIENT = (
    "The chain has SAM, which needs a second gradient. Call step(closure), or run the forward and "
    "backward pass again inside `with optimizer.second_pass():` before step(). For Lightning and "
    "the transformers Trainer, see functorch_optim.integrations."
)
_NOTHING_COMPUTED = (
    "SAM's second pass computed no gradient. The closure, or the body of second_pass(), must run "
    "the forward pass again and call backward()."
)
_ACCUMULATED = (
    "The closure added to gradients from before it, which SAM's second pass cannot repeat. Call "
    "zero_grad() in the closure and run all micro-batches there, or use fo.Updater. In Lightning, "
    "add the callback from functorch_optim.integrations.lightning."
)


class Passes:
    """The adapter's objective: the user's own forward and backward pass, made once more.

    It also knows whether that has been done for the gradients that the parameters hold now.
    """

    def __init__(self, adapter: AdapterState) -> None:
        self._adapter = adapter
        self._second: tuple[Tensor, weakref.ref[Tensor]] | None = None
        self.first_draws: RandomState | None = None
        self._device_draws = True  # True if the last first pass drew random numbers on a GPU.
        self.accumulation = AccumulationWatch()
        self.trials = Trials(adapter, self.accumulation)
        self.running = False
        self.perturbation: Perturbation | None = None

    def due(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether this step takes a second gradient. It creates no state."""
        return ascent_is_due(self._adapter.current(optimizer).plan, self._adapter.shared(optimizer))

    def abort(self) -> None:
        """Undo a second pass, also if an interrupt has hit the very code that ends it."""
        self.trials.abort()
        if self.perturbation is not None:
            self.perturbation.restore(evaluated=False)
        self.perturbation, self._second, self.running = None, None, False

    def settle(self) -> None:
        """Restore the weights, if a step that was to do so has failed."""
        if self.perturbation is not None:
            self.perturbation.settle()

    @property
    def done(self) -> bool:
        # By the gradient's identity: a scaler may skip the step, and model.zero_grad() follow.
        if self._second is None:
            return False
        param, grad = self._second
        return param.grad is not None and param.grad is grad()

    def forget(self) -> None:
        self._second = None

    def record_draws(self, optimizer: torch.optim.Optimizer) -> None:
        devices = {param.device for param in params_of(optimizer.param_groups)}
        needless = not self._device_draws and any(map(is_capturing, devices))
        self.first_draws = None if needless else RandomState(devices)

    def run_closure(
        self,
        optimizer: torch.optim.Optimizer,
        closure: Callable[[], Any],
        extras: Mapping[str, Any],
    ) -> Any:
        """Call the closure, and again at the perturbed weights unless it saw to that itself.

        The weights may stay perturbed for the step to restore, so `settle` must follow that.
        """
        params = params_of(optimizer.param_groups)
        self.record_draws(optimizer)
        with torch.enable_grad():
            with self.accumulation.around(params) as accumulated:
                loss = closure()
            idle = all(param.grad is None for param in params)
            if not (self.done or idle) and self.due(optimizer):
                if accumulated:
                    raise ValueError(_ACCUMULATED)
                with self.second(optimizer, extras, then_steps=True):
                    closure()
        return loss

    @contextlib.contextmanager
    def second(
        self,
        optimizer: torch.optim.Optimizer,
        extras: Mapping[str, Any],
        scaler: GradScaler | None = None,
        adjust: Callable[[], None] | None = None,
        module: nn.Module | None = None,
        then_steps: bool = False,
    ) -> Iterator[bool]:
        """`adjust` may change the first gradients once they are unscaled."""
        params = params_of(optimizer.param_groups)
        if self.running or (self.done and scaler is None):
            raise ValueError(
                "A step has one second pass. With accumulation, run all micro-batches first, and "
                "then all of them again inside one second_pass()."
            )
        if all(param.grad is None for param in params):
            raise ValueError("second_pass() needs the first gradient: call backward() before it.")
        with_grad = torch.is_grad_enabled()
        try:
            yield from self._moved(optimizer, extras, scaler, adjust, module, then_steps)
        except BaseException:
            self.abort()
            torch.set_grad_enabled(with_grad)
            raise

    def _moved(
        self,
        optimizer: torch.optim.Optimizer,
        extras: Mapping[str, Any],
        scaler: GradScaler | None,
        adjust: Callable[[], None] | None,
        module: nn.Module | None,
        then_steps: bool,
    ) -> Iterator[bool]:
        params = params_of(optimizer.param_groups)
        if "value" in extras and (plan := self._adapter.plan(optimizer)).reads_loss:
            extras = self.trials.with_loss(optimizer, plan, None, None, extras)
        engine, grads, inputs = self._adapter.prepare(optimizer, extras)
        needed = ascent_is_due(engine.plan, engine.storage.scalars)
        module = self._adapter.module if module is None else module
        draws, self.first_draws, self._second = self.first_draws, None, None
        overflow, unused, self.perturbation = None, [], None
        with contextlib.ExitStack() as stack:
            self.running = True
            stack.callback(setattr, self, "running", False)
            if needed:
                if scaler is not None and scaler.is_enabled():
                    overflow = _unscale(params, scaler)
                if adjust is not None:
                    adjust()
                if adjust is not None or overflow is not None:
                    engine, grads, inputs = self._adapter.prepare(optimizer, extras)
                reshard = stack.callback(resharding(module))
                self.perturbation = Perturbation(engine, inputs)
                stack.enter_context(moved(self.perturbation, grads))
                reshard()
            else:
                unused = [param.grad for param in params]
            del grads
            stack.enter_context(buffers_kept(module))
            if draws is not None:
                self._device_draws = stack.enter_context(draws.replayed())
            if then_steps:
                self.accumulation.clear(params)
            for param in () if then_steps else params:
                param.grad = None
            yield needed
            second = [param.grad for param in params]
            apart = engine.storage.apart(second)  # This must precede restoring the weights.
            for param, grad in () if apart is second else zip(params, apart, strict=True):
                param.grad = grad
            first = self.perturbation
            if (
                then_steps
                and first
                and first.can_fold
                and self._adapter.still_binds(optimizer, engine)
            ):
                first.fold_into_step(apart)
        if all(param.grad is None for param in params):
            if needed:
                raise ValueError(_NOTHING_COMPUTED)
            for param, grad in zip(params, unused, strict=True):
                param.grad = grad
        having = [param for param in params if param.grad is not None]
        dense = [p for p in having if getattr(p.grad, "layout", None) is torch.strided]
        witness = max(dense or having[:1], key=Tensor.numel)
        assert witness.grad is not None
        if overflow is not None:
            # The scaler looks only at the second gradient, so the first one's overflow joins it.
            with torch.no_grad():
                _values_of(witness).add_(overflow.to(witness.grad.device))
        self._second = witness, weakref.ref(witness.grad)


def _unscale(params: Sequence[Tensor], scaler: GradScaler) -> Tensor:
    """Unscale the gradients, and return NaN if they overflowed, or else 0.

    `scaler.unscale_` may be called only once a step, and that call belongs to the second gradient.
    """
    params = [param for param in params if param.grad is not None]
    with torch.no_grad():
        values = list(map(_values_of, params))
        scale = scaler.scale(torch.ones((), device=values[0].device))
        for own in values:
            own.div_(scale.to(own.device))
        overflow = total_norm([param.grad for param in params if param.grad is not None]) * 0
        for own in values:  # Some losses raise on the NaN weights that these would make.
            own.nan_to_num_(0.0, 0.0, 0.0)
        return overflow


def _values_of(param: Tensor) -> Tensor:
    """This rank's values of the gradient, to be changed in place."""
    assert param.grad is not None
    if param.grad.is_sparse:
        param.grad = param.grad.coalesce()
    return stored_values(local(param.grad))
