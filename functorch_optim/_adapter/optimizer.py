"""The adapter: any chain as a `torch.optim.Optimizer`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from .._checkpoint.migrations.pickles import optimizer_attributes
from .._compat.callers import called_by_zero
from .._compat.dummy_step import is_dummy_step
from .._compat.torch_private import is_profiled, with_step_hooks
from .._plan.order import warn_if_climbing
from .._plan.plan import Plan
from .._rule.fields import Field, checked
from .._rule.transformation import GradientTransformation, State, require_transformation
from .._trees.shards import has_other_ranks
from .adding import add_groups
from .checkpoint import LoadReport
from .evaluation import add_training_weights, require_train_mode, set_mode
from .groups import as_given, module_of, with_names
from .in_backward import BackwardSteps, check_chain, refuse_lightnings_clip, take_over
from .ranks import held_elsewhere, planned_together, ranks_of, shard_owned_state
from .replay import MicroBatches
from .saving import Load, completed, only_shown_state
from .second_pass import NO_SECOND_GRADIENT, Passes
from .snapshot import pure_copy
from .state import PER_EXAMPLE, AdapterState
from .ungrouped import params_of

_ARGUMENTS = "tx, module, compile"  # in a pickle, which names no private class
_IN_BACKWARD = "step_in_backward"
_UNLISTED = "tree scalars, leaf scalars"
Loss = TypeVar("Loss")
Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]


class Optimizer(torch.optim.Optimizer):
    """A chain as a real `torch.optim.Optimizer`.

    `param_groups` show the chain's hyperparameters and are read at every step, so torch's
    schedulers work and a group's own value wins over the chain's. `state[p]` holds tensors under
    torch's keys.

    Args:
        params: A module, named parameters, parameters or param groups.
        tx: The chain.
        compile: Fuse the whole chain into one loop over memory, with `torch.compile`.
        module: The model, where `params` is not one. It supplies the names that patterns match,
            and the buffers that SAM's second pass must not change.
        step_in_backward: Step each parameter soon after its gradient is complete, and free that
            gradient. Call `step()` after each backward pass all the same: it ends the step.
        replicas: A process group whose ranks hold the same weights and get the same gradients, as
            under DDP. They share out the work of the rules that need whole leaves, such as Muon.
        pipeline: A process group whose ranks hold different parameters. Each sum over the tree,
            such as a global norm, spans them all.

    Examples:
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = fo.Optimizer(model, fo.chain(fo.clip_by_global_norm(1.0), fo.adamw(1e-3)))
        >>> model(torch.ones(2)).backward()
        >>> optimizer.step()
        >>> optimizer.param_groups[0]["lr"]
        0.001
    """

    _in_backward: BackwardSteps | None = None
    _torch_keys: ClassVar[frozenset[str] | None] = None  # Those of the torch class it replaces.

    def __init__(
        self,
        params: Params,
        tx: GradientTransformation,
        *,
        compile: bool = False,
        module: nn.Module | None = None,
        step_in_backward: bool = False,
        replicas: ProcessGroup | DeviceMesh | None = None,
        pipeline: ProcessGroup | DeviceMesh | None = None,
    ) -> None:
        require_transformation("Optimizer", tx)
        if checked("step_in_backward", step_in_backward, Field(bool)):
            check_chain(tx, pipeline)
        self._adapter = AdapterState(tx, module_of(params, module), compile)
        self._adapter.torch_keys = self._torch_keys
        self._adapter.ranks = ranks = ranks_of(replicas, pipeline)
        self._passes = Passes(self._adapter)
        # The base class adds groups one at a time, but patterns must see all of them at once.
        # It is named, because a class that replaces one of torch's also inherits from that.
        torch.optim.Optimizer.__init__(self, [{"params": []}], {})
        groups = as_given(params)
        if ranks.pipeline is not None:
            # This turns each iterator of parameters into a list, which can be read twice.
            groups = [with_names(group, {}, ()) for group in groups]
            self._adapter.elsewhere = held_elsewhere(ranks.pipeline, self._adapter.module, groups)
        plan = planned_together(self, ranks, lambda: add_groups(self, self._adapter, groups))
        _refuse_partial_view(plan)
        _refuse_private_replicas(plan)
        warn_if_climbing(plan.distinct_routes, stacklevel=2)
        take_over(self, self._adapter)
        if step_in_backward:
            self._in_backward = BackwardSteps(self, self._adapter)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, as several groups if the chain treats them differently.

        Args:
            param_group: `params`, and the hyperparameters that differ from the chain's.
        """
        if self.defaults:
            add_groups(self, self._adapter, [param_group])
            take_over(self, self._adapter)
        if self._in_backward is not None:
            self._in_backward.hook(self)

    @overload
    def step(self, closure: None = None, **extras: Any) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss], **extras: Any) -> Loss: ...

    @with_step_hooks
    def step(self, closure: Callable[[], Any] | None = None, **extras: Any) -> Any:
        """Take one step, and return what the closure's first call returned.

        Args:
            closure: Clears the gradients, runs the forward and backward pass, and may return the
                loss. SAM calls it twice, and a line search as often as it needs, each time with
                the same random draws.
            **extras: `value`, the loss for a stage that reads it, if not the closure's.
                `reuse=True`, to begin from the last search's trial and spare a call, if the loss is
                the same at each step. `per_example_grads`, by name, for DP-SGD. And any keyword
                that a plain-function stage takes.
        """
        return take_step(self, closure, extras)

    @contextlib.contextmanager
    def first_pass(self) -> Iterator[None]:
        """Around the first forward pass: makes `second_pass` repeat its random draws."""
        self._passes.record_draws(self)
        yield

    def second_pass(
        self, grad_scaler: GradScaler | None = None, **extras: Any
    ) -> contextlib.AbstractContextManager[bool]:
        """Perturb the weights and clear the gradients, for SAM in a loop without a closure.

        Repeat the forward and backward pass inside, then call `step()`. On exit, also by an
        exception, the weights and the module's buffers are restored. The context gives False
        where this step needs no second gradient, and the body may then be skipped.

        Args:
            grad_scaler: The scaler of both backward passes. An overflow in either skips the step.
            **extras: Keywords for plain-function stages before SAM.

        Examples:
            >>> model, x = torch.nn.Linear(2, 1), torch.ones(2)
            >>> optimizer = fo.Optimizer(model, fo.chain(fo.sam(), fo.sgd(0.1)))
            >>> model(x).backward()
            >>> with optimizer.second_pass():
            ...     model(x).backward()
            >>> optimizer.step()
        """
        return self._passes.second(self, extras, grad_scaler)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients.

        Args:
            set_to_none: False fills them with zeros instead.
        """
        if self._in_backward is not None:
            self._in_backward.require_no_open_step("zero_grad()")
            self._in_backward.forget()
        self._passes.forget()
        if set_to_none and not is_profiled():  # torch's own spends most of its time on a label.
            for param in params_of(self.param_groups):
                param.grad = None
        else:
            super().zero_grad(set_to_none)
        if not set_to_none:
            self._passes.accumulation.note_zeroed(params_of(self.param_groups))

    def metrics(self) -> dict[str, Tensor]:
        """What `fo.metrics` gives. With several groups, each rate is `lr/<name or index>`."""
        return self._adapter.metrics(self)

    def functional(self) -> tuple[GradientTransformation, dict[str, Tensor], State]:
        """A pure copy, `(tx, params, state)`, from which to look ahead and to differentiate.

        `tx` has the groups' present values, and `params` is a dict by name. Nothing is shared with
        this optimizer, and a step of the copy gives what its own next step would.

        Examples:
            >>> optimizer = fo.Optimizer(torch.nn.Linear(1, 1, bias=False), fo.sgd(0.1))
            >>> optimizer.param_groups[0]["lr"] = 0.5
            >>> tx, params, state = optimizer.functional()
            >>> tx.update({"weight": torch.ones(1, 1)}, state, params)[0]
            {'weight': tensor([[-0.5000]])}
        """
        require_train_mode(self)
        if self._in_backward is not None:
            self._in_backward.require_no_open_step("functional()")
        if self._passes.running or self._passes.trials.running:
            raise ValueError("The model holds trial weights. Call functional() between steps.")
        _refuse_pipeline(self._adapter, "A pure copy")
        shard_owned_state(self)
        return pure_copy(self, self._adapter)

    def eval(self) -> None:
        """Put the weights of `fo.eval_params` into the model, if the chain has such."""
        set_mode(self, self._adapter, train=False)

    def train(self) -> None:
        """Undo `eval`, bit for bit."""
        set_mode(self, self._adapter, train=True)

    def state_dict(self) -> dict[str, Any]:
        """torch's layout with a format version. It loads with `weights_only=True`.

        With sharded parameters, call it on all ranks.
        """
        if self._in_backward is not None:
            self._in_backward.require_no_open_step("a checkpoint")
        shard_owned_state(self)

        def complete(_: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
            return completed(self, self._adapter, checkpoint)

        with self.register_state_dict_post_hook(complete, prepend=True), only_shown_state(self):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True) -> LoadReport:  # type: ignore[override]
        """Load a checkpoint of this chain, or of the torch optimizer that it equals.

        State matches by its key, and by the parameter's name where both sides have names. A
        checkpoint that does not fit raises `ValueError` and changes nothing.

        Args:
            state_dict: What an optimizer's `state_dict()` returned.
            strict: False keeps what matches after a stage or a layer was added, dropped or
                resized, and keeps this optimizer's hyperparameters.

        Returns:
            The names of what was left out.
        """
        load = Load(self, self._adapter, strict)
        try:
            with (
                self.register_load_state_dict_pre_hook(load.take_out),
                self.register_load_state_dict_post_hook(load.put_in, prepend=True),
            ):
                super().load_state_dict(state_dict)
            self._passes.forget()
            self._passes.trials.forget()
            if self._in_backward is not None:
                self._in_backward.forget()
            load.over = True
        except BaseException:
            load.undo()
            raise
        return load.report()

    def __getstate__(self) -> dict[str, Any]:
        adapter = self._adapter
        _refuse_pipeline(adapter, "A pickle or a copy")
        return {
            **super().__getstate__(),
            **({} if self._in_backward is None else {_IN_BACKWARD: True}),
            _ARGUMENTS: (adapter.tx, adapter.module, adapter.compiled),
            _UNLISTED: (
                adapter.unlisted.tree_for(self.state),
                adapter.unlisted.records(self.param_groups, self.state),
            ),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = optimizer_attributes(
            state
        )  # the base class's load_state_dict comes here too, with neither key
        if _ARGUMENTS in state:
            state["_adapter"] = AdapterState(*state.pop(_ARGUMENTS))
            state["_adapter"].torch_keys = self._torch_keys
            state["_passes"] = Passes(state["_adapter"])
            tree, records = state.pop(_UNLISTED)
            unlisted, entries = state["_adapter"].unlisted, state["state"]
            unlisted.tree.update(tree)
            for param in [key for key in entries if isinstance(key, Tensor)]:
                entries[param] = unlisted.new_entry(entries[param], {})
            if records is not None:
                unlisted.store(state["param_groups"], entries, records)
        in_backward = state.pop(_IN_BACKWARD, False)
        torch.optim.Optimizer.__setstate__(self, state)
        if in_backward:
            self._in_backward = BackwardSteps(self, self._adapter)


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate and its kin."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def in_a_pipeline(optimizer: torch.optim.Optimizer) -> bool:
    return isinstance(optimizer, Optimizer) and optimizer._adapter.ranks.pipeline is not None


def steps_in_backward(optimizer: Any) -> bool:
    return isinstance(optimizer, Optimizer) and optimizer._in_backward is not None


def plan_of(optimizer: Optimizer) -> Plan:
    return optimizer._adapter.plan(optimizer)


def has_sam(optimizer: Optimizer) -> bool:
    return plan_of(optimizer).ascent is not None


def repeat_at_perturbed_weights(
    optimizer: Optimizer,
    model: nn.Module,
    batches: MicroBatches,
    scaler: GradScaler | None,
    clip: Callable[[], None],
) -> None:
    """SAM's second pass, for those who own the loop. `clip` acts on the first gradient."""
    optimizer._passes.forget()
    with optimizer._passes.second(optimizer, {}, scaler, clip, model) as needed:
        if needed:
            batches.replay(model)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # the engine compiles what is worth it
