"""The object that owns backward, clipping, scaling and stepping."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from .._adapter.closures.bystanders import bystanders, gradients_kept, leaves_behind
from .._adapter.closures.replay import MicroBatches, unsynced
from .._adapter.groups.params import params_of
from .._adapter.loops import (
    has_sam,
    in_a_pipeline,
    perturber_for,
    plan_of,
    repeat_at_perturbed_weights,
    steps_in_backward,
    unwrapped,
)
from .._adapter.optimizer import Optimizer
from .._plan.builder import stages_without_leaves
from .._rule.roles import Ascent
from .._rule.transformation import GradientTransformation, require_transformation
from .._wrappers.chain import chain
from .batches import BatchWatch, require_a_batch
from .clippers import ClipFn, clipper, picklable, spares_head
from .scaling import for_the_scaler

Result = TypeVar("Result")


class Updater:
    """Backward, unscaling, clipping, SAM and the step in one call, for any torch optimizer.

    Args:
        model: The model, wrapped or not.
        optimizer: Any torch optimizer, or what `accelerator.prepare` made of one, whose scaler is
            then used. SAM in the chain of a `fo.Optimizer` is served too.
        clip_fn: `"norm"`, `"value"`, `"agc"`, or a function of `(parameters, clip_value)`.
            `"agc"` spares the last two parameters, the head. Under SAM both gradients are clipped.
        clip_value: The bound, which a named mode needs.
        clip_params_fn: Returns the parameters to clip. Without it, a model's own
            `get_clip_parameters()` does.
        grad_scaler: For float16. An overflow in either of SAM's passes skips the step.
        create_graph: Passed to `backward`. By default, the optimizer's `second_order`.
        sam: `fo.sam(...)` or `fo.asam(...)`, for an optimizer that has no SAM of its own.

    Examples:
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> updater = fo.Updater(model, optimizer, "norm", 1.0, sam=fo.sam(rho=0.05))
        >>> def loss_fn(x):
        ...     return model(x).square().mean() / 4
        >>> for i, x in enumerate(torch.randn(4, 2)):
        ...     loss = updater.apply(loss_fn, x, accumulate=i < 3)
    """

    _reads_loss = False  # It is true if a stage of the chain does, such as `reduce_on_plateau`.
    _loss: Tensor | float = 0.0  # This is the sum over the micro-batches so far.
    _watches: tuple[BatchWatch, ...] = ()  # There is one for each call that the step will repeat.
    _leaves: tuple[Tensor, ...] = ()  # The backward passes of those calls have reached these.

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        clip_fn: str | ClipFn | None = None,
        clip_value: float | None = None,
        clip_params_fn: Callable[[], Iterable[Tensor]] | None = None,
        grad_scaler: GradScaler | None = None,
        create_graph: bool | None = None,
        sam: GradientTransformation | None = None,
    ) -> None:
        inner = unwrapped(optimizer)
        accelerates = _accelerates_scaler(optimizer)
        if accelerates is not None and grad_scaler not in (None, accelerates):
            raise ValueError("The prepared optimizer has Accelerate's scaler. Drop grad_scaler=.")
        grad_scaler = grad_scaler or accelerates
        self.model, self.optimizer, self.grad_scaler = model, optimizer, grad_scaler
        self._clip_fn, self.clip_value = clipper(clip_fn, clip_value), clip_value
        scales = grad_scaler is not None and grad_scaler.is_enabled()
        if steps_in_backward(inner) and (scales or self._clip_fn or sam):
            raise ValueError(
                "With step_in_backward, no gradient is left to clip, unscale or perturb by. Drop "
                "that, or else clip_fn=, grad_scaler= and sam=."
            )
        if in_a_pipeline(inner) and (scales or self._clip_fn or sam):
            raise ValueError(
                "With pipeline=, clip_fn=, sam= and grad_scaler= would see only this rank's "
                "gradients. Put the clip and SAM in the optimizer's chain, and use bfloat16."
            )
        self._clip_params_fn = clip_params_fn
        second_order = bool(getattr(inner, "second_order", False))
        self.create_graph = second_order if create_graph is None else create_graph
        self._sam = sam
        self._batches = MicroBatches()
        self._perturber = inner if isinstance(inner, Optimizer) and has_sam(inner) else None
        if sam is not None:
            if self._perturber is not None:
                raise ValueError("The optimizer's chain has SAM already. Drop sam=.")
            _check_stateless(sam)
            self._perturber = _perturber(params_of(optimizer.param_groups), sam, model)
        closure = inspect.signature(inner.step).parameters.get("closure")
        self._searches = closure is not None and closure.default is closure.empty
        if isinstance(inner, Optimizer):
            self._searches = self._searches or plan_of(inner).search is not None
            self._reads_loss = plan_of(inner).reads_loss is not None
        if self._searches and not (sam is None and grad_scaler is None):
            raise ValueError(
                f"{type(optimizer).__name__} evaluates the loss itself, which works with neither "
                "SAM nor a GradScaler. Drop sam= and grad_scaler=."
            )

    def apply(
        self, loss: Tensor | Callable[..., Tensor], *args: Any, accumulate: bool = False
    ) -> Tensor:
        """Run backward and, unless accumulating, unscale, clip, step and clear the gradients.

        Args:
            loss: The loss, or a function that computes it, which SAM needs: it calls every
                function since the last step again, with the same random draws. Accumulated
                gradients are summed, so divide the loss by the number of micro-batches.
            *args: The function's arguments, which are the batch. Under SAM or a line search, a
                function that accumulates needs them, here or in a `functools.partial`, and they
                must not be overwritten before the step.
            accumulate: Whether more micro-batches follow.

        Returns:
            The detached loss, at the unperturbed weights.
        """
        # Inside `accelerator.accumulate`, the prepared optimizer ignores all but the last call.
        state = getattr(self.optimizer, "gradient_state", None)
        accumulate = accumulate or not getattr(state, "sync_gradients", True)
        if accumulate and steps_in_backward(unwrapped(self.optimizer)):
            raise ValueError(
                "With step_in_backward, gradients cannot accumulate. Wrap the chain in "
                "fo.multi_steps, and drop accumulate=."
            )
        if args and (not callable(loss) or (len(args) == 1 and isinstance(args[0], bool))):
            raise TypeError(
                "apply hands all further positional arguments to the loss function. Pass "
                "accumulate= as a keyword, and bind a lone bool with functools.partial."
            )
        repeated = self._perturber is not None or self._searches
        if repeated and not callable(loss):
            raise ValueError(
                "This step computes the loss more than once, so it needs a function and not a "
                "tensor: updater.apply(loss_fn, x, y)."
            )
        try:
            if repeated and callable(loss):
                self._record(loss, args, accumulate)
            with unsynced(self.model, accumulate and callable(loss)):
                value = self._backward(loss, *args)
            if self._reads_loss:
                self._loss = self._loss + value
            if not accumulate:
                self._step()
        except BaseException:
            self.reset()  # Otherwise the next step would include a part of this one.
            raise
        if not accumulate:
            self.reset()
        return value

    def _record(self, loss: Callable[..., Tensor], args: Sequence[Any], accumulate: bool) -> None:
        if accumulate:
            require_a_batch(loss, args)
        call = functools.partial(self._backward, loss, *args)
        self._watches += (BatchWatch(call, outlasts_the_call=accumulate),)
        self._batches.record(call, self.model)

    def _backward(self, loss: Tensor | Callable[..., Tensor], *args: Any) -> Tensor:
        value = loss(*args) if callable(loss) else loss
        if not isinstance(value, Tensor):
            raise ValueError(
                f"The loss must be a tensor, but is {value!r}. Does the function return it?"
            )
        if self._batches:
            self._leaves = tuple({*self._leaves, *leaves_behind(value)})
        scaled = value if self.grad_scaler is None else self.grad_scaler.scale(value)
        torch.autograd.backward(scaled, create_graph=self.create_graph)
        return value.detach()

    def _step(self) -> None:
        for watch in self._watches:
            watch.check()
        scaler = self.grad_scaler
        if (perturber := self._current_perturber()) is not None:
            with self._other_gradients_kept():
                repeat_at_perturbed_weights(
                    perturber, self.model, self._batches, scaler, self._clip
                )
        # Accelerate's wrapper passes on a closure, but no keyword.
        loss: list[Any] = [lambda: self._loss] if self._reads_loss else []
        if self._searches:
            with self._other_gradients_kept():
                self.optimizer.step(self._evaluate)
        elif scaler is None:
            self._clip()
            self.optimizer.step(*loss)
        elif _accelerates_scaler(self.optimizer) is None:
            scaled = for_the_scaler(self.optimizer)
            scaler.unscale_(scaled)
            self._clip()
            scaler.step(scaled, *loss)
            scaler.update()
        else:
            scaler.unscale_(unwrapped(self.optimizer))
            self._clip()
            self.optimizer.step(*loss)

    def _other_gradients_kept(self) -> contextlib.AbstractContextManager[None]:
        params = params_of(self.optimizer.param_groups)
        return gradients_kept(bystanders(params, self.model, self._leaves))

    def _current_perturber(self) -> Optimizer | None:
        """The optimizer that holds SAM. With `sam=` it is one of ours, which never steps."""
        if self._sam is not None and self._perturber is not None:
            now, before = [params_of(o.param_groups) for o in (self.optimizer, self._perturber)]
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                self._perturber = _perturber(now, self._sam, self.model)
        return self._perturber

    def _evaluate(self) -> Any:
        self.optimizer.zero_grad()
        losses: list[Any] = self._batches.replay(self.model)
        self._clip()
        return sum(losses)

    def _clip(self) -> None:
        if self._clip_fn is None:
            return
        wrapped = (self.model, getattr(self.model, "module", None))
        of_model = [m.get_clip_parameters for m in wrapped if hasattr(m, "get_clip_parameters")]  # type: ignore[union-attr]
        chooser: Any = self._clip_params_fn or (of_model[0] if of_model else None)
        params = list(self.model.parameters() if chooser is None else chooser())
        if chooser is None and spares_head(self._clip_fn):
            params = params[:-2]
        if any(param.grad is not None for param in params):
            self._clip_fn(params, self.clip_value)

    def reset(self) -> None:
        """Clear the gradients, and forget the micro-batches since the last step."""
        unwrapped(self.optimizer).zero_grad()
        self._batches.clear()
        self._watches = ()
        self._leaves = ()
        self._loss = 0.0

    def get_average_lr(self) -> float:
        """The mean of the param groups' positive rates, or 0 if there is none."""
        rates = [float(group.get("lr") or 0) for group in self.optimizer.param_groups]
        positive = [rate for rate in rates if rate > 0]
        return sum(positive) / len(positive) if positive else 0.0

    def after_step(self, fn: Callable[..., Result], *args: Any) -> Result:
        """Call a function now. It is the place for work that must follow a finished step.

        Args:
            fn: The function, whose result is returned.
            *args: Its arguments.
        """
        return fn(*args)

    def state_dict(self) -> dict[str, Any]:
        """The checkpoints of the `optimizer` and, if there is one, of the `grad_scaler`."""
        scaler = {} if self.grad_scaler is None else {"grad_scaler": self.grad_scaler.state_dict()}
        return {"optimizer": self.optimizer.state_dict(), **scaler}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a checkpoint. A scaler that the checkpoint lacks stays as it is.

        Args:
            state_dict: What `state_dict()` returned.
        """
        if "optimizer" not in state_dict:
            raise ValueError(
                "An Updater's checkpoint has the key 'optimizer'. "
                "Load an optimizer's own through updater.optimizer.load_state_dict."
            )
        self.optimizer.load_state_dict(state_dict["optimizer"])
        if self.grad_scaler is not None and state_dict.get("grad_scaler"):
            self.grad_scaler.load_state_dict(state_dict["grad_scaler"])

    def __getstate__(self) -> dict[str, Any]:
        """Between steps, it names no private class."""
        return {
            **vars(self),
            "_clip_fn": picklable(self._clip_fn),
            "_batches": self._batches or None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        clip_fn = clipper(state["_clip_fn"], state["clip_value"])
        vars(self).update(state, _clip_fn=clip_fn, _batches=state["_batches"] or MicroBatches())


def _perturber(params: list[Tensor], sam: GradientTransformation, model: nn.Module) -> Optimizer:
    return perturber_for(params, chain(sam, check=False), model)


def _accelerates_scaler(optimizer: Any) -> GradScaler | None:
    """Accelerate's wrapper steps through its scaler by itself."""
    return getattr(optimizer, "scaler", None) if hasattr(optimizer, "gradient_state") else None


def _check_stateless(sam: GradientTransformation) -> None:
    """Beside a foreign optimizer, SAM has no step count and no say in the second gradient."""
    require_transformation("sam=", sam)
    stages = stages_without_leaves(sam)
    rule = stages[0].rule if len(stages) == 1 else None
    always = isinstance(rule, Ascent) and rule.ascent_due(torch.tensor(0)) is None
    if not always or stages[0].schedules():
        raise ValueError(
            "sam= takes one fo.sam or fo.asam, without a schedule, every= or start=. "
            "Put anything else in the chain of a fo.Optimizer."
        )
