"""SAM's second pass in a classic loop."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from ..._compat.devices import is_capturing
from ..._engine.engine import Engine
from ..._engine.sam import Perturbation, ascent_is_due
from ..._step.objective import moved
from ..groups.params import params_of
from ..resharding import resharding
from ..state.adapter import AdapterState
from .accumulation import AccumulationWatch
from .bystanders import bystanders, gradients_kept, leaves_behind
from .replay import RandomState, buffers_kept
from .scaled import pass_on_overflow, unscale
from .trials import Trials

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


class Loop(NamedTuple):
    """What the code that runs a second pass tells about itself."""

    scaler: GradScaler | None = None
    clip: Callable[[], None] | None = None  # It acts on the first gradients once they are unscaled.
    module: nn.Module | None = None  # It takes the place of the optimizer's module.
    steps_at_once: bool = False  # If so, the step itself may restore the weights.
    leaves: Sequence[Tensor] = ()  # The first backward pass has reached these.


class _Witness(NamedTuple):
    """One second gradient. While its parameter holds that very tensor, the second pass counts."""

    param: Tensor
    grad: weakref.ref[Tensor]


class Passes:
    """The adapter's objective: the user's own forward and backward pass, made once more.

    It also knows whether that has been done for the gradients that the parameters hold now.
    """

    def __init__(self, adapter: AdapterState) -> None:
        self.accumulation = AccumulationWatch()
        self.trials = Trials(adapter, self.accumulation)
        self.is_stepping = False
        self.running = False
        self.perturbation: Perturbation | None = None
        self._adapter = adapter
        self._witness: _Witness | None = None
        self._first_draws: RandomState | None = None
        self._draws_on_a_gpu = True  # It is true if the last first pass drew random numbers there.

    def due(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether this step takes a second gradient. It creates no state."""
        plan = self._adapter.current(optimizer).plan
        return ascent_is_due(plan, self._adapter.tree_scalars(optimizer))

    @property
    def done(self) -> bool:
        """It goes by the gradient: a scaler may skip the step, and `model.zero_grad()` follow."""
        if self._witness is None:
            return False
        grad = self._witness.param.grad
        return grad is not None and grad is self._witness.grad()

    def awaits_closure(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether a call of `step` would now have to compute gradients itself."""
        if self.is_stepping or self.running:
            return False
        plan = self._adapter.plan(optimizer)
        if plan.ascent is None:
            return plan.search is not None
        return not self.done and self.due(optimizer)

    def forget(self) -> None:
        self._witness = None

    def settle(self) -> None:
        """Restore the weights, if a step that was to do so has failed."""
        if self.perturbation is not None:
            self.perturbation.settle()

    def end_step(self) -> None:
        self.settle()
        self._witness = None
        self._first_draws = None
        self.perturbation = None

    def abort(self) -> None:
        """Undo a second pass, also if an interrupt has hit the very code that ends it."""
        self.trials.abort()
        if self.perturbation is not None:
            self.perturbation.restore(evaluated=False)
        self.perturbation = None
        self._witness = None
        self.running = False

    def record_draws(self, optimizer: torch.optim.Optimizer) -> None:
        devices = {param.device for param in params_of(optimizer.param_groups)}
        is_needless = not self._draws_on_a_gpu and any(map(is_capturing, devices))
        self._first_draws = None if is_needless else RandomState(devices)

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
            if not self.done and _has_gradients(params) and self.due(optimizer):
                if accumulated:
                    raise ValueError(_ACCUMULATED)
                with self.second(
                    optimizer, extras, Loop(steps_at_once=True, leaves=leaves_behind(loss))
                ):
                    closure()
        return loss

    @contextlib.contextmanager
    def second(
        self, optimizer: torch.optim.Optimizer, extras: Mapping[str, Any], loop: Loop
    ) -> Iterator[bool]:
        """Around the second pass. It gives whether this step needs one."""
        if self.running or (self.done and loop.scaler is None):
            raise ValueError(
                "A step has one second pass. With accumulation, run all micro-batches first, and "
                "then all of them again inside one second_pass()."
            )
        if not _has_gradients(params_of(optimizer.param_groups)):
            raise ValueError("second_pass() needs the first gradient: call backward() before it.")
        with_grad = torch.is_grad_enabled()
        try:
            yield from self._second(optimizer, extras, loop)
        except BaseException:
            self.abort()
            torch.set_grad_enabled(with_grad)
            raise

    def _second(
        self, optimizer: torch.optim.Optimizer, extras: Mapping[str, Any], loop: Loop
    ) -> Iterator[bool]:
        params = params_of(optimizer.param_groups)
        module = self._adapter.module if loop.module is None else loop.module
        with contextlib.ExitStack() as stack:
            self._witness = None
            self.perturbation = None
            self.running = True
            stack.callback(setattr, self, "running", False)
            engine, overflow = self._perturb(optimizer, extras, loop._replace(module=module), stack)
            is_needed = self.perturbation is not None
            first_grads = [] if is_needed else [param.grad for param in params]
            stack.enter_context(buffers_kept(module))
            if others := bystanders(params, module, loop.leaves):
                stack.enter_context(gradients_kept(others))
            if self._first_draws is not None:
                self._draws_on_a_gpu = stack.enter_context(self._first_draws.replayed())
                self._first_draws = None
            if loop.steps_at_once:
                self.accumulation.clear(params)
            else:
                _set_gradients(params, [None] * len(params))
            yield is_needed
            self._take_second_gradients(optimizer, engine, loop)
        if not _has_gradients(params):
            if is_needed:
                raise ValueError(_NOTHING_COMPUTED)
            _set_gradients(params, first_grads)
        witness = _with_largest_gradient(params)
        if overflow is not None:
            pass_on_overflow(overflow, witness)
        assert witness.grad is not None
        self._witness = _Witness(witness, weakref.ref(witness.grad))

    def _perturb(
        self,
        optimizer: torch.optim.Optimizer,
        extras: Mapping[str, Any],
        loop: Loop,
        stack: contextlib.ExitStack,
    ) -> tuple[Engine, Tensor | None]:
        """If it is due, move the weights until `stack` ends. It also gives `unscale`'s result."""
        if "value" in extras and (plan := self._adapter.plan(optimizer)).reads_loss:
            extras = self.trials.with_loss(optimizer, plan, None, None, extras)
        engine, grads, inputs = self._adapter.prepare(optimizer, extras)
        if not ascent_is_due(engine.plan, engine.storage.scalars):
            return engine, None
        overflow = None
        if loop.scaler is not None and loop.scaler.is_enabled():
            overflow = unscale(inputs.params, loop.scaler)
        if loop.clip is not None:
            loop.clip()
        if loop.clip is not None or overflow is not None:  # Either may have replaced a gradient.
            engine, grads, inputs = self._adapter.prepare(optimizer, extras)
        reshard = stack.callback(resharding(loop.module))
        self.perturbation = Perturbation(engine, inputs)
        stack.enter_context(moved(self.perturbation, grads))
        reshard()
        return engine, overflow

    def _take_second_gradients(
        self, optimizer: torch.optim.Optimizer, engine: Engine, loop: Loop
    ) -> None:
        """A gradient may lie in the memory of the weights, so this must precede restoring them."""
        params = params_of(optimizer.param_groups)
        grads = [param.grad for param in params]
        apart = engine.storage.apart(grads)
        if apart is not grads:
            _set_gradients(params, apart)
        perturbation = self.perturbation
        if not (loop.steps_at_once and perturbation and perturbation.can_fold):
            return
        if self._adapter.still_binds(optimizer, engine):
            perturbation.fold_into_step(apart)


def _has_gradients(params: Sequence[Tensor]) -> bool:
    return any(param.grad is not None for param in params)


def _set_gradients(params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad


def _with_largest_gradient(params: Sequence[Tensor]) -> Tensor:
    """A dense gradient is preferred, because a sparse one may have no value to carry a NaN."""
    dense = [p for p in params if p.grad is not None and p.grad.layout is torch.strided]
    if dense:
        return max(dense, key=Tensor.numel)
    return next(param for param in params if param.grad is not None)