def take_step(
    optimizer: Optimizer,
    closure: Callable[[], Any] | None,
    extras: Mapping[str, Any],
    loss: Any = None,
) -> Any:
    """With a `loss`, `Trials.evaluate` has already called the closure."""
    if optimizer._passes.trials.running:
        raise ValueError("The closure must not call step().")
    if optimizer._passes.running:
        raise ValueError("Call step() after the `with second_pass():` block, not inside it.")
    with_grad = torch.is_grad_enabled()
    try:
        return _unguarded_step(optimizer, closure, extras, loss)
    except BaseException as error:
        # An interrupt may have hit any line, so nothing that was derived can be trusted.
        if not isinstance(error, Exception):
            optimizer._passes.abort()
            optimizer._adapter.adopt(None)
            torch.set_grad_enabled(with_grad)
        optimizer._passes.settle()
        raise


def _unguarded_step(
    optimizer: Optimizer, closure: Callable[[], Any] | None, extras: Mapping[str, Any], loss: Any
) -> Any:
    adapter, passes, plan = optimizer._adapter, optimizer._passes, plan_of(optimizer)
    is_first = closure is None and not optimizer.state and not adapter.optional
    if is_first and is_dummy_step(optimizer.param_groups, adapter.ranks.pipeline, adapter.is_new):
        adapter.make_blank_state(optimizer)
        add_training_weights(optimizer)
        return None
    require_train_mode(optimizer)
    if optimizer._in_backward is not None:
        refuse_lightnings_clip(closure)
    _check_call(plan, closure, extras)
    if loss is None:
        loss = _evaluated(optimizer, plan, closure, extras)
    if plan.reads_loss is not None:
        if loss is None and all(p.grad is None for p in params_of(optimizer.param_groups)):
            return None  # as when Lightning's training_step skips a batch
        extras = passes.trials.with_loss(optimizer, plan, closure, loss, extras)
    if optimizer._in_backward is None:
        adapter.step(optimizer, extras, passes.perturbation)
    else:
        optimizer._in_backward.finish(optimizer)
    passes.settle()
    passes.forget()
    passes.first_draws = passes.perturbation = None
    return loss


