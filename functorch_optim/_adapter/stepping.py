"""What `Optimizer.step` does, from the closure to the engine."""

import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from .._compat.torch_private import forget_scaler
from .._plan.plan import Plan
from .closures.second_pass import NO_SECOND_GRADIENT
from .dummy_step import is_dummy_step
from .groups.params import params_of
from .in_backward import refuse_lightnings_clip
from .state.adapter import PER_EXAMPLE
from .state.evaluation import add_training_weights, require_train_mode

if TYPE_CHECKING:
    from .optimizer import Optimizer

Closure = Callable[[], Any] | None
_SCALED = (
    "The chain needs a second gradient, and a closure's would stay scaled under GradScaler.step. "
    "Run the second pass inside `with optimizer.second_pass(scaler):` before scaler.step, or use "
    "fo.Updater. For Lightning and the transformers Trainer, see functorch_optim.integrations. A "
    "line search works only without a scaler."
)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # The engine compiles what is worth it.
def take_step(
    optimizer: "Optimizer", closure: Closure, extras: Mapping[str, Any], loss: Any = None
) -> Any:
    """With a `loss`, `Trials.evaluate` has already called the closure."""
    passes = optimizer._passes
    if passes.trials.running:
        raise ValueError("The closure must not call step().")
    if passes.running:
        raise ValueError("Call step() after the `with second_pass():` block, not inside it.")
    with_grad = torch.is_grad_enabled()
    try:
        passes.is_stepping = True
        return _unguarded_step(optimizer, closure, extras, loss)
    except BaseException as error:
        # An interrupt may have hit any line, so nothing that was derived can be trusted.
        if not isinstance(error, Exception):
            passes.abort()
            optimizer._adapter.views.clear()
            torch.set_grad_enabled(with_grad)
        passes.settle()
        raise
    finally:
        passes.is_stepping = False


@torch.compiler.disable  # type: ignore[untyped-decorator]
def point_to_the_option(optimizer: "Optimizer") -> None:
    """Whoever puts `step` under `torch.compile` expects a compiled step, and would not get one."""
    if not optimizer._adapter.compiled:
        warnings.warn(
            "torch.compile leaves this optimizer's step as it is. To compile the step, build the "
            "optimizer with compile=True.",
            stacklevel=1,
        )


def _unguarded_step(
    optimizer: "Optimizer", closure: Closure, extras: Mapping[str, Any], loss: Any
) -> Any:
    adapter = optimizer._adapter
    passes = optimizer._passes
    plan = adapter.plan(optimizer)
    if closure is None and not optimizer.state and _only_asks_for_state(optimizer):
        adapter.make_blank_state(optimizer)
        add_training_weights(optimizer)
        return None
    require_train_mode(optimizer)
    adapter.peers.refuse_private_replicas(plan)
    if optimizer._in_backward is not None:
        refuse_lightnings_clip(closure)
    elif forget_scaler(optimizer):
        raise ValueError(_SCALED)
    _check_call(plan, closure, extras)
    if loss is None:
        loss = _evaluate(optimizer, plan, closure, extras)
    if plan.reads_loss is not None:
        if loss is None and all(p.grad is None for p in params_of(optimizer.param_groups)):
            return None  # Lightning's training_step has skipped this batch.
        extras = passes.trials.with_loss(optimizer, plan, closure, loss, extras)
    if optimizer._in_backward is None:
        adapter.step(optimizer, extras, passes.perturbation)
    else:
        optimizer._in_backward.finish(optimizer)
    passes.end_step()
    return loss


def _only_asks_for_state(optimizer: "Optimizer") -> bool:
    """The classes that replace torch's count such a step, as torch's do."""
    adapter = optimizer._adapter
    if adapter.is_like_torch:
        return False
    return is_dummy_step(optimizer.param_groups, adapter.peers.ranks.pipeline, adapter.is_new)


def _check_call(plan: Plan, closure: Closure, extras: Mapping[str, Any]) -> None:
    keywords = []
    if plan.search is not None:
        keywords.append("reuse")
    if plan.takes_examples is not None:
        keywords.append(PER_EXAMPLE)
    plan.check_extras(extras, keywords)
    if plan.search is not None and closure is None:
        raise ValueError(
            f"{plan.search.title} evaluates the loss at other weights. Call step(closure), with a "
            "closure that clears the gradients, calls backward() and returns the loss."
        )
    if plan.takes_examples is not None and extras.get(PER_EXAMPLE) is None:
        raise ValueError(
            f"{plan.takes_examples.title} cannot use .grad, which is a sum over the batch. Call "
            f"step({PER_EXAMPLE}=...), with the result of torch.func.vmap(torch.func.grad(loss))."
        )


def _evaluate(
    optimizer: "Optimizer", plan: Plan, closure: Closure, extras: Mapping[str, Any]
) -> Any:
    """Fill the gradients for the step, and return what the closure does."""
    passes = optimizer._passes
    if closure is None:
        if plan.ascent is not None and not passes.done and passes.due(optimizer):
            raise ValueError(NO_SECOND_GRADIENT)
        return None
    if plan.search is not None:
        return passes.trials.evaluate(optimizer, closure, bool(extras.get("reuse")))
    if plan.ascent is not None:
        return passes.run_closure(optimizer, closure, extras)
    with torch.enable_grad():
        return closure()