def _check_call(plan: Plan, closure: Callable[[], Any] | None, extras: Mapping[str, Any]) -> None:
    search, private = plan.search, plan.takes_examples
    plan.check_extras(extras, ["reuse"] * bool(search) + [PER_EXAMPLE] * bool(private))
    if search is not None and closure is None:
        raise ValueError(
            f"{search.title} evaluates the loss at other weights. Call step(closure), with a "
            "closure that clears the gradients, calls backward() and returns the loss."
        )
    _refuse_private_replicas(plan)
    if private is not None and extras.get(PER_EXAMPLE) is None:
        raise ValueError(
            f"{private.title} cannot use .grad, which is a sum over the batch. Call "
            f"step({PER_EXAMPLE}=...), with the result of torch.func.vmap(torch.func.grad(loss))."
        )


def _evaluated(
    optimizer: Optimizer, plan: Plan, closure: Callable[[], Any] | None, extras: Mapping[str, Any]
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


def _refuse_pipeline(adapter: AdapterState, what: str) -> None:
    if adapter.ranks.pipeline is not None:
        raise ValueError(
            f"{what} of this optimizer cannot hold the group of pipeline=, so its sums would be "
            "this rank's alone. Use state_dict()."
        )


def _refuse_private_replicas(plan: Plan) -> None:
    if plan.takes_examples is not None and has_other_ranks():
        raise ValueError(
            f"{plan.takes_examples.title} does not work with DDP: nothing averages per-example "
            "gradients across ranks, so the replicas would part. Use one process. If the ranks "
            "are independent, or you gather the examples yourself, use fo.make_step."
        )


def _refuse_partial_view(plan: Plan) -> None:
    spanning = [s for s in plan.stages if s.rule.sums and not s.rule.sums_per_leaf]
    spanning += [stage for stage in plan.plain if stage.needs or stage.rule.role == "optimizer"]
    if spanning and called_by_zero():
        raise ValueError(
            "ZeroRedundancyOptimizer shows each rank only some of the parameters, so the sum in "
            f"{spanning[0].title} would not be global. Use DDP or FSDP2."
        )
